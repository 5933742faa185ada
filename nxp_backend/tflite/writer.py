"""Writes a graph as a TFLite flatbuffer. Whatever is equal is stored once: buffers, tensors, vectors and tables."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..ir import Activation, Arena, Builder, Graph, Node, Op, Origin, Quantization, Tensor
from ..ir.ops import WEIGHTED, has_calls, is_quantized, operators, results
from . import metadata
from .restoring import STAND_IN, restored
from .tables import root_of
from .vocabulary import ENCODINGS, FIELDS, IDENTIFIER, SCHEMA_VERSION, TENSOR_TYPES

_NO_TENSOR = -1
_LAST_SHORT_CODE = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
# The versions that added a fifth axis.
_RANK_5_VERSIONS = {"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}


def write(graph: Graph, offline: Arena | None = None, strided: Arena | None = None) -> bytes:
    """The file's operators are the graph's, in order. Inputs and outputs keep their order and names."""
    return restored(with_stand_ins(graph, offline, strided), graph)


def with_stand_ins(graph: Graph, offline: Arena | None = None, strided: Arena | None = None) -> bytes:
    """A file in which each CALL is a custom operator on its activations alone, which `restored` puts right.

    Its tokens are tensors there, and the last one is an output. So no other tool can reorder or drop a CALL.
    """
    return _Writer(graph).finish(offline, None if has_calls(graph) else strided)


def without_plans(data: bytes) -> bytes:
    """The same file with its memory plans unlisted. A vendor's compiler would copy them to where they no longer fit."""
    model = root_of(data)
    entries = [model.Metadata(index) for index in range(model.MetadataLength())]
    kept = [entry._tab.Pos for entry in entries if entry.Name().decode() not in (metadata.OFFLINE, metadata.STRIDED)]
    if len(kept) == len(entries):
        return bytes(data)
    # Shortening the vector in place keeps every other byte, and so the weights' alignment, as it is.
    start = model._tab.Vector(model._tab.Offset(16))
    words = np.array([len(kept), *(position - start - 4 * index for index, position in enumerate(kept))], "<u4")
    return b"".join([data[: start - 4], words.tobytes(), data[start - 4 + words.nbytes :]])


@dataclass
class _Operator:
    """A node as the file has it."""

    name: str
    version: int
    inputs: list[Tensor | None]
    table: str
    options: Any


def _integers(values: Any, dtype: Any = np.int32, quantization: Quantization | None = None) -> Tensor:
    return Builder.constant(np.array(values, dtype), quantization)


_TOKEN = _integers([0], np.int8)


def _bias(node: Node) -> Tensor | None:
    x, weights, *given = node.inputs
    scales = x.quantization and Quantization.of(np.float32(x.q.scale) * np.array(weights.q.scales, np.float32))
    if given:
        return Tensor(given[0].shape, given[0].dtype, scales, given[0].data) if given[0].is_constant else given[0]
    if node.op is Op.FULLY_CONNECTED:
        return None
    # LiteRT's convolutions insist on a bias.
    return _integers(np.zeros(node.output.shape[-1]), {1: "i4", 2: "i8", 4: "f4"}[x.dtype.itemsize], scales)


