"""Writes a recipe out as the graph that PT2E's `convert_pt2e` would give, without observers or another trace."""

import math

import torch
from torch.fx import GraphModule, Node

from ..fx.constants import Constants, copied, remove_dead_nodes, remove_unused_constants
from ..fx.nodes import aten, derive, example, first_input, stand_in
from ..fx.qdq import (
    DEQUANTIZE,
    DEQUANTIZE_CHANNELS,
    as_arguments,
    is_dequantize,
    is_quantize,
    quantization_of,
    round_trip,
)
from ..ir import Quantization, covering
from ..partitioner.qdq_groups import find_qdq_groups
from .accumulators import no_finer_than_sums
from .encodings import Rounded, held_by, nearest, wide
from .recipe import Recipe, Rescaling

_SIGMOID_REACH = 6.25  # beyond this, its int8 result no longer changes
_SIGMOID_INPUT = Quantization.of(2**-11, bits=16)


def emit(recipe: Recipe) -> GraphModule:
    recipe = no_finer_than_sums(recipe)
    module, twins = copied(recipe.module)
    scheme, constants = recipe.scheme, Constants(module)
    for node, axis in scheme.weights.items():
        _store_weights(twins[node], recipe.weights[node], axis, constants)
    biases = recipe.biases()
    for layer in recipe.layers:
        with module.graph.inserting_before(twins[layer.bias]):
            bias = biases[layer.bias] * recipe.gains.get(layer.node, torch.ones(1)).flatten()
            twins[layer.bias].replace_all_uses_with(constants.add(bias))
    for tensor in scheme.group_of:
        node, encoding = twins[tensor], recipe.encoding(tensor)
        if tensor in recipe.constants:
            decoded = _store(recipe.constants[tensor] * recipe.gains.get(tensor, 1), encoding, node, constants)
        else:
            decoded = round_trip(node, encoding)
        for reader in tensor.users:
            if tensor in scheme.operands or tensor in scheme.operands.get(reader, ()):
                twins[reader].replace_input_with(node, decoded)
    for gate in scheme.operators:
        if gate in recipe.split_gates:
            _split_gate(gate, twins[gate], recipe, constants)
    for average in filter(recipe.convolved_averages.__contains__, scheme.operators):
        _convolve_average(average, twins[average], recipe, constants)
    for reader, rescaling in recipe.rescalings.items():
        _rescale(twins[reader], rescaling, recipe.rescaled_encoding(rescaling), constants)
    remove_dead_nodes(module)
    if any(encoding.bits == 16 for encoding in recipe.encodings.values()):
        _match_widths(module)
    remove_unused_constants(module)
    module.recompile()
    return module


def _store(value: torch.Tensor, encoding: Quantization, before: Node, constants: Constants) -> Node:
    with before.graph.inserting_before(before):
        stored = constants.add(torch.from_numpy(encoding.quantize(value.numpy())))
        return derive(before, DEQUANTIZE, stored, *as_arguments(encoding), like=stand_in(before.graph, value))


def _store_weights(node: Node, weights: Rounded, axis: int | None, constants: Constants) -> None:
    with node.graph.inserting_before(node):
        stored, limits = constants.add(weights.integers), (-127, 127, torch.int8)
        if axis is None:
            decoded = derive(node, DEQUANTIZE, stored, float(weights.scales), 0, *limits, like=example(node))
        else:
            scales = weights.scales.flatten()
            grid = constants.add(scales), constants.add(torch.zeros_like(scales, dtype=torch.int64))
            decoded = derive(node, DEQUANTIZE_CHANNELS, stored, *grid, axis, *limits, like=example(node))
    node.replace_all_uses_with(decoded)


