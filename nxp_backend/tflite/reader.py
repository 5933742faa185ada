"""Reads a TFLite file into the IR. It trusts nothing: compiled kernels rely on what is checked here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..errors import FileFormatError, GraphError
from ..ir import Accessor, Arena, Graph, Node, Op, Origin, Quantization, Shape, Tensor
from ..ir.verify import verify_bounds, verify_node, verify_order
from . import metadata
from .calls import FIRST_TOKEN, LSTM, VARIABLE_OPERATORS, Kept, check_lstm
from .folding import folded
from .operands import check_operands, check_size, need
from .operators import Operator, decode, is_known
from .tables import as_format_errors, root_of, tables_of
from .vocabulary import NEUTRON_OPERATOR, SCHEMA_VERSION, TENSOR_TYPES, VELA_OPERATOR, names_of, storage_of

MAX_OPERATORS = 100_000
MAX_TENSORS = 400_000
MAX_OPERANDS = 4096
MAX_RANK = 6
MAX_AXIS = 1 << 24
MAX_SCALES = 1 << 24  # in all tensors together
MAX_BYTES = 1 << 28  # of one tensor, and of an arena
_MAX_NAME = 1024
_MAX_METADATA = 256
_MAX_SUBGRAPHS = 1024
# Metadata that goes by the numbers of operators or tensors.
_NUMBERING = ("model_control_dependencies", "COMPRESSION_METADATA")
# The first size of their outputs is not the batch's.
_SIZED_BY_VALUES = ("WHERE", "UNIQUE", "NON_MAX_SUPPRESSION", "RANGE", "TILE", "SLICE", "STRIDED_SLICE", "custom")
_SHAPE_PRESERVING = """CEIL ELU GELU L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION LOG_SOFTMAX NEG RELU_0_TO_1
    RELU_N1_TO_1 REVERSE_V2 SIGN SQUARE ZEROS_LIKE"""
_NOT_ON_SHAPES = ("GATHER", "REDUCE_PROD")  # TFLite Micro has neither for int32.
_VARIABLE = "a variable tensor"

_DTYPES = {code: dtype for dtype, code in TENSOR_TYPES.items()}
_OPERATOR_NAMES = names_of(schema.BuiltinOperator)
_TYPE_NAMES = names_of(schema.TensorType)
_TABLE_NAMES = names_of(schema.BuiltinOptions)


@dataclass(frozen=True)
class Model:
    """`graph` is the file's first subgraph, which is the one that TFLite Micro runs."""

    graph: Graph
    offline: Arena | None = None
    strided: Arena | None = None
    is_compiled: bool = False  # By a vendor's compiler. The NPU's layers are then not nodes of the graph.
    decoded: Sequence[Sequence[Sequence[Node]]] = field(default=(), repr=False)  # of each operator of each subgraph
    refusal: str = ""  # why the simulator cannot run it
    obstacle: str = ""  # why the graph cannot be written in the file's place
    unsized: str = ""  # the obstacle, if it is that some tensor has no fixed size
    flaw: str = ""  # why TFLite Micro cannot run the file, though it could run the graph written anew
    has_open_batch: bool = False

    def runnable(self) -> "Model":
        if self.refusal:
            raise FileFormatError(f"The TFLite model cannot run: {self.refusal}.")
        return self


def read(data: bytes) -> Model:
    """Raises `FileFormatError` for a file that is corrupt, foreign, too new, or has an operator that the IR lacks."""
    with as_format_errors():
        return Reader(Source(bytes(data), strict=True)).model().runnable()


def _at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise FileFormatError(f"The file is corrupt or too large: {count} {what}, and the limit is {limit}.")
    return count


def _below(index: int, count: int, what: str) -> int:
    if not 0 <= index < count:
        raise FileFormatError(f"The file is corrupt: it names {what} {index} of {count}.")
    return index


def _vector(array: np.ndarray | int, limit: int, what: str) -> list[Any]:
    """The generated code gives 0 for a vector that is absent."""
    if isinstance(array, int):
        return []
    _at_most(len(array), limit, what)
    return array.tolist()


def _text(raw: bytes | None) -> str:
    return (raw or b"")[:_MAX_NAME].decode(errors="replace")