def _encode(node: Node) -> _Operator:
    if node.op is Op.CALL:
        token, *operands = node.inputs
        return _Operator(
            "CUSTOM", 1, [_TOKEN if token.is_constant else token, *(x for x in operands if not x.is_constant)], "", None
        )
    encoding, x = ENCODINGS[node.op], node.inputs[0]
    wide = np.int16 in (x.dtype, node.output.dtype)
    options = getattr(schema, f"{encoding.table}T")() if encoding.table else None
    for name in encoding.fields:
        FIELDS[name].store(options, node[name])
    inputs: list[Tensor | None] = [*node.inputs, *(_integers(node[name]) for name in encoding.operands)]
    if node.op in WEIGHTED:
        inputs[2:] = [_bias(node)]
    version = 1 if not is_quantized(node) else encoding.int16 if wide else encoding.int8
    encoded = _Operator(node.op, version, inputs, encoding.table, options)

    match node.op:
        case Op.DEPTHWISE_CONV_2D:
            encoded.options.depthMultiplier = node.output.shape[3] // x.shape[3]
        case Op.TRANSPOSE_CONV:
            inputs[:2] = _integers(node.output.shape), node.inputs[1], x
            encoded.version += node["activation"] is not Activation.NONE
        case Op.FULLY_CONNECTED:
            encoded.options.keepNumDims = x.rank != 2
            encoded.version = max(encoded.version, 5 * (x.rank != 2), 6 * (inputs[2] is None))
            if wide and node.inputs[1].q.per_channel:
                encoded.version = 11  # tflite-runtime 2.14 gets this wrong with no error. Now it refuses the file.
        case Op.ADD | Op.SUB if wide:
            encoded.options.potScaleInt16 = False
        case Op.ARG_MAX:
            encoded.options.outputType = TENSOR_TYPES[node.output.dtype]
        case Op.PAD if node["value"] != x.zero:
            encoded.name = "PADV2"
            inputs.append(_integers([node["value"]], x.dtype, x.quantization))
        case Op.SLICE if max(node["step"], default=1) > 1:
            end = [
                begin + (size - 1) * step + 1 for begin, size, step in zip(node["begin"], node["size"], node["step"])
            ]
            inputs[2:] = _integers(end), _integers(node["step"])
            encoded = _Operator("STRIDED_SLICE", 2, inputs, "StridedSliceOptions", schema.StridedSliceOptionsT())
    if node.output.rank > 4:
        broadcasts = node.op in (Op.SUB, Op.MAXIMUM, Op.MINIMUM) and x.shape != node.inputs[1].shape
        encoded.version = max(encoded.version, _RANK_5_VERSIONS.get(encoded.name, 1), 3 * broadcasts)
    return encoded


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.builder = flatbuffers.Builder(sum(t.nbytes for t in graph.tensors if t.is_constant) + (1 << 16))
        self.shared: dict[Hashable, int] = {}
        self.buffers = [self.table("Buffer")]  # Buffer 0 is the empty one that activations name.
        self.tensors: list[int] = []
        self.activations: dict[Tensor, int] = {}
        self.versions: dict[str, int] = {}

    def once(self, key: Hashable, build: Callable[[], int]) -> int:
        if key not in self.shared:
            self.shared[key] = build()
        return self.shared[key]

    def table(self, kind: str, **fields: Any) -> int:
        getattr(schema, f"{kind}Start")(self.builder)
        for name, value in fields.items():
            if value is not None:
                getattr(schema, f"{kind}Add{name}")(self.builder, value)
        return self.builder.EndObject()

    def vector(self, values: Sequence[float], dtype: str = "<i4") -> int:
        return self.once((dtype, tuple(values)), lambda: self.builder.CreateNumpyVector(np.array(values, dtype)))

    def tables(self, offsets: Sequence[int]) -> int:
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def buffer(self, data: bytes) -> int:
        def build() -> int:
            self.builder.Prep(metadata.ALIGNMENT, len(data))
            self.buffers.append(self.table("Buffer", Data=self.builder.CreateByteVector(data)))
            return len(self.buffers) - 1

        return self.once(hashlib.sha256(data).digest(), build)

    def quantization(self, q: Quantization) -> int:
        return self.once(
            q,
            lambda: self.table(
                "QuantizationParameters",
                Scale=self.vector(q.scales, "<f4"),
                ZeroPoint=self.vector((q.zero_point,) * len(q.scales), "<i8"),
                QuantizedDimension=q.axis,
            ),
        )

    def add_tensor(self, tensor: Tensor, buffer: int = 0, name: str = "") -> int:
        if tensor.dtype not in TENSOR_TYPES:  # Only CALLs read it.
            tensor = Tensor((tensor.nbytes,), _TOKEN.dtype)
        table = self.table(
            "Tensor",
            Shape=self.vector(tensor.shape if tensor.size else _TOKEN.shape),
            Buffer=buffer,
            Name=self.builder.CreateString(name) if name else None,
            Quantization=self.quantization(tensor.quantization) if tensor.quantization else None,
            Type=TENSOR_TYPES[tensor.dtype],
        )
        self.tensors.append(table)
        return len(self.tensors) - 1

    def index(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return _NO_TENSOR
        data = tensor.data
        if data is None:
            return self.activations[tensor]
        buffer = self.once(tensor, lambda: self.buffer(data.tobytes()))
        key = (buffer, tensor.shape, tensor.dtype, tensor.quantization)
        return self.once(key, lambda: self.add_tensor(tensor, buffer))

    def operator(self, number: int, node: Node) -> int:
        encoded, is_call = _encode(node), node.op is Op.CALL
        outputs = [node.output, *results(node, self.graph)] if is_call else [node.output]
        self.versions[encoded.name] = max(encoded.version, self.versions.get(encoded.name, 1))
        options = None
        if encoded.table:
            options = self.once((encoded.table, str(vars(encoded.options))), lambda: encoded.options.Pack(self.builder))
        return self.table(
            "Operator",
            OpcodeIndex=list(self.versions).index(encoded.name),
            Inputs=self.vector([self.index(tensor) for tensor in encoded.inputs]),
            Outputs=self.vector([self.index(tensor) for tensor in outputs]),
            CustomOptions=self.builder.CreateByteVector(b"%d" % number) if is_call else None,
            BuiltinOptions=options,
            BuiltinOptionsType=getattr(schema.BuiltinOptions, encoded.table or "NONE"),
        )

    def operator_code(self, name: str, version: int) -> int:
        code = getattr(schema.BuiltinOperator, name)
        short = min(code, _LAST_SHORT_CODE)
        custom = self.builder.CreateString(STAND_IN) if name == "CUSTOM" else None
        return self.table(
            "OperatorCode", BuiltinCode=code, Version=version, DeprecatedBuiltinCode=short, CustomCode=custom
        )

    def subgraph(self) -> int:
        graph = self.graph
        for number, tensor in enumerate(graph.inputs):
            self.activations[tensor] = self.add_tensor(tensor, name=tensor.name or f"input{number}")
        for number, node in enumerate(graph.nodes):
            self.activations[node.output] = self.add_tensor(node.output, name=node.output.name or f"t{number}")
        listed = [self.operator(*each) for each in enumerate(operators(graph))]
        tokens = [node.output for node in graph.nodes if node.op is Op.CALL]
        return self.table(
            "SubGraph",
            Inputs=self.vector([self.index(tensor) for tensor in graph.inputs]),
            Outputs=self.vector([self.index(tensor) for tensor in (*graph.outputs, *tokens[-1:])]),
            Tensors=self.tables(self.tensors),
            Operators=self.tables(listed),
            Name=self.builder.CreateString("main"),
        )

    def finish(self, offline: Arena | None, strided: Arena | None) -> bytes:
        subgraph = self.subgraph()
        entries = {metadata.VERSION: metadata.pack(metadata.FORMAT_VERSION)}
        if offline is not None:
            entries[metadata.OFFLINE] = metadata.encode_offline(offline, self.activations, len(self.tensors))
        if strided is not None:
            entries[metadata.STRIDED] = metadata.encode_strided(strided, self.activations, len(self.tensors))
        if any(node.origin != Origin() for node in self.graph.nodes):
            entries[metadata.ORIGINS] = metadata.encode_origins([node.origin for node in operators(self.graph)])
        listed = [
            self.table("Metadata", Name=self.builder.CreateString(name), Buffer=self.buffer(data))
            for name, data in entries.items()
        ]
        model = self.table(
            "Model",
            Version=SCHEMA_VERSION,
            OperatorCodes=self.tables([self.operator_code(*entry) for entry in self.versions.items()]),
            Subgraphs=self.tables([subgraph]),
            Description=self.builder.CreateString("nxp-backend"),
            Buffers=self.tables(self.buffers),
            Metadata=self.tables(listed),
        )
        self.builder.Finish(model, IDENTIFIER)
        return bytes(memoryview(self.builder.Bytes)[self.builder.Head() :])