def _split_gate(gate: Node, twin: Node, recipe: Recipe, constants: Constants) -> None:
    """Undoes the equalization for the gate. A hardswish's whole gate is that one step, clamped by its range."""
    source, x = first_input(gate), first_input(twin)
    gains = recipe.gains.get(source, torch.ones(1)).flatten().expand(example(gate).shape[1])
    if gate.target is aten.hardswish.default:
        is_wide = 16 in (recipe.encoding(source).bits, recipe.encoding(gate).bits)
        opening = _scale_channels(x, twin, 1 / (6 * gains), 0.5, constants)
        if is_wide:  # int16 is symmetric, so only its top clamps
            with twin.graph.inserting_before(twin):
                opening = derive(twin, aten.relu.default, opening, like=example(opening))
        opening = round_trip(opening, Quantization.of(1 / 32767, bits=16) if is_wide else covering(0, 1))
        with twin.graph.inserting_before(twin):
            twin.replace_all_uses_with(derive(twin, aten.mul.Tensor, x, opening, like=example(twin)))
    else:
        low, high = (limit / float(gains.min()) for limit in held_by(recipe.encoding(source)))
        encoding = covering(max(low, -_SIGMOID_REACH), min(high, _SIGMOID_REACH))
        encoding = _SIGMOID_INPUT if recipe.encoding(source).bits == 16 else encoding
        twin.replace_input_with(x, round_trip(_scale_channels(x, twin, 1 / gains, 0, constants), encoding))


def _convolve_average(average: Node, twin: Node, recipe: Recipe, constants: Constants) -> None:
    source = first_input(average)
    channels, *kernel = example(source).shape[1:]
    ratios = recipe.gains.get(average, torch.ones(1)) / recipe.gains.get(source, torch.ones(1))
    weight = ratios.reshape(-1, 1, 1, 1).expand(channels, 1, *kernel) / math.prod(kernel)
    with twin.graph.inserting_before(twin):
        stored = constants.add(weight)
        settings = None, [1, 1], [0, 0], [1, 1], channels
        twin.replace_all_uses_with(
            derive(twin, aten.conv2d.default, first_input(twin), stored, *settings, like=example(twin))
        )
    _store_weights(stored, nearest(weight, 0), 0, constants)


def _rescale(reader: Node, rescaling: Rescaling, encoding: Quantization, constants: Constants) -> None:
    x = next(n for n in reader.all_input_nodes if example(n).shape == example(rescaling.operand).shape)
    ratios, shape = rescaling.ratios.flatten(), example(x).shape
    if len(shape) in (3, 4) and rescaling.ratios.shape[1] == len(ratios):
        scaled = _scale_channels(x, reader, ratios, 0, constants)
    elif shape[-1] == 1:
        with x.graph.inserting_before(reader):
            weight = constants.add(ratios[:, None])
            scaled = derive(reader, aten.linear.default, x, weight, like=example(x).new_empty(*shape[:-1], len(ratios)))
        _store_weights(weight, nearest(ratios[:, None], 0), 0, constants)
    else:  # rounding the ratios costs at most half a step of the product
        narrow = covering(0, float(ratios.max()))
        factors = _store(ratios, wide(narrow) if encoding.bits == 16 else narrow, reader, constants)
        with x.graph.inserting_before(reader):
            scaled = derive(reader, aten.mul.Tensor, x, factors, like=example(x))
    reader.replace_input_with(x, round_trip(scaled, encoding))


def _scale_channels(x: Node, reader: Node, factors: torch.Tensor, offset: float, constants: Constants) -> Node:
    """A 1x1 convolution with quantized weights, just before `reader`. It is depthwise, unless `x` has one channel."""
    batch, groups, *space = example(x).shape
    ones, like = [1] * len(space), example(x).new_empty(batch, len(factors), *space)
    weight = factors.reshape(-1, 1, *ones)
    with x.graph.inserting_before(reader):
        parameters = constants.add(weight), constants.add(torch.full_like(factors, offset))
        convolve = aten.conv2d.default if len(space) == 2 else aten.conv1d.default
        scaled = derive(reader, convolve, x, *parameters, ones, [0] * len(space), ones, groups, like=like)
    _store_weights(parameters[0], nearest(weight, 0), 0, constants)
    return scaled


def _match_widths(module: GraphModule) -> None:
    """An operator has one width. One that touches an int16 tensor gets its int8 ones through a requantization."""
    widened: dict[Node, Node] = {}
    for group in find_qdq_groups(module.graph, Constants(module)):
        ends = [node for node in (*group.entries, *group.exits) if is_quantize(node) or is_dequantize(node)]
        narrow = [node for node in ends if quantization_of(node).bits == 8]
        for node in narrow if len(narrow) < len(ends) else ():
            source = first_input(node) if is_quantize(node) else node
            if source not in widened:
                widened[source] = round_trip(source, wide(quantization_of(node)))
            for reader in [node] if is_quantize(node) else group.body:
                reader.replace_input_with(source, widened[source])
