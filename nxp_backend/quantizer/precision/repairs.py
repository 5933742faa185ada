"""The ways in which a part of a graph can be given more precision, and the cycles that each would add."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import torch
from torch.fx import Node

from ...converters.driver import converter_of, rule_of, weights_of
from ...converters.pointwise import is_uniform
from ...converters.registry import Kind
from ...fx.functional import stores
from ...fx.nodes import arguments, aten, example, family, first_input, is_square
from ...groups import Groups
from ...internals import pytree
from ...targets import Target
from ..layers import multiply_adds
from ..recipe import Recipe
from ..subsets import Subset
from .int16 import Surroundings, can_mix
from .notes import bits_of, is_fixed
from .statistics import Spread, channel_spreads

# Rough cycles on a Cortex-M33 with an FPU. They only order the repairs, and no board has confirmed them.
_PER_OPERATOR, _PER_VALUE, _PER_MULTIPLY_ADD, _PER_NPU_CALL = 200, 10, 3, 3000
_REWRITABLE = {aten.linear, aten.conv1d, aten.conv2d}
_COMPRESSIONS = {aten.sqrt, aten.log, aten.log2, aten.log10, aten.log1p}
_MOST_SPECTRUM_LAYERS = 3  # a transform's real and imaginary parts, and a filter bank


class Action(Enum):
    """Each one's value says what it does to its operators."""

    FLOAT = "in float"
    SPECTRUM = "in float, up to the compression of the spectrum"
    LAYER = "in float, weights and all"
    INT16 = "in int16"
    INPUT = "with its input's channels brought to one size in float"
    OUTPUT = "with its result's offsets and sizes put back in float"
    SPLIT = "on coarse and fine halves of its input"


@dataclass(frozen=True, eq=False)
class Repair:
    action: Action
    nodes: Sequence[Node]  # for a layer: itself, then the clamp that is fused into it
    cycles: int
    is_at_an_end: bool  # no other layer lies between it and an input or output of the model
    spread: Spread | None = None

    @property
    def is_region(self) -> bool:
        """Whether it is of operators between layers."""
        return not weights_of(self.nodes[0])


def total_cycles(recipe: Recipe, target: Target) -> int:
    calls = [n for n in recipe.module.graph.nodes if n.op == "call_function" and n not in recipe.constants]
    return sum(on_npu([n], target) if n in recipe.scheme.operands else _on_cpu([n]) for n in calls)


def find_repairs(recipe: Recipe, target: Target, samples: Subset, use_int16: bool) -> list[Repair]:
    """Cheapest first. But no later repair helps while a spectrum is lost, and a layer leaves the NPU only last."""
    scheme, ends = recipe.scheme, _ends(recipe)
    spectra = [nodes for nodes in _spectra(recipe) if not any(map(is_fixed, nodes))]
    free = [n for n in scheme.operators if not is_fixed(n) and not any(n in nodes for nodes in spectra)]
    layers = [[n] if n in scheme.group_of else [n, *n.users] for n in free if _is_layer(n, recipe)]
    in_layers = {node for layer in layers for node in layer}
    regions = _regions([node for node in free if node not in in_layers], recipe)
    spreads = channel_spreads(recipe, [layer[0] for layer in layers if family(layer[0]) in _REWRITABLE], samples)
    around = Surroundings(recipe, target) if use_int16 and can_mix(target) else None
    repairs = [Repair(Action.SPECTRUM, nodes, _on_cpu(nodes), True) for nodes in spectra]

    for nodes in (*regions, *layers):
        first, is_layer = nodes[0], nodes[0] in in_layers
        starts, finishes = any(n in ends[0] for n in nodes), any(n in ends[1] for n in nodes)
        at_an_end, values = starts or finishes, _crossing(nodes, recipe)
        cycles = _on_cpu(nodes) + _PER_VALUE * values + _PER_NPU_CALL * (not at_an_end)
        repairs.append(Repair(Action.LAYER if is_layer else Action.FLOAT, nodes, cycles, at_an_end))
        if widens := around and not bits_of(first) and around.widenable(nodes):
            repairs.append(Repair(Action.INT16, nodes, on_npu(nodes, target) + values, at_an_end))
        if first not in spreads:
            continue
        entering, leaving = spreads[first]
        if entering.is_uneven:
            repairs.append(Repair(Action.INPUT, nodes, _detour(first_input(first), starts), starts, entering))
        if leaving.is_uneven:
            repairs.append(Repair(Action.OUTPUT, nodes, _detour(first, finishes), finishes, leaving))
        if not widens and not bits_of(first) and entering.is_mostly_small:
            cycles = on_npu(nodes, target) + _detour(first_input(first), starts) + _detour(first, finishes)
            repairs.append(Repair(Action.SPLIT, nodes, cycles, at_an_end, entering))
    return sorted(
        repairs, key=lambda repair: (repair.action is not Action.SPECTRUM, repair.action is Action.LAYER, repair.cycles)
    )


