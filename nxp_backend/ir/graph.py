"""Tensors, nodes and graphs. Tensors and nodes never change, so graphs can share them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from .ops import Op

Shape = tuple[int, ...]
# Keeps the product of an input's and a weight's scale a normal float32.
SMALLEST_SCALE = 2.0**-40


@dataclass(frozen=True)
class Quantization:
    """real = scale * (integer - zero_point), with one scale in all or one for each index of `axis`."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0
    bits: int = 8
    unsigned: bool = False  # follows the dtype of the tensor that has it

    @classmethod
    def of(cls, scales: ArrayLike, zero_point: int = 0, axis: int = 0, bits: int = 8) -> Quantization:
        """Rounds to float32, as the file does, so that equal in the file means equal here."""
        rounded = tuple(np.asarray(scales, np.float32).ravel().tolist())
        return cls(rounded, int(zero_point), axis if len(rounded) > 1 else 0, bits)

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1

    @property
    def scale(self) -> float:
        (scale,) = self.scales
        return scale

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{'u' * self.unsigned}int{self.bits}")

    @property
    def limits(self) -> tuple[int, int]:
        low = 0 if self.unsigned else -(1 << self.bits - 1)
        return low, low + (1 << self.bits) - 1

    def quantize(self, real: ArrayLike) -> np.ndarray:
        """As PyTorch and ExecuTorch do it: by the float32 reciprocal, with ties to even."""
        steps = np.rint(np.asarray(real, np.float32) * np.float32(1 / self.scale))
        return np.asarray(np.clip(steps + self.zero_point, *self.limits), self.dtype)

    def dequantize(self, integers: ArrayLike) -> np.ndarray:
        return (np.asarray(integers, np.float32) - self.zero_point) * np.float32(self.scale)

    def __str__(self) -> str:
        if self.per_channel:
            return f"{len(self.scales)} scales"
        return f"scale {self.scale:.6g}, zero point {self.zero_point}"


def covering(low: float, high: float, symmetric: bool = False, bits: int = 8) -> Quantization:
    """The finest quantization that holds the range, and zero exactly. In int16 it is always symmetric."""
    low, high, top = min(low, 0.0), max(high, 0.0), (1 << bits - 1) - 1
    if low == high:
        return Quantization.of(1 / (top + 1), bits=bits)
    if symmetric or bits == 16:
        return Quantization.of(max(max(-low, high) / top, SMALLEST_SCALE), bits=bits)
    scale = max((high - low) / 255, SMALLEST_SCALE)
    return Quantization.of(scale, round(-128 - low / scale))


@dataclass(frozen=True, eq=False)
class Tensor:
    """An activation, or a constant if it has `data`.

    A bias has no quantization of its own: its scale is always that of the input times that of the weights.
    """

    shape: Shape
    dtype: np.dtype
    quantization: Quantization | None = None
    data: np.ndarray | None = field(default=None, repr=False)
    name: str = ""

    def __post_init__(self) -> None:
        if (q := self.quantization) and q.unsigned != (self.dtype == np.uint8):
            object.__setattr__(self, "quantization", replace(q, unsigned=not q.unsigned))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def zero(self) -> int:
        """The stored number that stands for real zero."""
        return self.quantization.zero_point if self.quantization else 0

    @property
    def lowest(self) -> float:
        return self.quantization.limits[0] if self.quantization else float(np.finfo(self.dtype).min)

    @property
    def q(self) -> Quantization:
        """The quantization of a tensor that is known to have one."""
        assert self.quantization is not None
        return self.quantization

    @property
    def values(self) -> np.ndarray:
        """The data of a tensor that is known to be a constant."""
        assert self.data is not None
        return self.data

    def take(self, axis: int, indices: Sequence[int]) -> Tensor:
        """Those indices of a constant, with their scales."""
        if len(indices) == self.shape[axis] and tuple(indices) == tuple(range(len(indices))):
            return self
        q, data = self.quantization, self.values.take(indices, axis)
        if q and q.per_channel and q.axis == axis % self.rank:
            q = Quantization.of([q.scales[index] for index in indices], q.zero_point, q.axis, q.bits)
        return Tensor(data.shape, data.dtype, q, data)


@dataclass(frozen=True)
class Origin:
    """Where in the PyTorch model a node came from."""

    operator: str = ""
    module: str = ""
    source: str = ""

    def __str__(self) -> str:
        return (
            self.operator + (f" in {self.module}" if self.module else "") + (f" ({self.source})" if self.source else "")
        )


@dataclass(frozen=True, eq=False)
class Node:
    """One operator. What TFLite passes as small constant tensors, such as axes and paddings, are options here."""

    op: Op
    inputs: tuple[Tensor, ...]
    output: Tensor
    options: Mapping[str, Any]
    origin: Origin = Origin()

    def __getitem__(self, option: str) -> Any:
        return self.options[option]

    @property
    def name(self) -> str:
        """Of the operator, which for a CALL is the file's own."""
        return str(self.options.get("name", self.op))

    @property
    def activations(self) -> tuple[Tensor, ...]:
        """The inputs that are not constants."""
        return tuple(tensor for tensor in self.inputs if not tensor.is_constant)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in execution order. Each output is a distinct tensor that some node produces."""

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys([*self.inputs, *(t for node in self.nodes for t in (*node.inputs, node.output))]))

    @cached_property
    def producer(self) -> Mapping[Tensor, Node]:
        return {node.output: node for node in self.nodes}

    @cached_property
    def users(self) -> Mapping[Tensor, list[Node]]:
        """The nodes that read each tensor, each once, in execution order."""
        users: dict[Tensor, list[Node]] = {tensor: [] for tensor in self.tensors}
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                users[tensor].append(node)
        return users

    def __str__(self) -> str:
        number = {tensor: index for index, tensor in enumerate(t for t in self.tensors if not t.is_constant)}

        def show(tensor: Tensor) -> str:
            return ("const" if tensor.is_constant else f"%{number[tensor]}") + str(list(tensor.shape))

        lines = [f"input {show(tensor)}" for tensor in self.inputs]
        for node in self.nodes:
            arguments = [*map(show, node.inputs), *(f"{name}={value}" for name, value in node.options.items())]
            lines.append(f"{show(node.output)} = {node.op}({', '.join(arguments)})")
        return "\n".join([*lines, *(f"output {show(tensor)}" for tensor in self.outputs)])
