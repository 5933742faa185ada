"""Smooth, faint copies of images. Rounding errors add up where an image is flat, and calibration data seldom is."""

import torch
import torch.nn.functional as F

_SMALLEST_SIDE, _MOST_COLOURS = 16, 4
_LEAST_CONTRAST = 0.1
_BLURS = 1, 2, 4, 8
_LEVELS = 4096  # enough to meet the common ones of an 8-bit image


def is_image(x: torch.Tensor) -> bool:
    is_pixels = (x.is_floating_point() or x.dtype == torch.uint8) and x.dim() == 4 and x.numel() > 0
    return is_pixels and min(_channels_first(x).shape[2:]) >= _SMALLEST_SIDE


def _channels_first(x: torch.Tensor) -> torch.Tensor:
    """A view. A camera's frame has its few channels last."""
    return x.permute(0, 3, 1, 2) if x.dtype == torch.uint8 and x.shape[3] <= _MOST_COLOURS else x


def low_contrast_copy(given: torch.Tensor, seed: int) -> torch.Tensor:
    """Each channel keeps to values that it had. An image with too few for that, such as a mask, stays as it is."""
    image = _channels_first(given).float().contiguous()
    generator, places = torch.Generator().manual_seed(seed), image.flatten(2)
    blur, is_tinted, contrast = torch.rand(3, generator=generator).tolist()
    blurred = F.interpolate(F.avg_pool2d(image, _BLURS[int(blur * len(_BLURS))]), image.shape[2:], mode="bilinear")
    chosen = torch.randint(places.shape[2], (1, places.shape[1] if is_tinted < 0.5 else 1, 1), generator=generator)
    wanted = blurred.flatten(2).lerp(places.take_along_dim(chosen, 2), 1 - _LEAST_CONTRAST**contrast)
    levels = places[..., torch.randint(places.shape[2], (_LEVELS,), generator=generator)].contiguous().sort().values
    # A table on an even grid, since searching for each pixel would take longer than a small model's whole call.
    low, step = levels[..., :1], (levels[..., -1:] - levels[..., :1]).clamp(min=1e-30) / (_LEVELS - 1)
    nearest = torch.searchsorted((levels[..., 1:] + levels[..., :-1]) / 2, low + step * torch.arange(_LEVELS))
    cells = ((wanted - low) / step).nan_to_num_(0).round_().clamp_(0, _LEVELS - 1).long()
    copy = levels.gather(2, nearest).gather(2, cells)
    if (copy - wanted).square_().mean() >= (wanted - wanted.mean(2, keepdim=True)).square_().mean() / 2:
        return given
    _channels_first(result := torch.empty_like(given)).copy_(copy.view(image.shape))
    return result
