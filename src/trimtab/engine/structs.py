"""Turns a model's parts into the core's structures."""

import math
from typing import Any

import numpy as np

from trimtab.engine.core import ffi, lib
from trimtab.engine.gguf_model import GgufModel
from trimtab.engine.lossy_config import KVType
from trimtab.engine.packing import Packer, padded
from trimtab.engine.parts import Linear, MlpTensors
from trimtab.formats.gguf.header import Tensor


class CoreModel:
    """Owns the core's `Model`, which is `struct`. Until it is loaded that has only sizes, for counting bytes."""

    def __init__(self, model: GgufModel, kv_cache: KVType = "f16") -> None:
        self._model = model
        hparams = model.hparams
        self._packer: Packer | None = None
        numbers = [name for name, field in ffi.typeof("Model").fields if field.type.kind == "primitive"]
        self.struct = ffi.new("Model *", {name: getattr(hparams, name) for name in numbers})
        self.struct.cache_type = lib.I8 if kv_cache == "int8" else lib.F16
        self.struct.activation = getattr(lib, hparams.traits.activation)
        self.struct.ropes = [(len(rope.frequencies), rope.gain) for rope in hparams.ropes]
        self._fill_layers(1)

    def load(self, packer: Packer, context: int, tasks: int) -> None:
        """Place the weights in the packer, with each matrix in a multiple of `tasks` panels."""
        struct = self.struct
        model = self._model
        self._packer = packer
        frequencies = [rope.frequencies for rope in model.hparams.ropes]
        divisors = model.rope_divisors(context)
        if divisors:
            with np.errstate(all="ignore"):
                frequencies[0] = frequencies[0] / packer.floats(divisors)
        for rope, values in zip(struct.ropes, frequencies, strict=False):
            rope.frequencies = packer.array("double", values)
        struct.final_norm = self._convert(model.final_norm, tasks)
        self._fill_layers(tasks)
        struct.head = packer.matrix(model.head, tasks)
        struct.embedding = struct.head if model.embedding is model.head else packer.matrix(model.embedding, 1)

    def _fill_layers(self, tasks: int) -> None:
        self.struct.layers = self._layers = ffi.new(
            "Layer[]", [self._convert(layer, tasks) for layer in self._model.layers]
        )
        if self._model.per_layer:
            self.struct.per_layer = self._convert(self._model.per_layer, tasks)

    def _convert(self, part: Any, tasks: int) -> Any:
        """Return the initializer for a part, or for one of its fields."""
        packer = self._packer
        match part:
            case Tensor():  # a convolution is stored by channel, and is run by tap
                return packer.array("float", packer.floats(part).reshape(part.shape).T.ravel()) if packer else ffi.NULL
            case MlpTensors(experts=experts):
                each = tasks // math.gcd(tasks, part.active)
                listed = (
                    packer.array("Expert", [self._convert(expert, each) for expert in experts]) if packer else ffi.NULL
                )
                return self._fields(part._replace(experts=[]), tasks) | {"experts": listed, "count": len(experts)}
            case (Linear(), *_):
                return (
                    packer.matrix(part, tasks) if packer else {"outputs": sum(padded(x.weight.shape[0]) for x in part)}
                )
            case tuple():
                return self._fields(part, tasks)
        return part

    def _fields(self, part: Any, tasks: int) -> dict[str, Any]:
        """Leave out whatever is absent or zero, as the core's structures start from zeros."""
        return {name: self._convert(value, tasks) for name, value in part._asdict().items() if value}
