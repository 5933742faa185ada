"""Post-training quantization in one call."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from ..capture import capture
from ..fx.constants import Constants
from ..fx.nodes import first_input, is_float, is_getitem, remember
from ..fx.runner import Runner
from ..partitioner.options import KeepOnCpu, require_choice
from ..samples import Samples
from ..targets import DEFAULT_TARGET, Target, get_target
from .encodings import covering, insert_quantization, nearest_weights
from .normalize import float_reason, normalize
from .scheme import plan

Range = tuple[float, float]


def quantize(
    model: torch.nn.Module | ExportedProgram,
    calibration: Iterable[Any],
    target: str = DEFAULT_TARGET,
    *,
    example_inputs: Any = None,
    effort: str = "accurate",
    activations: str = "int8",
    keep_on_cpu: Any = (),
) -> GraphModule:
    """The quantized graph that `compile` would lower, for an export script to export and lower itself."""
    require_choice("effort", effort, "fast", "accurate")
    require_choice("activations", activations, "int8", "mixed")
    chip, keep = get_target(target), KeepOnCpu(keep_on_cpu)
    module, samples = capture(model, calibration, example_inputs)
    return quantize_module(module, samples, chip, keep)


def quantize_module(module: GraphModule, samples: Samples, target: Target, keep: KeepOnCpu) -> GraphModule:
    module = normalize(module, target, keep)
    constants = Constants(module)
    ranges = _observe(module, samples)
    _leave_unbounded_in_float(ranges)
    scheme = plan(module, target, constants)

    def range_of(tensor: Node) -> Range:
        if tensor in constants:
            return float(constants[tensor].min()), float(constants[tensor].max())
        return ranges.get(tensor) or range_of(first_input(tensor))

    encodings = {}
    for scale in scheme.scales:
        lows, highs = zip(*map(range_of, scale.tensors))
        encodings[scale] = scale.fixed or covering(min(lows), max(highs), scale.symmetric)
    weights = {node: nearest_weights(constants[node], axis) for node, axis in scheme.weights.items()}
    insert_quantization(module, constants, scheme, encodings, weights)
    return module


def _observe(module: GraphModule, samples: Samples) -> dict[Node, Range]:
    ranges: dict[Node, Range] = {}

    def observe(node: Node, value: Any) -> Any:
        if is_float(node) and value.numel():
            low, high = map(float, torch.aminmax(value.permute(value.dim_order())))
            if math.isnan(low):
                low, high = -math.inf, math.inf
            before = ranges.get(node, (low, high))
            ranges[node] = min(low, before[0]), max(high, before[1])
        return value

    runner = Runner(module)
    for sample in samples:
        runner(sample, observe)
    return ranges


def _leave_unbounded_in_float(ranges: dict[Node, Range]) -> None:
    for tensor, (low, high) in ranges.items():
        if not math.isfinite(high - low):
            for node in (first_input(tensor) if is_getitem(tensor) else tensor, *tensor.users):
                if not float_reason(node):
                    remember(node, nxp_reason="it met NaN or infinity in calibration, and int8 holds neither")
