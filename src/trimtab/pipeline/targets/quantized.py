"""What all quantized formats plan alike."""

import math
from collections.abc import Mapping, Sequence

from trimtab.formats.gguf.convert.tensor_map import TensorMap
from trimtab.formats.gguf.names import TABLES, split_name
from trimtab.pipeline.inputs import Inputs
from trimtab.pipeline.job import Recipe
from trimtab.pipeline.sizes import SizedTensor
from trimtab.prune.plan import Choices, Plan
from trimtab.prune.space import ROUND_WIDTH, SearchSpace, fuses_router

MOST_CHOICES = {"layers": 6, "experts": 25, "neurons": 8}
MOST_ROUND_WIDTHS = 16  # multiples of 256, besides those


def few_choices(allowed: Choices) -> Choices:
    """Return few enough choices to weigh them all."""
    choices: Choices = {axis: _thinned(counts, MOST_CHOICES[axis]) for axis, counts in allowed.items()}
    round_widths = [width for width in allowed["neurons"] if not width % ROUND_WIDTH]
    choices["neurons"] = sorted({*choices["neurons"], *_thinned(round_widths, MOST_ROUND_WIDTHS)})
    choices["experts"] = sorted({*choices["experts"], *filter(fuses_router, allowed["experts"])})
    return choices


def sized_tensors(tensors: TensorMap, space: SearchSpace) -> list[SizedTensor]:
    narrowed_endings = ["_exps"] if space.has_experts else [""]
    if space.has_experts and tensors.checkpoint.meta_layer(space.narrowable[0]).shared:
        narrowed_endings.append("_shexp")
    return [_sized(name, shape, narrowed_endings) for name, shape in tensors.shapes.items()]


def renumbered(by_name: Mapping[str, float], plan: Plan) -> dict[str, float]:
    """Return the original's sensitivities under the names that the pruned model gives its tensors."""
    places = {index: place for place, index in enumerate(plan.kept_layers)}
    renumbered = {}
    for name, sensitivity in by_name.items():
        layer = split_name(name).layer
        if layer is None:
            renumbered[name] = sensitivity
        elif layer in places:
            renumbered[name.replace(f"blk.{layer}.", f"blk.{places[layer]}.")] = sensitivity
    return renumbered


def description(recipe: Recipe, inputs: Inputs) -> str:
    tokens = f"{inputs.calibration_tokens:,} tokens"
    if inputs.written_tokens:
        tokens += f", and on {inputs.written_tokens:,} that the original wrote"
    if inputs.job.pruning:
        return f"{recipe.plan.describe()} It was calibrated on {tokens}."
    return f"Its types are {inputs.job.goal.preset or 'mixed'}, and it was calibrated on {tokens}."


def _sized(name: str, shape: tuple[int, ...], narrowed_endings: Sequence[str]) -> SizedTensor:
    layer, role, kind = split_name(name)
    is_by_expert = role.endswith("_exps") or role == "exp_probs_b" or (role == "ffn_gate_inp" and kind != "scale")
    neuron_axis = None
    for ending in narrowed_endings:
        if role in (f"ffn_gate{ending}", f"ffn_up{ending}"):
            neuron_axis = -2 if kind == "weight" else -1
        elif role == f"ffn_down{ending}" and kind == "weight":
            neuron_axis = -1
    return SizedTensor(name, shape, layer, 0 if is_by_expert else None, neuron_axis, is_table=name in TABLES)


def _thinned(counts: Sequence[int], most: int) -> list[int]:
    """Return up to `most` of some ascending counts: both ends, and more of the mild ones than of the deep ones."""
    if len(counts) <= most:
        return list(counts)
    from_the_top = (math.ceil((len(counts) - 1) * (step / (most - 1)) ** 2) for step in range(most))
    return sorted({counts[-1 - steps] for steps in from_the_top})
