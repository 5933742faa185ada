"""Turns a file's operators into nodes: those that we write, and the encodings that other converters use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..errors import GraphError
from ..ir import Activation, Builder, Node, Op, Origin, Shape, Tensor, output_shape
from ..ir.ops import OPAQUE, REDUCTIONS, UNQUANTIZED_DTYPES
from .tables import listed
from .vocabulary import ENCODINGS, FIELDS

_MAX_OPERAND = 64
_MAX_GROUPS = 4096


@dataclass
class Operator:
    """An operator as the file has it, and the nodes that it becomes."""

    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    table_name: str
    raw_table: Any
    origin: Origin
    signatures: Sequence[Shape] = ()  # of the outputs, with -1 for a size that the file leaves open
    nodes: list[Node] = field(default_factory=list)

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    @property
    def output(self) -> Tensor:
        if len(self.outputs) != 1:
            raise GraphError(f"has {len(self.outputs)} outputs")
        return self.outputs[0]

    def table(self, name: str) -> Any:
        """The options table, or its defaults where the file has none."""
        kind = getattr(schema, f"{name}T")
        if self.raw_table is None or self.table_name != name:
            return kind()
        return kind.InitFromBuf(self.raw_table.Bytes, self.raw_table.Pos)

    def integers(self, position: int) -> Any:
        """A small constant input: a tuple, or a tuple of pairs."""
        data = self.inputs[position].data if position < len(self.inputs) else None
        if data is None or data.dtype.kind != "i" or data.size > _MAX_OPERAND:
            raise GraphError(f"needs a short integer constant as input {position}")
        return tuple(map(tuple, data.tolist())) if data.ndim == 2 else tuple(data.ravel().tolist())

    def emit(self, op: Op, inputs: Sequence[Tensor], output: Tensor | None = None, **options: Any) -> Tensor:
        """Without `output`, the node writes a new tensor that is quantized like its input."""
        if output is None:
            output = replace(inputs[0], shape=output_shape(op, inputs, options), data=None, name="")
        elif self.is_open(output):
            output = self.settled(output, output_shape(op, inputs, options))
        self.nodes.append(Node(op, tuple(inputs), output, options, self.origin))
        return output

    def is_open(self, output: Tensor) -> bool:
        return any(output is each and -1 in signature for each, signature in zip(self.outputs, self.signatures))

    def settled(self, output: Tensor, shape: Shape) -> Tensor:
        """The converter states 1 for every size that it leaves open. This gives an output the sizes of `shape`."""
        if not self.is_open(output):
            return output
        position = self.outputs.index(output)
        signature = self.signatures[position]
        if len(signature) != len(shape) or any(size not in (-1, known) for size, known in zip(signature, shape)):
            shape = _solved(signature, math.prod(shape)) if signature.count(-1) == 1 else output.shape
        if shape != output.shape:
            self.outputs[position] = replace(output, shape=shape)
        return self.outputs[position]

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.emit(Op.RESHAPE, [x], shape=shape)

    def emit_reshaped(self, op: Op, inputs: Sequence[Tensor], output: Tensor, **options: Any) -> None:
        """For an operator that may give its result another shape than the IR's does."""
        shape = output_shape(op, inputs, options)
        output = self.settled(output, shape)
        if shape != output.shape:
            inputs = [self.emit(op, inputs, replace(output, shape=shape, name=""), **options)]
            op, options = Op.RESHAPE, {"shape": output.shape}
        self.nodes.append(Node(op, tuple(inputs), output, options, self.origin))


def is_known(name: str) -> bool:
    return name in _DECODERS


def decode(operator: Operator) -> list[Node]:
    if not is_known(operator.name):
        raise GraphError("is not supported")
    if not operator.inputs:
        raise GraphError("has no inputs")
    _DECODERS[operator.name](operator)
    return operator.nodes


