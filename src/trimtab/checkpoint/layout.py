"""One layer's tensors, between their names on disk and the names of transformers' modules.

In memory, experts are always fused: `gate_up_proj` is [experts, 2 x width, hidden] and `down_proj` is
[experts, hidden, width]. A layer goes back to disk in the layout that it came in.
"""

from collections.abc import Collection

import torch

from trimtab.checkpoint.families import Family

Tensors = dict[str, torch.Tensor]


def from_disk(stored: Tensors, family: Family) -> Tensors:
    tensors = {family.renames.get(name, name): tensor for name, tensor in stored.items()}
    gate_ups, downs = [], []
    while all(name in tensors for name in _expert_names(family, len(downs))):
        gate, up, down = map(tensors.pop, _expert_names(family, len(downs)))
        gate_ups.append(torch.cat([gate, up]))
        downs.append(down)
    if downs:
        tensors[f"{family.experts}.gate_up_proj"] = torch.stack(gate_ups)
        tensors[f"{family.experts}.down_proj"] = torch.stack(downs)
    return tensors


def to_disk(tensors: Tensors, family: Family, source_names: Collection[str]) -> Tensors:
    renames = {name: old for old, name in family.renames.items() if old in source_names}
    stored = {renames.get(name, name): tensor for name, tensor in tensors.items()}
    if _expert_names(family, 0)[0] in source_names:
        gate_ups, downs = stored.pop(f"{family.experts}.gate_up_proj"), stored.pop(f"{family.experts}.down_proj")
        for expert, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
            parts = (part.clone() for part in (*gate_up.chunk(2), down))
            stored.update(zip(_expert_names(family, expert), parts, strict=True))
    return stored


def _expert_names(family: Family, expert: int) -> list[str]:
    return [f"{family.experts}.{expert}.{part}.weight" for part in ("gate_proj", "up_proj", "down_proj")]
