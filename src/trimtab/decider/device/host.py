"""Runs row-prefill graphs on the LiteRT runtime, which checks neither the shapes nor the types that it is given."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.environment import Environment
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.options import Options

from trimtab.decider.head import States
from trimtab.errors import InputError, TooLong, reason

# With a cache, a file's graphs share their weights in memory too. One that has no file needs Linux's memfd.
WEIGHT_CACHE = ":memory" if sys.platform == "linux" else ""


class Accelerator(NamedTuple):
    name: str = "cpu"
    precision: str = "fp32"
    threads: int = 1


@dataclass
class CompiledFile:
    """A .tflite file, all of whose graphs the runtime compiles together."""

    path: Path
    accelerator: Accelerator

    @cached_property
    def compiled(self) -> Any:
        """Compile the file. On a GPU there is no fallback, so a graph that it does not take whole is refused."""
        options = Options(HardwareAccelerator[self.accelerator.name.upper()])
        on_gpu = self.accelerator.name == "gpu"
        if on_gpu:
            options.gpu_options.enforce_f32 = self.accelerator.precision == "fp32"
        else:
            options.cpu_options.num_threads = self.accelerator.threads
            options.cpu_options.xnnpack_weight_cache_path = WEIGHT_CACHE
        with _caught_log() as log:
            try:
                return CompiledModel.from_file(str(self.path), options=options, environment=_environment())
            except RuntimeError as error:
                log.seek(0)
                said = next((line for line in log if line.startswith("ERROR")), "").strip()[:200] or reason(error)
                cure = "check the GPU's driver, or use --accelerator cpu" if on_gpu else "export it again"
                raise InputError(f"LiteRT cannot compile {self.path} ({said}); {cure}.") from None


@dataclass
class CompiledGraph:
    file: CompiledFile
    signature: str
    length: int
    hidden: int
    vocabulary: int

    def write(self, ids: Sequence[int], pad_id: int) -> None:
        if not 0 < len(ids) <= self.length or not all(0 <= token < self.vocabulary for token in (*ids, pad_id)):
            raise InputError(f"A row's length or token ids do not fit {self.file.path}; use rows that were cut for it.")
        _, inputs, _ = self._compiled
        inputs["ids"].write(np.array([[*ids, *[pad_id] * (self.length - len(ids))]], np.int32))
        inputs["valid"].write((np.arange(self.length)[None] < len(ids)).astype(np.float32))

    def run(self) -> None:
        model, inputs, outputs = self._compiled
        try:
            model.run_by_name(self.signature, inputs, outputs)
        except RuntimeError as error:
            raise InputError(f"LiteRT cannot run {self.file.path} ({reason(error)}); export it again.") from None

    def read(self) -> States:
        flat = self._compiled[2]["hidden"].read(self.length * self.hidden, np.float32)
        return np.asarray(flat, np.float32).reshape(self.length, self.hidden)

    def states(self, ids: Sequence[int], pad_id: int) -> States:
        self.write(ids, pad_id)
        self.run()
        return self.read()[: len(ids)]

    @cached_property
    def _compiled(self) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        model = self.file.compiled
        with _caught_log():
            inputs = {name: model.create_input_buffer_by_name(self.signature, name) for name in ("ids", "valid")}
            inputs["ids"].write(np.zeros((1, self.length), np.int32))  # the first write logs too
            return model, inputs, {"hidden": model.create_output_buffer_by_name(self.signature, "hidden")}


class Host:
    """A decider's backbone. Each row takes the shortest graph that fits it."""

    def __init__(self, files: Sequence[Path], pad_id: int, accelerator: Accelerator) -> None:
        found = [graph for path in files for graph in _graphs(CompiledFile(path, accelerator))]
        self.graphs = {graph.length: graph for graph in sorted(found, key=lambda graph: graph.length)}
        self.pad_id = pad_id
        if len(self.graphs) < len(found) or len({graph.hidden for graph in found}) != 1:
            raise InputError(
                f"{files[0].parent} needs one graph for each length, all of one width, that take `ids` int32 [1,L] and "
                "`valid` float32 [1,L] and give `hidden` float32 [1,L,d]; export it again, or remove the others."
            )
        self.context = max(self.graphs)
        self.hidden = found[0].hidden
        self.vocabulary = min(graph.vocabulary for graph in found)

    def shortest(self, tokens: int) -> CompiledGraph:
        if tokens > self.context:
            raise TooLong(f"A row has {tokens:,} tokens, and the longest graph takes {self.context:,}; shorten it.")
        return next(graph for length, graph in self.graphs.items() if tokens <= length)

    def states(self, rows: Sequence[Sequence[int]], shared: int = 0) -> Iterator[States]:
        """Yield each row's states. The graphs keep no KV cache, so a shared prefix is run again."""
        return (self.shortest(len(row)).states(row, self.pad_id) for row in rows)


def _graphs(file: CompiledFile) -> list[CompiledGraph]:
    """Return the signatures of the right form, without compiling anything."""
    try:
        model = schema.Model.GetRootAs(np.memmap(file.path, mode="r").data)
        found = []
        for signature in map(model.SignatureDefs, range(model.SignatureDefsLength())):
            graph = model.Subgraphs(signature.SubgraphIndex())
            ends = [*map(signature.Inputs, range(signature.InputsLength()))]
            ends += map(signature.Outputs, range(signature.OutputsLength()))
            tensors = {end.Name().decode(): graph.Tensors(end.TensorIndex()) for end in ends}
            forms = {
                name: (tensor.Type(), *map(tensor.Shape, range(tensor.ShapeLength())))
                for name, tensor in tensors.items()
            }
            if len(forms.get("hidden", ())) == 4:
                length, hidden = forms["hidden"][2:]
                i32 = schema.TensorType.INT32
                f32 = schema.TensorType.FLOAT32
                expected = {"ids": (i32, 1, length), "valid": (f32, 1, length), "hidden": (f32, 1, length, hidden)}
                if forms == expected:
                    name = signature.SignatureKey().decode()
                    found.append(CompiledGraph(file, name, length, hidden, _vocabulary(model, graph)))
        return found
    except Exception as error:  # flatbuffers checks nothing, so it fails in any way
        raise InputError(f"{file.path} is not a LiteRT file ({reason(error)}); download or export it again.") from None


def _vocabulary(model: Any, graph: Any) -> int:
    """Return the embedding's rows, if it can be found. On a GPU, an id beyond them raises nothing."""
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        if model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode() == schema.BuiltinOperator.EMBEDDING_LOOKUP:
            return graph.Tensors(operator.Inputs(1)).Shape(0)
    return 2**31


@cache
def _environment() -> Environment:
    return Environment.create()


@contextmanager
def _caught_log() -> Iterator[Any]:
    """Capture stderr, where the runtime writes a screenful about accelerators that were not asked for."""
    sys.stderr.flush()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(saved, 2)
            os.close(saved)
