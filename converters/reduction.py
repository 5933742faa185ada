"""Means over any axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..fx.nodes import aten
from ..ir import Op, Tensor, Window
from .lowering import Lowering
from .pooling import average
from .registry import Rule, converter
from .values import Value


def reduced_axes(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(dim % x.rank for dim in dims) if x.rank else []


def reduce(b: Lowering, op: Op, x: Value, axes: Sequence[int], keep: bool, **options: Any) -> Value:
    y = b.emit(op, x.tensor, axes=tuple(sorted(map(x.position, axes))), keep_dims=keep, **options)
    return Value(y, x.order if keep else b.without_axes(x, axes))


def as_window(
    b: Lowering, x: Value, axes: Sequence[int], keep: bool, apply: Callable[[Tensor, list[Window]], Tensor]
) -> Value:
    """Reduces with an NHWC window operator, whose one window covers the reduced axes."""
    last = max(map(x.position, axes))
    outer = [axis for axis in x.order[:last] if axis not in axes]
    window, inner = [axis for axis in x.order if axis in axes], list(x.order[last + 1 :])
    x = Value(b.arrange(x, (*outer, *window, *inner)), (*outer, *window, *inner))
    rows, height, width, depth = (
        math.prod(x.shape[a] for a in part) for part in (outer, window[:-1], window[-1:], inner)
    )
    shape = (1, rows, width, depth) if height == 1 else (rows, height, width, depth)
    y = apply(b.reshape(x.tensor, shape), [Window(height), Window(width)])
    kept = [1 if axis in axes else x.shape[axis] for axis in x.order if keep or axis not in axes]
    return Value(b.reshape(y, kept), x.order if keep else b.without_axes(x, axes))


@converter(aten.mean.dim, rule=Rule(bound_by=Op.MEAN))
def mean(b: Lowering, x: Value, dims: Sequence[int] | None, keep: bool, _: Any = None) -> Value:
    axes = reduced_axes(x, dims)
    if not axes:
        return x
    return b.first_of(
        lambda: reduce(b, Op.MEAN, x, axes, keep, quantization=b.wanted),
        lambda: as_window(b, x, axes, keep, lambda image, windows: average(b, image, windows)),
    )


@converter(aten.mean.default, rule=Rule(bound_by=Op.MEAN))
def mean_of_all(b: Lowering, x: Value, _: Any) -> Value:
    return mean(b, x, None, False)
