"""Gives norms and layers that are written out by hand, as in T5, Llama and GPT-2, their one standard spelling."""

from typing import Any

from torch.fx import Node

from ...frontend.driver import rewrite
from ...frontend.rewrites import fold_norm_into_layers_after
from ...frontend.rows import has_rows
from ...fx.constants import Constants
from ...fx.nodes import arguments, aten, example, family, first_input, is_square, retarget
from ...partitioner.options import KeepOnCpu


@rewrite(aten.addmm)
def _as_linear(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    bias, x, weight, *factors = arguments(node).values()
    if (
        factors == [1, 1]
        and weight in constants
        and bias in constants
        and example(bias).shape == example(node).shape[1:]
    ):
        with node.graph.inserting_before(node):
            retarget(node, aten.linear.default, x, constants.add(constants[weight].T), bias)


@rewrite(aten.mul, aten.div)
def _as_norm(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """`x * rsqrt(mean(x * x) + eps)`, or with a quotient and `sqrt`, where `x` may have had its mean taken out."""
    if len(node.all_input_nodes) != 2 or node.kwargs:
        return
    x, root = node.all_input_nodes
    x, root = (root, x) if family(node) is aten.mul and family(x) is aten.rsqrt else (x, root)
    if family(root) is not (aten.rsqrt if family(node) is aten.mul else aten.sqrt) or not has_rows(x, 1):
        return
    total = first_input(root)
    if family(total) is not aten.add or total.kwargs or not isinstance(eps := total.args[1], float):
        return
    spread, width = first_input(total), [example(x).shape[-1]]
    is_centred = family(x) is aten.sub and not x.kwargs and _reduces(x.args[1], aten.mean, x.args[0])
    squares = first_input(spread) if spread.all_input_nodes else spread
    is_power = is_square(squares) and _is_same(first_input(squares), x) and _reduces(spread, aten.mean, squares)
    is_variance = is_centred and _reduces(spread, aten.var, x.args[0]) and _is_biased(spread)
    if is_centred and (is_power or is_variance):
        retarget(node, aten.layer_norm.default, x.args[0], width, None, None, eps, False)
    elif is_power:
        retarget(node, aten.rms_norm.default, x, width, None, eps)


@rewrite(aten.mul, aten.add)
def _into_norm(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """A gain, and then a shift, for each channel."""
    if len(node.all_input_nodes) != 2 or node.kwargs:
        return
    norm, vector = sorted(node.all_input_nodes, key=constants.__contains__)
    if family(norm) not in (aten.layer_norm, aten.rms_norm) or len(norm.users) > 1 or vector not in constants:
        return
    given, name = arguments(norm), "weight" if family(node) is aten.mul else "bias"
    is_free = name in given and not given[name] and not given.get("bias")
    if is_free and list(example(vector).shape) == list(given["normalized_shape"]):
        retarget(node, norm.target, *(given | {name: vector}).values())  # type: ignore[arg-type]


SPELLINGS = (_as_linear, _as_norm, _into_norm, fold_norm_into_layers_after)


def _reduces(node: Any, operator: Any, source: Any) -> bool:
    """Whether it is that reduction of `source`'s last axis, which it keeps."""
    if not isinstance(node, Node) or family(node) is not operator or first_input(node) is not source:
        return False
    given = arguments(node)
    return bool(given.get("keepdim")) and list(given["dim"] or ()) in ([-1], [example(source).dim() - 1])


def _is_biased(variance: Node) -> bool:
    given = arguments(variance)
    return given.get("correction") == 0 or given.get("unbiased") is False


def _is_same(first: Node, second: Node) -> bool:
    return first is second or (
        first.target is second.target is aten.sub.Tensor and arguments(first) == arguments(second)
    )
