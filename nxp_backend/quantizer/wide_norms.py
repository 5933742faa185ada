"""Norms whose rows differ too much in size, or have too large outliers, for squares and variances in int8.

A transformer's tokens are like that. Such a norm is done twice. The first pass divides each row by its own largest
magnitude. Its rounding errors do no harm, because the second pass normalizes whatever it gets.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..frontend.rewrites import parameters_of
from ..fx.constants import Constants, remove_dead_nodes
from ..fx.nodes import aten, example, family, first_input, float_reason, is_square
from ..fx.runner import call
from ..fx.tracing import Expansion
from .ranges import Range

_WIDEST_VARIANCE = 32  # leaves the smallest 8 steps
_WIDEST_SQUARE = 255  # beyond it, most squares of the smallest row round to zero
_FLOOR = 1 / 16  # of the largest divisor; keeps the first pass's gains within a range that int8 holds
_AFFINE = {aten.add, aten.mul, aten.linear, aten.mean, aten.sum, aten.reshape, aten.unsqueeze}


@dataclass(frozen=True)
class _Norm:
    """`x * rsqrt(average(x * x))`, where `averaging` may also add a constant."""

    squares: Node
    averaging: list[Node]
    root: Node
    product: Node


def even_out_norms(module: GraphModule, constants: Constants, ranges: Mapping[Node, Range]) -> bool:
    """Rewrites each norm that needs it, and says whether there was one."""
    roots = module.graph.find_nodes(op="call_function", target=aten.rsqrt.default)
    changed = False
    for root in roots:
        if not (norm := _norm_around(root, constants)):
            continue
        (low, high), (_, peak) = ranges[first_input(root)], ranges[norm.squares]
        if low > 0 and math.isfinite(peak) and (high > low * _WIDEST_VARIANCE or peak > low * _WIDEST_SQUARE):
            if mean := _small_mean(norm, constants, ranges):
                norm.product.replace_input_with(first_input(norm.squares), first_input(mean))
            Expansion(norm.product, partial(_twice, norm, mean, constants, ranges), constants).commit()
            changed = True
    if changed:
        remove_dead_nodes(module)
    return changed


def _norm_around(root: Node, constants: Constants) -> _Norm | None:
    product, *others = root.users
    if others or product.target is not aten.mul.Tensor or len(product.all_input_nodes) != 2:
        return None
    (x,) = (source for source in product.all_input_nodes if source is not root)
    averaging, node = list[Node](), first_input(root)
    while not (is_square(node) and first_input(node) is x):
        sources = [source for source in node.all_input_nodes if source not in constants]
        is_affine = family(node) in _AFFINE and node.args.count(node.args[0]) == 1
        if not is_affine or len(sources) != 1:
            return None
        averaging.insert(0, node)
        node = sources[0]
    if any(map(float_reason, (node, *averaging, root, product))) or example(x).shape != example(product).shape:
        return None
    return _Norm(node, averaging, root, product)


def _small_mean(norm: _Norm, constants: Constants, ranges: Mapping[Node, Range]) -> Node | None:
    """The mean that a layer norm takes from each row, if it can wait for the second pass.

    Taking it out rounds the rows again. Before they are evened out, that costs Swin-tiny 1.4 dB.
    """
    if (x := first_input(norm.squares)).target is not aten.sub.Tensor or x.kwargs or len(x.all_input_nodes) != 2:
        return None
    raw, mean = x.all_input_nodes
    if family(mean) is not aten.linear or first_input(mean) is not raw or mean not in ranges:
        return None
    is_of_rows = example(mean).shape == example(norm.root).shape == (*example(x).shape[:-1], 1)
    if not is_of_rows or not all(each in constants for each in mean.all_input_nodes[1:]):
        return None
    is_small = max(map(abs, ranges[mean])) < _FLOOR * ranges[norm.squares][1] ** 0.5
    return mean if is_small and not parameters_of(mean, constants)[1].any() else None


def _twice(
    norm: _Norm, mean: Node | None, constants: Constants, ranges: Mapping[Node, Range], *factors: Tensor
) -> Tensor:
    def apply(values: Tensor, node: Node) -> Tensor:
        return call(node, lambda source: constants[source] if source in constants else values)  # noqa: SIM401

    average = partial(reduce, apply, norm.averaging)
    x, root = factors if norm.product.args[1] is norm.root else factors[::-1]
    (low, high), (_, peak) = ranges[first_input(norm.root)], ranges[norm.squares]
    axes = [axis for axis in range(-root.dim(), 0) if root.shape[axis] < x.shape[axis]]
    eps, first = average(torch.zeros(x.shape)), torch.zeros(x.shape)
    first.view(-1)[0] = 1
    if axes and (average(first) != eps).sum() == 1:
        divisor = x.abs().amax(axes, keepdim=True) + _FLOOR * peak**0.5
    else:  # several rows share a variance, as in a group norm, so they must share a gain too
        divisor = average(x.abs()) + _FLOOR * high**0.5
    gain = divisor.reciprocal()
    y = x * gain
    y = y - apply(y, mean) if mean else y
    # `average` adds eps, which the first pass should have scaled too.
    variance = average(y * y)
    if eps.max() > low / 256:
        variance = variance + gain * (gain * eps) - eps
    elif eps.max() > low / peak / 256:
        variance = variance + eps * (1 / peak - 1)
    return y * variance.rsqrt()
