"""Norms over rows that differ too much in size for one int8 variance, such as a transformer's tokens.

Such a norm is done twice. The first pass divides by the mean magnitude, whose range is only the square root of the
variance's. Its rounding errors do no harm, because the second pass normalizes whatever it gets.
"""

from collections.abc import Mapping
from functools import partial, reduce

import torch
from torch.fx import GraphModule, Node

from ..fx.constants import Constants, remove_dead_nodes
from ..fx.nodes import aten, example, first_input, float_reason, operator_of
from ..fx.runner import call
from ..fx.tracing import Expansion
from .ranges import Range

_WIDEST_VARIANCE = 32  # leaves the smallest 8 steps
_FLOOR = 1 / 16  # of the largest deviation; keeps the first pass's gains within a range that int8 holds
_AFFINE = {aten.add, aten.mul, aten.linear, aten.mean, aten.sum, aten.reshape, aten.unsqueeze}


def even_out_norms(module: GraphModule, constants: Constants, ranges: Mapping[Node, Range]) -> bool:
    """Rewrites each `x * rsqrt(mean(x * x) + eps)` that needs it, and says whether there was one."""
    changed = False
    for root in module.graph.find_nodes(op="call_function", target=aten.rsqrt.default):
        low, high = ranges.get(first_input(root), (0, 0))
        if not 0 < low * _WIDEST_VARIANCE < high < float("inf") or not (chain := _averaging(root, constants)):
            continue
        product = next(iter(root.users))
        twice = partial(_twice, chain, constants, product.args.index(root), (low, high))
        Expansion(product, twice, constants).commit()
        changed = True
    if changed:
        remove_dead_nodes(module)
    return changed


def _averaging(root: Node, constants: Constants) -> list[Node] | None:
    """The operators from the squares to `root`, if its one reader multiplies what was squared."""
    product, *others = root.users
    if others or product.target is not aten.mul.Tensor or len(product.all_input_nodes) != 2:
        return None
    (x,) = (source for source in product.all_input_nodes if source is not root)
    chain, node = list[Node](), first_input(root)
    while not _squares(node, x):
        sources = [source for source in node.all_input_nodes if source not in constants]
        is_affine = getattr(operator_of(node), "overloadpacket", None) in _AFFINE and node.args.count(node.args[0]) == 1
        if not is_affine or len(sources) != 1 or float_reason(node):
            return None
        chain.insert(0, node)
        node = sources[0]
    is_free = not any(map(float_reason, (node, root, product)))
    return chain if is_free and example(x).shape == example(product).shape else None


def _squares(node: Node, x: Node) -> bool:
    forms = [(aten.mul.Tensor, (x, x)), (aten.square.default, (x,)), (aten.pow.Tensor_Scalar, (x, 2))]
    return (node.target, node.args) in forms


def _twice(
    chain: list[Node], constants: Constants, gain_at: int, variances: Range, *factors: torch.Tensor
) -> torch.Tensor:
    def apply(values: torch.Tensor, node: Node) -> torch.Tensor:
        return call(node, lambda source: constants[source] if source in constants else values)  # noqa: SIM401

    average = partial(reduce, apply, chain)
    x = factors[1 - gain_at]
    gain = (average(x.abs()) + _FLOOR * variances[1] ** 0.5).reciprocal()
    y = x * gain
    variance, eps = average(y * y), average(torch.zeros(x.shape))
    if eps.max() > min(variances[0], 1) / 256:  # `average` adds eps, which the first pass should have scaled too
        variance = variance + gain * (gain * eps) - eps
    return y * variance.rsqrt()
