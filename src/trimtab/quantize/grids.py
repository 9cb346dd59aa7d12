"""The values that a block type's codes stand for, and the search for the nearest of them.

Weights come as [matrices, inputs, rows], so that one input's weights lie side by side. `importance`,
[matrices, inputs, 1], is the cost of a squared error at each input.
"""

import functools
from dataclasses import dataclass

import gguf
import torch

STRETCHES = (0, -1, -0.66, -0.33, 0.33, 0.66, 1, 1.5)  # where a block's largest weight is tried, in steps past the end
SCORES_AT_ONCE = {"cpu": 1 << 21, "cuda": 1 << 28}  # of a lattice's codewords, to stay in the cache or the memory
# The same for a range with an offset: how many steps past its lower and its upper end the extreme weights are tried.
OVERHANGS = ((0, 0), (-0.3, 0), (0, -0.3), (0.3, 0), (0, 0.3), (0.3, 0.3), (0.7, 0), (0, 0.7), (0.7, 0.7))
FAN = 32  # codewords in each bunch, of which first the best bunch is found


@dataclass(frozen=True)
class Integers:
    """The integers from `lowest` to `highest`. If those start at 0, the type has an offset beside its scale."""

    lowest: int
    highest: int
    step: int = 1  # between values, near the ends
    width = 1  # the inputs that are quantized together

    @property
    def ends(self) -> list[float]:
        """Return the places at which a symmetric fit tries the largest weight."""
        below = [self.lowest - self.step * stretch for stretch in STRETCHES]
        return [*below, self.highest, self.highest + self.step / 2]

    def nearest(self, x: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        return x.round().clamp_(self.lowest, self.highest)

    def fit(self, x: torch.Tensor, importance: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the scale and the offset, each [matrices, 1, rows], that leave one sub-block the least error."""
        if not self.lowest:
            return self._fit_affine(x, importance)
        low = x.amin(1, keepdim=True)
        high = x.amax(1, keepdim=True)
        peak = torch.where(-low > high, low, high)
        unit = x * safe_inverse(peak)
        costs = importance.mT
        weighted = unit * importance
        scales = []
        gains = []
        for end in self.ends:
            values = self.nearest(unit * end, importance)
            overlap = (values * weighted).sum(1, keepdim=True)
            scales.append(overlap * safe_inverse(costs @ values.square_()))  # the least-squares one for these values
            gains.append(scales[-1] * overlap)
        scale = best_of(scales, gains) * peak
        return scale, torch.zeros_like(scale)

    def _fit_affine(self, x: torch.Tensor, importance: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        costs = importance.mT / importance.sum(1, keepdim=True)
        low = x.amin(1, keepdim=True).clamp_(max=0)
        mean = costs @ x
        span = x.amax(1, keepdim=True) - low
        unit = (x - low) * safe_inverse(span)
        weighted = (x - mean) * costs.mT
        scales = []
        offsets = []
        gains = []
        for below, above in OVERHANGS:
            values = self.nearest(unit * (self.highest + below + above) - below, importance)
            covariance = (values * weighted).sum(1, keepdim=True)
            centre = costs @ values
            scales.append(covariance / (costs @ values.square_() - centre.square()).clamp_(min=1e-4))
            offsets.append(mean - scales[-1] * centre)
            gains.append(scales[-1] * covariance)
        return best_of(scales, gains), best_of(offsets, gains)


@dataclass(frozen=True)
class NonLinear(Integers):
    """IQ4's 16 uneven values."""

    lowest: int = -127
    highest: int = 113
    step: int = 16

    def nearest(self, x: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        places = x.mul(2).add_(256).clamp_(0, 511).int()  # every midpoint is a multiple of a half
        return _nearest_by_half(x.device).index_select(0, places.flatten()).view_as(x)


@dataclass(frozen=True)
class Fp4(Integers):
    """E2M1's values: halves up to 2, and then 3, 4 and 6. NVFP4 scales them by a positive E4M3."""

    lowest: int = -6
    highest: int = 6
    step: int = 2

    def nearest(self, x: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        size = x.abs().clamp_(max=self.highest)
        spacing = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
        return size.div_(spacing).round_().mul_(spacing).copysign_(x)


@dataclass(frozen=True)
class Fp8(Integers):
    """E4M3's values. The rows come scaled to its range, so a sub-block's own scale is 1."""

    lowest: int = -448
    highest: int = 448

    def nearest(self, x: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        return x.clamp(self.lowest, self.highest).to(torch.float8_e4m3fn).float()

    def fit(self, x: torch.Tensor, importance: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.ones_like(x[:, :1]), torch.zeros_like(x[:, :1])


@dataclass(frozen=True)
class Lattice:
    """A codebook of magnitudes for 4 or 8 inputs, each with a sign. Under `parity`, minus signs pair up within 8."""

    type: str
    parity: bool
    rms: float  # of the values, at the scale that suits Gaussian weights best

    @property
    def width(self) -> int:
        return 8 if self.parity else codebook(self.type, torch.device("cpu")).shape[1]

    def nearest(self, x: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        """Score every codeword, as one matrix product. Odd parity flips the sign that costs the least."""
        signs = torch.ones_like(x).copysign_(x)
        if self.parity:
            cheapest = (x.abs() * importance).min(1, keepdim=True).indices
            signs.scatter_(1, cheapest, signs.gather(1, cheapest) * signs.prod(1, keepdim=True))
        words = codebook(self.type, x.device)
        magnitudes = (x * signs).reshape(-1, words.shape[1], x.shape[2])
        costs = importance.reshape(-1, words.shape[1], 1)
        # |c - m|^2 less |m|^2 is [c^2 . costs, -2 c costs] . [1, m]
        left = torch.cat([words.square() @ costs, -2 * words * costs.mT], 2)
        right = torch.cat([torch.ones_like(magnitudes[:, :1]), magnitudes], 1)
        rows = max(64, SCORES_AT_ONCE.get(x.device.type, 1 << 28) // len(words) // len(left))
        chosen = torch.cat([_argmin(left @ part) for part in right.split(rows, 2)], 1)
        return words[chosen].mT.reshape(x.shape) * signs

    def fit(self, x: torch.Tensor, importance: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a first guess at the scale, from the weights' size and their largest, and an offset of zero."""
        costs = (importance + importance.mean(1, keepdim=True)).mT
        scale = (costs @ x.square() / costs.sum(2, keepdim=True)).sqrt_() / self.rms
        reaching = x.abs().amax(1, keepdim=True) / codebook(self.type, x.device).amax()
        scale = torch.lerp(scale, reaching.maximum(scale), 0.5)
        return scale, torch.zeros_like(scale)


def safe_inverse(x: torch.Tensor) -> torch.Tensor:
    """Return 1 / x, and 0 where that is not finite."""
    return x.reciprocal().nan_to_num_(0, 0, 0)


def best_of(choices: list[torch.Tensor], gains: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(choices, 1).gather(1, torch.cat(gains, 1).max(1, keepdim=True).indices)


@functools.cache
def codebook(type: str, device: torch.device) -> torch.Tensor:
    """Return a lattice type's codewords, [words, 4 or 8], as the `gguf` package has them."""
    quant = getattr(gguf.quants, type)
    quant.init_grid()
    return torch.tensor(quant.grid[0, 0], device=device)


@functools.cache
def _nearest_by_half(device: torch.device) -> torch.Tensor:
    values = torch.tensor(gguf.quants.IQ4_NL.kvalues).float()
    middles = torch.arange(-256, 256) / 2 + 0.25
    return values[(middles[:, None] - values).abs().argmin(1)].to(device)


def _argmin(scores: torch.Tensor) -> torch.Tensor:
    """Return `scores.argmin(1)` of [matrices, words, rows]. On a CPU only `amin` is vectorized, so it does most."""
    bunches = scores.unflatten(1, (-1, FAN))
    bunch = bunches.amin(2).min(1, keepdim=True).indices
    within = bunches.gather(1, bunch[:, :, None].expand(-1, -1, FAN, -1))[:, 0].min(1).indices
    return bunch[:, 0] * FAN + within
