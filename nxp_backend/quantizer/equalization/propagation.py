"""Which channels can have an equalization scale that the layers around them take back, and which must share one.

A layer can multiply each channel of its result by any positive factor. That propagates through operators such as
ReLU, pooling, a concatenation, a residual sum or a squeeze-and-excite product, until another layer divides it out.
A channel that reaches anything else is pinned at 1.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from ...converters.driver import converter_of, is_move, rule_of
from ...converters.registry import Kind, Scaling
from ...fx.constants import Constants
from ...fx.nodes import arguments, aten, example, family, first_input, is_float, is_getitem, is_square
from ...fx.runner import call
from ...internals import pytree
from ..layers import Layer
from ..scheme import Scheme
from .channels import PINNED, Channels, clamp_bounds

_MOST_CHANNELS = 1 << 16
_WIDEST_KERNEL, _MOST_WEIGHTS = 32, 65535


def trace_channels(scheme: Scheme, constants: Constants, layers: Iterable[Layer]) -> Channels:
    tracer = _Tracer(scheme, constants, {layer.node: layer for layer in layers})
    for node in scheme.operators:
        tracer.visit(node)
    for node in list(tracer.numbers):
        if any(user not in scheme.operands for user in node.users):
            tracer.pin(node)
    return tracer.result()


class _Tracer:
    def __init__(self, scheme: Scheme, constants: Constants, layers: Mapping[Node, Layer]) -> None:
        self.scheme, self.constants, self.layers = scheme, constants, layers
        self.numbers: dict[Node, Any] = {}  # a tensor that is not here is pinned
        self.count = PINNED + 1
        self.ties = list[tuple[torch.Tensor, torch.Tensor]]()
        self.ceilings: dict[Node, float] = {}
        self.gates: list[Node] = []
        self.excitations: dict[Node, tuple[Node, Node]] = {}
        self.statistics: list[Node] = []
        self.spreads: dict[Node, Node] = {}
        self.averages: list[Node] = []

    def visit(self, node: Node) -> None:
        if layer := self.layers.get(node):
            self._start_afresh(layer)
        elif self._is_statistic(node):
            self.statistics.append(node)
            if is_square(node):
                given = self.numbers[first_input(node)]
                self.numbers[node] = self._new(given.numel()).view(given.shape)
        elif any(source in self.numbers for source in node.all_input_nodes):
            if (numbers := self._through(node)) is not None:
                self.numbers[node] = numbers
            elif not self._is_gate(node):
                for source in node.all_input_nodes:
                    self.pin(source)

    def pin(self, node: Node) -> None:
        for numbers in pytree.tree_leaves(self.numbers.get(node, [])):
            self.ties.append((numbers, torch.tensor(PINNED)))

    def result(self) -> Channels:
        tensors = {node: each for node, each in self.numbers.items() if isinstance(each, torch.Tensor)}
        tied = Channels(tensors, self.count, {}, [], {}, [], {}, []).tied(self.ties)
        free = {node: each for node, each in tied.numbers.items() if (each != PINNED).any()}
        excitations = {node: pair for node, pair in self.excitations.items() if free.keys() & {node, *pair}}
        return Channels(
            # Factors may be pinned, but their ranges are needed channel by channel.
            {factors: tied.numbers[node] * PINNED for node, (_, factors) in excitations.items()} | free,
            self.count,
            {node: top for node, top in self.ceilings.items() if node in free},
            [gate for gate in self.gates if first_input(gate) in free],
            excitations,
            [node for node in self.statistics if node in free or first_input(node) in free],
            {node: operand for node, operand in self.spreads.items() if node in free},
            [node for node in self.averages if node in free or first_input(node) in free],
        )

    def _start_afresh(self, layer: Layer) -> None:
        given = self.numbers.get(layer.source)
        if (
            given is not None
            and not given.numel() == given.shape[layer.axis] == example(layer.source).shape[layer.axis]
        ):
            self.pin(layer.source)
        self.numbers[layer.node] = layer.along_channels(self._new(example(layer.node).shape[layer.axis]))

    def _new(self, count: int) -> torch.Tensor:
        self.count += count
        return torch.arange(self.count - count, self.count)

    def _through(self, node: Node) -> Any:
        """The numbers of the node's result, or None if equalization scales do not propagate through it."""
        if is_getitem(node):
            return self.numbers[first_input(node)][node.args[1]]
        rule, first = rule_of(node), self.numbers.get(first_input(node))
        if rule.scaling is Scaling.SUM:
            return self._sum(node)
        if rule.scaling is Scaling.PRODUCT:
            return self._product(node)
        if rule.scaling is Scaling.MATRIX_PRODUCT:
            return self._mixed_rows(node)
        if rule.scaling is Scaling.PADDING:
            given = arguments(node)
            return None if given["value"] else _if_uniform(first, range(-(len(given["pad"]) // 2), 0))
        if is_move(node):
            return self._moved(node)
        if first is None or not is_float(node):
            return None
        if rule.scaling is Scaling.HOMOGENEOUS or (node.target is aten.hardswish.default and self._is_gate(node)):
            return first
        if rule.kind is Kind.CLAMPS:
            low, high = clamp_bounds(node)
            if low == 0 and 0 < high < math.inf:
                self.ceilings[node] = high
            return first if low == 0 and high > 0 else None
        if rule.averages and _is_per_channel(first, first_input(node)) and _averages_small_images(node):
            self.averages.append(node)
            return self._new(first.numel()).view((1, -1, *example(node).shape[2:]))
        if rule.spatial:
            return _if_uniform(first, range(-rule.spatial, 0))
        if (axes := _reduced_axes(node)) and _if_uniform(first, axes) is not None:
            return first if arguments(node)["keepdim"] else first.squeeze(axes)
        return None

    def _is_gate(self, node: Node) -> bool:
        x = first_input(node)
        multiplies_x = all(u.target is aten.mul.Tensor and {*u.args} == {x, node} for u in node.users)
        fits = node.target is aten.hardswish.default or (node.target is aten.sigmoid.default and multiplies_x)
        if fits := fits and _is_per_channel(self.numbers.get(x), x):
            self.gates.append(node)
        return fits

    def _is_statistic(self, node: Node) -> bool:
        """Whether it reduces the channels of a tensor that has other readers, or their squares or magnitudes."""
        if len(node.all_input_nodes) != 1 or len((x := first_input(node)).users) == 1:
            return False
        if (axis := _channel_axis(self.numbers.get(x), x)) is None:
            return False

        def reduces(reader: Node) -> bool:
            if reader in self.layers:
                return example(reader).shape[axis] == 1 < example(x).shape[axis]
            return axis in [each % example(x).dim() for each in _reduced_axes(reader)]

        return all(map(reduces, node.users)) if is_square(node) or node.target is aten.abs.default else reduces(node)

    def _widened(self, source: Any, node: Node) -> Any:
        numbers = self.numbers.get(source)
        return None if numbers is None else numbers[(None,) * (example(node).dim() - numbers.dim())]

    def _sum(self, node: Node) -> torch.Tensor | None:
        left, right = (self._widened(source, node) for source in node.args[:2])
        if left is not None and right is not None and left.shape == right.shape:
            self.ties.append((left, right))
            return left
        for numbers, other in ((left, node.args[1]), (right, node.args[0])):
            if numbers is None or not isinstance(other, Node):
                continue
            if self._lend(numbers, other) or self._spread(numbers, other, node):
                return numbers
        return None

    def _lend(self, numbers: torch.Tensor, operand: Node) -> bool:
        """A constant with a value for each channel, such as a position embedding, is simply stored scaled."""
        shape = example(operand).shape
        own = numbers.shape[numbers.dim() - len(shape) :]
        fits = operand in self.constants and own.numel() == numbers.numel()
        if fits := fits and all(count in (1, size) for count, size in zip(own, shape)):
            self.numbers[operand] = numbers.reshape(own)
        return fits

    def _spread(self, numbers: torch.Tensor, operand: Node, total: Node) -> bool:
        axis, shape = _channel_axis(numbers, total), example(operand).shape
        if axis is None or operand in self.constants or rule_of(total).shares_scale:
            return False
        if fits := len(shape) == numbers.dim() and shape[axis] == 1:
            self.pin(operand)
            self.spreads[total] = operand
        return fits

    def _mixed_rows(self, node: Node) -> torch.Tensor | None:
        """The columns of a matrix product are scaled as the second factor's are, as attention follows its values."""
        left, right = node.all_input_nodes[0], node.all_input_nodes[-1]
        self.pin(left)
        return _if_uniform(self.numbers.get(right), [-2])

    def _product(self, node: Node) -> torch.Tensor | None:
        """One factor carries its equalization scales into the result, and the other is pinned."""
        factors = sorted((n for n in node.all_input_nodes if n in self.numbers), key=lambda n: -example(n).numel())
        if is_square(node):
            return None
        numbers = self._widened(factors[0], node)
        other = next((n for n in node.all_input_nodes if n is not factors[0]), factors[0])
        is_excitation = (
            other in self.scheme.operands
            and _is_per_channel(numbers, node)
            and example(other).shape == numbers.shape != example(node).shape
        )
        for lesser in factors[1:] if not (is_excitation and other in self.ceilings) else ():
            self.pin(lesser)
        if is_excitation:
            self.excitations[node] = factors[0], other
            return self._new(numbers.numel()).view(numbers.shape)
        return numbers

    def _moved(self, node: Node) -> Any:
        """Has the operator itself move the numbers."""
        if not all(map(is_float, node.all_input_nodes)) and not all(n in self.numbers for n in node.all_input_nodes):
            return None
        if node.target is aten.cat.default:
            known = next(self.numbers[part] for part in node.all_input_nodes if part in self.numbers)
            for part in node.all_input_nodes if known.shape[arguments(node)["dim"]] == 1 else ():
                self._lend(known, part)
        pinned = torch.tensor(PINNED)
        moved = call(node, lambda n: self.numbers.get(n, pinned).float().expand(example(n).shape).contiguous())
        moved = pytree.tree_map(_collapsed, moved)
        return moved if all(0 < each.numel() <= _MOST_CHANNELS for each in pytree.tree_leaves(moved)) else None


def _averages_small_images(node: Node) -> bool:
    """Whether every target has a depthwise convolution that does the same."""
    shape, result = example(first_input(node)).shape, example(node)
    fits = len(shape) == 4 and max(shape[2:]) <= _WIDEST_KERNEL and shape[1:].numel() <= _MOST_WEIGHTS
    is_plain = family(node) in (aten.mean, aten.adaptive_avg_pool2d)
    return fits and is_plain and shape[2:].numel() > 1 and result.shape == (*shape[:2], 1, 1)


def _reduced_axes(node: Node) -> list[int]:
    reduces = converter_of(node) and rule_of(node).scaling is Scaling.REDUCTION
    return (reduces and arguments(node).get("dim")) or []


def _is_per_channel(numbers: Any, node: Node) -> bool:
    """Whether a depthwise convolution could change the node's equalization scales."""
    shape = example(node).shape
    return numbers is not None and len(shape) in (3, 4) and numbers.numel() == numbers.shape[1] == shape[1]


def _channel_axis(numbers: Any, node: Node) -> int | None:
    """The one along which a layer could change the node's equalization scales."""
    if not isinstance(numbers, torch.Tensor) or numbers.numel() == 1:
        return None
    if _is_per_channel(numbers, node):
        return 1
    return numbers.dim() - 1 if numbers.numel() == numbers.shape[-1] == example(node).shape[-1] else None


def _if_uniform(numbers: torch.Tensor | None, axes: Any) -> torch.Tensor | None:
    return numbers if numbers is not None and all(numbers.shape[axis] == 1 for axis in axes) else None


def _collapsed(numbers: torch.Tensor) -> torch.Tensor:
    for axis in reversed(range(numbers.dim())):
        if numbers.shape[axis] > 1 and (numbers == numbers.narrow(axis, 0, 1)).all():
            numbers = numbers.narrow(axis, 0, 1)
    return numbers.long()