class Source:
    """What the subgraphs of a file share. If `strict`, an operator that the IR lacks is an error, and no CALL."""

    def __init__(self, data: bytes, strict: bool = False) -> None:
        self.data, self.strict, self.root = data, strict, root_of(data)
        if (version := self.root.Version()) != SCHEMA_VERSION:
            raise FileFormatError(f"The file has TFLite schema version {version}; only {SCHEMA_VERSION} is known.")
        self.flaw, self.scales, self.nodes = "", 0, 0
        count = _at_most(self.root.MetadataLength(), _MAX_METADATA, "metadata entries")
        self.entries = {_text(entry.Name()): entry.Buffer() for entry in map(self.root.Metadata, range(count))}
        ours = (metadata.VERSION, metadata.OFFLINE, metadata.STRIDED, metadata.ORIGINS)
        self.metadata = {name: self.buffer(index).tobytes() for name, index in self.entries.items() if name in ours}
        if metadata.VERSION in self.metadata:
            metadata.check_version(self.metadata[metadata.VERSION])
        count = _at_most(self.root.SubgraphsLength(), _MAX_SUBGRAPHS, "subgraphs")
        if not count or (strict and count > 1):
            raise FileFormatError(f"The model has {count} subgraphs, and a payload has one.")
        self.subgraphs = list(map(self.root.Subgraphs, range(count)))
        self.count = _at_most(sum(subgraph.TensorsLength() for subgraph in self.subgraphs), MAX_TENSORS, "tensors")
        _at_most(sum(subgraph.OperatorsLength() for subgraph in self.subgraphs), MAX_OPERATORS, "operators")
        codes = map(self.root.OperatorCodes, range(_at_most(self.root.OperatorCodesLength(), 1024, "operator codes")))
        self.names = list(map(_operator_name, codes))
        self.variables: dict[tuple[bytes, bytes], int] = {}  # the bytes of each resource variable

    @cached_property
    def tables(self) -> Any:
        return tables_of(self.data)

    def buffer(self, index: int) -> np.ndarray:
        buffer = self.root.Buffers(_below(index, self.root.BuffersLength(), "buffer"))
        if buffer.Offset() > 1:
            self.flaw = "it keeps its weights after the flatbuffer"
            return np.frombuffer(self.data, np.uint8, buffer.Size(), buffer.Offset())
        return np.empty(0, np.uint8) if buffer.DataIsNone() else buffer.DataAsNumpy()


