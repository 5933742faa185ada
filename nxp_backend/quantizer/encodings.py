"""From ranges to scales, and from a scheme with scales to quantize and dequantize nodes."""

from collections.abc import Mapping

import torch
from torch.fx import GraphModule, Node

from ..fx.constants import Constants, remove_dead_nodes, remove_unused_constants
from ..fx.nodes import derive, example
from ..fx.qdq import DEQUANTIZE, DEQUANTIZE_CHANNELS, as_arguments, round_trip
from ..ir import Quantization
from .scheme import Scale, Scheme

# Keeps the product of an input's and a weight's scale a normal float32.
SMALLEST_SCALE = 2.0**-40


def covering(low: float, high: float, symmetric: bool = False) -> Quantization:
    """The finest int8 quantization that holds the range, and zero exactly."""
    low, high = min(low, 0.0), max(high, 0.0)
    if low == high:
        return Quantization.of(1 / 128)
    if symmetric:
        return Quantization.of(max(max(-low, high) / 127, SMALLEST_SCALE))
    scale = max((high - low) / 255, SMALLEST_SCALE)
    return Quantization.of(scale, round(-128 - low / scale))


def nearest_weights(weight: torch.Tensor, axis: int | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The integers, and scales that broadcast against them."""
    others = [dim for dim in range(weight.dim()) if dim != axis]
    peaks = weight.abs().amax(others, keepdim=True)
    scales = (torch.where(peaks > 0, peaks, peaks.max()) / 127).clamp(min=SMALLEST_SCALE)
    return (weight / scales).round().to(torch.int8), scales


def insert_quantization(
    module: GraphModule,
    constants: Constants,
    scheme: Scheme,
    encodings: Mapping[Scale, Quantization],
    weights: Mapping[Node, tuple[torch.Tensor, torch.Tensor]],
) -> None:
    """Gives the graph that PT2E's `convert_pt2e` would, without observers or another trace."""
    for node, axis in scheme.weights.items():
        integers, scales = weights[node]
        with module.graph.inserting_after(node):
            stored = constants.add(integers)
        with module.graph.inserting_before(stored.next):
            if axis is None:
                decoded = derive(node, DEQUANTIZE, stored, float(scales), 0, -127, 127, torch.int8, like=example(node))
            else:
                grid = constants.add(scales.flatten()), constants.add(torch.zeros(scales.numel(), dtype=torch.int64))
                decoded = derive(
                    node, DEQUANTIZE_CHANNELS, stored, *grid, axis, -127, 127, torch.int8, like=example(node)
                )
        node.replace_all_uses_with(decoded)
    for node, scale in scheme.scale_of.items():
        quantization = encodings[scale]
        made_on_npu = node in scheme.operands
        readers = [user for user in node.users if made_on_npu or node in scheme.operands.get(user, ())]
        if node in constants:
            with module.graph.inserting_before(node):
                stored = constants.add(torch.from_numpy(quantization.quantize(constants[node].numpy())))
                decoded = derive(node, DEQUANTIZE, stored, *as_arguments(quantization), like=example(node))
        else:
            decoded = round_trip(node, quantization)
        for reader in readers:
            reader.replace_input_with(node, decoded)
    remove_dead_nodes(module)
    remove_unused_constants(module)
    module.recompile()
