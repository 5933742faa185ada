"""Decides, from the converters' rules, which tensors become integers and which of them share a scale."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from torch.fx import GraphModule, Node

from ..converters.driver import converter_of, is_move, rule_of, weights_of
from ..converters.pointwise import function_of, is_inside_function
from ..converters.registry import Kind
from ..fx.constants import Constants
from ..fx.functional import stores
from ..fx.nodes import (
    arguments,
    aten,
    derive,
    example,
    first_input,
    float_reason,
    is_float,
    is_getitem,
    leave_in_float,
)
from ..groups import Groups
from ..internals import pytree
from ..ir import Quantization
from ..refusals import Code, Refusal
from ..targets import Target
from ..targets.limits import SAME_QUANTIZATION
from ..targets.neutron import ZERO_POINTS_OF_ZERO

_REQUANTIZES = "nxp_requantizes"


@dataclass(eq=False)
class QuantizationGroup:
    """One quantization, and the tensors that have it."""

    tensors: list[Node] = field(default_factory=list)
    fixed: Quantization | None = None
    symmetric: bool = False


@dataclass(frozen=True)
class Scheme:
    operators: list[Node]  # those that run on integers, in order
    operands: dict[Node, list[Node]]  # each operator's inputs that are quantized as activations
    weights: dict[Node, int | None]  # each node of weights, with its output-channel axis or None for one scale
    group_of: dict[Node, QuantizationGroup]  # each activation, and each constant operand

    @property
    def groups(self) -> list[QuantizationGroup]:
        return list(dict.fromkeys(self.group_of.values()))

    @property
    def rescaled_averages(self) -> list[Node]:
        averages = (node for node in self.operators if rule_of(node).averages and node in self.group_of)
        return [node for node in averages if self.group_of[node] is not self.group_of.get(first_input(node))]

    def only_moves(self, tensor: Node) -> bool:
        """Whether its values are all in other tensors with the same scale."""
        if tensor not in self.operands or not is_move(tensor) or _adds_values(tensor):
            return False
        sources = self.operands[first_input(tensor) if is_getitem(tensor) else tensor]
        return bool(sources) and self.group_of[sources[0]] is self.group_of[tensor]

    def is_inner(self, tensor: Node) -> bool:
        """Whether quantized operators alone make and read it."""
        return tensor in self.operands and all(user in self.operands for user in tensor.users)

    def rounds(self, tensor: Node) -> bool:
        """Whether it has values that were not already on its grid."""
        selects = tensor in self.operands and rule_of(tensor).kind is Kind.SELECTS
        return not self.only_moves(tensor) and (not selects or rule_of(tensor).averages or rule_of(tensor).interpolates)


def plan(module: GraphModule, target: Target, constants: Constants, rescaling: Container[Node] = ()) -> Scheme:
    """`module` must be normalized. It gains an `alias` wherever a tensor has to be requantized.

    The operators in `rescaling` get a scale of their own, though their rule would share one.
    """
    return _Planner(module, target, constants, rescaling).scheme()


class _Planner:
    def __init__(self, module: GraphModule, target: Target, constants: Constants, rescaling: Container[Node]) -> None:
        self.module, self.target, self.constants, self.rescaling = module, target, constants, rescaling
        self.groups = Groups[Node]()
        self.fixed: dict[Node, Quantization] = {}  # by leader
        self.symmetric: list[Node] = []
        self.operands: dict[Node, list[Node]] = {}
        self.weights: dict[Node, int | None] = {}
        self.results: list[Node] = []
        self.rescaled: dict[Node, Node] = {}

    def scheme(self) -> Scheme:
        chosen = self._worth_quantizing()
        for node in [node for node in self.module.graph.nodes if node in chosen]:
            self._add(node, chosen)
        tensors = dict.fromkeys([*(node for operands in self.operands.values() for node in operands), *self.results])
        for store in stores(self.module):
            state, value = store.all_input_nodes[0], store.all_input_nodes[-1]
            if state in tensors and value in tensors:
                value = self._free(value, store)
                tensors[value] = None
                self.groups.join(value, state)
        groups: dict[Node, QuantizationGroup] = defaultdict(QuantizationGroup)
        for tensor in tensors:
            leader = self.groups.leader(tensor)
            groups[leader].tensors.append(tensor)
            groups[leader].fixed = self.fixed.get(leader)
        for tensor in self.symmetric:
            groups[self.groups.leader(tensor)].symmetric = True
        operators = [node for node in self.module.graph.nodes if node in self.operands]
        return Scheme(
            operators, self.operands, self.weights, {t: group for group in groups.values() for t in group.tensors}
        )

    def _worth_quantizing(self) -> set[Node]:
        """Rounding pays only in a stretch that computes, or that moves data with no CPU operator beside it."""
        able: dict[Node, None] = {}
        stretches = Groups[Node]()
        # A table is taken whole or not at all.
        broken = {function_of(node): float_reason(node) for node in self.module.graph.nodes if float_reason(node)}
        for node in self.module.graph.nodes:
            if function_of(node) and function_of(node) in broken:
                leave_in_float(node, float_reason(node) or broken[function_of(node)])
            if node in self.constants or float_reason(node) or node.op != "call_function" or not converter_of(node):
                continue
            if not is_getitem(node) or first_input(node) in able:
                able[node] = None
                for source in node.all_input_nodes:
                    if source in able:
                        stretches.join(node, source)
        kinds, beside_cpu = defaultdict(set), set()
        for node in able:
            kinds[stretches.leader(node)].add(rule_of(node).kind)
            if any(
                n not in able and float_reason(first_input(n) if is_getitem(n) else n)
                for n in (*node.all_input_nodes, *node.users)
            ):
                beside_cpu.add(stretches.leader(node))
        for node in list(able):
            stretch = stretches.leader(node)
            if kinds[stretch] == {Kind.RENAMES}:
                why = "it does no work, and there is no NPU operator beside it"
            elif kinds[stretch] <= {Kind.MOVES, Kind.RENAMES} and stretch in beside_cpu:
                why = "it only moves data to or from a CPU operator, which is not worth a round trip"
            else:
                continue
            leave_in_float(node, Refusal(Code.IDLE, why))
            del able[node]
        return set(able)

    def _add(self, node: Node, chosen: set[Node]) -> None:
        rule = rule_of(node)
        if weights := weights_of(node):
            self.weights[self.constants.own_copy(weights[0], node)] = weights[1]
        operands = self._operands(node, chosen)
        if rule.bound_by and self.target.demands(rule.bound_by, ZERO_POINTS_OF_ZERO):
            operands = [self._free(n, node) if getattr(self._fixed(n), "zero_point", 0) else n for n in operands]
            self.symmetric += operands
        results = [] if is_getitem(node) else [user for user in node.users if is_getitem(user)] or [node]
        results = [result for result in results if is_float(result) and not _is_fused(result, chosen)]
        shares = rule.shares_scale or (rule.bound_by and self.target.demands(rule.bound_by, SAME_QUANTIZATION))
        if shares and operands and node not in self.rescaling and not node.meta.get(_REQUANTIZES):
            leader = next(filter(self._fixed, operands), operands[0])
            if not all(self._fits(operand, self._fixed(leader)) for operand in operands) or _adds_values(node):
                operands = [self._free(operand, node) for operand in operands]
                leader = operands[0]
            for tensor in (*operands, *results):
                self.groups.join(tensor, leader)
        elif rule.fixed_output:
            self.fixed[node] = rule.fixed_output
        self.operands[node] = operands
        self.results += results

    def _operands(self, node: Node, chosen: set[Node]) -> list[Node]:
        if is_getitem(node):
            return []
        given = list(arguments(node).values())
        named = pytree.tree_leaves([given[position] for position in rule_of(node).operands])
        operands = []
        for source in filter(is_float, node.all_input_nodes):
            if source not in self.constants:
                operands += [] if source in chosen and _is_fused(source, chosen) else [source]
            elif source in named:
                operands.append(self.constants.own_copy(source, node))
        return operands

    def _fixed(self, tensor: Node) -> Quantization | None:
        return self.fixed.get(self.groups.leader(tensor))

    def _fits(self, tensor: Node, fixed: Quantization | None) -> bool:
        """Whether it can share that scale as it is."""
        if fixed and tensor in self.constants:
            values = self.constants[tensor].numpy()
            return bool((fixed.dequantize(fixed.quantize(values)) == values).all())
        return self._fixed(tensor) == fixed

    def _free(self, tensor: Node, user: Node) -> Node:
        """The tensor, requantized for `user` if its own scale is fixed and so cannot cover other values."""
        if not self._fixed(tensor):
            return tensor
        if tensor not in self.rescaled:
            with tensor.graph.inserting_after(tensor):
                alias = self.rescaled[tensor] = derive(tensor, aten.alias.default, tensor, like=example(tensor))
            alias.meta[_REQUANTIZES] = True  # for a later plan of the same graph
            self.operands[alias] = [tensor]
            self.results.append(alias)
        user.replace_input_with(tensor, self.rescaled[tensor])
        return self.rescaled[tensor]


def _is_fused(node: Node, chosen: set[Node]) -> bool:
    """Whether the node's result goes only into a clamp, which then runs inside it, or stays within a table."""
    (user, *others) = node.users
    is_clamped = not others and user in chosen and rule_of(user).kind is Kind.CLAMPS
    return is_inside_function(node) or (is_clamped and rule_of(node).takes_activation)


def _adds_values(node: Node) -> bool:
    return node.target is aten.constant_pad_nd.default and arguments(node)["value"] != 0
