"""Builds LiteRT graphs from the format's own schema, one operator at a time, and writes them into one file.

Equal constants are stored once, whichever graphs use them. Activations are float32.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike, NDArray

ALIGNMENT = 64
INLINE_BYTES = 1024  # a larger constant lies after the flatbuffer, which cannot pass 2 GB
Array = NDArray[Any]
OPTIONS = {
    **{"ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div", "SUM": "Reducer", "REDUCE_MAX": "Reducer"},
    **{"FULLY_CONNECTED": "FullyConnected", "BATCH_MATMUL": "BatchMatMul"},
    **{"SOFTMAX": "Softmax", "CONCATENATION": "Concatenation"},
}


class Matrix(NamedTuple):
    """A matrix as the file holds it."""

    type: str  # float32, float16, int8 or int4
    values: Array  # codes of 4 bits are int8 here
    row_scales: Array | None = None
    column_scales: Array | None = None  # the format has none, so the graph applies them
    mean: Array | None = None  # of an embedding's rows, which the graph adds back


@dataclass(frozen=True)
class Node:
    graph: "GraphBuilder"
    index: int
    shape: tuple[int, ...]

    def __add__(self, other: "Operand") -> "Node":
        return self.pair("ADD", other)

    def __sub__(self, other: "Operand") -> "Node":
        return self.pair("SUB", other)

    def __mul__(self, other: "Operand") -> "Node":
        return self.pair("MUL", other)

    def __truediv__(self, other: "Operand") -> "Node":
        return self.pair("DIV", other)

    def __matmul__(self, other: "Node") -> "Node":
        return self.graph.add("BATCH_MATMUL", [self, other], (*self.shape[:-1], other.shape[-1]))

    def pair(self, operator: str, other: "Operand") -> "Node":
        other = other if isinstance(other, Node) else self.graph.constant(other)
        return self.graph.add(operator, [self, other], np.broadcast_shapes(self.shape, other.shape))

    def apply(self, operator: str, **options: Any) -> "Node":
        return self.graph.add(operator, [self], self.shape, **options)

    def reduce(self, operator: str) -> "Node":
        """Reduce over the last axis, which stays with a size of 1."""
        axis = self.graph.integers([len(self.shape) - 1])
        return self.graph.add(operator, [self, axis], (*self.shape[:-1], 1), keepDims=True)

    def reshape(self, *shape: int) -> "Node":
        shape = np.broadcast_to(False, self.shape).reshape(shape).shape
        return self if shape == self.shape else self.graph.add("RESHAPE", [self, self.graph.integers(shape)], shape)

    def swap(self, first: int, second: int) -> "Node":
        order = list(range(len(self.shape)))
        order[first] = second
        order[second] = first
        return self.graph.add("TRANSPOSE", [self, self.graph.integers(order)], [self.shape[axis] for axis in order])

    def part(self, axis: int, start: int, size: int) -> "Node":
        begin = [0] * len(self.shape)
        shape = list(self.shape)
        begin[axis] = start
        shape[axis] = size
        return self.graph.add("SLICE", [self, self.graph.integers(begin), self.graph.integers(shape)], shape)

    def join(self, axis: int, *others: "Node") -> "Node":
        shape = list(self.shape)
        shape[axis] += sum(other.shape[axis] for other in others)
        return self.graph.add("CONCATENATION", [self, *others], shape, axis=axis) if others else self

    def linear(self, matrix: Matrix | ArrayLike, bias: ArrayLike | None = None, name: str = "") -> "Node":
        """Multiply by a matrix, [out, in]. A quantized one is made float first, so activations are never rounded."""
        stored = matrix if isinstance(matrix, Matrix) else Matrix("float32", np.asarray(matrix, np.float32))
        weight = self.graph.store(stored, name)
        weight = weight if stored.type == "float32" else weight.apply("DEQUANTIZE")
        inputs = [self if stored.column_scales is None else self * stored.column_scales, weight]
        if bias is not None:
            inputs.append(self.graph.constant(bias))
        return self.graph.add("FULLY_CONNECTED", inputs, (*self.shape[:-1], weight.shape[0]), keepNumDims=True)


Operand = Node | ArrayLike


class FlatBufferFile:
    def __init__(self) -> None:
        self._model = schema.ModelT(3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()], signatureDefs=[])
        self._operators: dict[str, int] = {}
        self._buffers: dict[bytes, int] = {}
        self._large: list[tuple[Any, Array]] = []

    def operator(self, name: str) -> int:
        if name not in self._operators:
            self._operators[name] = len(self._operators)
            code = getattr(schema.BuiltinOperator, name)
            entry = schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code)
            self._model.operatorCodes.append(entry)
        return self._operators[name]

    def buffer(self, values: Array) -> int:
        raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        key = hashlib.sha256(raw.data).digest()
        if key not in self._buffers:
            self._buffers[key] = len(self._model.buffers)
            if len(raw) > INLINE_BYTES:
                self._large.append((schema.BufferT(offset=1, size=len(raw)), raw))
            self._model.buffers.append(self._large[-1][0] if len(raw) > INLINE_BYTES else schema.BufferT(data=raw))
        return self._buffers[key]

    def add(
        self, signature: str, graph: "GraphBuilder", inputs: Mapping[str, Node], outputs: Mapping[str, Node]
    ) -> None:
        sides = inputs, outputs
        maps = (
            [schema.TensorMapT(name=name, tensorIndex=tensor.index) for name, tensor in side.items()] for side in sides
        )
        self._model.signatureDefs.append(schema.SignatureDefT(*maps, signature, len(self._model.subgraphs)))
        ends = ([node.index for node in side.values()] for side in sides)
        self._model.subgraphs.append(schema.SubGraphT(graph.tensors, *ends, graph.operators, signature))

    def write(self, path: Path) -> None:
        end = len(self._packed())  # the offsets' values change no size
        for buffer, raw in self._large:
            buffer.offset = end + -end % ALIGNMENT
            end = buffer.offset + len(raw)
        with path.open("wb") as file:
            file.write(self._packed())
            for buffer, raw in self._large:
                file.seek(buffer.offset)
                file.write(raw.data)

    def _packed(self) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        return builder.Output()


class GraphBuilder:
    def __init__(self, file: FlatBufferFile, name: str) -> None:
        self._file = file
        self._name = name
        self.tensors = list[Any]()
        self.operators = list[Any]()
        self._constants: dict[tuple[int, str, tuple[int, ...]], Node] = {}

    def tensor(self, shape: Sequence[int], type: str = "float32", name: str = "", **more: Any) -> Node:
        name = f"{self._name}/{name or len(self.tensors)}"
        kind = getattr(schema.TensorType, type.upper())
        self.tensors.append(schema.TensorT(shape=list(shape), type=kind, name=name, hasRank=True, **more))
        return Node(self, len(self.tensors) - 1, tuple(shape))

    def constant(self, values: ArrayLike, type: str = "float32") -> Node:
        array = np.asarray(values, type)
        key = (self._file.buffer(array), type, array.shape)
        if key not in self._constants:
            self._constants[key] = self.tensor(array.shape, type, buffer=key[0])
        return self._constants[key]

    def integers(self, values: ArrayLike) -> Node:
        return self.constant(values, "int32")

    def store(self, stored: Matrix, name: str) -> Node:
        values = stored.values
        scales = stored.row_scales
        quantization = None
        if scales is not None:
            quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=np.zeros(len(scales), np.int64))
        if stored.type == "int4":
            nibbles = np.pad(values.reshape(-1), (0, values.size % 2)).view(np.uint8) & 15
            values = nibbles[::2] | nibbles[1::2] << 4
        buffer = self._file.buffer(values)
        return self.tensor(stored.values.shape, stored.type, name, buffer=buffer, quantization=quantization)

    def add(self, operator: str, inputs: Sequence[Node], shape: Sequence[int], **options: Any) -> Node:
        is_ids = operator == "RESHAPE" and self.tensors[inputs[0].index].type == schema.TensorType.INT32
        output = self.tensor(shape, "int32" if is_ids else "float32")
        read = [node.index for node in inputs]
        if operator == "FULLY_CONNECTED" and len(read) == 2:
            read.append(-1)  # no bias
        added = schema.OperatorT(self._file.operator(operator), read, [output.index])
        self.operators.append(added)
        kind = OPTIONS.get(operator)
        if kind:
            added.builtinOptionsType = getattr(schema.BuiltinOptions, f"{kind}Options")
            added.builtinOptions = getattr(schema, f"{kind}OptionsT")(**options)
        return output
