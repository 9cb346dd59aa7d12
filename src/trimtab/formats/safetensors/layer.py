"""One decoder layer's stored weights. It goes back to disk in the layout that it came in."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch

from trimtab.formats.safetensors.mlp import Mlp
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.weight import Weight
from trimtab.models.families import Family

NUMBER = "{expert}"  # stands for an expert's number in its weights' stems. Fused experts' stems have none
ONE_EXPERT = re.compile(r"(?<=\bexperts\.)\d+(?=\.)")
FUSED = re.compile(r"\bexperts\.(gate_up_proj|up_proj|down_proj)(_bias)?$")
SYNONYMS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Of attention, or whatever stands in its place: the matrices that read the layer's first norm, and the one that writes.
READER = re.compile(r"\w+\.((q|k|v|qkv|q_a)_proj|kv_a_proj_with_mqa|c_attn|in_proj\w*)(?=\.weight$)")
WRITER = re.compile(r"\w+\.(o|out)_proj")


@dataclass(frozen=True)
class Layer:
    family: Family
    weights: Mapping[str, Weight]  # all but the routed experts', by transformers' names inside the layer
    experts: Sequence[Mlp]

    @classmethod
    def of(cls, family: Family, stored: Mapping[str, Weight]) -> Self:
        """Sort all of a layer's weights into experts and the rest. Raise KeyError where an expert is incomplete."""
        weights = {}
        experts = defaultdict[int, dict[str, Weight]](dict)
        for name, weight in stored.items():
            number = ONE_EXPERT.search(name)
            if number:
                module, _, kind = name[number.end() + 1 :].partition(".")
                unnumbered = replace(weight, stem=ONE_EXPERT.sub(NUMBER, weight.stem))
                experts[int(number[0])][f"{SYNONYMS.get(module, module)}.{kind}"] = unnumbered
            elif fused := FUSED.search(name):
                for index, member in enumerate(_unstack(weight)):
                    oriented = _oriented(member, family)
                    if family.stores_either_way:
                        [hidden] = stored[f"{family.attention_norm}.weight"].shape
                        oriented = replace(member, transposed=member.shape[fused[1] != "down_proj"] != hidden)
                    experts[index][f"{fused[1]}.{'bias' if fused[2] else 'weight'}"] = oriented
            else:
                weights[name] = _oriented(weight, family) if re.search(r"\.c_\w+\.weight$", name) else weight
        is_fused = any("gate_up_proj.weight" in expert for expert in experts.values())
        is_gated = family.mlp_in != ("up_proj",)
        ups = ("gate_up_proj",) if is_fused else Family.mlp_in if is_gated else family.mlp_in
        mlps = [Mlp.of(experts[index], ups, "down_proj", family.interleaved) for index in range(len(experts))]
        return cls(family, weights, mlps)

    @property
    def mlps(self) -> Sequence[Mlp]:
        """Return the routed experts. A dense MLP counts as a single expert, and a layer may have no MLP at all."""
        return self.experts or self._mlp_at(self.family.mlp)

    @property
    def width(self) -> int:
        """Return the neurons of the MLP or of one routed expert, or 0 where there is neither."""
        return self.mlps[0].width if self.mlps else 0

    @property
    def shared(self) -> Sequence[Mlp]:
        """Return the shared expert, if there is one whose width must follow the routed experts'."""
        return self._mlp_at(self.family.in_mlp(self.family.shared))

    @property
    def readers(self) -> list[str]:
        """Return the paths of the matrices that read the output of the layer's first norm, if that norms the stream."""
        if self.family.streams_key:
            return []
        return [match[0] for match in map(READER.match, self.weights) if match]

    @property
    def router(self) -> Weight:
        return self.weights[self.family.in_mlp(f"{self.family.router}.weight")]

    @property
    def hash_table(self) -> Weight | None:
        """Return each token's experts, [vocabulary, k], in a layer that routes by token id."""
        return self.weights.get(self.family.in_mlp(f"{self.family.router}.tid2eid"))

    @property
    def selection_bias(self) -> Weight | None:
        return self.weights.get(self.family.in_mlp(self.family.selection_bias))

    @property
    def router_companions(self) -> list[Weight]:
        """Return whatever else in the block has one number for each expert on its last axis, such as a bias."""
        count = len(self.experts)
        block = f"{self.family.mlp or self.family.router.partition('.')[0]}."
        inside = (weight for name, weight in self.weights.items() if name.startswith(block) and "shared" not in name)
        return [weight for weight in inside if weight.shape in ((count,), (1, count))]

    @property
    def all_weights(self) -> list[Weight]:
        return [*self.weights.values(), *(weight for expert in self.experts for weight in expert.weights)]

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.all_weights)

    def on(self, device: torch.device) -> Self:
        weights = {name: weight.on(device) for name, weight in self.weights.items()}
        return replace(self, weights=weights, experts=[expert.on(device) for expert in self.experts])

    def with_weights(self, *changed: Weight) -> Self:
        by_stem = {weight.stem: weight for weight in changed}
        return replace(self, weights={name: by_stem.get(old.stem, old) for name, old in self.weights.items()})

    def with_mlps(self, mlps: Sequence[Mlp]) -> Self:
        return (
            replace(self, experts=mlps)
            if self.experts
            else self.with_weights(*(weight for mlp in mlps for weight in mlp.weights))
        )

    def widened(self) -> Self:
        """Return the layer with weights whose new values will not be rounded to the checkpoint's format."""
        wide = partial(replace, widens=True)
        experts = [replace(expert, ups=tuple(map(wide, expert.ups)), down=wide(expert.down)) for expert in self.experts]
        return replace(self, weights={name: wide(weight) for name, weight in self.weights.items()}, experts=experts)

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield each parameter's name and shape in transformers' module. Fused ones come once for each expert."""
        for name, weight in self.weights.items():
            yield name, weight.shape[::-1] if weight.transposed else weight.shape
        prefix = self.family.in_mlp("experts")
        count = len(self.experts)
        order = -1 if self.family.transposed else 1
        for expert in self.experts:
            for up in expert.ups:
                name = "gate_up_proj" if expert.gated else "up_proj"
                yield f"{prefix}.{name}", (count, *(len(expert.ups) * up.shape[0], *up.shape[1:])[::order])
            yield f"{prefix}.down_proj", (count, *expert.down.shape[::order])
            if expert.up_biases and expert.down_bias:
                yield f"{prefix}.gate_up_proj_bias", (count, *expert.up_biases[0].shape)
                yield f"{prefix}.down_proj_bias", (count, *expert.down_bias.shape)

    def tensors(self, prefix: str) -> dict[str, Stored]:
        tensors: dict[str, Stored] = {}
        fused = defaultdict(list)
        for weight in self.weights.values():
            tensors |= {f"{prefix}.{weight.stem}{ending}": part for ending, part in weight.parts.items()}
        for number, expert in enumerate(self.experts):
            for weight in expert.weights:
                for ending, part in weight.parts.items():
                    name = f"{prefix}.{weight.stem}{ending}"
                    if NUMBER in name:
                        tensors[name.replace(NUMBER, str(number))] = part
                    else:
                        fused[name].append(part)
        return tensors | {name: Stored.stack(members) for name, members in fused.items()}

    def _mlp_at(self, path: str) -> list[Mlp]:
        ups = [f"{path}.{name}" for name in self.family.mlp_in]
        down = f"{path}.{self.family.mlp_out}"
        return [Mlp.of(self.weights, ups, down)] if f"{down}.weight" in self.weights else []


def _unstack(weight: Weight) -> Iterator[Weight]:
    count = weight.codes.shape[0]
    if any(part.shape[:1] != (count,) for part in weight.parts.values()):
        raise KeyError(f"a scale for each expert of {weight.name}")
    for index in range(count):
        yield replace(weight, parts={ending: part.member(index) for ending, part in weight.parts.items()})


def _oriented(weight: Weight, family: Family) -> Weight:
    # MXFP4 blocks are [outputs, inputs / 32, 16] even where the plain matrix is transposed.
    return replace(weight, transposed=family.transposed and len(weight.codes.shape) == 2)
