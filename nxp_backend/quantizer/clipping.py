"""Narrows the range of each noisy tensor, as far as finer steps for most values are worth clipping a few.

Each value counts by how much the outputs depend on it, so the large values of a token that nothing heeds go first.
"""

from dataclasses import replace

import torch

from ..ir import Quantization, covering
from ..progress import track
from .encodings import held_by
from .gradients import probe
from .recipe import Recipe
from .scheme import QuantizationGroup
from .subsets import Subset
from .work import affordable

_SAMPLES = 16
_CAUTION = 3
_KEPT = torch.linspace(1, 0.4, 25, dtype=torch.float64)  # of each side of the range
_LEAST_SHARE = 0.0005  # of all the noise, that a narrower range must save


def clipped(recipe: Recipe, samples: Subset) -> Recipe:
    return narrowed(recipe, weights_by_level(recipe, samples.spread(affordable(recipe.module, _SAMPLES))))


def narrowed(recipe, weights):
    total, encodings = float(sum(each[0].sum() for each in weights.values())) / 12, dict(recipe.encodings)
    for group, (rounded, stored) in weights.items():
        encoding = recipe.encodings[group]
        levels = torch.arange(-128.0, 128, dtype=torch.float64) - encoding.zero_point
        low, high = levels[0] * _KEPT, levels[-1] * _KEPT
        below, above = (
            (side.relu().square() * stored).sum(1) for side in (low[:, None] - levels, levels - high[:, None])
        )
        losses = rounded.sum() * ((high - low[:, None]) / 255) ** 2 / 12 + _CAUTION * (below[:, None] + above)
        if group.symmetric:
            losses = losses.where(torch.eye(len(_KEPT), dtype=torch.bool), torch.inf)
        if losses[0, 0] - losses.min() > _LEAST_SHARE * total:
            kept = _KEPT[list(divmod(int(losses.argmin()), len(_KEPT)))].tolist()
            encodings[group] = covering(*(end * part for end, part in zip(held_by(encoding), kept)), group.symmetric)
    return replace(recipe, encodings=encodings)


def weights_by_level(recipe: Recipe, samples: Subset) -> dict[QuantizationGroup, torch.Tensor]:
    scheme = recipe.scheme
    groups = [g for g in scheme.groups if not g.fixed and recipe.encodings[g].bits == 8]
    weights = {group: torch.zeros(2, 256, dtype=torch.float64) for group in groups}
    for values, gradients in track(probe(recipe.module, samples), "Choosing ranges", len(samples)):
        for group in groups:
            encoding = recipe.encodings[group]
            for node in (node for node in group.tensors if node in values and scheme.rounds(node)):
                step = encoding.scale / recipe.gains.get(node, 1)
                levels = (values[node] / step).add_(128.5 + encoding.zero_point).clamp_(0, 255).to(torch.uint8)
                weight = (gradients[node] * step).square_()
                counts = torch.bincount(levels.flatten(), weight.flatten(), 256)
                counts[128 + encoding.zero_point] *= (values[node] != 0).float().mean() > 0.9
                weights[group] += counts
    return weights
