"""Rounds each layer's weights one input at a time, letting those not yet rounded make up for the error so far.

What is kept small is the error in the layer's result on the calibration data, as in GPTQ (Frantar et al., 2022).
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..fx.runner import Runner
from ..progress import track
from .encodings import Rounded
from .layers import Layer
from .recipe import Recipe
from .subsets import Subset
from .work import affordable

_WIDEST = 1152  # inputs that make up for each other, which keeps time and memory linear in the weights
_BLOCK = 64
_DAMPING = 0.01
_SHRINK = 0.1
# The next three do nothing for image classifiers, but Silero's voice detector loses 3 points without them.
# The bias makes up for the error on the mean input, but on other data the mean is a little different.
_DRIFT = 0.05
# An error that is the same all over a sample does not average out in later layers, so it counts this much more.
_WHOLE_SAMPLE = 3.0
# With few weights to a scale, a slightly coarser one often happens to fit them much better.
_FEW_WEIGHTS, _COARSER = 64, torch.linspace(1, 1.4, 64)


def compensated(recipe: Recipe, samples: Subset) -> Recipe:
    samples = samples.spread(affordable(recipe.module, len(samples)))
    moments = {
        layer: _Moments(layer, recipe, len(samples))
        for layer in recipe.layers
        if not (layer.is_transposed and layer.spatial)
    }
    readers = defaultdict(list)
    for layer, each in moments.items():
        readers[layer.source].append(each)

    def note(node: Node, value: Any) -> Any:
        for each in readers.get(node, ()):
            each.add(value)
        return value

    runner = Runner(recipe.module)
    for sample in track(samples, "Measuring layer inputs"):
        runner(sample, note)
    weights, shifts = dict(recipe.weights), {}
    for layer in track(list(moments), "Rounding weights"):
        seen = moments.pop(layer)
        exact = layer.grouped(recipe.constants[layer.weight]) * layer.weight_gains(recipe.gains)
        rounded = weights[layer.weight] = _round_layer(layer, exact, weights[layer.weight].scales, seen.damped())
        missing = (exact - layer.grouped(rounded.real)).flatten(2) @ seen.mean.mT
        shifts[layer.node] = missing.flatten() / recipe.gains.get(layer.node, torch.ones(1)).flatten()
    return replace(recipe, weights=weights, shifts=shifts)


def _in_parts(matrix: torch.Tensor) -> torch.Tensor:
    """From [group, row, input] to [group and part, row, input]."""
    parts = -(-matrix.shape[2] // _WIDEST)
    if parts == 1:
        return matrix
    return F.pad(matrix, (0, -matrix.shape[2] % parts)).unflatten(2, (parts, -1)).transpose(1, 2).flatten(0, 1)


class _Moments:
    """The second moments of what a layer's weights multiply."""

    def __init__(self, layer: Layer, recipe: Recipe, samples: int) -> None:
        self.layer = layer
        width = layer.grouped(recipe.constants[layer.weight])[0, 0].numel()
        self.places = -(-max(8 * min(width, _WIDEST), 2048) // samples)  # from each sample
        self.windows = layer.windows(self.places * samples)
        taps = self.windows.shape[1]
        gains = recipe.gains.get(layer.source, torch.ones(1)).flatten().expand(layer.groups * width // taps)
        self.gains = gains.repeat_interleave(taps).view(layer.groups, 1, width)
        self.rows, self.pending, self.sums = 0, list[torch.Tensor](), torch.zeros(())
        self.means = list[torch.Tensor]()

    @property
    def mean(self) -> torch.Tensor:
        return torch.cat(self.means, 1).mean(1, keepdim=True) * self.gains

    def add(self, x: torch.Tensor) -> None:
        chosen, self.windows = self.windows[: self.places], self.windows.roll(-self.places, 0)
        self.pending.append(self.layer.patches(x, chosen))
        self.means.append(self.pending[-1].mean(1, keepdim=True))
        if len(self.pending) * len(chosen) >= 256:
            self._flush()

    def damped(self) -> torch.Tensor:
        """The fewer rows there were, the less the inputs are trusted to move together."""
        self._flush()
        mean, apart = _in_parts(self.mean), _in_parts(torch.cat(self.means, 1) * self.gains - self.mean)
        self.sums.baddbmm_(mean.mT, mean, alpha=-(1 - _DRIFT) * self.rows)
        self.sums.baddbmm_(apart.mT, apart, alpha=_WHOLE_SAMPLE * self.rows / len(self.means))
        diagonal = self.sums.diagonal(dim1=1, dim2=2)
        diagonal *= 1 + _SHRINK * diagonal.shape[1] / self.rows
        diagonal += _DAMPING * diagonal.mean(1, keepdim=True) + 1e-30
        return self.sums / diagonal.amax(1)[:, None, None]

    def _flush(self) -> None:
        if self.pending:
            rows = _in_parts(torch.cat(self.pending, 1).mul_(self.gains))
            self.sums = self.sums.baddbmm_(rows.mT, rows) if self.rows else rows.mT @ rows
            self.rows, self.pending = self.rows + rows.shape[1], []


def _round_layer(layer: Layer, grouped: torch.Tensor, scales: torch.Tensor, moments: torch.Tensor) -> Rounded:
    matrix = grouped.flatten(2)
    groups, outputs, width = matrix.shape
    steps = matrix / scales.flatten().expand(groups * outputs).reshape(groups, outputs, 1)
    if width <= _FEW_WEIGHTS and scales.numel() == groups * outputs:
        tries = (steps[:, :, None] / _COARSER[:, None]).flatten(1, 2)
        rounded = _round(tries, moments)
        errors = ((rounded - tries) @ moments * (rounded - tries)).sum(2).unflatten(1, (outputs, -1))
        best = (errors * _COARSER**2).argmin(2)
        integers = rounded.unflatten(1, (outputs, -1)).take_along_dim(best[..., None, None], 2)
        scales = scales * _COARSER[best].reshape(scales.shape)
    else:
        integers = _round(_in_parts(steps), moments).unflatten(0, (groups, -1)).transpose(1, 2).flatten(2)[..., :width]
    return Rounded(layer.ungrouped(integers.reshape(grouped.shape)).to(torch.int8), scales)


def _round(steps: torch.Tensor, moments: torch.Tensor) -> torch.Tensor:
    """`steps` is [group, output, input]. The strongest inputs go first, while there are most others to help them."""
    order = moments.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
    group = torch.arange(len(order))[:, None]
    last_first = order.flip(1)
    # It fails only if the moments overflowed, and then the held-back samples reject the result.
    factor = torch.linalg.cholesky_ex(moments[group[..., None], last_first[..., None], last_first[:, None]]).L.flip(
        1, 2
    )
    feedback = factor / factor.diagonal(dim1=1, dim2=2)[:, None]  # [from, to], upper triangular
    exact = steps.mT[group, order].contiguous()
    errors = torch.zeros_like(exact)
    for start in range(0, exact.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[:, block] + feedback[:, :start, block].mT @ errors[:, :start]
        for offset, index in enumerate(range(start, start + wanted.shape[1])):
            errors[:, index] = exact[:, index] - wanted[:, offset].round().clamp_(-127, 127)
            wanted.addcmul_(feedback[:, index, block, None], errors[:, index, None])
    return (exact - errors).round()[group, order.argsort(1)].mT
