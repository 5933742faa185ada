"""Builds graphs node by node, leaving out the moves that would move nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..errors import UnsupportedError
from ..refusals import Refusal
from .graph import Graph, Node, Origin, Quantization, Tensor
from .ops import (
    COMPARISONS,
    OPAQUE,
    POOLS,
    WITH_ACTIVATION,
    Activation,
    Op,
    Padding,
    Pair,
    Window,
    output_shape,
    value_inputs,
)

_RESULT_DTYPES = {Op.ARG_MAX: np.int32, Op.DEQUANTIZE: np.float32, **dict.fromkeys(COMPARISONS, np.bool_)}


class Builder:
    """`refusal` says why a node cannot run, if it cannot; such a node raises `UnsupportedError`."""

    def __init__(self, refusal: Callable[[Node], Refusal | None] = lambda node: None) -> None:
        self.inputs: list[Tensor] = []
        self.nodes: list[Node] = []
        self.origin = Origin()
        self._refusal = refusal

    def input(
        self, shape: Sequence[int], quantization: Quantization | None, dtype: DTypeLike = np.int32, name: str = ""
    ) -> Tensor:
        """`dtype` counts only where there is no quantization."""
        self.inputs.append(
            Tensor(tuple(shape), quantization.dtype if quantization else np.dtype(dtype), quantization, name=name)
        )
        return self.inputs[-1]

    @staticmethod
    def constant(data: np.ndarray, quantization: Quantization | None = None) -> Tensor:
        return Tensor(data.shape, data.dtype, quantization, data)

    def emit(self, op: Op, *inputs: Tensor, quantization: Quantization | None = None, **options: Any) -> Tensor:
        """Appends a node. Its output is quantized like its first input, unless `quantization` says otherwise."""
        if op in WITH_ACTIVATION:
            options.setdefault("activation", Activation.NONE)
        shape = output_shape(op, inputs, options)
        if op in _RESULT_DTYPES:
            output = Tensor(shape, np.dtype(_RESULT_DTYPES[op]))
        else:
            like = value_inputs(op, inputs)[0]
            output = Tensor(
                shape, quantization.dtype if quantization else like.dtype, quantization or like.quantization
            )
        return self.append(Node(op, inputs, output, options, self.origin))

    def like(self, node: Node, *inputs: Tensor, **options: Any) -> Tensor:
        """The operator of `node`, with its origin and output quantization, on other inputs or with other options."""
        outer, self.origin = self.origin, node.origin
        output = self.emit(node.op, *inputs, quantization=node.output.quantization, **{**node.options, **options})
        self.origin = outer
        return output

    def append(self, node: Node) -> Tensor:
        if refusal := self._refusal(node):
            raise UnsupportedError(refusal.message, refusal.code)
        self.nodes.append(node)
        return node.output

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        shape = tuple(shape)
        if shape == x.shape:
            return x
        if x.data is not None:
            return self.constant(x.data.reshape(shape), x.quantization)
        return self.emit(Op.RESHAPE, x, shape=shape)

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        moved = [axis for axis in perm if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, [x.shape[axis] for axis in perm])
        if x.data is not None:
            return self.constant(np.ascontiguousarray(x.data.transpose(perm)), x.quantization)
        return self.emit(Op.TRANSPOSE, x, perm=tuple(perm))

    def slice(self, x: Tensor, begin: Sequence[int], size: Sequence[int], step: Sequence[int] | None = None) -> Tensor:
        if tuple(size) == x.shape:
            return x
        step = tuple(1 if count == 1 else stride for count, stride in zip(size, step or [1] * x.rank))
        if x.data is not None:
            index = tuple(
                slice(first, first + count * stride, stride) for first, count, stride in zip(begin, size, step)
            )
            return self.constant(np.ascontiguousarray(x.data[index]), x.quantization)
        return self.emit(Op.SLICE, x, begin=tuple(begin), size=tuple(size), step=step)

    def narrow(self, x: Tensor, axis: int, begin: int, size: int, step: int = 1) -> Tensor:
        """A slice along one axis."""
        begins, sizes, steps = [0] * x.rank, list(x.shape), [1] * x.rank
        begins[axis], sizes[axis], steps[axis] = begin, size, step
        return self.slice(x, begins, sizes, steps)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.emit(Op.CONCATENATION, *parts, axis=axis)

    def pad(self, x: Tensor, pads: Sequence[Pair], value: float | None = None) -> Tensor:
        """Pads with the stored number `value`, or else with real zero."""
        if not any(map(any, pads)):
            return x
        return self.emit(Op.PAD, x, pads=tuple(map(tuple, pads)), value=x.zero if value is None else value)

    def pad_image(self, x: Tensor, windows: Sequence[Window], op: Op) -> Tensor:
        """With the windows' padding, of a value that `op` takes as nothing."""
        pads = [(0, 0), *((w.before, w.after) for w in windows), (0, 0)]
        return self.pad(x, pads, x.lowest if op is Op.MAX_POOL_2D else None)

    def requantize(self, x: Tensor, quantization: Quantization) -> Tensor:
        return x if x.quantization == quantization else self.emit(Op.QUANTIZE, x, quantization=quantization)

    def windowed(self, op: Op, x: Tensor, *weights: Tensor, windows: Sequence[Window], **options: Any) -> Tensor:
        """A convolution or pooling with any padding: the operator's own where that is the same, or else a PAD.

        An average leaves its own padding out of the mean, and counts a PAD's.
        """
        sizes = x.shape[1:3]
        windows = list(map(Window.reaching, windows, sizes))
        is_same = any(w.before or w.after for w in windows) and windows == list(map(Window.same, windows, sizes))
        x, padding = (x, Padding.SAME) if is_same else (self.pad_image(x, windows, op), Padding.VALID)
        if op in POOLS:
            options["kernel"] = tuple(w.kernel for w in windows)
        else:
            options["dilation"] = tuple(w.dilation if w.kernel > 1 else 1 for w in windows)
        return self.emit(op, x, *weights, stride=tuple(w.stride for w in windows), padding=padding, **options)

    def finish(self, *outputs: Tensor, names: Sequence[str] = ()) -> Graph:
        """The graph that computes `outputs`, without the nodes that they do not need."""
        produced = {node.output for node in self.nodes}
        distinct: list[Tensor] = []
        for tensor in outputs:
            if tensor in distinct or tensor not in produced:
                tensor = self.emit(Op.RESHAPE, tensor, shape=tensor.shape)
            distinct.append(tensor)
        named = {t: replace(t, name=name) for t, name in zip(distinct, names) if t.name != name}
        nodes = tuple(_substitute(node, named) for node in needed_for(distinct, self.nodes))
        return Graph(tuple(self.inputs), nodes, tuple(named.get(t, t) for t in distinct))


def needed_for(outputs: Sequence[Tensor], nodes: Sequence[Node]) -> tuple[Node, ...]:
    needed = {*outputs, *(node.output for node in nodes if node.op in OPAQUE)}
    for node in reversed(nodes):
        needed.update(node.inputs if node.output in needed else ())
    return tuple(node for node in nodes if node.output in needed)


def _substitute(node: Node, tensors: dict[Tensor, Tensor]) -> Node:
    if node.output not in tensors and tensors.keys().isdisjoint(node.inputs):
        return node
    inputs = tuple(tensors.get(t, t) for t in node.inputs)
    return replace(node, inputs=inputs, output=tensors.get(node.output, node.output))
