"""Runs all of a layer's experts in two grouped products, where a GPU would idle between one expert's and the next."""

from functools import cache

import torch
from torch.nn.functional import grouped_mm

from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.devices import total_bytes
from trimtab.layerwise.layer import LoadedLayer
from trimtab.layerwise.routing import Routing
from trimtab.system.terminal import note

ALIGNMENT = 8  # numbers, which are the 16 bytes that the kernel's strides come in
LARGEST_SHARE = 1 / 8  # of the GPU's memory, for the decoded experts


def takes_grouped_products(layer: LoadedLayer) -> bool:
    experts = layer.layer.experts
    if layer.device.type != "cuda" or layer.dtype != torch.bfloat16 or not experts:
        return False
    hidden, width = experts[0].down.shape
    if hidden % ALIGNMENT or width % ALIGNMENT:
        return False
    decoded_bytes = 3 * len(experts) * hidden * width * layer.dtype.itemsize
    return decoded_bytes < LARGEST_SHARE * total_bytes(layer.device) and _kernel_works(layer.device)


def run_grouped(layer: LoadedLayer, inputs: ChunkedTensor, routing: Routing) -> ChunkedTensor:
    """Return the sum of gate x output over each token's experts."""
    count = len(layer.layer.experts)
    decoded = layer.stacked(range(count))
    numbers = torch.arange(count, device=layer.device)

    def outputs_of(inputs: torch.Tensor, experts: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        if not len(inputs):
            return torch.zeros_like(inputs)
        ascending, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(ascending, numbers, right=True, out_int32=True)
        projected = grouped_mm(inputs[order // experts.shape[1]], decoded.up.mT, offs=ends)
        if decoded.up_bias is not None:
            projected += decoded.up_bias[ascending]
        outputs = grouped_mm(layer.activate(projected).contiguous(), decoded.down.mT, offs=ends)
        if decoded.down_bias is not None:
            outputs += decoded.down_bias[ascending]
        by_token = outputs[order.argsort()].unflatten(0, experts.shape)
        return by_token.mul_(gates[..., None]).sum(1)

    return inputs.map(outputs_of, routing.experts, routing.gates)


@cache
def _kernel_works(device: torch.device) -> bool:
    """Check it against plain products, with an expert that has no tokens between two that have some."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(21, 64, generator=generator).to(device, torch.bfloat16)
    matrices = torch.randn(3, 32, 64, generator=generator).to(device, torch.bfloat16).mT
    expected = torch.cat([inputs[:5] @ matrices[0], inputs[5:] @ matrices[2]])
    try:
        found = grouped_mm(inputs, matrices, offs=torch.tensor([5, 5, 21], dtype=torch.int32, device=device))
        works = torch.allclose(found, expected, rtol=0.02, atol=0.1)
    except RuntimeError:
        works = False
    if not works:
        note("Running one expert at a time, which is slower, because torch's grouped product fails on this GPU.")
    return works
