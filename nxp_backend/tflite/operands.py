"""What an operator needs of its operands beyond their shapes: dtypes, quantization and sane options."""

import math

import numpy as np

from ..errors import GraphError
from ..ir import Graph, Node, Op, Tensor, multiply_adds
from ..ir.ops import COMPARISONS, MOVES, POOLS, UNQUANTIZED_DTYPES, WEIGHTED, is_quantized, value_inputs

MAX_OPERATIONS = 1 << 38  # multiply-adds and elements, in one run
MAX_STRIDE = 1 << 16
MAX_PHASES = 1 << 12  # the product of a transposed convolution's strides
MAX_OVERHANG = 1 << 10
MAX_SCALE = 1e30

_BOOL, _INT8, _UINT8, _INT16, _INT32, _INT64, _FLOAT = map(np.dtype, ("?", "i1", "u1", "i2", "i4", "i8", "f4"))
_QUANTIZED = (_INT8, _INT16)
_INDICES = (_INT32, _INT64)


def check_size(graph: Graph) -> None:
    if (operations := sum(map(_operations, graph.nodes))) > MAX_OPERATIONS:
        raise GraphError(f"it takes {operations} operations, and the limit is {MAX_OPERATIONS}")


def need(condition: object, what: str) -> None:
    if not condition:
        raise GraphError(f"needs {what}")


def typed(tensor: Tensor, *dtypes: np.dtype) -> None:
    if tensor.dtype not in dtypes:
        raise GraphError(f"needs a tensor of {' or '.join(map(str, dtypes))}, not {tensor.dtype}")


def quantized(tensor: Tensor, *dtypes: np.dtype) -> None:
    typed(tensor, *dtypes)
    q = tensor.quantization
    if q is None or q.per_channel:
        raise GraphError("needs one scale for each of its activations")
    if not (1 / MAX_SCALE <= q.scale <= MAX_SCALE and q.limits[0] <= q.zero_point <= q.limits[1]):
        raise GraphError(f"has a tensor of {tensor.dtype} with {q}")


def check_operands(node: Node) -> None:
    x, out = node.inputs[0], node.output
    need(all(tensor.size for tensor in (*node.inputs, out)), "tensors that are not empty")
    steps = (*node.options.get("stride", ()), *node.options.get("dilation", ()))
    need(max(steps, default=1) <= MAX_STRIDE, f"strides and dilations of at most {MAX_STRIDE}")
    if node.op in MOVES:
        _check_move(node)
    elif node.op is Op.QUANTIZE:
        if x.dtype != _FLOAT:
            quantized(x, *_QUANTIZED, _UINT8)
        quantized(out, *_QUANTIZED, _UINT8)
    elif node.op is Op.DEQUANTIZE:
        quantized(x, *_QUANTIZED, _UINT8)
        typed(out, _FLOAT)
    elif node.op is Op.ARG_MAX:
        typed(x, *_QUANTIZED, _FLOAT)
        typed(out, *_INDICES)
    else:
        (_check_quantized if is_quantized(node) else _check_unquantized)(node)
        _check_options(node)


def _check_move(node: Node) -> None:
    if node.op is Op.GATHER:
        typed(node.inputs[1], *_INDICES)
    need(all(len(pad) == 2 for pad in node.options.get("pads", ())), "two paddings for each axis")
    need(node.options.get("symmetric", 0) in (0, 1), "the mode REFLECT or SYMMETRIC")


def _check_unquantized(node: Node) -> None:
    x, *others = value_inputs(node.op, node.inputs)
    typed(x, *sorted(UNQUANTIZED_DTYPES[node.op], key=str))
    for other in others:
        typed(other, x.dtype)
    if node.op is Op.SELECT_V2:
        typed(node.inputs[0], _BOOL)
    if node.op is Op.CAST:
        typed(node.output, *_QUANTIZED, _INT32, _FLOAT)
    else:
        typed(node.output, _BOOL if node.op in COMPARISONS else x.dtype)


def _check_quantized(node: Node) -> None:
    x, out = node.inputs[0], node.output
    quantized(x, *_QUANTIZED)
    quantized(out, x.dtype)
    if node.op in WEIGHTED:
        _check_weights(node)
    elif len(node.inputs) > 1:
        quantized(node.inputs[1], _INT8 if node.op is Op.PRELU else x.dtype)
    need(all(t.q.zero_point == 0 for t in (*node.inputs[:2], out) if t.dtype == _INT16), "zero points of 0 in int16")
    if node.op in (Op.EXP, Op.LOG, Op.HARD_SWISH, Op.RESIZE_BILINEAR):
        typed(x, _INT8)
    if node.op in (Op.LOGISTIC, Op.SOFTMAX):
        need(out.q.zero_point == (-128 if out.dtype == _INT8 else 0), "an output that spans 0 to 1")


def _check_options(node: Node) -> None:
    x = node.inputs[0]
    need(math.isfinite(node.options.get("alpha", 0)), "a finite slope")
    if node.op is Op.SOFTMAX:
        need(x.rank and 0 < node["beta"] < math.inf, "an axis and a positive beta")
    if node.op in POOLS:
        overhang = max(kernel - size for kernel, size in zip(node["kernel"], x.shape[1:3]))
        need(overhang <= MAX_OVERHANG, f"a window at most {MAX_OVERHANG} larger than its input")
    if node.op is Op.TRANSPOSE_CONV:
        need(math.prod(node["stride"]) <= MAX_PHASES, f"strides whose product is at most {MAX_PHASES}")


def _check_weights(node: Node) -> None:
    x, weights, *biases = node.inputs
    need(all(tensor.is_constant for tensor in node.inputs[1:]), "constant weights and bias")
    typed(weights, _INT8)
    wide = [_INT64, _INT32] if node.op in (Op.CONV_2D, Op.FULLY_CONNECTED) else [_INT64]
    for bias in biases:
        typed(bias, *([_INT32] if x.dtype == _INT8 else wide))
    need(weights.quantization and weights.q.zero_point == 0, "weights quantized with zero point 0")
    axis, scales = 3 if node.op is Op.DEPTHWISE_CONV_2D else 0, weights.q.scales
    per_channel = (weights.q.axis, len(scales)) == (axis, weights.shape[axis])
    need(per_channel or len(scales) == 1, "one weight scale, or one for each output channel")
    need(min(scales) >= 0 and sum(scales) <= MAX_SCALE, "weight scales that are finite and not negative")


def _operations(node: Node) -> int:
    x, out = node.inputs[0], node.output
    if node.op is Op.TRANSPOSE_CONV:
        return max(x.size // x.shape[3], out.size // out.shape[3] // math.prod(node["stride"])) * node.inputs[1].size
    return out.size * math.prod(node["kernel"]) if node.op in POOLS else multiply_adds(node) or max(x.size, out.size)
