"""Where tensors live: an offset and strides in the one arena."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .graph import Node, Shape, Tensor
from .ops import Op


@dataclass(frozen=True)
class Accessor:
    """Byte offset and byte strides. An axis of size 1 has stride 0, so equal views compare equal."""

    offset: int
    shape: Shape
    strides: tuple[int, ...]
    itemsize: int = 1

    def __post_init__(self) -> None:
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @classmethod
    def dense(cls, offset: int, shape: Shape, itemsize: int = 1) -> Accessor:
        strides, stride = [], itemsize
        for size in reversed(shape):
            strides.append(stride)
            stride *= size
        return cls(offset, shape, tuple(reversed(strides)), itemsize)

    @property
    def is_contiguous(self) -> bool:
        return self == self.dense(self.offset, self.shape, self.itemsize)

    @property
    def end(self) -> int:
        """The offset just past the last byte."""
        return self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides)) + self.itemsize

    def slice(self, begin: Shape, size: Shape, step: Shape | None = None) -> Accessor:
        offset = self.offset + sum(first * stride for first, stride in zip(begin, self.strides))
        strides = tuple(stride * every for stride, every in zip(self.strides, step)) if step else self.strides
        return Accessor(offset, size, strides, self.itemsize)

    def transpose(self, perm: Shape) -> Accessor:
        shape, strides = (tuple(values[axis] for axis in perm) for values in (self.shape, self.strides))
        return Accessor(self.offset, shape, strides, self.itemsize)

    def reshape(self, shape: Shape) -> Accessor | None:
        """The same elements in another shape, or None if no strides can express that."""
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if size != 1 and left == 1:
                left, stride = axes.pop()
            while left % size:
                outer_size, outer_stride = axes.pop()
                if outer_stride != left * stride:
                    return None
                left *= outer_size
            strides.append(stride)
            left, stride = left // size, stride * size
        return Accessor(self.offset, shape, tuple(reversed(strides)), self.itemsize)


@dataclass(frozen=True)
class Arena:
    """A memory plan: an accessor for every tensor that is not a constant."""

    size: int
    accessors: Mapping[Tensor, Accessor]

    def moves(self, node: Node) -> list[tuple[Tensor, Accessor]]:
        """For a concatenation: each input that is not already in its place, with that place."""
        axis, whole = node["axis"], self.accessors[node.output]
        begin, moves = [0] * node.output.rank, []
        for part in node.inputs:
            place = whole.slice(tuple(begin), part.shape)
            if self.accessors.get(part) != place:
                moves.append((part, place))
            begin[axis] += part.shape[axis]
        return moves

    def is_free(self, node: Node) -> bool:
        """Whether the node's output is a view of its inputs, so that there is nothing to run."""
        if node.op is Op.CONCATENATION:
            return not self.moves(node)
        source = self.accessors.get(node.inputs[0])
        return source is not None and view_through(node, source) == self.accessors[node.output]


def view_through(node: Node, source: Accessor) -> Accessor | None:
    """The output of a slice, reshape or transpose as a view of its input, where it can be one."""
    if node.op is Op.SLICE:
        return source.slice(node["begin"], node["size"], node["step"])
    if node.op is Op.TRANSPOSE:
        return source.transpose(node["perm"])
    return source.reshape(node.output.shape) if node.op is Op.RESHAPE else None
