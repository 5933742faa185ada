"""Rewrites that keep comparisons and masks, which the NPU has no type for, from sending work to the CPU."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..converters.pointwise import is_pointwise, is_uniform, join_as_function
from ..fx.constants import Constants, remove_dead_nodes
from ..fx.copies import is_cast
from ..fx.functional import export, functionalized
from ..fx.nodes import (
    arguments,
    aten,
    derive,
    dtype_of,
    example,
    family,
    first_input,
    float_reason,
    has_static_shape,
    is_float,
    leave_in_float,
    stand_in,
)
from ..fx.runner import call
from ..fx.tracing import Expansion, expand
from ..internals import quietly
from ..partitioner.options import KeepOnCpu
from .driver import rewrite

_ABOVE, _BELOW = (aten.gt, aten.ge), (aten.lt, aten.le)
_BROADCASTS = {aten.reshape, aten.unsqueeze, aten.expand, aten.flatten, aten.clone, aten.contiguous}
_LONGEST_FUNCTION = 16  # operators


def with_constant_masks_applied(module: GraphModule) -> GraphModule:
    """An export gives `x[mask]` an unknown size even where the mask is constant, and so all that follows it too."""
    unsized = [n for n in module.graph.nodes if isinstance(example(n), Tensor) and not has_static_shape(n)]
    constants = Constants(module)
    masked = [n for n in unsized if family(n) is aten.index and all(i in constants for i in n.all_input_nodes[1:])]
    if not masked and not any(node in constants for node in unsized):
        return module
    for node in masked:
        with module.graph.inserting_before(node):
            node.update_arg(1, [each for index in arguments(node)["indices"] for each in _as_indices(index, constants)])
    for node in [node for node in unsized if node in constants and node not in masked]:
        with module.graph.inserting_before(node):
            node.replace_all_uses_with(constants.add(constants[node]))
    remove_dead_nodes(module)
    module.recompile()
    with quietly():
        module = export(module).module()
    for check in [n for n in module.graph.nodes if family(n) is aten._assert_scalar and not n.all_input_nodes]:
        module.graph.erase_node(check)
    return functionalized(module)


def _as_indices(index: Node | None, constants: Constants) -> list[Node | None]:
    if index is None or dtype_of(index) != torch.bool:
        return [index]
    return list(map(constants.add, constants[index].nonzero(as_tuple=True)))


@rewrite(aten.index_put)
def assignment_as_fill(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: x[mask] = value.  After: masked_fill(x, mask, value)."""

    def filled(x: Tensor, indices: Any, value: Tensor, accumulate: bool = False) -> Tensor:
        *before, mask = indices
        if accumulate or any(index is not None for index in before) or mask.dtype != torch.bool:
            return NotImplemented
        after = [1] * (x.dim() - len(before) - mask.dim())
        return x.masked_fill(mask.reshape(*mask.shape, *after) if after else mask, value.item())

    if (value := arguments(node)["values"]) in constants and constants[value].numel() == 1:
        expand(node, filled, constants)


