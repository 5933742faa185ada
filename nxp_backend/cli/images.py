"""From an image file to the numbers that a model takes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import DataError, OptionError
from .arguments import NORMALIZATIONS

SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")


@dataclass(frozen=True)
class Preprocessing:
    normalize: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize: str = "crop"
    crop_fraction: float = 1.0
    bgr: bool = False

    def __post_init__(self) -> None:
        if self.normalize and (self.mean or self.std):
            raise OptionError("Give either --normalize, or --mean and --std.")
        if min(self.std or [1]) <= 0:
            raise OptionError("--std must be above 0.")
        if max(self.mean or [0]) > 1:
            raise OptionError("--mean and --std are for pixels from 0 to 1, so divide yours by 255.")
        if not 0.1 <= self.crop_fraction <= 1 or (self.crop_fraction < 1 and self.resize != "crop"):
            raise OptionError("--crop-fraction must be from 0.1 to 1, and goes with --resize crop.")

    @property
    def is_stated(self) -> bool:
        return bool(self.normalize or self.mean or self.std)

    def scale(self, pixels: np.ndarray, axis: int) -> np.ndarray:
        """`pixels` go from 0 to 255, with red, green and blue along `axis`."""
        mean, std = NORMALIZATIONS[self.normalize or "unit"]
        mean, std, channels = self.mean or mean, self.std or std, pixels.shape[axis]
        if not {len(mean), len(std)} <= {1, channels}:
            raise OptionError(f"The normalization is for {max(len(mean), len(std))} channels, not {channels}.")
        values = (np.moveaxis(pixels, axis, -1) / 255 - np.array(mean)) / np.array(std)
        return np.moveaxis(values[..., ::-1] if self.bgr else values, -1, axis)

    def load(self, path: Path, height: int, width: int, channels: int) -> np.ndarray:
        """Upright, resized and without alpha: [height, width, channels], from 0 to 255."""
        from PIL import Image, ImageOps

        try:
            with Image.open(path, formats=_FORMATS) as stored:
                image = ImageOps.exif_transpose(stored)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise DataError(f"It cannot be read as an image: {error}.") from None
        if image.mode == "F" or (image.mode == "I" and (np.asarray(image) >> 16).any()):
            raise DataError("Its pixels are 32-bit, so their range is unknown. Save them, scaled, as a .npy file.")
        if image.mode.startswith("I"):
            image = Image.fromarray(np.asarray(image, np.float32) / 257)
        else:
            image = image.convert("L" if channels == 1 else "RGB")
        if self.resize == "stretch":
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        elif self.resize == "pad":
            image = ImageOps.pad(image, (width, height), Image.Resampling.BILINEAR)
        else:
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR, (1 - self.crop_fraction) / 2)
        return np.broadcast_to(np.atleast_3d(np.asarray(image)), (height, width, channels))
