"""Runs an IR graph in plain NumPy, with nothing to compile and no memory plan."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ..ir import Graph, Node, Op, Tensor, window
from ..ir.ops import BINARY, OPAQUE, UNARY, WEIGHTED, is_quantized
from . import arithmetic, softmax, unquantized, windows
from .checks import bad_index, checked_inputs, require_numbers
from .fixed_point import clamp, rounding_shift
from .state import State
from .tables import lookup_table

Array = np.ndarray
Compute = Callable[[Node, Sequence[Array]], Array]


class Evaluator:
    """Gives the same bits as `Simulator`. RSQRT of a negative value, which that refuses, is the largest output here."""

    def __init__(self, graph: Graph, compute: Compute | None = None, stand_ins: bool = False) -> None:
        """`compute` takes the place of `evaluate`. `State` explains `stand_ins`."""
        self.graph, self._compute, self._state = graph, compute or evaluate, new_state(stand_ins)

    def reset(self) -> None:
        self._state.reset()

    def run(self, *arrays: ArrayLike) -> tuple[Array, ...]:
        values = self.trace(*arrays)
        return tuple(values[tensor] for tensor in self.graph.outputs)

    def trace(self, *arrays: ArrayLike) -> dict[Tensor, Array]:
        """The value of every activation."""
        return _trace(self.graph, self._state, checked_inputs(self.graph.inputs, arrays), self._compute)


def new_state(stand_ins: bool) -> State:
    return State(lambda graph, state: _trace(graph, state, (), evaluate), stand_ins)


def _trace(graph: Graph, state: State, arrays: Sequence[Array], compute: Compute) -> dict[Tensor, Array]:
    values = dict(zip(graph.inputs, arrays))
    for node in graph.nodes:
        step = state.evaluate if node.op in OPAQUE else compute
        values[node.output] = step(node, [values[t] if t.data is None else t.data for t in node.inputs])
    return values


def evaluate(node: Node, inputs: Sequence[Array]) -> Array:
    """The output of one node, given all of its inputs, constants included."""
    with np.errstate(all="ignore"):
        return np.array(function_of(node)(*inputs), node.output.dtype, order="C").reshape(node.output.shape)


def function_of(node: Node) -> Callable[..., ArrayLike]:
    """Gives the node's values in order, but in any shape and dtype."""
    is_plain = node.op in unquantized.OPERATORS and not is_quantized(node)
    return unquantized.function_of(node) if is_plain else partial(_OPERATORS[node.op], node)


def _centred(tensor: Tensor, values: Array) -> Array:
    """As float64, in which sums of products stay exact, and for which NumPy has a fast matrix product."""
    return np.subtract(values, tensor.q.zero_point, dtype=np.float64)


def _from_products(node: Node, sums: Array, bias: Sequence[Array] = ()) -> Array:
    accumulator = sum(bias, sums.astype(np.int64)).astype(arithmetic.accumulator_type(node))
    return arithmetic.product_output(node)(accumulator)


def _layer(node: Node, x: Array, weights: Array, *bias: Array) -> Array:
    return _from_products(node, windows.PRODUCTS[node.op](node, _centred(node.inputs[0], x), weights), bias)


def _batch_matmul(node: Node, *operands: Array) -> Array:
    return _from_products(node, windows.batch_matmul(node, *map(_centred, node.inputs, operands)))


def _average_pool(node: Node, x: Array) -> Array:
    total = sum(tap for _, _, tap in windows.taps(node, x.astype(np.int32)))
    counts = np.outer(*map(arithmetic.window_counts, window(node), x.shape[1:3]))[:, :, None]
    return clamp(arithmetic.rounded_mean(total, counts), *node["activation"].limits(node.output.q))


def _max_pool(node: Node, x: Array) -> Array:
    low, high = node["activation"].limits(node.output.q)
    return clamp(windows.largest(node, x, low), low, high)


def _unary(node: Node, x: Array) -> Array:
    if x.dtype.kind != "f":
        return lookup_table(node).take(x)
    require_numbers(x)
    q = node.output.q
    return arithmetic.quantize_floats(x, q.scale, q.zero_point, *q.limits)


def _softmax(node: Node, x: Array) -> Array:
    bits = node.output.q.bits
    weights = softmax.weight_table(node)[x.max(-1, keepdims=True).astype(np.int32) - x]
    total = softmax.summand(weights, bits).sum(-1, np.int64, keepdims=True)
    return softmax.divider(total, bits, softmax.reciprocal_table())(weights)


def _sum(node: Node, x: Array) -> Array:
    centred = np.subtract(x, node.inputs[0].q.zero_point, dtype=np.int32)
    return arithmetic.reduction_output(node)(centred.sum(tuple(node["axes"]), np.int32, keepdims=True))


def _bilinear(node: Node, x: Array) -> Array:
    rows, columns = arithmetic.bilinear_sources(node)
    tall = sum(x[:, index] * weight[:, None, None] for index, weight in rows)
    return rounding_shift(sum(np.take(tall, index, 2) * w[:, None] for index, w in columns), arithmetic.BILINEAR_BITS)


def _nearest(node: Node, x: Array) -> Array:
    rows, columns = arithmetic.nearest_sources(node)
    return x[:, rows[:, None], columns]


def _gather(node: Node, x: Array, indices: Array) -> Array:
    if indices.min() < 0 or indices.max() >= x.shape[node["axis"]]:
        raise bad_index(node)
    return x.take(indices, node["axis"])


def _slice(node: Node, x: Array) -> Array:
    return x[tuple(slice(b, b + n * step, step) for b, n, step in zip(node["begin"], node["size"], node["step"]))]


_OPERATORS: dict[Op, Callable[..., ArrayLike]] = {
    **dict.fromkeys(UNARY, _unary),
    **dict.fromkeys(BINARY, lambda node, a, b: arithmetic.binary_formula(node)(a.astype(np.int32), b.astype(np.int32))),
    **dict.fromkeys(WEIGHTED, _layer),
    Op.BATCH_MATMUL: _batch_matmul,
    Op.AVERAGE_POOL_2D: _average_pool,
    Op.MAX_POOL_2D: _max_pool,
    Op.SOFTMAX: _softmax,
    Op.MEAN: _sum,
    Op.SUM: _sum,
    Op.REDUCE_MAX: lambda node, x: x.max(tuple(node["axes"])),
    Op.REDUCE_MIN: lambda node, x: x.min(tuple(node["axes"])),
    Op.ARG_MAX: lambda node, x: x.argmax(node["axis"]),
    Op.RESIZE_BILINEAR: _bilinear,
    Op.RESIZE_NEAREST_NEIGHBOR: _nearest,
    Op.CONCATENATION: lambda node, *parts: np.concatenate(parts, node["axis"]),
    Op.GATHER: _gather,
    Op.MIRROR_PAD: lambda node, x: np.pad(x, node["pads"], "symmetric" if node["symmetric"] else "reflect"),
    Op.PAD: lambda node, x: np.pad(x, node["pads"], constant_values=node["value"]),
    Op.RESHAPE: lambda node, x: x,
    Op.SLICE: _slice,
    Op.TRANSPOSE: lambda node, x: x.transpose(node["perm"]),
}
