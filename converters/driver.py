"""Calls converters: turns a node's arguments into values, and finds the quantization that its result should have."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..errors import UnsupportedError
from ..fx.constants import Constants
from ..fx.copies import copied_input, is_cast
from ..fx.nodes import (
    arguments,
    dtype_of,
    example,
    first_input,
    is_byte_input,
    is_float,
    is_getitem,
    operator_name,
    operator_of,
    origin,
)
from ..fx.qdq import DEQUANTIZE_CHANNELS, is_dequantize, is_quantize, parameters, quantization_of
from ..fx.runner import call
from ..internals import pytree
from ..ir import Quantization
from ..refusals import Code, Refusal
from ..targets import Target
from .edge_patterns import matched_pattern
from .lowering import Lowering
from .pointwise import as_function, function_of, pointwise_source
from .registry import COMPUTES, CONVERTERS, RENAMES, Converter, Kind, QuantizationRule
from .tables import look_up
from .values import Constant, Value, contiguous

_ITEM, _COPY = Converter(RENAMES, None), Converter(RENAMES, lambda b, x, *_: x)
_TABLE = Converter(COMPUTES, None)
# A byte less 128 is an int8, so this cast keeps every level.
UNSIGNED_LEVELS, _LEVELS = Quantization((1.0,), unsigned=True), Quantization.of(1, -128)
_BYTES = Converter(QuantizationRule(Kind.MOVES, _LEVELS, indexes=True), lambda b, x, *_: b.value(x, _LEVELS))
# Fine enough for a fixed output scale, and with a zero point that every operator takes.
_STAND_IN = Quantization.of(1 / 128)


def converter_of(node: Node) -> Converter | None:
    if function_of(node):
        return _TABLE
    if is_cast(node) and is_float(node) and is_byte_input(first_input(node)):
        return _BYTES
    return _ITEM if is_getitem(node) else _COPY if copied_input(node) else CONVERTERS.get(operator_of(node))


def rule_of(node: Node) -> QuantizationRule:
    """The rule of a node that is known to have a converter."""
    found = converter_of(node)
    assert found is not None
    return (found.special_rule and found.special_rule(node)) or found.rule


def is_move(node: Node) -> bool:
    """Whether it converts, and with no arithmetic."""
    return converter_of(node) is not None and rule_of(node).kind in (Kind.MOVES, Kind.RENAMES)


def constant_of(node: Node, constants: Constants) -> Constant:
    scale, zero_point = _grid(node, constants)
    return Constant(constants[node].numpy(), None if scale is None else scale.numpy(), zero_point)


def _grid(node: Node, constants: Constants) -> tuple[torch.Tensor | None, int]:
    """The scales and zero point of a dequantized constant, followed through whatever moved it since."""
    if is_dequantize(node):
        step, zero_point, *_ = parameters(node)
        return torch.tensor(step, dtype=torch.float32), zero_point
    if operator_of(node) is DEQUANTIZE_CHANNELS:
        given: Any = map_arg(node.args, constants.__getitem__)
        _, scales, zero_points, axis, *_ = given
        if zero_points is not None and zero_points.any():
            raise UnsupportedError("it has a constant with a zero point for each channel", Code.NOT_QUANTIZED)
        return scales.float().reshape(-1, *[1] * (constants[node].dim() - 1 - axis)), 0
    if not is_move(node) or len(node.all_input_nodes) != 1:
        return None, 0
    source = first_input(node)
    scale, zero_point = _grid(source, constants)
    if scale is not None and scale.dim():
        if not isinstance(constants[source], torch.Tensor) or not isinstance(constants[node], torch.Tensor):
            return None, 0
        everywhere = scale.expand(constants[source].shape).contiguous()
        scale = call(node, lambda _: everywhere)
    return scale, zero_point


def lower_together(b: Lowering, body: Sequence[Node], values: dict[Node, Any], constants: Constants) -> None:
    """Adds to `values` the results of float nodes that have no quantize node between them."""
    goals = _goals(body)
    b.group_start = len(b.nodes)
    if len(body) > 1 and not _is_one_with_its_activation(body) and (source := pointwise_source(body, constants)):
        # The edge dialect decomposes hardswish, SiLU and the like into several operators.
        b.origin, b.goal = origin(body[-1]), goals[body[-1]]
        values[body[-1]] = look_up(b, values[source[0]], as_function(body, constants))
        return

    def value_of(node: Node) -> Any:
        return constant_of(node, constants) if node in constants else values[node]

    if found := matched_pattern(body, constants):
        (lower, operands), count = found
        last, body = body[count - 1], body[count:]
        b.origin, b.goal = origin(last), goals[last]
        values[last] = lower(b, *(operand and value_of(operand) for operand in operands))
    for node in body:
        b.goal = goals[node]
        values[node] = _lower(b, node, value_of, constants)


def refusal(
    node: Node, target: Target, constants: Constants, given: Quantization = _STAND_IN, wanted: Quantization = _STAND_IN
) -> Refusal | None:
    """Why the target could not run this float node once it was quantized, or None if it could."""
    b = Lowering(target, trial=True)
    b.goal = wanted

    def stand_in(source: Node) -> Value | Constant:
        shape, quantization = getattr(example(source), "shape", ()), given if is_float(source) else None
        if source in constants:
            is_weights = source in (weights_of(node) or ())
            real = np.broadcast_to(np.float32(0), shape) if is_weights else constants[source].numpy()
            return Constant(real, np.ones((), np.float32))
        return Value(
            b.input(shape or (1,), UNSIGNED_LEVELS if is_byte_input(source) else quantization), contiguous(len(shape))
        )

    try:
        if is_getitem(node):
            return refusal(first_input(node), target, constants)
        _lower(b, node, stand_in, constants)
    except UnsupportedError as error:
        return error.refusal
    return None


def weights_of(node: Node) -> tuple[Node, int | None] | None:
    """The node that holds the operator's weights, and their output-channel axis or None for one scale."""
    found = converter_of(node)
    if found is None or found.rule.weights is None:
        return None
    given = arguments(node)
    transposed = given.get("transposed", found.rule.transposed)
    # A grouped transposed convolution spreads its output channels over two axes.
    has_axis = found.rule.per_channel and not (transposed and given["groups"] > 1)
    return given[found.rule.weights], int(transposed) if has_axis else None