def _is_layer(node: Node, recipe: Recipe) -> bool:
    """A norm's means have weights too, but belong with its other steps."""
    weights = weights_of(node) if node not in recipe.constants else None
    return bool(weights and weights[0] in recipe.constants and not is_uniform(recipe.constants[weights[0]]))


def _regions(nodes: Sequence[Node], recipe: Recipe) -> list[list[Node]]:
    """The connected runs of operators between layers. A state joins its readers to its writer."""
    groups, inside = Groups[Node](), set(nodes)
    for store in stores(recipe.module):
        inside.add(first_input(store))
        if store.all_input_nodes[-1] in inside:
            groups.join(first_input(store), store.all_input_nodes[-1])
    for node in nodes:
        for source in inside.intersection(node.all_input_nodes):
            groups.join(node, source)
    found = defaultdict(list)
    for node in nodes:
        found[groups.leader(node)].append(node)
    return list(found.values())


def _spectra(recipe: Recipe) -> Iterator[list[Node]]:
    """For each root or logarithm of powers of the input, the operators before it that are not yet in float."""
    history: dict[Node, dict[Node, None]] = {}  # only of nodes that are still such a front end
    for node in recipe.module.graph.nodes:
        sources = [source for source in node.all_input_nodes if source not in recipe.constants]
        if node in recipe.constants or node.op == "output" or not all(source in history for source in sources):
            continue
        steps = {step: None for source in sources for step in history[source]} | {node: None}
        if family(node) in _COMPRESSIONS or (family(node) is aten.pow and 0 < _exponent(node) < 1):
            quantized = [step for step in steps if step in recipe.scheme.operands]
            if quantized and any(is_square(step) or family(step) is aten.abs for step in steps):
                yield quantized
        elif (
            not _is_activation(node, recipe) and sum(_is_layer(step, recipe) for step in steps) <= _MOST_SPECTRUM_LAYERS
        ):
            history[node] = steps


def _is_activation(node: Node, recipe: Recipe) -> bool:
    """State, or a clamp of a layer's result: past those the network has begun."""
    is_clamp = converter_of(node) and rule_of(node).kind is Kind.CLAMPS
    return node.op == "get_attr" or bool(is_clamp and _is_layer(first_input(node), recipe))


def _exponent(power: Node) -> float:
    exponent = arguments(power).get("exponent")
    return exponent if isinstance(exponent, int | float) else 1


def _ends(recipe: Recipe) -> tuple[set[Node], set[Node]]:
    """The nodes that the inputs reach before any layer on the NPU, and those that so reach the outputs."""

    def reached(start: Iterable[Node], forwards: bool) -> set[Node]:
        found, pending = set(start), list(start)
        while pending:
            node = pending.pop()
            if node not in recipe.scheme.operands or not _is_layer(node, recipe):
                beyond = set(node.users if forwards else node.all_input_nodes) - found
                found |= beyond
                pending += beyond
        return found

    graph = recipe.module.graph
    return reached(graph.find_nodes(op="placeholder"), True), reached([graph.output_node()], False)


def _size(node: Node) -> int:
    tensors = [each for each in pytree.tree_leaves(example(node)) if isinstance(each, torch.Tensor)]
    return sum(tensor.numel() for tensor in tensors if isinstance(tensor.numel(), int))


def _crossing(nodes: Sequence[Node], recipe: Recipe) -> int:
    """How many values enter and leave."""
    inside = set(nodes)
    entering = {source for node in nodes for source in node.all_input_nodes if source not in recipe.constants} - inside
    return sum(map(_size, [*entering, *(node for node in nodes if not inside.issuperset(node.users))]))


def _detour(tensor: Node, is_at_an_end: bool) -> int:
    """Two float operators on a tensor, and taking it off the NPU and back unless it is there already."""
    pointwise = _PER_OPERATOR + _PER_VALUE * _size(tensor)
    return 2 * pointwise if is_at_an_end else 4 * pointwise + _PER_NPU_CALL


def _work(nodes: Sequence[Node]) -> Iterator[tuple[int, int]]:
    for node in nodes:
        if not converter_of(node) or rule_of(node).kind is not Kind.RENAMES:
            yield _size(node), multiply_adds(node)


def _on_cpu(nodes: Sequence[Node]) -> int:
    return sum(_PER_OPERATOR + _PER_VALUE * size + _PER_MULTIPLY_ADD * products for size, products in _work(nodes))


def on_npu(nodes: Sequence[Node], target: Target) -> int:
    return sum(max(size, products) // target.macs_per_cycle + size // 4 for size, products in _work(nodes))