def _operator_name(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == schema.BuiltinOperator.CUSTOM:
        return f"custom {_text(code.CustomCode())!r}"
    return _OPERATOR_NAMES.get(number, f"code {number}")


class Reader:
    """Of one subgraph."""

    def __init__(self, source: Source, number: int = 0) -> None:
        self.source, self.number, self.subgraph = source, number, source.subgraphs[number]
        self.count = self.subgraph.TensorsLength()
        self.tensors: dict[int, Tensor] = {}
        self.signatures: dict[int, Shape] = {}
        self.exotic: dict[Tensor, str] = {}  # what no node of the IR can take, and why
        self.shapes: set[Tensor] = set()  # what was worked out from shapes
        self.handles: dict[int, tuple[bytes, bytes]] = {}
        self.decoded: list[list[Node]] = []
        self.others: list[Reader] = []
        self.token, self.refusal, self.unsized = FIRST_TOKEN, "", ""
        self.resized: set[int] = set()
        self.outputs = self.listed(self.subgraph.OutputsAsNumpy())

    def tensor(self, index: int) -> Tensor:
        if index not in self.tensors:
            self.tensors[index], why = self.read_tensor(_below(index, self.count, "tensor"))
            self.exotic |= {self.tensors[index]: why} if why else {}
        return self.tensors[index]

    def read_tensor(self, index: int) -> tuple[Tensor, str]:
        table, source = self.subgraph.Tensors(index), self.source
        name, kind = _text(table.Name()), _TYPE_NAMES.get(table.Type(), "unknown")
        shape = tuple(_vector(table.ShapeAsNumpy(), MAX_RANK, "axes in a tensor"))
        self.signatures[index] = tuple(_vector(table.ShapeSignatureAsNumpy(), MAX_RANK, "axes in a tensor"))
        if (kind, len(shape)) != ("UINT8", 1):  # An NPU's weights and memory are such vectors.
            _at_most(max(shape, default=1), MAX_AXIS, "elements along an axis")
        dtype, raw = storage_of(kind), source.buffer(table.Buffer())
        why = "" if table.Type() in _DTYPES else f"a tensor of type {kind}"
        nbytes = _at_most(math.prod(shape) * (dtype.itemsize if dtype else 0), MAX_BYTES, "bytes in a tensor")
        is_packed = table.Sparsity() or table.ExternalBuffer() or _NUMBERING[1] in source.entries
        if not dtype or (len(raw) != nbytes and (table.ExternalBuffer() or (len(raw) and (why or is_packed)))):
            return Tensor(raw.shape, raw.dtype, data=raw, name=name), why or "a sparse or compressed tensor"
        if min(shape, default=1) < 0 or len(raw) not in (0, nbytes):
            where = f"Tensor {index} ({name!r})" if name else f"Tensor {index}"
            raise FileFormatError(f"{where} has shape {list(shape)} of {dtype}, and {len(raw)} bytes of data.")
        data = raw.view(dtype).reshape(shape) if len(raw) == nbytes else None
        # A bias's scale follows from its operator's other inputs.
        q, zero_points = self.quantization(table, dtype, shape) if not why and dtype.itemsize <= 2 else (None, 1)
        if table.Sparsity() or zero_points > 1 or (q and q.per_channel and data is None):
            q, why = None, "a sparse tensor" if table.Sparsity() else "a tensor with an encoding for each channel"
        if table.IsVariable():
            data, why = np.full(shape, q.zero_point if q and dtype == np.int8 else 0, dtype), why or _VARIABLE
        return Tensor(shape, dtype, q, data, name), why

    def quantization(self, table: Any, dtype: np.dtype, shape: Shape) -> tuple[Quantization | None, int]:
        """And how many different zero points there are."""
        parameters = table.Quantization()
        if parameters is None or not parameters.ScaleLength() or dtype.kind == "b":
            return None, 1
        scales = _vector(parameters.ScaleAsNumpy(), max((1, *shape)), "scales in a tensor")
        self.source.scales = _at_most(self.source.scales + len(scales), MAX_SCALES, "scales")
        zero_points = set(_vector(parameters.ZeroPointAsNumpy(), len(scales), "zero points in a tensor")) or {0}
        axis = parameters.QuantizedDimension() if len(scales) > 1 else 0
        return Quantization(tuple(scales), min(zero_points), axis, 8 * dtype.itemsize), len(zero_points)

    def listed(self, indices: np.ndarray | int) -> list[int]:
        return _vector(indices, MAX_OPERANDS, "inputs or outputs")

    def operator(self, index: int, origin: Origin | None) -> list[Node]:
        """Without `origin`, the name of its output stands for that."""
        table = self.subgraph.Operators(index)
        name = self.source.names[_below(table.OpcodeIndex(), len(self.source.names), "operator code")]
        inputs = [each for each in self.listed(table.InputsAsNumpy()) if each != -1]
        outputs = self.listed(table.OutputsAsNumpy())
        origin = origin or Origin(self.tensor(outputs[0]).name.partition(";")[0] if outputs else "")
        try:
            return self.nodes(name, table, inputs, outputs, origin)
        except GraphError as error:
            if self.source.strict:
                raise GraphError(f"operator {index} ({name}) {error}") from None
            kept = self.kept(index, name, inputs, outputs, str(error))
        self.refusal = self.refusal or (kept.refusal and f"operator {index} ({name}) {kept.refusal}")
        nodes = kept.nodes(name, self.token, origin)
        self.token = nodes[0].output
        return nodes

    def nodes(self, name: str, table: Any, inputs: list[int], outputs: list[int], origin: Origin) -> list[Node]:
        """Raises `GraphError` if the IR has no form for the operator."""
        given, stated = list(map(self.tensor, inputs)), list(map(self.tensor, outputs))
        options = _TABLE_NAMES.get(table.BuiltinOptionsType(), ""), table.BuiltinOptions()
        o = Operator(name, given, list(stated), *options, origin, [self.signatures[index] for index in outputs])
        if why := next(filter(None, map(self.exotic.get, given + stated)), ""):
            raise GraphError(f"has {why}" if is_known(name) else "is not supported")
        on_shapes = name == "SHAPE" or (all(t.is_constant for t in given) and self.shapes.intersection(given))
        if on_shapes and given and not set(outputs) & set(self.outputs) and (values := folded(replace(o, nodes=[]))):
            if name in _NOT_ON_SHAPES:
                self.source.flaw = f"it works out shapes with {name}"
            self.shapes.update(values)
            self.tensors |= zip(outputs, values)
            return []
        for node in decode(o):
            _at_most(node.output.nbytes, MAX_BYTES, "bytes in a tensor")
            verify_node(node)
            check_operands(node)
        self.tensors |= zip(outputs, o.outputs)
        self.resized.update(index for index, old, new in zip(outputs, stated, o.outputs) if new is not old)
        return o.nodes

    def has_known_size(self, output: int, name: str, inputs: list[int]) -> bool:
        """For an operator whose shapes we cannot work out."""
        stated, signature = self.tensor(output), self.signatures[output]
        if -1 in signature and name in _SHAPE_PRESERVING.split() and inputs and not stated.is_constant:
            if (shape := self.tensor(inputs[0]).shape) != stated.shape:
                self.tensors[output] = replace(stated, shape=shape)
                self.resized.add(output)
            return True
        is_batch = -1 not in signature[1:] and self.resized.isdisjoint(inputs) and not name.startswith(_SIZED_BY_VALUES)
        return -1 not in signature or is_batch

    def kept(self, index: int, name: str, inputs: list[int], outputs: list[int], refusal: str) -> Kept:
        for output in outputs:
            if not self.has_known_size(output, name, inputs):
                self.unsized = self.unsized or f"the size of what operator {index} ({name}) gives is not fixed"
        tables = self.source.tables
        tensors = {each: self.tensor(each) for each in inputs + outputs}
        kept = Kept(tables, tables.subgraphs[self.number], tables.subgraphs[self.number].operators[index], tensors)
        try:
            if name in VARIABLE_OPERATORS:
                return self.with_variable(name, kept)
            if name == LSTM and all(self.exotic.get(tensor, _VARIABLE) == _VARIABLE for tensor in tensors.values()):
                check_lstm(kept, [tensor for tensor in tensors.values() if tensor in self.exotic])
                return kept
        except GraphError as error:
            refusal = str(error)
        return replace(kept, refusal=refusal)

    def with_variable(self, name: str, kept: Kept) -> Kept:
        options, operands = kept.table.builtinOptions, [*kept.inputs, *kept.results]
        if name == "CALL_ONCE":
            number = getattr(options, "initSubgraphIndex", 0)
            need(0 < number <= len(self.others) and not operands, "a subgraph to call")
            setup = self.others[number - 1]
            if setup.refusal or setup.graph.inputs:
                raise GraphError(f"calls a subgraph in which {setup.refusal or 'inputs are needed'}")
            return replace(kept, setup=setup.graph)
        if name == "VAR_HANDLE":
            need(isinstance(options, schema.VarHandleOptionsT) and not operands, "the name of a variable")
            variable = options.container or b"", options.sharedName or b""
            self.handles |= dict.fromkeys(kept.tensors, variable)
            return replace(kept, variable=variable)
        fits = len(operands) == 2 and len(kept.results) == (name == "READ_VARIABLE") and operands[0] in self.handles
        need(fits and kept.tensors[operands[1]] not in self.exotic, "the handle of a variable, and a plain tensor")
        variable, nbytes = self.handles[operands[0]], kept.tensors[operands[1]].nbytes
        need(self.source.variables.setdefault(variable, nbytes) == nbytes, "a variable of one size")
        return replace(kept, variable=variable)

    def origins(self, count: int) -> list[Origin | None]:
        """A tool that rewrites the operators may keep our metadata, which then describes other operators."""
        ours = self.source.metadata if self.number == 0 else {}
        if metadata.ORIGINS in ours and len(listed := metadata.decode_origins(ours[metadata.ORIGINS])) == count:
            return [*listed]
        return [Origin() if self.source.strict or metadata.VERSION in ours else None] * count

    @cached_property
    def graph(self) -> Graph:
        for index, origin in enumerate(self.origins(self.subgraph.OperatorsLength())):
            self.decoded.append(self.operator(index, origin))
            self.source.nodes = _at_most(self.source.nodes + len(self.decoded[-1]), MAX_OPERATORS, "operators")
        inputs = tuple(map(self.tensor, self.listed(self.subgraph.InputsAsNumpy())))
        graph = Graph(inputs, tuple(n for nodes in self.decoded for n in nodes), tuple(map(self.tensor, self.outputs)))
        verify_order(graph)
        check_size(graph)
        return graph

    def model(self) -> Model:
        source = self.source
        self.others = [type(self)(source, number) for number in range(1, len(source.subgraphs))]
        *_, graph = (reader.graph for reader in (*self.others, self))
        ports = (*graph.inputs, *graph.outputs)
        odd_ports = len(set(graph.inputs)) < len(graph.inputs) or any(t.is_constant for t in ports) or not graph.outputs
        unusable = "it has no outputs, or an input or output that is listed twice, empty or a constant" * odd_ports
        offline, strided = self.plans()
        inputs = self.listed(self.subgraph.InputsAsNumpy())
        names = (self.tensors[index].name for index in inputs if -1 in self.signatures[index][1:])
        unsized = next((f"the size of its input {name!r} is not fixed" for name in names), self.unsized)
        return Model(
            graph,
            offline,
            strided,
            is_compiled=any(f"custom {name!r}" in source.names for name in (VELA_OPERATOR, NEUTRON_OPERATOR)),
            decoded=[reader.decoded for reader in (self, *self.others)],
            refusal=self.refusal or unusable,
            obstacle=unusable or unsized or self.what_prevents_rewriting(),
            unsized=unsized,
            flaw="the shapes that it states are not those that its operators give" if self.resized else source.flaw,
            has_open_batch=any(-1 in signature for signature in self.signatures.values()),
        )

    def what_prevents_rewriting(self) -> str:
        graph = self.graph
        if len(set(graph.outputs) & graph.producer.keys()) < len(graph.outputs):
            return "one of its outputs is also an input, or another output"
        if numbering := next((name for name in _NUMBERING if name in self.source.entries), ""):
            return f"its metadata {numbering} holds for these very operators"
        if self.source.root.ExternalBuffersLength():
            return "some of its weights are in other files"
        calls = (node for reader in (self, *self.others) for node in reader.graph.nodes if node.op is Op.CALL)
        return next(
            (f"the options of {n.name} are newer than our schema" for n in calls if n["operator"].is_too_new), ""
        )

    def plans(self) -> tuple[Arena | None, Arena | None]:
        used = {tensor for tensor in self.graph.tensors if tensor.size and not tensor.is_constant}
        activations = {index: tensor for index, tensor in self.tensors.items() if tensor in used}
        if self.resized or len(activations) < len(used):
            return None, None  # An operator became several nodes, whose inner tensors no plan places.
        try:
            offline = self.plan(metadata.OFFLINE, metadata.decode_offline, activations)
            return offline, self.plan(metadata.STRIDED, metadata.decode_strided, activations)
        except (FileFormatError, GraphError) as error:
            # A tool that changes the tensors may keep the plan. Compiling makes a new one.
            self.source.flaw = "its memory plan is not for its tensors"
            self.refusal = self.refusal or str(error).removesuffix(".")
            return None, None

    def plan(self, name: str, decode_plan: Callable[..., Arena | None], activations: dict[int, Tensor]) -> Arena | None:
        words = self.source.metadata.get(name)
        if words is None or not (arena := decode_plan(words, activations, self.source.count)):
            return None
        _at_most(arena.size, MAX_BYTES, "bytes of arena")
        verify_bounds(arena)
        tokens = {node.output: Accessor.dense(0, (0,)) for node in self.graph.nodes if not node.output.size}
        return Arena(arena.size, {**arena.accessors, **tokens})
