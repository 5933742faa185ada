"""The operators, their options and their output shapes. Names and arithmetic are TFLite's; images are NHWC."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, StrEnum, auto
from typing import Any

import numpy as np

from ..errors import GraphError
from .graph import Graph, Node, Quantization, Shape, Tensor

Pair = tuple[int, int]


class _Named(StrEnum):
    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return name


class Padding(_Named):
    SAME = auto()
    VALID = auto()


class Activation(_Named):
    NONE = auto()
    RELU = auto()
    RELU_N1_TO_1 = auto()
    RELU6 = auto()

    @property
    def bounds(self) -> tuple[float, float]:
        return {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}.get(self, (-math.inf, math.inf))

    def limits(self, q: Quantization) -> Pair:
        """The integers between which it holds its output. TFLite divides in float32, and rounds ties away from 0."""
        steps = (np.array(self.bounds, np.float32) / np.float32(q.scale)).astype(np.float64)
        low, high = np.clip(np.trunc(steps + np.copysign(0.5, steps)) + q.zero_point, *q.limits)
        return int(low), int(high)


class Op(_Named):
    # (x, weights[, bias]); activation
    CONV_2D = auto()  # weights OHWI; stride, dilation, padding
    DEPTHWISE_CONV_2D = auto()  # weights 1HWO; stride, dilation, padding
    TRANSPOSE_CONV = auto()  # weights OHWI; stride, padding, size
    FULLY_CONNECTED = auto()  # weights OI, applied along the last axis
    # (x); kernel, stride, padding, activation
    AVERAGE_POOL_2D = auto()
    MAX_POOL_2D = auto()
    # (a, b)
    BATCH_MATMUL = auto()  # adjoint: whether the last two axes of a, and of b, are swapped
    ADD = auto()  # activation
    SUB = auto()  # activation
    MUL = auto()  # activation
    MAXIMUM = auto()
    MINIMUM = auto()
    PRELU = auto()
    SQUARED_DIFFERENCE = auto()
    # (x)
    ABS = auto()
    DEQUANTIZE = auto()
    EXP = auto()
    HARD_SWISH = auto()
    LEAKY_RELU = auto()  # alpha
    LOG = auto()
    LOGISTIC = auto()
    QUANTIZE = auto()
    RELU = auto()
    RELU6 = auto()
    RSQRT = auto()
    SOFTMAX = auto()  # beta
    TANH = auto()
    # (x); axes, keep_dims
    MEAN = auto()
    SUM = auto()
    REDUCE_MAX = auto()
    REDUCE_MIN = auto()
    ARG_MAX = auto()  # axis; gives int32
    # (x); size, align_corners, half_pixel_centers
    RESIZE_BILINEAR = auto()
    RESIZE_NEAREST_NEIGHBOR = auto()
    # Operators that only move values.
    CONCATENATION = auto()  # (*parts); axis
    GATHER = auto()  # (x, int32 indices); axis
    MIRROR_PAD = auto()  # pads, symmetric: whether the edge itself is repeated
    PAD = auto()  # pads, value: the stored number to fill with. PADV2 in the file unless that is the zero point
    RESHAPE = auto()  # shape
    SLICE = auto()  # begin, size of the output, step > 0. STRIDED_SLICE in the file unless every step is 1
    TRANSPOSE = auto()  # perm
    # Operators with no quantized form, which only the CPU runs.
    CAST = auto()
    COS = auto()
    FLOOR = auto()
    LOGICAL_NOT = auto()
    ROUND = auto()
    SIN = auto()
    SQRT = auto()
    DIV = auto()  # (a, b); activation
    EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    LOGICAL_AND = auto()
    LOGICAL_OR = auto()
    NOT_EQUAL = auto()
    CUMSUM = auto()  # axis
    SELECT_V2 = auto()  # (condition, a, b), with broadcasting
    # An operator of somebody's file that has none of these forms. It may have state, and any number of outputs.
    CALL = auto()  # (token, *operands); name, operator. Gives an empty token, which the next CALL waits for
    RESULT = auto()  # (token); position, shape. An output, which the CALL has already written


class Trait(Flag):
    UNARY = auto()  # element by element
    BINARY = auto()  # element by element, with broadcasting
    WEIGHTED = auto()  # with constant weights and a bias
    DENSE = auto()  # every output channel reads every input channel. The weights are [output, ..., input]
    WINDOWED = auto()  # slides a kernel over an image: see `window`
    POOL = auto()
    REDUCTION = auto()
    RESIZE = auto()
    MOVE = auto()  # only copies values
    VIEW = auto()  # a move that strides can express
    PADDING = auto()
    ACTIVATION = auto()  # can clamp its own result
    ONE_SCALE = auto()  # computes, but cannot rescale
    UNQUANTIZED = auto()  # takes only floats, plain integers or booleans
    COMPARISON = auto()
    OPAQUE = auto()  # never changed, and kept even if nothing reads it


_LAYER, _POOL = Trait.WEIGHTED | Trait.ACTIVATION, Trait.POOL | Trait.WINDOWED | Trait.ACTIVATION | Trait.ONE_SCALE
_PLAIN_UNARY, _PLAIN_BINARY = Trait.UNQUANTIZED | Trait.UNARY, Trait.UNQUANTIZED | Trait.BINARY
# What each operator is. Passes, tiling, the planner and the targets go by this, and name no operator if it will do.
TRAITS = {
    Op.CONV_2D: _LAYER | Trait.DENSE | Trait.WINDOWED,
    Op.DEPTHWISE_CONV_2D: _LAYER | Trait.WINDOWED,
    **dict.fromkeys([Op.TRANSPOSE_CONV, Op.FULLY_CONNECTED], _LAYER | Trait.DENSE),
    **dict.fromkeys([Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D], _POOL),
    **dict.fromkeys([Op.ADD, Op.SUB, Op.MUL], Trait.BINARY | Trait.ACTIVATION),
    **dict.fromkeys([Op.MAXIMUM, Op.MINIMUM], Trait.BINARY | Trait.ONE_SCALE),
    **dict.fromkeys([Op.PRELU, Op.SQUARED_DIFFERENCE], Trait.BINARY),
    **dict.fromkeys([Op.ABS, Op.EXP, Op.HARD_SWISH, Op.LEAKY_RELU, Op.LOG, Op.LOGISTIC, Op.RELU], Trait.UNARY),
    **dict.fromkeys([Op.RSQRT, Op.TANH, Op.QUANTIZE, Op.DEQUANTIZE], Trait.UNARY),
    Op.RELU6: Trait.UNARY | Trait.ONE_SCALE,
    **dict.fromkeys([Op.MEAN, Op.SUM], Trait.REDUCTION),
    **dict.fromkeys([Op.REDUCE_MAX, Op.REDUCE_MIN], Trait.REDUCTION | Trait.ONE_SCALE),
    **dict.fromkeys([Op.RESIZE_BILINEAR, Op.RESIZE_NEAREST_NEIGHBOR], Trait.RESIZE | Trait.ONE_SCALE),
    **dict.fromkeys([Op.CONCATENATION, Op.GATHER], Trait.MOVE),
    **dict.fromkeys([Op.PAD, Op.MIRROR_PAD], Trait.MOVE | Trait.PADDING),
    **dict.fromkeys([Op.RESHAPE, Op.SLICE, Op.TRANSPOSE], Trait.MOVE | Trait.VIEW),
    **dict.fromkeys([Op.CAST, Op.COS, Op.FLOOR, Op.LOGICAL_NOT, Op.ROUND, Op.SIN, Op.SQRT], _PLAIN_UNARY),
    **dict.fromkeys([Op.EQUAL, Op.LESS, Op.LESS_EQUAL, Op.NOT_EQUAL], _PLAIN_BINARY | Trait.COMPARISON),
    **dict.fromkeys([Op.LOGICAL_AND, Op.LOGICAL_OR], _PLAIN_BINARY),
    Op.DIV: _PLAIN_BINARY | Trait.ACTIVATION,
    **dict.fromkeys([Op.CUMSUM, Op.SELECT_V2], Trait.UNQUANTIZED),
    **dict.fromkeys([Op.CALL, Op.RESULT], Trait.UNQUANTIZED | Trait.OPAQUE),
}


def having(trait: Trait) -> frozenset[Op]:
    return frozenset(op for op, traits in TRAITS.items() if traits & trait)


UNARY, BINARY, ELEMENTWISE = map(having, (Trait.UNARY, Trait.BINARY, Trait.UNARY | Trait.BINARY))
WEIGHTED, DENSE, WINDOWED, POOLS = map(having, (Trait.WEIGHTED, Trait.DENSE, Trait.WINDOWED, Trait.POOL))
REDUCTIONS, RESIZES, WITH_ACTIVATION = map(having, (Trait.REDUCTION, Trait.RESIZE, Trait.ACTIVATION))
MOVES, VIEWS, PADS = map(having, (Trait.MOVE, Trait.VIEW, Trait.PADDING))
COMPARISONS, QUANTIZABLE = having(Trait.COMPARISON), frozenset(Op) - having(Trait.UNQUANTIZED)
OPAQUE = having(Trait.OPAQUE)

# What TFLite Micro's kernels take in place of quantized values.
UNQUANTIZED_DTYPES = {
    op: frozenset(map(np.dtype, names.split()))
    for ops, names in (
        (set(Op) - {Op.QUANTIZE, Op.DEQUANTIZE}, "float32"),
        ([Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MAXIMUM, Op.MINIMUM, Op.LESS, Op.LESS_EQUAL], "float32 int32"),
        ([Op.EQUAL, Op.NOT_EQUAL], "float32 int32 bool"),
        ([Op.LOGICAL_AND, Op.LOGICAL_OR, Op.LOGICAL_NOT], "bool"),
        ([Op.GATHER, Op.MIRROR_PAD], "float32 int8"),
        ([Op.TRANSPOSE, Op.SELECT_V2], "float32 int8 int16"),
        ([Op.PAD], "float32 int8 int16 int32"),
        ([Op.CAST, Op.CONCATENATION, Op.SLICE], "float32 int8 int16 int32 bool"),
        ([Op.RESHAPE], "float32 int8 int16 int32 bool uint8"),
    )
    for op in ops
}


def value_inputs(op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Without the condition or the indices that choose among them."""
    return inputs[1:] if op is Op.SELECT_V2 else inputs[:1] if op is Op.GATHER else inputs


