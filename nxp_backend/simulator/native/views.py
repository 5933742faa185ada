"""Arithmetic on accessors whose offsets are addresses."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ...ir import Accessor, Shape
from .kernels import AXES


def broadcast(view: Accessor, shape: Shape) -> Accessor:
    if view.shape == shape:
        return view
    return Accessor(view.offset, shape, (0,) * (len(shape) - len(view.shape)) + view.strides, view.itemsize)


def reshaped(view: Accessor, shape: Sequence[int]) -> Accessor:
    """For a dense view, or a shape that only adds, drops or splits axes."""
    result = view.reshape(tuple(shape))
    assert result is not None
    return result


def narrowed(view: Accessor, axis: int, begin: int, size: int) -> Accessor:
    shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])
    return Accessor(view.offset + begin * view.strides[axis], shape, view.strides, view.itemsize)


def has_dense_rows(view: Accessor) -> bool:
    return view.shape[-1] == 1 or view.strides[-1] == view.itemsize


def offsets(shape: Shape, strides: Shape) -> np.ndarray:
    """Of every element from the first, in order."""
    result = np.zeros(1, np.int32)
    for size, stride in zip(shape, strides):
        if size > 1:
            result = np.add.outer(result, np.arange(size, dtype=np.int32) * stride).ravel()
    return result


@lru_cache(4096)
def loop_nest(
    shape: Shape, strides: tuple[Shape, ...], itemsizes: Shape
) -> tuple[Shape, Shape, tuple[bool, ...] | None]:
    """Loops that visit every element of several views, the output first: as few and as long as can be.

    Gives their sizes, each one's stride in each view, and which views repeat a value along the innermost loop.
    That is None if some view skips elements there, so that vectors are of no use.
    """
    axes: list[tuple[int, Shape]] = []
    for size, steps in sorted(zip(shape, zip(*strides)), key=lambda axis: -axis[1][0]):
        if size > 1 and axes and axes[-1][1] == tuple(step * size for step in steps):
            axes[-1] = (axes[-1][0] * size, steps)
        elif size > 1:
            axes.append((size, steps))
    axes = [(1, itemsizes)] * (AXES - len(axes)) + axes
    innermost = axes[-1][1]
    dense = innermost[0] == itemsizes[0] and all(step in (0, size) for step, size in zip(innermost, itemsizes))
    if not dense and axes[-1][0] < min(16, axes[-2][0]):
        axes[-2:] = axes[-1], axes[-2]
    return (
        tuple(size for size, _ in axes),
        tuple(step for _, steps in axes for step in steps),
        tuple(step == 0 for step in innermost) if dense else None,
    )
