"""Reads the observations of Cerebras's REAP, and checks a selection against a checkpoint that it pruned."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trimtab.errors import CheckFailed, InputError, reason
from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.pipeline.observations_file import load_observations, rankable
from trimtab.prune.observations import MOST_TOKENS, Observations, Origin, Statistics
from trimtab.prune.removal import KeptLayer
from trimtab.system.lfs import reject_lfs_pointer

ZIP = b"PK\x03\x04"  # how what torch.save writes begins
# REAP's keys, to our statistics.
KEYS = {
    "expert_frequency": "expert_frequency",
    "reap": "expert_saliency",
    "weighted_ean_sum": "expert_saliency_sum",
    "ean_mean": "expert_output_norm",
    "ean_sum": "expert_output_norm_sum",
    "weighted_expert_frequency_sum": "expert_gate_sum",
    "max_activations": "expert_max_activation",
    "routed_characteristic_activation": "expert_mean_output_norm",
}


def open_observations(path: Path, checkpoint: Checkpoint) -> Observations:
    """Read a file that `trimtab observe` or REAP wrote."""
    if not path.is_file():
        raise InputError(f"--observations {path} is not a file; name one that `trimtab observe` or REAP wrote.")
    reject_lfs_pointer(path)
    with path.open("rb") as file:
        from_reap = file.read(len(ZIP)) == ZIP
    return _load_reap(path, checkpoint) if from_reap else load_observations(path, checkpoint)


def _load_reap(path: Path, checkpoint: Checkpoint) -> Observations:
    """Read REAP's file. It names no model, so only its layers and expert counts can be checked."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a pickle can fail in any way
        found = "it holds Python objects, which are never loaded" if "Unsupported" in str(error) else reason(error)
        raise InputError(f"{path} cannot be read ({found}); use REAP's final observations file.") from None
    if not isinstance(saved, dict) or not all(isinstance(key, int) and isinstance(saved[key], dict) for key in saved):
        raise InputError(f"{path} does not map layer numbers to statistics; use REAP's observations file.")
    routed = [index for index in range(len(checkpoint.layers)) if checkpoint.has_experts(index)]
    if sorted(saved) != routed or not routed:
        raise InputError(
            f"{path} covers layers {_span(sorted(saved))}, but {checkpoint.source.name} has experts in "
            f"{_span(routed)}; name the model that was observed."
        )
    count = len(checkpoint.meta_layer(routed[0]).experts)
    layers = [
        _statistics(saved.get(index, {}), count, f"{path}, layer {index}") for index in range(len(checkpoint.layers))
    ]
    origin = Origin(
        model=checkpoint.source.public_name,
        fingerprint="",
        calibration_tokens=_token_count(saved[routed[0]].get("total_tokens"), f"{path}: total_tokens"),
        calibration_records=[],
        layers=len(layers),
    )
    return Observations(origin, layers, imported=True)


def check_reference(original: Checkpoint, reference: Checkpoint, selection: Sequence[KeptLayer]) -> None:
    """Fail unless the reference keeps the selected experts. Its router's rows tell which it kept."""
    name = reference.source.name
    if reference.family != original.family or len(reference.layers) != len(original.layers):
        raise InputError(f"--reference {name} is of another type or depth; name a pruning of {original.source.name}.")
    for kept in (kept for kept in selection if kept.experts):
        layer = reference.layer(kept.layer)
        if not layer.experts:
            raise InputError(f"--reference {name} has no experts in layer {kept.layer}; name a pruning of this model.")
        rows = original.layer(kept.layer).router.decode()
        theirs = layer.router.decode()
        coarser = min(rows.dtype, theirs.dtype, key=lambda dtype: dtype.itemsize)
        rows = rows.to(coarser)
        theirs = theirs.to(coarser)
        if not torch.equal(rows[kept.experts], theirs):
            raise CheckFailed(
                f"Layer {kept.layer} is the first that differs from {name}: {_difference(rows, theirs, kept)}; "
                "check --experts, --score and --observations."
            )


def _difference(rows: torch.Tensor, theirs: torch.Tensor, kept: KeptLayer) -> str:
    ours = set(kept.experts or ())
    found = {number for number, row in enumerate(rows) if any(torch.equal(row, other) for other in theirs)}
    if len(theirs) != len(ours):
        return f"it has {len(theirs)} experts, and this selection {len(ours)}"
    if len(found) < len(theirs):
        return "some of its router's rows are not the original's"
    if found == ours:
        return "it has the same experts in another order"
    return f"it keeps experts {sorted(found - ours)} where this selection keeps {sorted(ours - found)}"


def _statistics(saved: dict[Any, Any], count: int, origin: str) -> Statistics:
    statistics = {}
    for key in KEYS.keys() & saved.keys():
        values = saved[key]
        if not isinstance(values, torch.Tensor):
            raise InputError(f"{origin}: {key} is not a tensor; use REAP's final observations file.")
        values = rankable(values, f"{origin}: {key}")
        values = values.norm(dim=-1) if key == "routed_characteristic_activation" else values
        if values.shape != (count,):
            raise InputError(
                f"{origin}: {key} is {list(values.shape)}, but the model has {count} experts; name the unpruned one."
            )
        statistics[KEYS[key]] = values
    return statistics


def _token_count(saved: Any, origin: str) -> int:
    count = rankable(saved, origin).tolist() if isinstance(saved, torch.Tensor) else saved or 0
    count = count[0] if isinstance(count, list) and len(count) == 1 else count
    if not (isinstance(count, int | float) and 0 <= count <= MOST_TOKENS):
        raise InputError(f"{origin} is not a count; use REAP's final observations file.")
    return int(count)


def _span(indices: Sequence[int]) -> str:
    return f"{indices[0]} to {indices[-1]} ({len(indices)} in all)" if indices else "none"
