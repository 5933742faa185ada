"""Reads arrays without unpickling."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..errors import DataError

SUFFIXES = frozenset({".npy", ".npz"})
_NOT_PLAIN = "It is no plain array of numbers, and data files are never unpickled."


def read(
    path: Path, names: Sequence[str], keys: Sequence[str] | None, label: str | None = None
) -> Iterator[list[np.ndarray]]:
    """An array for each input, and then `label` if it is there, once for each time that the file was saved to.

    With no `names`, all that it has.
    """
    with _as_data_errors(), path.open("rb") as file:
        if not file.peek(2).startswith(b"PK"):
            _checked(file)
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.memmap):
            if len(names) > 1:
                raise DataError(f"It is a .npy file, and the model takes {', '.join(names)}. Give an .npz file.")
            yield [loaded]
            file.seek(loaded.offset + loaded.nbytes)
            while file.peek(1):
                yield [npy.read_array(_checked(file))]
        else:
            with loaded:
                start = min((member.header_offset for member in loaded.zip.infolist()), default=0)
                if start or len(set(loaded.files)) < len(loaded.files):
                    raise DataError("It was saved to more than once, and only the last can be read. Save it afresh.")
                labels = [key for key in loaded.files if key == label]
                chosen = _chosen([key for key in loaded.files if key != label], names, keys)
                members = dict(zip(loaded.files, loaded.zip.namelist()))
                yield [npy.read_array(_checked(loaded.zip.open(members[key]))) for key in (*chosen, *labels)]


def _checked(file: IO[bytes]) -> IO[bytes]:
    """The file where it was, if the header there is that of an array of real numbers."""
    start, magic = file.tell(), file.read(npy.MAGIC_LEN)
    if not npy.MAGIC_PREFIX.startswith(magic[:-2]):
        raise DataError(_NOT_PLAIN)
    dtype = (npy.read_array_header_1_0 if magic[-2:] == b"\1\0" else npy.read_array_header_2_0)(file)[2]
    if dtype.kind not in "biuf":
        raise DataError(_NOT_PLAIN if dtype.hasobject else f"It holds {dtype}, not real numbers.")
    file.seek(start)
    return file


def _chosen(found: list[str], names: Sequence[str], keys: Sequence[str] | None) -> Sequence[str]:
    """By `keys`, by the inputs' names, or in order where `numpy.savez` numbered them."""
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
        raise DataError(f"It is cut short or corrupt: {error}.") from None