def is_quantized(node: Node) -> bool:
    """Whether the node reads or makes quantized values, as opposed to floats, plain integers or booleans."""
    return node.op is Op.QUANTIZE or (node.op in QUANTIZABLE and node.inputs[0].quantization is not None)


def has_unquantized_values(node: Node) -> bool:
    """Whether only a CPU could run the node. Quantizing floats and dequantizing count too."""
    return node.op is Op.DEQUANTIZE or node.op not in QUANTIZABLE or node.inputs[0].quantization is None


def operators(graph: Graph) -> list[Node]:
    """The nodes that are operators in the graph's file, in its order."""
    return [node for node in graph.nodes if node.op is not Op.RESULT]


def has_calls(graph: Graph) -> bool:
    return any(node.op is Op.CALL for node in graph.nodes)


def results(node: Node, graph: Graph) -> list[Tensor]:
    """What an operator writes."""
    if node.op is not Op.CALL:
        return [node.output]
    found = (user for user in graph.users[node.output] if user.op is Op.RESULT)
    return [result.output for result in sorted(found, key=lambda result: result["position"])]


def multiply_adds(node: Node) -> int:
    if node.op is Op.BATCH_MATMUL:
        return node.output.size * node.inputs[0].shape[-2 if node["adjoint"][0] else -1]
    positions = node.inputs[0] if node.op is Op.TRANSPOSE_CONV else node.output
    return positions.size // positions.shape[-1] * node.inputs[1].size if node.op in WEIGHTED else 0


