"""Keras models work out shapes as they run. With the inputs' shapes fixed, that arithmetic is on constants."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import GraphError
from ..ir import Op, Tensor
from ..ir.verify import verify_node
from .operators import Operator, decode

_MOST_VALUES = 1 << 16
_BOX = "begin", "size", "step"


def _fill(o: Operator, shape: np.ndarray, value: np.ndarray) -> np.ndarray:
    if math.prod(shape.tolist()) > _MOST_VALUES:
        raise GraphError("fills too many values")
    return np.full(shape, value)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "SHAPE": lambda o, _: o.x.shape,
    "FILL": _fill,
    "FLOOR_DIV": lambda o, a, b: a // b,
    "FLOOR_MOD": lambda o, a, b: a % b,
    "REDUCE_PROD": lambda o, x, axes: x.prod(tuple(axes.ravel())).reshape(o.output.shape),
}
_BY_NODE: dict[Op, Callable[..., Any]] = {
    Op.ADD: lambda node, a, b: a + b,
    Op.SUB: lambda node, a, b: a - b,
    Op.MUL: lambda node, a, b: a * b,
    Op.MAXIMUM: lambda node, a, b: np.maximum(a, b),
    Op.MINIMUM: lambda node, a, b: np.minimum(a, b),
    Op.CAST: lambda node, x: x,
    Op.CONCATENATION: lambda node, *parts: np.concatenate(parts, node["axis"]),
    Op.GATHER: lambda node, x, indices: x.take(indices, node["axis"]),
    Op.RESHAPE: lambda node, x: x.reshape(node.output.shape),
    Op.SLICE: lambda node, x: x[tuple(slice(b, b + n * s, s) for b, n, s in zip(*map(node.__getitem__, _BOX)))],
}


@np.errstate(all="ignore")
def folded(o: Operator) -> list[Tensor] | None:
    """The outputs as constants, for SHAPE or an operator on constants. None if it does more than shapes need."""
    if o.name != "SHAPE" and max(t.size for t in o.inputs) * len(o.inputs) > _MOST_VALUES:
        return None
    if o.name in _BY_NAME:
        data = np.array(_BY_NAME[o.name](o, *(t.data for t in o.inputs))).astype(o.output.dtype)
        return [replace(o.output, shape=data.shape, data=data)]
    values = {tensor: tensor.values for tensor in o.inputs}
    for node in decode(o):
        verify_node(node)
        if node.op not in _BY_NODE or node.output.dtype.name not in ("int32", "int64"):
            return None
        if node.output.size > _MOST_VALUES or node.options.get("activation", "NONE") != "NONE":
            return None
        values[node.output] = np.array(_BY_NODE[node.op](node, *map(values.get, node.inputs))).astype(node.output.dtype)
    return [replace(output, data=values[output]) for output in o.outputs]
