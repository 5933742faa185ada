"""A TFLite file as the schema's own objects, which hold every field, known to us or not."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..errors import FileFormatError, GraphError
from .metadata import ALIGNMENT
from .vocabulary import IDENTIFIER


def root_of(data: bytes) -> Any:
    if data[4:8] != IDENTIFIER:
        raise FileFormatError(f"This is not a TFLite file: bytes 4 to 8 are {bytes(data[4:8])!r}, not {IDENTIFIER!r}.")
    return schema.Model.GetRootAs(data)


@contextmanager
def as_format_errors() -> Iterator[None]:
    """The generated schema code checks nothing, so a wild offset shows as one of Python's own errors."""
    try:
        yield
    except FileFormatError:
        raise
    except GraphError as error:
        raise FileFormatError(f"The TFLite model cannot run: {error}.") from None
    except (struct.error, zlib.error, ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise FileFormatError(f"The TFLite file is truncated or corrupt: {str(error)[:200]}") from error


def unpack(data: bytes) -> Any:
    """What a large model keeps after the flatbuffer comes inside it."""
    with as_format_errors():
        model = schema.ModelT.InitFromObj(root_of(data))
        for buffer in model.buffers or ():
            if buffer.offset > 1:
                buffer.data, buffer.offset, buffer.size = np.frombuffer(data, "u1", buffer.size, buffer.offset), 0, 0
        for each in (operator for subgraph in model.subgraphs or () for operator in subgraph.operators or ()):
            if each.largeCustomOptionsOffset > 1:
                each.customOptions = np.frombuffer(
                    data, "u1", each.largeCustomOptionsSize, each.largeCustomOptionsOffset
                )
                each.largeCustomOptionsOffset = each.largeCustomOptionsSize = 0
        return model


@lru_cache(4)  # Compiling asks about one file several times.
def tables_of(data: bytes) -> Any:
    """As `unpack`, for a caller that changes nothing."""
    return unpack(data)


def listed(indices: Any) -> list[int]:
    """A vector of the schema may be absent."""
    return [] if indices is None else list(map(int, indices))


class _Builder(flatbuffers.Builder):
    """The generated code neither aligns buffers, which kernels and NPUs read in place, nor shares equal vectors."""

    def __init__(self) -> None:
        super().__init__()
        self._vectors: dict[tuple[np.dtype, bytes], int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if x.dtype == np.uint8:
            self.Prep(ALIGNMENT, x.nbytes)
            return super().CreateNumpyVector(x)
        if (key := (x.dtype, x.tobytes())) not in self._vectors:
            self._vectors[key] = super().CreateNumpyVector(x)
        return self._vectors[key]


def packed(model: schema.ModelT) -> bytes:
    builder = _Builder()
    builder.Finish(model.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())