def _solved(shape: Shape, size: int) -> Shape:
    return tuple(size // max(-math.prod(shape), 1) if extent == -1 else extent for extent in shape)


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise GraphError(f"has axis {axis} at rank {rank}")
    return axis % rank


def _options(o: Operator, op: Op) -> dict[str, Any]:
    encoding = ENCODINGS[op]
    table = o.table(encoding.table) if encoding.fields else None
    options = {name: FIELDS[name].load(table) for name in encoding.fields}
    return options | {name: o.integers(1 + position) for position, name in enumerate(encoding.operands)}


def _plain(o: Operator) -> None:
    op = Op(o.name)
    o.emit(op, o.inputs[:1] if ENCODINGS[op].operands else o.inputs, o.output, **_options(o, op))


def _convolution(o: Operator) -> None:
    """A grouped convolution becomes one for each group."""
    x, weights, *bias = o.inputs
    groups, options = x.shape[3] // weights.shape[3], _options(o, Op.CONV_2D)
    if not 1 < groups <= _MAX_GROUPS or x.shape[3] % weights.shape[3] or weights.shape[0] % groups:
        o.emit(Op.CONV_2D, o.inputs, o.output, **options)
        return
    if not all(tensor.is_constant for tensor in (weights, *bias)):
        raise GraphError("needs constant weights and bias")
    parts, size, count = [], (*x.shape[:3], weights.shape[3]), weights.shape[0] // groups
    for group in range(groups):
        inputs = [o.emit(Op.SLICE, [x], begin=(0, 0, 0, group * size[3]), size=size, step=(1,) * 4)]
        inputs += [constant.take(0, range(group * count, (group + 1) * count)) for constant in (weights, *bias)]
        part = replace(o.output, shape=output_shape(Op.CONV_2D, inputs, options), name="")
        parts.append(o.emit(Op.CONV_2D, inputs, part, **options))
    o.emit(Op.CONCATENATION, parts, o.output, axis=3)


def _transpose_conv(o: Operator) -> None:
    _, weights, x, *bias = o.inputs
    size = (o.integers(0) if o.is_open(o.output) else o.output.shape)[1:3]
    o.emit(Op.TRANSPOSE_CONV, [x, weights, *bias], o.output, size=size, **_options(o, Op.TRANSPOSE_CONV))


def _fully_connected(o: Operator) -> None:
    if o.table("FullyConnectedOptions").weightsFormat:
        raise GraphError("has shuffled weights")
    x, weights, *bias = o.inputs
    bias = [b if b.data is None else replace(b, shape=(b.size,), data=b.data.ravel()) for b in bias]
    if x.shape[-1] != weights.shape[-1]:
        x = o.reshape(x, (x.size // weights.shape[-1], weights.shape[-1]))
    o.emit_reshaped(Op.FULLY_CONNECTED, [x, weights, *bias], o.output, **_options(o, Op.FULLY_CONNECTED))


def _reduction(o: Operator) -> None:
    options = _options(o, Op(o.name))
    options["axes"] = tuple(sorted({_axis(axis, o.x.rank) for axis in options["axes"]}))
    o.emit_reshaped(Op(o.name), [o.x], o.output, **options)


def _arg_max(o: Operator) -> None:
    (axis,) = o.integers(1)
    o.emit_reshaped(Op.ARG_MAX, [o.x], o.output, axis=_axis(axis, o.x.rank))


def _cumsum(o: Operator) -> None:
    table, (axis,) = o.table("CumsumOptions"), o.integers(1)
    if table.exclusive or table.reverse:
        raise GraphError("is exclusive or reversed")
    o.emit(Op.CUMSUM, [o.x], o.output, axis=_axis(axis, o.x.rank))


def _greater(o: Operator) -> None:
    o.emit(Op(o.name.replace("GREATER", "LESS")), o.inputs[::-1], o.output)


def _concatenation(o: Operator) -> None:
    table = o.table("ConcatenationOptions")
    if FIELDS["activation"].load(table) is not Activation.NONE:
        raise GraphError("has a fused activation")
    o.emit(Op.CONCATENATION, o.inputs, o.output, axis=_axis(table.axis, o.output.rank))


def _pack(o: Operator) -> None:
    axis = _axis(o.table("PackOptions").axis, o.output.rank)
    parts = [o.reshape(t, (*t.shape[:axis], 1, *t.shape[axis:])) for t in o.inputs]
    o.emit(Op.CONCATENATION, parts, o.output, axis=axis)


def _gather(o: Operator) -> None:
    table = o.table("GatherOptions")
    if table.batchDims:
        raise GraphError("has batch dimensions")
    o.emit(Op.GATHER, o.inputs, o.output, axis=_axis(table.axis, o.x.rank))


def _reverse(o: Operator) -> None:
    """As in a bidirectional LSTM."""
    axis, *others = (_axis(axis, o.x.rank) for axis in o.integers(1))
    if others or o.x.dtype not in UNQUANTIZED_DTYPES[Op.GATHER]:
        raise GraphError("needs one axis, and int8 or float32")
    o.emit(Op.GATHER, [o.x, Builder.constant(np.arange(o.x.shape[axis], dtype=np.int32)[::-1])], o.output, axis=axis)


def _pad(o: Operator) -> None:
    value = o.x.zero
    if len(o.inputs) > 2:
        if (data := o.inputs[2].data) is None or data.dtype != o.x.dtype:
            raise GraphError(f"needs a constant of {o.x.dtype} to pad with")
        value = data.item()
    o.emit(Op.PAD, [o.x], o.output, pads=o.integers(1), value=value)


def _reshape(o: Operator) -> None:
    shape = o.x.shape
    if o.is_open(o.output) and o.name == "EXPAND_DIMS":
        axis = _axis(o.integers(1)[0], o.x.rank + 1)
        shape = (*shape[:axis], 1, *shape[axis:])
    elif o.is_open(o.output) and o.name == "SQUEEZE":
        axes = {_axis(axis, o.x.rank) for axis in listed(o.table("SqueezeOptions").squeezeDims)}
        shape = tuple(size for axis, size in enumerate(shape) if (axis not in axes if axes else size > 1))
    elif o.is_open(o.output) and o.inputs[1:]:
        shape = _solved(o.integers(1), o.x.size)
    output = o.settled(o.output, shape)
    o.emit(Op.RESHAPE, [o.x], output, shape=output.shape)


def _transpose(o: Operator) -> None:
    o.emit(Op.TRANSPOSE, [o.x], o.output, perm=tuple(_axis(axis, o.x.rank) for axis in o.integers(1)))


def _slice(o: Operator) -> None:
    begin = o.integers(1)
    size = tuple(whole - first if n == -1 else n for whole, first, n in zip(o.x.shape, begin, o.integers(2)))
    o.emit(Op.SLICE, [o.x], o.output, begin=begin, size=size, step=(1,) * o.x.rank)


def _strided_slice(o: Operator) -> None:
    table = o.table("StridedSliceOptions")
    if table.ellipsisMask or table.newAxisMask or table.offset:
        raise GraphError("has an ellipsis, a new axis or relative ends")
    ranges = [range(size) for size in o.x.shape]
    for axis, (begin, end, step) in enumerate(zip(o.integers(1), o.integers(2), o.integers(3), strict=True)):
        if step <= 0:
            raise GraphError(f"has step {step}")
        begin = None if table.beginMask >> axis & 1 else begin
        if table.shrinkAxisMask >> axis & 1:
            ranges[axis] = ranges[axis][begin:][:1]
        else:
            ranges[axis] = ranges[axis][begin : None if table.endMask >> axis & 1 else end : step]
    begin, size, step = zip(*((r.start, len(r), r.step) for r in ranges))
    o.emit_reshaped(Op.SLICE, [o.x], o.output, begin=begin, size=size, step=step)


def _cut(o: Operator, x: Tensor, axis: int, sizes: Sequence[int]) -> None:
    begin = [0] * x.rank
    for output, length in zip(o.outputs, sizes):
        size = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        o.emit_reshaped(Op.SLICE, [x], output, begin=tuple(begin), size=size, step=(1,) * x.rank)
        begin[axis] += length


def _split(o: Operator) -> None:
    x, (axis,) = (o.inputs[1], o.integers(0)) if o.name == "SPLIT" else (o.x, o.integers(2))
    axis = _axis(axis, x.rank)
    sizes = [output.shape[axis] for output in o.outputs]
    if sum(sizes) != x.shape[axis]:
        raise GraphError("has parts that do not add up")
    _cut(o, x, axis, sizes)


def _unpack(o: Operator) -> None:
    _cut(o, o.x, _axis(o.table("UnpackOptions").axis, o.x.rank), [1] * len(o.outputs))


def _move_blocks(o: Operator) -> None:
    """SPACE_TO_DEPTH and DEPTH_TO_SPACE are the same transpose of different views."""
    gathers = o.name == "SPACE_TO_DEPTH"
    block = o.table("SpaceToDepthOptions" if gathers else "DepthToSpaceOptions").blockSize
    if block < 1 or o.x.rank != 4:
        raise GraphError(f"has block size {block} at rank {o.x.rank}")
    batch, height, width, depth = o.x.shape
    coarse, fine = (batch, height // block, width // block, depth * block**2), (height * block, width * block)
    output = o.settled(o.output, coarse if gathers else (batch, *fine, depth // block**2))
    *rows, width, depth = (output if gathers else o.x).shape
    middle = (block, width) if gathers else (width, block)
    blocks = o.reshape(o.x, (math.prod(rows), *middle, depth // block))
    o.emit_reshaped(Op.TRANSPOSE, [blocks], output, perm=(0, 2, 1, 3))


def _space_to_batch(o: Operator) -> None:
    """With BATCH_TO_SPACE_ND after it, this is how Keras dilates a convolution. Each axis takes a transpose."""
    x, blocks, sides = o.x, o.integers(1), o.integers(2)
    pads = ((0, 0), *sides, *[(0, 0)] * (x.rank - 1 - len(blocks)))
    x = o.emit(Op.PAD, [x], pads=pads, value=x.zero) if any(map(any, pads)) else x
    for axis, block in reversed(list(enumerate(blocks, start=1))):
        if block < 1 or x.shape[axis] % block:
            raise GraphError(f"has block size {block}")
        shape = (x.shape[0] * block, *x.shape[1:axis], x.shape[axis] // block, *x.shape[axis + 1 :])
        phases = o.reshape(x, (math.prod(x.shape[: axis + 1]) // block, block, math.prod(x.shape[axis + 1 :])))
        x = o.reshape(o.emit(Op.TRANSPOSE, [phases], perm=(1, 0, 2)), shape)
    # Where the stated shape is wrong, only LiteRT runs the file, so its padding is the one that counts.
    if x.zero and any(map(any, pads)) and x.shape == o.output.shape:
        raise GraphError("pads with the zero point in LiteRT, and with whatever is in the arena in TFLite Micro")
    o.emit(Op.RESHAPE, [x], o.output, shape=x.shape)


def _batch_to_space(o: Operator) -> None:
    x, blocks, crops = o.x, o.integers(1), o.integers(2)
    for axis, block in enumerate(blocks, start=1):
        if block < 1 or x.shape[0] % block:
            raise GraphError(f"has block size {block}")
        shape = (x.shape[0] // block, *x.shape[1:axis], x.shape[axis] * block, *x.shape[axis + 1 :])
        phases = o.reshape(x, (block, math.prod(x.shape[: axis + 1]) // block, math.prod(x.shape[axis + 1 :])))
        x = o.reshape(o.emit(Op.TRANSPOSE, [phases], perm=(1, 0, 2)), shape)
    sides = ((0, 0), *crops, *[(0, 0)] * (x.rank - 1 - len(blocks)))
    size = tuple(whole - sum(crop) for whole, crop in zip(x.shape, sides, strict=True))
    o.emit(Op.SLICE, [x], o.output, begin=tuple(before for before, _ in sides), size=size, step=(1,) * x.rank)


_DECODERS: dict[str, Callable[[Operator], None]] = {
    **dict.fromkeys(set(Op) - OPAQUE, _plain),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys([Op.RESHAPE, "SQUEEZE", "EXPAND_DIMS"], _reshape),
    **dict.fromkeys([Op.PAD, "PADV2"], _pad),
    **dict.fromkeys(["SPLIT", "SPLIT_V"], _split),
    **dict.fromkeys(["SPACE_TO_DEPTH", "DEPTH_TO_SPACE"], _move_blocks),
    **dict.fromkeys(["GREATER", "GREATER_EQUAL"], _greater),
    Op.ARG_MAX: _arg_max,
    Op.CONCATENATION: _concatenation,
    Op.CONV_2D: _convolution,
    Op.CUMSUM: _cumsum,
    Op.FULLY_CONNECTED: _fully_connected,
    Op.GATHER: _gather,
    Op.SLICE: _slice,
    Op.TRANSPOSE: _transpose,
    Op.TRANSPOSE_CONV: _transpose_conv,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "PACK": _pack,
    "REVERSE_V2": _reverse,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "STRIDED_SLICE": _strided_slice,
    "UNPACK": _unpack,
}
