"""Rewrites of a float graph that span several operators. Each saves an operator or a rounding."""

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ..converters.attention import SHORT_ROW, weighted
from ..fx.constants import Constants
from ..fx.nodes import arguments, aten, example, family, first_input, float_reason, is_float, retarget
from ..fx.tracing import expand
from ..partitioner.options import KeepOnCpu
from .driver import rewrite, set_parameters
from .masks import RESHAPES_AND_COPIES, goes_only_to_softmax
from .rows import commutes, has_rows

_LAYERS = {aten.conv1d, aten.conv2d, aten.conv3d, aten.linear}
_BROADCASTING = {aten.add, aten.sub, aten.mul, aten.div, aten.maximum, aten.minimum}


@rewrite(aten.expand, aten.expand_as, aten.broadcast_to)
def broadcast_instead_of_expanding(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: x * y.expand_as(x).  After: x * y."""
    for user in list(node.users):
        others = [example(other).shape for other in user.all_input_nodes if other is not node and is_float(other)]
        if family(user) in _BROADCASTING and others == [example(node).shape]:
            user.replace_input_with(node, first_input(node))


@rewrite(aten.reciprocal)
def merge_reciprocal_root(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: reciprocal(sqrt(x)).  After: rsqrt(x)."""
    if family(root := first_input(node)) is aten.sqrt and not keep.reason(root):
        retarget(node, aten.rsqrt.default, *root.args)


@rewrite(aten.matmul, aten.bmm)
def refine_long_attention(product: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: softmax(scores) @ values, with long rows.  After: `weighted` values."""
    softmax, values = product.args
    assert isinstance(softmax, Node) and isinstance(values, Node)
    shape = example(softmax).shape
    while family(softmax) in RESHAPES_AND_COPIES and len(softmax.users) == 1:
        softmax = first_input(softmax)
    if family(softmax) not in (aten.softmax, aten._softmax) or len(softmax.users) > 1 or keep.reason(softmax):
        return
    scores = source = first_input(softmax)
    if shape[-1] <= SHORT_ROW or example(scores).shape[-1] != shape[-1] or not goes_only_to_softmax(scores):
        return
    while family(source) in RESHAPES_AND_COPIES:
        source = first_input(source)
    is_masked = family(source) is aten.mul and len(source.all_input_nodes) > 1
    given, product.args = product.args, (scores, values)
    expand(product, lambda x, y: weighted(x.reshape(shape), y, is_masked), constants)
    if product.users:
        product.args = given


@rewrite(aten.hardsigmoid)
def split_hardsigmoid(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: hardsigmoid(layer(x)).  After: a gain and a shift for the layer to take, and a clamp, which is free."""
    if _is_private_layer(first_input(node), constants, keep):
        expand(node, lambda x: (x * (1 / 6) + 0.5).clamp(0, 1), constants)


@rewrite(aten.mul, aten.add, aten.sub)
def fold_into_layer_before(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: layer(x) * gain + shift, with constants for each channel.  After: the layer, with other weights."""
    left, right, *alpha = arguments(node).values()
    layer, other = (right, left) if left in constants and family(node) is not aten.sub else (left, right)
    if alpha not in ([], [1]) or not _is_private_layer(layer, constants, keep):
        return
    if (isinstance(other, Node) and other not in constants) or example(layer).shape != example(node).shape:
        return
    weight, bias = parameters_of(layer, constants)
    value = constants[other] if other in constants else torch.tensor(other)
    trailing = 0 if family(layer) is aten.linear else weight.dim() - 2
    varies = value.numel() > 1 and (value.dim() <= trailing or value.shape[-1 - trailing] != value.numel())
    if varies or not value.isfinite().all():
        return
    value = value.float().flatten()
    if family(node) is aten.mul:
        weight, bias = weight * value.reshape(-1, *[1] * (weight.dim() - 1)), bias * value
    else:
        bias = bias + value if family(node) is aten.add else bias - value
    set_parameters(layer, constants, weight, bias)
    node.replace_all_uses_with(layer)
    node.graph.erase_node(node)


@rewrite(aten.layer_norm, aten.rms_norm)
def fold_norm_into_layers_after(norm: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: linear layers that read a layer norm.  After: the norm without weight and bias, which the layers have."""
    affine = affine_of(norm, constants)
    if affine and all(layers := [linear_readers(user, constants, keep) for user in norm.users]):
        for layer in dict.fromkeys(layer for some in layers for layer in some):
            take_affine(layer, constants, *affine)
        norm.args, norm.kwargs = without_affine(norm), {}


def affine_of(norm: Node, constants: Constants) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The gain and shift of a norm over one axis, if it has any and they are constant."""
    given = arguments(norm)
    shape, nodes = given["normalized_shape"], (given["weight"], given.get("bias"))
    if len(shape) > 1 or not any(nodes) or not all(node in constants for node in nodes if node):
        return None
    gain, shift = (constants[node] if node else torch.full(shape, plain) for node, plain in zip(nodes, (1.0, 0.0)))
    return gain, shift


def without_affine(norm: Node) -> tuple[Any, ...]:
    return tuple(None if name in ("weight", "bias") else value for name, value in arguments(norm).items())


def take_affine(layer: Node, constants: Constants, gain: torch.Tensor, shift: torch.Tensor) -> None:
    weight, bias = parameters_of(layer, constants)
    set_parameters(layer, constants, weight * gain, bias + weight @ shift)


def linear_readers(node: Node, constants: Constants, keep: KeepOnCpu) -> list[Node]:
    """The linear layers that the node is or leads to, if all else on the way moves or averages whole rows."""
    if is_own_linear(node, constants, keep):
        return [node]
    if len(node.all_input_nodes) != 1 or not has_rows(first_input(node), 1):
        return []
    width = example(first_input(node)).shape[-1]
    affine = partial(torch.addcmul, torch.linspace(-1, 2, width), torch.linspace(3, 1, width))
    if not commutes(node, width, affine, affine) or example(node).shape[-1] != width:
        return []
    further = [linear_readers(user, constants, keep) for user in node.users]
    return [layer for layers in further for layer in layers] if all(further) else []


def _is_private_layer(layer: Any, constants: Constants, keep: KeepOnCpu) -> bool:
    return has_own_weights(layer, constants, keep) and len(layer.users) == 1 and not float_reason(layer)


def is_own_linear(node: Node, constants: Constants, keep: KeepOnCpu) -> bool:
    return family(node) is aten.linear and has_own_weights(node, constants, keep)


def has_own_weights(layer: Any, constants: Constants, keep: KeepOnCpu) -> bool:
    if not isinstance(layer, Node) or family(layer) not in _LAYERS or not is_float(layer) or keep.reason(layer):
        return False
    _, weight, bias, *_ = arguments(layer).values()
    if weight not in constants or constants[weight].dim() < 2 or len(weight.users) > 1:
        return False
    return bias is None or (bias in constants and constants[bias].shape == constants[weight].shape[:1])


def parameters_of(layer: Node, constants: Constants) -> tuple[torch.Tensor, torch.Tensor]:
    _, weight, bias, *_ = arguments(layer).values()
    return constants[weight], constants[bias] if bias else torch.zeros(len(constants[weight]))