def _lower(b: Lowering, node: Node, value_of: Callable[[Node], Any], constants: Constants) -> Any:
    found = converter_of(node)
    if found is None:
        raise UnsupportedError(f"there is no converter for {operator_name(node)}", Code.NO_CONVERTER)
    if is_getitem(node):
        return value_of(first_input(node))[node.args[1]]
    _require_plain_tensors(node, constants)
    b.origin, b.shape = origin(node), tuple(getattr(example(node), "shape", ()))
    if found.lower is None:
        if not (source := pointwise_source([node], constants)):
            raise UnsupportedError("it is not a function of one tensor alone", Code.NOT_CONSTANT)
        return look_up(b, value_of(source[0]), as_function([node], constants))
    return require_used_results(node, found.lower(b, *map_arg(list(arguments(node).values()), value_of)))


def require_used_results(node: Node, result: Any) -> Any:
    for item in node.users:
        if is_getitem(item) and item.users and result[item.args[1]] is None:
            raise UnsupportedError(f"its result {item.args[1]} is used, and the NPU lacks it", Code.INDICES)
    return result


def _require_plain_tensors(node: Node, constants: Constants) -> None:
    activations = [source for source in node.all_input_nodes if source not in constants]
    results = [item for item in node.users if is_getitem(item) and item.args[1] == 0] or [node]
    for tensor in pytree.tree_leaves([example(n) for n in (*node.all_input_nodes, *results)]):
        if tensor is not None and not (
            isinstance(tensor, torch.Tensor) and all(isinstance(n, int) for n in tensor.shape)
        ):
            raise UnsupportedError("its shapes or arguments depend on the data", Code.DYNAMIC_SHAPE)
        if tensor is not None and not tensor.numel():
            raise UnsupportedError("it has an empty tensor")
        if tensor is not None and (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype != torch.float32:
            raise UnsupportedError(f"it works on {tensor.dtype}, not on float32", Code.NOT_FLOAT)
    if rule_of(node).indexes:
        return
    for tensor in (*activations, *results):
        if dtype_of(tensor) not in (torch.float32, None):
            code = Code.BOOLEAN if dtype_of(tensor) == torch.bool else Code.NOT_FLOAT
            raise UnsupportedError(f"it works on {dtype_of(tensor)}, not on float32", code)


def _goals(body: Sequence[Node]) -> dict[Node, Quantization | None]:
    """Quantizing commutes with clamps and moves, so a later quantize node sets the goal through them.

    It cannot if another reader needs the values that its range leaves out.
    """
    goals: dict[Node, Quantization | None] = {}
    for node in reversed(body):
        direct = [quantization_of(user) for user in node.users if is_quantize(user)]
        later = [goals.get(user) if _commutes_with_quantizing(user) else None for user in node.users if user.users]
        is_clamped = any(converter_of(user) and rule_of(user).kind is Kind.CLAMPS for user in node.users)
        goals[node] = next(filter(None, direct if is_clamped and len(set(later)) > 1 else direct + later), None)
    return goals


def _commutes_with_quantizing(node: Node) -> bool:
    found = converter_of(node)
    return found is not None and found.rule.kind in (Kind.CLAMPS, Kind.MOVES, Kind.RENAMES)


def _is_one_with_its_activation(body: Sequence[Node]) -> bool:
    first = converter_of(body[0])
    return first is not None and first.lower is not None and all(map(_commutes_with_quantizing, body[1:]))
