"""How one tensor is a view of another, and how such views compose."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..ir import Accessor, Node, Op, Shape


@dataclass(frozen=True)
class Slice:
    source: Shape
    begin: Shape
    size: Shape
    step: Shape | None = None

    def __call__(self, accessor: Accessor) -> Accessor:
        return accessor.slice(self.begin, self.size, self.step)


@dataclass(frozen=True)
class Reshape:
    source: Shape
    shape: Shape

    def __call__(self, accessor: Accessor) -> Accessor | None:
        return accessor.reshape(self.shape)

    def inverse(self) -> "Reshape":
        return Reshape(self.shape, self.source)


@dataclass(frozen=True)
class Transpose:
    perm: Shape

    def __call__(self, accessor: Accessor) -> Accessor:
        return accessor.transpose(self.perm)

    def inverse(self) -> "Transpose":
        return Transpose(tuple(map(self.perm.index, range(len(self.perm)))))


@dataclass(frozen=True)
class Shift:
    """A dense tensor that begins some bytes into another."""

    offset: int
    shape: Shape

    def __call__(self, accessor: Accessor) -> Accessor | None:
        shifted = Accessor.dense(accessor.offset + self.offset, self.shape, accessor.itemsize)
        return shifted if accessor.is_contiguous else None


Step = Slice | Reshape | Transpose | Shift


def step_of(node: Node) -> Step:
    source = node.inputs[0].shape
    if node.op is Op.SLICE:
        return Slice(source, node["begin"], node["size"], node["step"])
    return Transpose(node["perm"]) if node.op is Op.TRANSPOSE else Reshape(source, node.output.shape)


def slots(concatenation: Node) -> list[Slice]:
    """Where each input goes in the output."""
    axis, whole = concatenation["axis"], concatenation.output.shape
    begin, places = [0] * len(whole), []
    for part in concatenation.inputs:
        places.append(Slice(whole, tuple(begin), part.shape))
        begin[axis] += part.shape[axis]
    return places


def interior(pad: Node) -> Slice:
    """Where the input goes in the output."""
    return Slice(pad.output.shape, tuple(before for before, _ in pad["pads"]), pad.inputs[0].shape)


def head_start(pad: Node) -> int:
    """How many bytes into its output a PAD's input must begin, for the two to share the rest.

    TFLite Micro's kernels pad from the front, and move each run of unpadded bytes at once. With this lead, even the
    last run lands wholly before the place that it comes from.
    """
    x, padded = pad.inputs[0], [axis for axis, sides in enumerate(pad["pads"]) if any(sides)]
    run = math.prod(x.shape[max(padded, default=0) :]) * x.dtype.itemsize
    return interior(pad)(Accessor.dense(0, pad.output.shape, x.dtype.itemsize)).end - x.nbytes + run


def follow(accessor: Accessor, steps: Iterable[Step]) -> Accessor | None:
    for step in steps:
        if (view := step(accessor)) is None:
            return None
        accessor = view
    return accessor


def embed(path: Sequence[Step], slot: Slice) -> tuple[Step, ...] | None:
    """Where a tensor must lie in a concatenation's output for its view along `path` to land on `slot`.

    None if no view of the output does that, as when the tensor would stick out of it.
    """
    inverses: list[Step] = []
    for step in reversed(path):
        if isinstance(step, Reshape | Transpose):
            inverses.append(step.inverse())
            continue
        if isinstance(step, Shift) or inverses or max(step.step or [1]) > 1:
            return None
        begin = tuple(outer - inner for outer, inner in zip(slot.begin, step.begin))
        if any(first < 0 or first + size > end for first, size, end in zip(begin, step.source, slot.source)):
            return None
        slot = Slice(slot.source, begin, step.source)
    return slot, *inverses
