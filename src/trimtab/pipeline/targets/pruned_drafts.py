"""Prunes the multi-token prediction head of a checkpoint to match its model."""

from trimtab.formats.safetensors.reader import Checkpoint
from trimtab.formats.safetensors.stored import Stored
from trimtab.prune.plan import Plan
from trimtab.prune.removal import KeptLayer, pad, prune_layer
from trimtab.prune.scores import select_draft


def pruned_drafts(checkpoint: Checkpoint, plan: Plan, groups: int) -> tuple[dict[str, Stored], list[KeptLayer]]:
    """Return the tensors of the head's blocks, and what was kept of those that are numbered as layers."""
    tensors: dict[str, Stored] = {}
    numbered = []
    for prefix in checkpoint.drafts if plan.keeps_mtp else ():
        start, _, number = prefix.rpartition(".")
        layer = checkpoint.block(prefix)
        kept = select_draft(int(number), layer, plan, groups)
        if start == checkpoint.layer_prefix:
            prefix = f"{start}.{kept.layer - len(plan.removed_layers)}"
            numbered.append(kept)
        tensors |= pad(prune_layer(layer, kept), plan.padding_experts, groups).tensors(prefix)
    return tensors, sorted(numbered, key=lambda kept: kept.layer)
