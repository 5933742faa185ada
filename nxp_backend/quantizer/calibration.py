"""Runs the float graph on the calibration data, and notes each tensor's range in each sample."""

import math
import warnings
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

from ..converters.driver import converter_of, rule_of, weights_of
from ..frontend.outliers import far_samples, most_glitches
from ..frontend.rows import RESHAPES
from ..fx.constants import Constants
from ..fx.nodes import aten, example, family, first_input, is_float, is_square
from ..fx.runner import Runner
from ..progress import track
from .ranges import Range, constant_ranges, range_of
from .subsets import Subset

# New data passes the largest of n values once in n, and for a few dozen scalars that clipping alone is 15 to 25 dB
# (benchmarks/verdicts.py). Four tail lengths make it fifty times as rare. With many values it hardly shows.
_FEWEST_FOR_A_TAIL, _MOST_TAIL_LENGTHS, _ENOUGH_VALUES = 20, 4, 40_000
# In a large network rounding outweighs clipping, so only the outputs get headroom. Giving it to the squeeze-and-excite
# gates of MobileNetV3-Small cost 2 dB.
_LARGE_TENSOR = 1 << 16
_AFFINE = {aten.add, aten.sub, aten.mul, aten.batch_norm, aten.to, aten._to_copy}


@dataclass(frozen=True, eq=False)
class Calibration:
    module: GraphModule
    data: Subset
    extremes: dict[Node, np.ndarray]  # of each float tensor, as [sample, (low, high)]
    far: tuple[int, ...] = ()  # the numbers of the samples that lie far outside the rest

    @cached_property
    def ranges(self) -> dict[Node, Range]:
        """Of every float tensor, constants included."""
        seen = {node: (float(each[:, 0].min()), float(each[:, 1].max())) for node, each in self.extremes.items()}
        return seen | constant_ranges(self.module, Constants(self.module))

    @cached_property
    def likely_ranges(self) -> dict[Node, Range]:
        """With headroom for what new data will reach."""
        sizes = (example(node).numel() for node in self.extremes)
        is_large = any(isinstance(size, int) and size >= _LARGE_TENSOR for size in sizes)
        tensors = self.extremes.keys() & (
            self.module.graph.output_node().all_input_nodes if is_large else self.extremes
        )
        return self.ranges | {node: _extrapolated(self.extremes[node], example(node)) for node in tensors}

    def tail_index(self, tensor: Node) -> float:
        """Hill's estimate, from the samples' largest values: 0 at a hard limit, and 0.3 for a heavy tail."""
        peaks = _tail(self.extremes[tensor][:, 1])
        return float(np.log(peaks / peaks[0]).mean()) if 0 < peaks[0] <= peaks[-1] < math.inf else 0

    def is_asleep(self, tensor: Node) -> bool:
        """Whether too few samples take it above zero to show how far it can go."""
        return bool(_tail(self.extremes[tensor][:, 1])[0] <= 0)

    def headroom(self, tensor: Node) -> torch.Tensor:
        """As [side, 1]: what each end of the range that was seen is multiplied by."""
        ends = zip(self.likely_ranges.get(tensor, (0, 0)), self.ranges.get(tensor, (0, 0)))
        return torch.tensor([[likely / seen if seen else 1] for likely, seen in ends], dtype=torch.float64)


def _tail(peaks: np.ndarray) -> np.ndarray:
    return np.sort(peaks, 0)[-2 * math.isqrt(len(peaks)) - 1 :]


def _extrapolated(extremes: np.ndarray, like: torch.Tensor) -> Range:
    """Follows the tail of each side as if it fell off exponentially. A side that stays at zero is left there."""
    count, sides = len(extremes), extremes * (-1.0, 1.0)
    largest = sides.max(0)
    if count >= _FEWEST_FOR_A_TAIL and np.isfinite(sides).all() and isinstance(like.numel(), int):
        tail = _tail(sides)
        lengths = np.clip(math.log(_ENOUGH_VALUES / (count * like.numel())), 0, _MOST_TAIL_LENGTHS)
        largest = largest + np.minimum(lengths * (tail[1:].mean(0) - tail[0]), largest.clip(0))
    return -float(largest[0]), float(largest[1])


def calibrate(
    module: GraphModule, data: Subset, far: tuple[int, ...] = (), only: Container[Node] | None = None
) -> Calibration:
    extremes: dict[Node, np.ndarray] = {}

    def note(node: Node, value: Any) -> Any:
        if (only is None or node in only) and is_float(node) and value.numel():
            if node not in extremes:
                extremes[node] = np.full((len(data), 2), (np.inf, -np.inf), np.float32)
            source = first_input(node) if family(node) in RESHAPES else None
            extremes[node][position] = extremes[source][position] if source in extremes else range_of(value)
        return value

    runner = Runner(module)
    for position, sample in enumerate(track(data, "Calibrating")):  # noqa: B007
        runner(sample, note)
    return Calibration(module, data, extremes, far)


def without_glitches(calibration: Calibration) -> Calibration:
    """Names the samples that lie far outside the rest, and drops them if they are few."""
    data, tensors = calibration.data, _affine_in_the_inputs(calibration.module)
    peaks = [np.abs(each).max(1) for node, each in calibration.extremes.items() if node in tensors]
    far = tuple(far_samples(np.transpose(peaks))) if peaks else ()
    if not far:
        return calibration
    are_glitches = len(far) <= most_glitches(len(data))
    outcome = (
        "The ranges leave that out, so such values will be clipped. If they are real, give more samples like them."
        if are_glitches
        else "They are too many to leave out, so the ranges cover them. Drop them if they are faults in the data."
    )
    numbers = ", ".join(map(str, far))
    warnings.warn(f"Far outside the rest of the calibration data: sample {numbers}. {outcome}", stacklevel=1)
    if not are_glitches:
        return replace(calibration, far=far)
    return calibrate(calibration.module, replace(data, indices=[i for i in data.indices if i not in far]), far)


def _affine_in_the_inputs(module: GraphModule) -> set[Node]:
    """A glitch in a small feature shows only after the model's own scaling. Past a nonlinearity, a rare large value
    is the model's answer to a rare event.
    """
    constants, found = Constants(module), set[Node]()
    for node in module.graph.nodes:
        sources = [source for source in node.all_input_nodes if source not in constants]
        is_affine = family(node) in _AFFINE and len(sources) == 1 and not is_square(node)
        is_linear = converter_of(node) and (weights_of(node) or rule_of(node).shares_scale)
        if node.op == "placeholder" or ((is_affine or is_linear) and sources and found.issuperset(sources)):
            found.add(node)
    return found
