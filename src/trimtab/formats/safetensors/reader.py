"""A checkpoint, read a layer at a time. Opening one needs only its config; the weights are fetched when first used."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

import torch

from trimtab.errors import InputError, reason
from trimtab.formats.safetensors.computed import Computed
from trimtab.formats.safetensors.layer import ONE_EXPERT, Layer
from trimtab.formats.safetensors.mlp import Mlp
from trimtab.formats.safetensors.quantization import read_quantization
from trimtab.formats.safetensors.skeleton import (
    TransformersNames,
    build_skeleton,
    decoder_of,
    global_rope,
    has_empty_tower,
    layers_of,
    path_of,
)
from trimtab.formats.safetensors.stored import Stored
from trimtab.formats.safetensors.weight import CPU, PLAIN, Weight, group
from trimtab.models.families import family_of
from trimtab.models.source import Source
from trimtab.system.zero_tail import check_tail

NUMBERED = re.compile(r"(.*?\.\d+)\.(.+)")
DRAFT = re.compile(r"(^|\.)mtp[._]")
VISION = re.compile(r"(^|\.)(visual|vision_(tower|model|embedder)|embed_vision|multi_modal_projector|connector)\.")
DRAFT_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
RESTORE = "restore the model or download it again."


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.family = family_of(source)
        self.quantization = read_quantization(source)
        try:
            self.skeleton = build_skeleton(source.config)
        except Exception as error:  # transformers refuses a bad config in many ways
            raise InputError(f"transformers refuses {source.name}'s config ({reason(error)}); restore it.") from None
        self.config = self.skeleton.config.get_text_config()
        self.layers = layers_of(self.skeleton)
        self.active_experts: int = getattr(self.config, "top_k_experts", getattr(self.config, "num_experts_per_tok", 1))
        if getattr(self.config, "moe_latent_size", None) or (self.family.gates_inputs and self.active_experts > 1):
            what = "several gated inputs for a token" if self.family.gates_inputs else "experts in a latent space"
            raise InputError(f"{source.name} has {what}, which is not supported; use llama.cpp's converter.")
        self._layers_path = path_of(self.skeleton, self.layers)
        self.parameters: int = self.skeleton.num_parameters()
        self._inner_names: dict[str, str] = {}
        self._parsed: dict[str, Layer] = {}

    @property
    def context(self) -> int:
        """The most tokens that the model takes. YaRN is often added to a config with no change to its length."""
        stretched = 0
        rope = global_rope(self.config)
        if rope.get("rope_type") == "yarn":
            stretched = int((rope.get("factor") or 1) * rope["original_max_position_embeddings"])
        return max(self.config.max_position_embeddings, stretched)

    def has_experts(self, index: int) -> bool:
        return hasattr(self.layers[index].get_submodule(self.family.mlp), "experts")

    def meta_layer(self, index: int, *, buffers: bool = False) -> Layer:
        """Return a layer's parameters as the config implies them, with shapes and no bytes."""
        tensors = self.layers[index].state_dict() if buffers else dict(self.layers[index].named_parameters())
        empty = {name: Stored(tensor.dtype, tuple(tensor.shape), ()) for name, tensor in tensors.items()}
        return Layer.of(self.family, {weight.name: weight for weight in group(empty, self.quantization)})

    def layer(self, index: int) -> Layer:
        return self.block(f"{self.layer_prefix}.{index}")

    def block(self, prefix: str) -> Layer:
        """Return the layer, or the part of a draft head, whose names on disk start with `prefix`."""
        if prefix not in self._parsed:
            weights = group(self._blocks.get(prefix, {}), self.quantization)
            try:
                self._parsed[prefix] = Layer.of(
                    self.family, {self._name_inside(weight.name): weight for weight in weights}
                )
            except KeyError as error:
                raise InputError(f"{self.source.name}: {prefix} lacks {error.args[0]}; {RESTORE}") from None
        return self._parsed[prefix]

    def outer_weight(self, name: str) -> Weight:
        """Return a parameter outside the layers, by transformers' name. A tied one may be stored under its twin's."""
        wanted = self.skeleton.get_parameter(name)
        twins = [twin for twin, other in self.skeleton.named_parameters(remove_duplicate=False) if other is wanted]
        stored = [self._outer_weights[twin] for twin in (name, *twins) if twin in self._outer_weights]
        self._expect(name, stored[0].shape if stored else None, tuple(wanted.shape))
        return stored[0]

    def stored_name(self, name: str) -> str:
        """Return the name on disk of a parameter outside the layers, or transformers' own if it is not stored."""
        return self._outer_weights[name].name if name in self._outer_weights else name

    @cached_property
    def stored_inner_names(self) -> dict[str, str]:
        """The names on disk of the parameters inside any layer, besides the routed experts', by transformers' names."""
        layers = map(self.layer, range(len(self.layers)))
        return {name: weight.name for layer in layers for name, weight in layer.weights.items()}

    @cached_property
    def first_expert(self) -> Mlp:
        return self.layer(next(filter(self.has_experts, range(len(self.layers))))).experts[0]

    def weight_ending(self, ending: str) -> Weight | None:
        """Return the weight of the module whose name on disk ends so."""
        stored = {name: Stored.at(header) for name, header in self.source.headers.items() if f"{ending}." in name}
        return next(
            (weight for weight in group(stored, self.quantization) if weight.name.endswith(f"{ending}.weight")), None
        )

    @property
    def vision_weights(self) -> list[Weight]:
        """The vision tower's and its projector's, under their names on disk."""
        return [weight for weight in group(self.outer, self.quantization) if VISION.search(weight.name)]

    @property
    def has_draft_head(self) -> bool:
        return bool(self.drafts) or any(map(DRAFT.search, self.outer))

    @cached_property
    def has_own_head(self) -> bool:
        """Say whether the head differs from the embedding. After a merge it can, though the config says tied."""
        head = self.skeleton.get_output_embeddings()
        if head.weight is not self.skeleton.get_input_embeddings().weight:
            return True
        name = f"{path_of(self.skeleton, head)}.weight"
        if not self.source.may_hold(name):
            return False
        tables = self.outer_weight(name), self.embedding
        pairs = zip(*(table.slabs(CPU) for table in tables), strict=True) if tables[0] is not tables[1] else ()
        return not all(torch.equal(first, other) for (_, first), (_, other) in pairs)

    @cached_property
    def dtype(self) -> torch.dtype:
        """Return the unquantized weights' type. Whatever uses weights asks for it, so all are checked here."""
        self.check()
        return self.embedding.codes.dtype

    @property
    def embedding(self) -> Weight:
        weight = self.outer_weight(f"{path_of(self.skeleton, self.skeleton.get_input_embeddings())}.weight")
        if weight.codes.dtype not in PLAIN:
            raise InputError(f"{self.source.name}'s embedding is quantized; use another release.")
        return weight

    @property
    def token_parameters(self) -> dict[str, torch.Tensor]:
        """Return the empty parameters with a row for each token, by name: the embeddings, the head and its bias."""
        per_layer = getattr(decoder_of(self.skeleton), "embed_tokens_per_layer", None)
        modules = filter(None, (self.skeleton.get_input_embeddings(), self.skeleton.get_output_embeddings(), per_layer))
        return {
            name: parameter
            for module in modules
            for name, parameter in module.named_parameters(path_of(self.skeleton, module))
        }

    @property
    def token_tables(self) -> list[Weight]:
        """Return those of them that are stored."""
        return [self._outer_weights[name] for name in self.token_parameters if name in self._outer_weights]

    @cached_property
    def layer_prefix(self) -> str:
        """Return what stands before a layer's number on disk."""
        for name in self.source.headers:
            if ".0." in name and self._transformers_name(name).startswith(f"{self._layers_path}.0."):
                return name.partition(".0.")[0]
        raise InputError(f"{self.source.name} holds none of the layers that its config.json implies; {RESTORE}")

    @cached_property
    def drafts(self) -> list[str]:
        """Return the prefixes of the multi-token prediction blocks: `mtp`, or numbers past the last layer."""
        own = {f"{self.layer_prefix}.{index}" for index in range(len(self.layers))}
        return [prefix for prefix in self._blocks if prefix not in own]

    @cached_property
    def outer(self) -> dict[str, Stored]:
        """Return the tensors in no block: embedding, head, vision tower, and a draft head's unnumbered parts."""
        return {name: Stored.at(header) for name, header in self.source.headers.items() if not self._split(name)}

    def check(self) -> None:
        """Refuse a checkpoint whose tensors are not those that its config implies."""
        for index, module in enumerate(self.layers):
            layer = self.layer(index)
            wanted = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
            found = dict.fromkeys(wanted) | dict(layer.shapes())
            for name, shape in (*layer.shapes(), *found.items()):
                self._expect(f"{self._layers_path}.{index}.{name}", shape, wanted.get(name, shape))
            for weight in layer.all_weights:
                self._expect_readable(weight)
        for name, _ in self.skeleton.named_parameters():
            is_absent = has_empty_tower(self.skeleton) and VISION.search(name)
            if not (name.startswith(f"{self._layers_path}.") or is_absent):
                self.outer_weight(name)
        declared = any(getattr(self.config, key, None) for key in DRAFT_COUNT_KEYS)
        if not declared and f"{self.layer_prefix}.{len(self.layers)}" in self._blocks:
            raise InputError(f"{self.source.name} holds more layers than its config.json says; restore the config.")

    def check_last_norms(self) -> None:
        """Refuse a file that ends in a norm of zeros, unless the family's are offsets. The gate fails one by itself."""
        if self.family.gguf and not self.family.gguf.norm_offset:
            for file in {header.file for header in self.source.headers.values() if not isinstance(header, Computed)}:
                check_tail(file, {name: header for name, header in self.source.headers.items() if header.file == file})

    def _expect(self, name: str, found: tuple[int, ...] | None, wanted: tuple[int, ...] | None) -> None:
        if found != wanted:
            actual = "missing" if found is None else list(found)
            implied = list(wanted or ())
            raise InputError(f"{self.source.name}: {name} is {actual}, but config.json implies {implied}; {RESTORE}")

    def _expect_readable(self, weight: Weight) -> None:
        if weight.quantized:
            weight.step(0), weight.step(1)  # these refuse scales that do not fit
        elif weight.codes.dtype not in PLAIN and weight.name.endswith((".weight", "_proj")):
            raise InputError(f"{self.source.name}: {weight.name} is {weight.codes.dtype} and has no scale; {RESTORE}")
        if weight.name.endswith(("g_idx", "pre_quant_scale")):
            raise InputError(f"{self.source.name} reorders or rescales inputs ({weight.name}); use another release.")

    @cached_property
    def _transformers_name(self) -> TransformersNames:
        return TransformersNames(self.skeleton)

    @cached_property
    def _outer_weights(self) -> dict[str, Weight]:
        return {self._transformers_name(weight.name): weight for weight in group(self.outer, self.quantization)}

    @cached_property
    def _blocks(self) -> Mapping[str, Mapping[str, Stored]]:
        blocks: dict[str, dict[str, Stored]] = defaultdict(dict)
        for name, header in self.source.headers.items():
            split = self._split(name)
            if split:
                blocks[split[1]][split[2]] = Stored.at(header)
        return blocks

    def _split(self, name: str) -> re.Match[str] | None:
        return NUMBERED.match(name) if name.startswith(f"{self.layer_prefix}.") or DRAFT.search(name) else None

    def _name_inside(self, stored: str) -> str:
        """Return transformers' name for a tensor inside a layer. Layers share them, and single experts have none."""
        if stored not in self._inner_names and not ONE_EXPERT.search(stored):
            whole = self._transformers_name(f"{self.layer_prefix}.0.{stored}")
            self._inner_names[stored] = whole.removeprefix(f"{self._layers_path}.0.")
        return self._inner_names.get(stored, stored)
