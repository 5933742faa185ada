"""What converters get in place of PyTorch's tensors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..ir import Quantization, Shape, Tensor

Order = tuple[int, ...]


def contiguous(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@dataclass(frozen=True)
class Value:
    """An activation, stored in whatever order its producer left it: axis i of `tensor` is PyTorch's axis `order[i]`.

    A permute only changes `order`. Data moves when an operator needs another order, and no earlier. A scalar has
    no axes in `order`, and one in its tensor, because Vela takes no tensor without.
    """

    tensor: Tensor
    order: Order

    @classmethod
    def plain(cls, tensor: Tensor) -> Value:
        return cls(tensor, contiguous(tensor.rank))

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape[position] for position in inverse(self.order))

    @property
    def q(self) -> Quantization:
        return self.tensor.q

    def position(self, axis: int) -> int:
        """Where PyTorch's `axis`, which may be negative, is in the tensor."""
        return self.order.index(axis % self.rank)

    def holding(self, tensor: Tensor) -> Value:
        """Another tensor in the same order."""
        return Value(tensor, self.order)

    def permuted(self, axes: Order) -> Value:
        return Value(self.tensor, tuple(axes.index(axis) for axis in self.order))

    def as_in_pytorch(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(array.shape[: self.rank]).transpose(inverse(self.order))


@dataclass(frozen=True, eq=False)
class Constant:
    """Real values. If the graph quantized them, `scale` broadcasts against them."""

    real: np.ndarray
    scale: np.ndarray | None = None
    zero_point: int = 0

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def rank(self) -> int:
        return self.real.ndim

    def first_matrix(self) -> Constant:
        first = (0,) * (self.rank - 2)
        scale = self.scale if self.scale is None else np.broadcast_to(self.scale, self.shape)[first]
        return Constant(self.real[first], scale, self.zero_point)

    def transposed(self, *axes: int) -> Constant:
        scale = self.scale if self.scale is None else np.broadcast_to(self.scale, self.shape).transpose(axes)
        return Constant(self.real.transpose(axes), scale, self.zero_point)


Operand = Value | Constant | float
