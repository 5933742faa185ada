"""Narrows the range of each large tensor that equalization left, as far as finer steps are worth clipping a few values.

Each value counts by how much the outputs depend on it, so the large values of a token that nothing heeds go first.
"""

from dataclasses import replace

import torch

from ..fx.nodes import example
from ..ir import Quantization, covering
from ..progress import track
from .encodings import held_by
from .gradients import probe
from .recipe import Recipe
from .scheme import QuantizationGroup
from .subsets import Subset
from .work import affordable

_SAMPLES = 16
_FEWEST_VALUES = 4096  # in a sample; with fewer, so few samples show too little of the tail
_CAUTION = 3  # times the clipping that was seen. From 1 to 16, DeiT-tiny gains from 1.9 to 1.3 dB
_KEPT = torch.linspace(1, 0.4, 25, dtype=torch.float64)  # of each side of the range
# Of their noise, that a narrower range must save. A factor that cancels has no gradient, but must not clip.
_LEAST_SHARE = 0.0005


def clipped(recipe: Recipe, samples: Subset) -> Recipe:
    if not (groups := [group for group in recipe.scheme.groups if _may_clip(group, recipe)]):
        return recipe
    tallies = _sensitivity_by_level(recipe, groups, samples.spread(affordable(recipe.module, _SAMPLES)))
    least = _LEAST_SHARE * sum(float(tally.sum()) for tally in tallies.values()) / 12
    narrowed = {g: _narrowed(recipe.encodings[g], g.symmetric, tally, least) for g, tally in tallies.items()}
    return replace(recipe, encodings={**recipe.encodings, **narrowed})


def _may_clip(group: QuantizationGroup, recipe: Recipe) -> bool:
    tensors = [tensor for tensor in group.tensors if tensor not in recipe.constants]
    return (
        not group.fixed
        and recipe.encodings[group].bits == 8
        and all(recipe.scheme.is_inner(tensor) and tensor not in recipe.gains for tensor in tensors)
        and any(example(tensor).numel() >= _FEWEST_VALUES for tensor in tensors)
    )


def _sensitivity_by_level(
    recipe: Recipe, groups: list[QuantizationGroup], samples: Subset
) -> dict[QuantizationGroup, torch.Tensor]:
    """The noise from an error of one step in each value, summed by the integer that the value is stored as."""
    tallies = {group: torch.zeros(256, dtype=torch.float64) for group in groups}
    for values, gradients in track(probe(recipe.module, samples), "Choosing ranges", len(samples)):
        for group, tally in tallies.items():
            encoding = recipe.encodings[group]
            for node in (node for node in group.tensors if node in values and recipe.scheme.rounds(node)):
                levels = (values[node] / encoding.scale).add_(128.5 + encoding.zero_point).clamp_(0, 255)
                weights = (gradients[node] * encoding.scale).square_().masked_fill_(values[node] == 0, 0)
                tally += torch.bincount(levels.to(torch.uint8).flatten(), weights.flatten(), 256)
    return tallies


def _narrowed(encoding: Quantization, is_symmetric: bool, tally: torch.Tensor, least_saving: float) -> Quantization:
    levels = torch.arange(-128.0, 128, dtype=torch.float64) - encoding.zero_point
    low, high = levels[0] * _KEPT[:, None], levels[-1] * _KEPT[:, None]
    below, above = (excess.relu().square() @ tally for excess in (low - levels, levels - high))
    losses = tally.sum() * ((high.T - low) / 255) ** 2 / 12 + _CAUTION * (below[:, None] + above)
    if is_symmetric:
        losses = losses.where(torch.eye(len(_KEPT), dtype=torch.bool), torch.inf)
    if not losses[0, 0] - losses.min() > least_saving:
        return encoding
    kept = _KEPT[list(divmod(int(losses.argmin()), len(_KEPT)))].tolist()
    bottom, top = (end * part for end, part in zip(held_by(encoding), kept))
    return covering(bottom, top, is_symmetric)
