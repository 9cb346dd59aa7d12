"""Writes a GGUF whose matrices are rounded on calibration rows: the embedding and the head, then layer by layer."""

from collections.abc import Mapping
from functools import partial

import torch

from trimtab.checkpoint.gguf_metadata import embedding_scale
from trimtab.data.splits import Calibration
from trimtab.errors import InputError
from trimtab.gguf.presets import is_matrix
from trimtab.gguf.types import EMBEDDING
from trimtab.layerwise.chunked import ChunkedTensor
from trimtab.layerwise.journal import Journal
from trimtab.layerwise.mending import Mender, advance
from trimtab.layerwise.model import LayerwiseModel, Pass
from trimtab.layerwise.token_weights import calibration_pass
from trimtab.machine import return_freed_memory
from trimtab.quantize.blocks import FLOATS
from trimtab.quantize.export import Export
from trimtab.quantize.formats import FORMATS, check_half_range
from trimtab.quantize.gptq import quantize
from trimtab.quantize.packing import pack
from trimtab.quantize.sensitivity import Sensitivity
from trimtab.quantize.sequential import RIDGE, LayerRounder, Store, TokenWeights
from trimtab.quantize.writer import GgufWriter


def write_calibrated(
    export: Export,
    writer: GgufWriter,
    layerwise: LayerwiseModel,
    calibration: Calibration,
    sensitivity: Sensitivity,
    journal: Journal,
) -> None:
    """Write every tensor. A run that was stopped goes on after its last finished layer."""
    (forward, weights), store = calibration_pass(layerwise, calibration), partial(_store, export, writer)
    export.write_outer_vectors(writer, layerwise.device)
    loop = journal.loop("rounding", range(len(export.checkpoint.layers)), "Rounding")
    original = loop.carried("original", weights) or forward.embed()
    quantized = loop.carried("quantized", weights) or _round_outer(export, forward, sensitivity.outer_hessians, store)
    for index in loop:
        goal, energies = (
            advance(forward, original, index, range(index, index + 1)),
            sensitivity.gradient_energies(index),
        )
        mender = Mender(
            forward, index, export.checkpoint.layer(index).widened(), export.checkpoint.layers[index], RIDGE
        )
        rounder = LayerRounder(mender, index, store)
        halfway = rounder.round_attention(
            goal, quantized, TokenWeights.of(weights, energies[0], goal.before, goal.rest)
        )
        own = TokenWeights.of(weights, energies[1], goal.rest, goal.after)
        halfway, pooled = mender.undo_mlp_drift(goal.mlp_inputs, halfway, own.reading)
        original, target = goal.after, mender.mlp_target(goal, halfway)
        del goal
        outputs = rounder.round_mlp(halfway, target, own, pooled)
        quantized = forward.join(mender.running, quantized, halfway.rest, outputs)
        for piece in export.pieces(index, mender.layer):
            if not is_matrix(piece.name, piece.shape):
                writer.put_plain(piece.name, export.converter.values(piece, layerwise.device))
        loop.finish(original=original, quantized=quantized)
        del rounder, mender, halfway, target, outputs
        return_freed_memory()


def _round_outer(export: Export, forward: Pass, hessians: Mapping[str, torch.Tensor], store: Store) -> ChunkedTensor:
    """Round the embedding and the head, and return the states that the rounded embedding gives."""
    states, device = forward.embed(), forward.layerwise.device
    ids = [
        torch.tensor([one for row in chunk.rows for one in row.ids], device=device).long() for chunk in forward.chunks
    ]
    for name, hessian in hessians.items():
        for first, slab in export.outer_weight(name).slabs(device):
            error = store(name, slab[None], hessian[None], first)[0] - slab
            for chunk, own in enumerate(ids if name == EMBEDDING else ()):
                [tokens] = torch.where((own >= first) & (own < first + len(slab)))
                states.add_rows(chunk, tokens, error[own[tokens] - first], embedding_scale(export.checkpoint))
    return states


def _store(
    export: Export, writer: GgufWriter, name: str, matrices: torch.Tensor, hessians: torch.Tensor, first_row: int
) -> torch.Tensor:
    check_half_range(name, matrices)
    if not hessians.sum().isfinite():
        raise InputError(f"{export.checkpoint.source.name} gives states that are not finite; restore it.")
    if (type := writer.types[name]) in FLOATS:
        rounded = matrices.to(FLOATS[type]).contiguous()
        data = rounded.view(torch.uint8)
    else:
        quantized = quantize(matrices, FORMATS[type], hessians)
        rounded, data = quantized.decode(), pack(quantized, type)
    if not rounded.float().sum().isfinite():
        raise InputError(f"Rounding {name} gave values that are not finite; calibrate on more text, or without --data.")
    writer.put(name, export.converter.arranged(name, data.flatten(0, 1)), first_row)
    return rounded.float()