@rewrite(aten.where, aten.masked_fill)
def choice_as_activation(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: where(x > y, x, y), or where(x > 0, x, k * x).  After: a clamp or `maximum`, or a leaky ReLU."""
    test, chosen, other = _choice(node, constants)
    if family(test) not in (*_ABOVE, *_BELOW):
        return
    left, right = (_number(side, constants) for side in test.args)
    high, low = (left, right) if family(test) in _ABOVE else (right, left)
    x, bound = (left, right) if isinstance(left, Node) else (right, left)
    if not isinstance(x, Node) or not is_float(x) or example(x).shape != example(node).shape:
        return
    above, below = (chosen, other) if high is x else (other, chosen)
    replacement: tuple[Any, ...]
    if isinstance(bound, Node):
        if {chosen, other} != {high, low} or not is_float(bound):
            return
        replacement = aten.maximum.default if chosen is high else aten.minimum.default, x, bound
    elif above is x and below == bound:
        replacement = (aten.clamp_min.default, x, bound) if bound else (aten.relu.default, x)
    elif below is x and above == bound:
        replacement = aten.clamp_max.default, x, bound
    elif above is x and bound == 0 and (slope := _slope(below, x, constants)) is not None:
        replacement = aten.leaky_relu.default, x, slope
    else:
        return
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(derive(node, *replacement, like=example(node)))


def _choice(node: Node, constants: Constants) -> tuple[Node, Any, Any]:
    """The condition, the value where it holds, and the value elsewhere."""
    first, second, third = arguments(node).values()
    test, chosen, other = (first, second, third) if family(node) is aten.where else (second, third, first)
    return test, _number(chosen, constants), _number(other, constants)


def _number(value: Any, constants: Constants) -> Any:
    return constants[value].flatten()[0].item() if value in constants and is_uniform(constants[value]) else value


def _slope(product: Any, x: Node, constants: Constants) -> float | None:
    factors = product.args if isinstance(product, Node) and family(product) is aten.mul else ()
    others = [_number(factor, constants) for factor in factors if factor is not x]
    return others[0] if len(others) == 1 and not isinstance(others[0], Node) else None


@rewrite(aten.scaled_dot_product_attention, aten.baddbmm, aten.add)
def keep_mask_boolean(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: scores plus a mask of 0 and minus infinity, made from booleans.  After: the scores, hidden by those.

    `MultiheadAttention` makes such a mask from its `key_padding_mask`, and repeats it for each head.
    """
    given = arguments(node)
    mask = given.get("attn_mask") or given.get("other") or given.get("self")
    moves = []
    while isinstance(mask, Node) and family(mask) in _BROADCASTS:
        moves.append(mask)
        mask = first_input(mask)
    if not isinstance(mask, Node) or family(mask) not in (aten.masked_fill, aten.where) or mask in constants:
        return
    test, chosen, other = _choice(mask, constants)
    hiding = other if chosen == 0 else chosen
    # A score plus the least float is the least float. Only attention treats a whole row of those otherwise.
    ceiling = -math.inf if family(node) is aten.scaled_dot_product_attention else torch.finfo().min
    hides = 0 in (chosen, other) and not isinstance(hiding, Node) and hiding <= ceiling
    if not hides or example(test).shape != example(mask).shape:
        return

    def moved(x: Tensor) -> Tensor:
        for move in reversed(moves):
            x = call(move, {first_input(move): x}.__getitem__)
        return x

    positions = compact = moved(torch.arange(example(test).numel()).reshape(example(test).shape))
    for axis in range(positions.dim()):
        compact = compact.narrow(axis, 0, 1) if (compact == compact.narrow(axis, 0, 1)).all() else compact
    only_repeats = torch.equal(compact.flatten(), torch.arange(example(test).numel()))

    def where(flags: Tensor, hidden: bool) -> Tensor:
        flags = flags if hidden == (other == 0) else flags.logical_not()
        return flags.reshape(compact.shape) if only_repeats else moved(flags)

    def hide(flags: Tensor, x: Tensor, y: Tensor | None = None) -> Tensor:
        return (x if y is None else x @ y).masked_fill(where(flags, hidden=True), hiding)

    if family(node) is aten.scaled_dot_product_attention:
        with node.graph.inserting_before(node):
            like = stand_in(node.graph, compact if only_repeats else positions, torch.bool)
            visible = derive(node, aten.alias.default, test, like=like)
        node.replace_input_with(given["attn_mask"], visible)
        Expansion(visible, lambda flags: where(flags, hidden=False), constants).commit()
    elif given["alpha"] == 1 and given.get("beta", 1) == 1:
        operands = [given["batch1"], given["batch2"]] if "batch1" in given else [given["self"]]
        if len(operands) == 2 or example(operands[0]).shape == example(node).shape:
            node.args, node.kwargs = (test, *operands), {}
            Expansion(node, hide, constants).commit()


def join_piecewise_functions(module: GraphModule, constants: Constants, keep: KeepOnCpu) -> None:
    """A comparison and what uses it are one table on the NPU, if together they are a function of one tensor."""
    for test in [node for node in module.graph.nodes if family(node) in (*_ABOVE, *_BELOW) and float_reason(node)]:
        body = next(_functions_around(test, constants, keep), None) if float_reason(test) else None
        for node in body or ():
            leave_in_float(node, None)
        join_as_function(body or [])


def _functions_around(test: Node, constants: Constants, keep: KeepOnCpu) -> Iterator[list[Node]]:
    """Smallest first. A bare cast of the comparison is not one: the CPU gives that exactly, and in two operators."""

    def variables(node: Node) -> list[Node]:
        return [each for each in node.all_input_nodes if each not in constants]

    def fits(node: Node) -> bool:
        if node.op != "call_function" or not is_pointwise(node) or keep.reason(node) or not has_static_shape(node):
            return False
        same = all(example(each).shape == example(node).shape for each in variables(node))
        uniform = all(is_uniform(constants[each]) for each in node.all_input_nodes if each in constants)
        is_exact = family(node) in (aten.eq, aten.ne, aten.round, aten.floor, aten.ceil, aten.isnan, aten.isinf)
        return same and uniform and not is_exact and dtype_of(node) in (torch.float32, torch.bool)

    source = test
    while fits(source) and variables(source):
        source, inside = variables(source)[0], dict[Node, set[Node]]()
        if not is_float(source) or float_reason(source):
            continue
        node = source.next
        while node.op != "output" and len(inside) < _LONGEST_FUNCTION:
            if node not in constants and variables(node) and {*variables(node)} <= {source, *inside} and fits(node):
                body = inside[node] = {node}.union(*(inside.get(each, ()) for each in variables(node)))
                is_closed = all(body.issuperset(each.users) for each in body - {node})
                if test in body and is_float(node) and is_closed and not is_cast(node):
                    yield sorted(body)
            node = node.next


def merge_equal_masks(module: GraphModule, constants: Constants, keep: KeepOnCpu) -> None:
    """Each attention layer prepares the same mask."""
    first: dict[str, Node] = {}
    for node in module.graph.nodes:
        dtypes = {dtype_of(each) for each in (node, *node.all_input_nodes)}
        is_pure = is_pointwise(node) or family(node) in _BROADCASTS
        if float_reason(node) and torch.bool in dtypes and is_pure and all(u.op != "output" for u in node.users):
            twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if twin is not node:
                node.replace_all_uses_with(twin)
    remove_dead_nodes(module)
