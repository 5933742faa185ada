"""Reads arrays without unpickling, and fits their axes and types to a model's input."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ..errors import DataError
from ..ir import Quantization, Shape

SUFFIXES = frozenset({".npy", ".npz"})
_IMAGE_CHANNELS = (1, 3)


@dataclass(frozen=True)
class Input:
    """What a model takes. The axes of a PyTorch model are NCHW unless its shape is plainly that of an NHWC image."""

    name: str
    shape: Shape
    dtype: np.dtype
    quantization: Quantization | None = None
    from_tflite: bool = False

    @property
    def batch(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def channel_axis(self) -> int:
        if len(self.shape) != 4:
            return -1
        is_last = self.from_tflite or (self.shape[3] in _IMAGE_CHANNELS and self.shape[1] not in _IMAGE_CHANNELS)
        return 3 if is_last else 1

    @property
    def takes_reals(self) -> bool:
        return self.dtype.kind == "f" or self.quantization is not None

    def image_size(self) -> tuple[int, int, int]:
        """Its height, width and channels."""
        axis = self.channel_axis
        if axis < 0 or self.shape[axis] not in _IMAGE_CHANNELS:
            raise DataError(f"It is an image, and {self} is not a batch of them with 1 or 3 channels.")
        height, width = self.shape[1:3] if axis == 3 else self.shape[2:]
        return height, width, self.shape[axis]

    def rows(self, array: np.ndarray, layout: str | None) -> np.ndarray:
        """One row of the batch, or any number of them, as a stack of rows in this input's order of axes."""
        row = self.shape[1:]
        own, other = ("nhwc", "nchw") if self.channel_axis == 3 else ("nchw", "nhwc")
        forms = {own: row}
        if self.channel_axis > 0:
            forms[other] = (row[2], *row[:2]) if own == "nhwc" else (*row[1:], row[0])
            if self.shape[self.channel_axis] == 1:  # then all forms hold the same bytes
                bare = row[:2] if own == "nhwc" else row[1:]
                if any(self._ends_in(array, form) for form in (*forms.values(), bare)):
                    return array.reshape(-1, *row)
            elif layout:
                forms = {layout: forms[layout]}
        fitting = [name for name, form in forms.items() if self._ends_in(array, form)]
        if not fitting:
            needed = " or ".join(str(list(form)) for form in forms.values())
            raise DataError(f"It has shape {list(array.shape)}, and {self} needs {needed}, alone or stacked.")
        if len(fitting) > 1:
            raise DataError(f"Its shape {list(array.shape)} can be NCHW or NHWC. Say which with --layout.")
        stack = array.reshape(-1, *forms[fitting[0]])
        return stack if fitting[0] == own else np.moveaxis(stack, 4 - self.channel_axis, self.channel_axis)

    def _ends_in(self, array: np.ndarray, form: Shape) -> bool:
        extra = array.ndim - len(form)
        leads = extra in (0, 1) or (extra == 2 and array.shape[1] == self.batch)
        return leads and array.shape[extra:] == form

    def cast(self, values: np.ndarray) -> np.ndarray:
        """Real values are quantized for an input that has a scale. Integers must fit as they are."""
        if values.dtype.kind == "f":
            if not self.takes_reals:
                raise DataError(f"It holds {values.dtype.name}, and {self} takes {self.dtype}.")
            with np.errstate(over="ignore"):
                values = values.astype(np.float32 if self.quantization else self.dtype)
            if not np.isfinite(values).all():
                raise DataError("It holds NaN or infinity. Drop or repair that sample.")
            return self.quantization.quantize(values) if self.quantization else values
        if self.takes_reals and values.dtype.name != self.dtype.name:
            raise DataError(f"It holds {values.dtype.name}, and {self} takes real values. Scale and save it as floats.")
        if not np.array_equal(values.astype(self.dtype), values):
            raise DataError(f"Its values do not fit the {self.dtype} of {self}.")
        return values.astype(self.dtype)

    def __str__(self) -> str:
        return f"input {self.name} {list(self.shape)}"


def read(path: Path, names: Sequence[str], keys: Sequence[str] | None) -> list[np.ndarray]:
    """An array for each input. With no `names`, all that the file has."""
    with _as_data_errors():
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            if len(names) > 1:
                raise DataError(f"It holds one array, and the model takes {', '.join(names)}. Give an .npz file.")
            arrays = [loaded]
        else:
            with loaded:
                arrays = [loaded[key] for key in _chosen(loaded, names, keys)]
    for array in arrays:
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise DataError(f"It holds {getattr(array, 'dtype', 'bytes')}, not real numbers.")
    return arrays


def _chosen(archive: Mapping[str, np.ndarray], names: Sequence[str], keys: Sequence[str] | None) -> Sequence[str]:
    """By `keys`, by the inputs' names, or in order where `numpy.savez` numbered them."""
    found = list(archive)
    if keys and (missing := [key for key in keys if key not in found]):
        raise DataError(f"It has no array {missing[0]}, only {', '.join(found) or 'none'}.")
    if keys or not names:
        return keys or found
    if set(names) <= set(found):
        return names
    if found == [f"arr_{index}" for index in range(len(names))] or len(found) == len(names) == 1:
        return found
    raise DataError(
        f"Its arrays are {', '.join(found[:12]) or 'none'}, and the model takes {', '.join(names)}. "
        "Say with --keys which to use."
    )


@contextmanager
def _as_data_errors() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        if re.search("pickle|Python objects", str(error)):
            raise DataError("It is no plain array of numbers, and data files are never unpickled.") from None
        raise DataError(f"It is cut short or corrupt: {error}.") from None