def keeps_channels_apart(node: Node) -> bool:
    """Whether each index of the output's last axis comes from that index of the inputs' alone."""
    x = node.inputs[0]
    if node.op in REDUCTIONS:
        return x.rank - 1 not in node["axes"]
    if node.op in PADS or node.op is Op.DEPTHWISE_CONV_2D:
        return x.shape[-1] == node.output.shape[-1]
    return node.op in ELEMENTWISE or node.op in POOLS or node.op in RESIZES


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def outputs(self, size: int) -> int:
        return (self.before + size + self.after - self.span) // self.stride + 1

    def padded(self, before: int, after: int) -> Window:
        return Window(self.kernel, self.stride, self.dilation, before, after)

    def reaching(self, size: int) -> Window:
        """Without the padding at the end that no window reaches."""
        reach = (self.outputs(size) - 1) * self.stride + self.span
        return self.padded(self.before, max(reach - size - self.before, 0))

    def same(self, size: int) -> Window:
        """This window with TFLite's SAME padding, which puts the odd element at the end."""
        total = max((-(-size // self.stride) - 1) * self.stride + self.span - size, 0)
        return self.padded(total // 2, total - total // 2)


def window(node: Node) -> tuple[Window, ...]:
    """The vertical and horizontal windows of a convolution or pooling node."""
    return _windows(node.op, node.inputs, node.options)


def _windows(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> tuple[Window, ...]:
    kernel = options["kernel"] if op in POOLS else inputs[1].shape[1:3]
    bare = tuple(map(Window, kernel, options["stride"], options.get("dilation", (1, 1))))
    return tuple(map(Window.same, bare, inputs[0].shape[1:3])) if options["padding"] is Padding.SAME else bare


def output_shape(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    """The shape that an operator gives. Raises `GraphError` if the inputs and options do not fit together."""
    axes = [options["axis"]] if "axis" in options else options.get("axes", ())
    try:
        _need(all(0 <= axis < inputs[0].rank for axis in axes), "an axis is out of range")
        shape = _SHAPE_RULES[op](op, inputs, options)
    except (ValueError, IndexError, ZeroDivisionError) as error:
        raise GraphError(f"{op} cannot take shapes {[t.shape for t in inputs]} with {dict(options)}: {error}") from None
    return tuple(map(int, shape))


def _need(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _output_channels(op: Op, inputs: Sequence[Tensor]) -> int:
    x, weights, *bias = inputs
    if op is Op.DEPTHWISE_CONV_2D:
        channels = weights.shape[3]
        _need(weights.shape[0] == 1 and channels % x.shape[3] == 0, "the weights do not fit the input")
    else:
        channels = weights.shape[0]
        _need(weights.shape[-1] == x.shape[-1], "the weights do not fit the input")
    _need(weights.rank == (2 if op is Op.FULLY_CONNECTED else 4), "the weights have the wrong rank")
    _need([b.shape for b in bias] in ([], [(channels,)]), "the bias does not fit the weights")
    return channels


def _windowed(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    batch, height, width, channels = inputs[0].shape
    rows, columns = windows = _windows(op, inputs, options)
    _need(all(min(w.kernel, w.stride, w.dilation) > 0 for w in windows), "a kernel, stride or dilation is not positive")
    _need(min(rows.outputs(height), columns.outputs(width)) > 0, "the kernel is larger than the input")
    return (
        batch,
        rows.outputs(height),
        columns.outputs(width),
        channels if op in POOLS else _output_channels(op, inputs),
    )


def _transpose_conv(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    batch, _, _, _ = inputs[0].shape
    _need(min(*options["stride"], *options["size"]) > 0, "a stride or size is not positive")
    return batch, *options["size"], _output_channels(op, inputs)


def _batch_matmul(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    a, b = inputs
    (rows, inner), (other, columns) = (
        t.shape[-2:][:: -1 if swap else 1] for t, swap in zip(inputs, options["adjoint"])
    )
    _need(inner == other, "the inner sizes differ")
    return *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns


def _elementwise(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    _need(len(inputs) == (3 if op is Op.SELECT_V2 else 2 if op in BINARY else 1), "the number of inputs is wrong")
    shapes = {tensor.shape for tensor in inputs}
    return np.broadcast_shapes(*shapes) if len(shapes) > 1 else inputs[0].shape


def _reduction(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    (x,) = inputs
    axes, keep = ((options["axis"],), False) if op is Op.ARG_MAX else (options["axes"], options["keep_dims"])
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes)


def _resize(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    batch, _, _, channels = inputs[0].shape
    height, width = options["size"]
    return batch, height, width, channels


def _concatenation(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    axis, first = options["axis"], inputs[0].shape
    _need(len({(t.rank, t.shape[:axis], t.shape[axis + 1 :]) for t in inputs}) == 1, "the other axes differ")
    return *first[:axis], sum(t.shape[axis] for t in inputs), *first[axis + 1 :]


def _gather(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    (x, indices), axis = inputs, options["axis"]
    return *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]


def _pad(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    (x,) = inputs
    sides = list(zip(x.shape, options["pads"], strict=True))
    _need(all(min(pad) >= 0 for _, pad in sides), "a padding is negative")
    if op is Op.MIRROR_PAD:
        _need(all(max(pad) < size + options["symmetric"] for size, pad in sides), "there is too little to mirror")
    return tuple(size + sum(pad) for size, pad in sides)


def _reshape(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    (x,) = inputs
    _need(math.prod(options["shape"]) == x.size, "the sizes differ")
    return options["shape"]


def _slice(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    (x,) = inputs
    for extent, begin, size, step in zip(x.shape, options["begin"], options["size"], options["step"], strict=True):
        _need(begin >= 0 and size > 0 and step > 0 and begin + (size - 1) * step < extent, "the slice is out of range")
    return options["size"]


def _transpose(op: Op, inputs: Sequence[Tensor], options: Mapping[str, Any]) -> Shape:
    (x,) = inputs
    _need(sorted(options["perm"]) == list(range(x.rank)), "that is no permutation")
    return tuple(x.shape[axis] for axis in options["perm"])


_SHAPE_RULES: dict[Op, Callable[[Op, Sequence[Tensor], Mapping[str, Any]], Shape]] = {
    **dict.fromkeys(WINDOWED, _windowed),
    **dict.fromkeys(ELEMENTWISE | {Op.SELECT_V2, Op.SOFTMAX, Op.CUMSUM}, _elementwise),
    **dict.fromkeys(REDUCTIONS | {Op.ARG_MAX}, _reduction),
    **dict.fromkeys(RESIZES, _resize),
    **dict.fromkeys(PADS, _pad),
    Op.TRANSPOSE_CONV: _transpose_conv,
    Op.FULLY_CONNECTED: lambda op, inputs, _: (*inputs[0].shape[:-1], _output_channels(op, inputs)),
    Op.BATCH_MATMUL: _batch_matmul,
    Op.CONCATENATION: _concatenation,
    Op.GATHER: _gather,
    Op.RESHAPE: _reshape,
    Op.SLICE: _slice,
    Op.TRANSPOSE: _transpose,
    Op.CALL: lambda *_: (0,),
    Op.RESULT: lambda op, inputs, options: options["shape"],
}
