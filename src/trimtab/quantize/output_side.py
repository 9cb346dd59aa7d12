"""Passes rounding errors from row to row, as GPTQ does from input to input.

With G the Fisher information of a matrix's outputs and H the Hessian of its inputs, an error E costs about
tr(G E H E^T), as in YAQA (Tseng et al., 2025). So rows are quantized in a few stages, each by plain GPTQ, and each is
aimed to cancel what the stages before it got wrong. G is kept only within bands of rows, which bounds its size.
"""

from collections.abc import Callable, Sequence

import torch

from trimtab.layerwise import ranks
from trimtab.layerwise.hessian import Hessian
from trimtab.layerwise.products import matmul
from trimtab.quantize.gptq import diagonal_blocks, upper_factor

STAGES = 8
WIDEST_BAND = 1024
LEAST_DAMPING = 0.5  # far more than the inputs', since G and H are not independent, and large corrections clip

# Takes [matrices, rows, inputs], and returns the values that they are quantized to, and each row's bytes.
Encoder = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class OutputHessian:
    """Sums G's bands over tokens. The rows must be a multiple of `STAGES`."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._band = max(band for band in range(STAGES, WIDEST_BAND + 1, STAGES) if rows % band == 0)
        self._sums = Hessian(self._band, device, stack=(rows // self._band,))

    def add(self, gradients: torch.Tensor, input_energy: torch.Tensor) -> None:
        """Add [tokens, rows] and [tokens, 1]. A token counts by the root of its loss, so that few do not rule."""
        sizes = torch.linalg.vector_norm(gradients, dim=1, keepdim=True, dtype=torch.float32)
        directions = (gradients / (sizes + 1e-30)).unflatten(1, (-1, self._band))
        self._sums.add(directions.transpose(0, 1), sizes * input_energy.sqrt())

    def damped(self) -> torch.Tensor:
        """Return all ranks' sum, [bands, band, band]. Call it once, when all tokens are in."""
        return self._sums.all_reduce().damped(least=LEAST_DAMPING)


def for_scaled_rows(bands: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Return G for a matrix whose rows are divided by `scales`, and whose outputs are multiplied by them."""
    scales = scales.view(len(bands), -1, 1)
    return bands * scales * scales.mT


def _costliest_first(matrices: torch.Tensor, bands: torch.Tensor) -> torch.Tensor:
    """Return the order of each band's rows, [bands, band]."""
    energy = bands.diagonal(dim1=1, dim2=2)
    costs = energy * matrices.square().mean((0, 2)).view(energy.shape)
    return costs.argsort(dim=1, descending=True, stable=True)


def _feedback_shares(bands: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """Return how each stage makes up for each earlier row's error: its columns of the factor, over its own triangle."""
    mean_energy = bands.diagonal(dim1=1, dim2=2).mean(1)
    factor = upper_factor(bands / mean_energy[:, None, None], order)
    columns = factor.unflatten(2, (STAGES, -1)).transpose(1, 2)
    triangles = diagonal_blocks(factor, bands.shape[1] // STAGES).transpose(0, 1)
    return torch.linalg.solve_triangular(triangles, columns, upper=True, left=False)


class _StagedTensor:
    """One tensor's rows, [matrices, rows, inputs], with those that cost most in each band's first stage."""

    def __init__(self, matrices: torch.Tensor, bands: torch.Tensor) -> None:
        count, band, _ = bands.shape
        self._size = band // STAGES
        order = ranks.as_on_main(_costliest_first(matrices, bands))  # ranks share each stage's rows
        self._shares = _feedback_shares(bands, order)
        self._rows = (order + band * torch.arange(count, device=order.device)[:, None]).flatten()
        # [bands, band, matrices x inputs]: a row's weights, and once they are quantized their error
        self._errors = matrices.transpose(0, 1)[self._rows].reshape(count, band, -1)
        self._inputs = matrices.shape[2]
        self._finished: list[tuple[torch.Tensor, torch.Tensor]] = []

    def target(self, stage: int) -> torch.Tensor:
        """Return what the stage's rows are to be, [matrices, rows, inputs]."""
        start = stage * self._size
        target = self._errors[:, start : start + self._size]
        if stage:
            target = target + matmul(self._shares[:, stage, :start].mT, self._errors[:, :start])
        return target.flatten(0, 1).unflatten(1, (-1, self._inputs)).transpose(0, 1)

    def finish(self, stage: int, values: torch.Tensor, data: torch.Tensor) -> None:
        own = self._errors[:, stage * self._size : (stage + 1) * self._size]
        own -= values.transpose(0, 1).reshape(own.shape)
        self._finished.append((values, data))

    def results(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the values and the bytes, with the rows in their own order."""
        by_stage = self._rows.view(-1, STAGES, self._size).transpose(0, 1).flatten()
        places = by_stage.argsort()
        values, data = (torch.cat(parts, 1)[:, places] for parts in zip(*self._finished, strict=True))
        return values, data


def encode_in_stages(
    tensors: Sequence[torch.Tensor], output_hessians: Sequence[torch.Tensor], encode: Encoder
) -> tuple[torch.Tensor, torch.Tensor]:
    """Do as `encode` for tensors that read the same inputs, as for one of more rows. A stack's matrices share a G."""
    staged = list(map(_StagedTensor, tensors, output_hessians))
    rows = [tensor.shape[1] // STAGES for tensor in tensors]
    for stage in range(STAGES):
        values, data = encode(torch.cat([tensor.target(stage) for tensor in staged], 1))
        for tensor, own_values, own_data in zip(staged, values.split(rows, 1), data.split(rows, 1), strict=True):
            tensor.finish(stage, own_values, own_data)
    values, data = (torch.cat(parts, 1) for parts in zip(*(tensor.results() for tensor in staged), strict=True))
    return values, data
