"""Golden outputs, kept with a checksum of every layer so that a change can be traced to where it starts."""

import io
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..accuracy.comparison import add_all
from ..errors import FileFormatError, ValidationError
from ..files import write_atomically
from ..ir import Origin
from .outputs import Compiled, subject_of, too_far

__tracebackhide__ = True
_UPDATE = "To record what it gives now, run pytest with --nxp-update-golden, or pass update=True."
_LONGEST_NAME = 120


def assert_golden(
    compiled: Compiled,
    samples: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    steps: int = 0,
    update: bool = False,
) -> None:
    """The outputs are within `steps` quantization steps of those recorded in `path`. `update` records them instead."""
    path, subject, checksums = Path(path), subject_of(compiled), _Checksums()
    data = subject.read(samples)
    results = subject.results(data, checksums.add)
    if update:
        return _record(path, data, results, checksums)
    if not path.exists():
        raise ValidationError(f"The model has no golden outputs in {path}. {_UPDATE}")
    fingerprint, recorded, layers = _recorded(path)
    if fingerprint != _fingerprint(data):
        raise ValidationError(f"The samples are not those that {path} was recorded with. Are they seeded? {_UPDATE}")
    comparisons = subject.comparisons()
    for expected, got in zip(recorded, results, strict=True):
        add_all(comparisons, expected, got)
    # Half a step more, since equal integers under a scale that differs in its last bit are no change.
    if faults := too_far(subject, comparisons, steps + 0.5):
        changed = next(
            (checksums.origins[key] for key, value in checksums.values.items() if layers.get(key) != value), None
        )
        where = (
            f"The first layer that differs is {changed}"
            if changed
            else "No integer on the NPU differs, so a scale or a CPU operator does"
        )
        raise ValidationError(f"The model no longer gives what {path} holds.\n{faults}\n{where}.\n{_UPDATE}")


def file_name(test: str) -> str:
    """Safe on any file system, and different for different tests."""
    safe = re.sub(r"[^\w.\[\]-]", "_", test)[:_LONGEST_NAME]
    return f"{safe}.npz" if safe == test else f"{safe}-{zlib.crc32(test.encode()):08x}.npz"


class _Checksums:
    def __init__(self) -> None:
        self.values: dict[str, int] = defaultdict(int)
        self.origins: dict[str, Origin] = {}

    def add(self, origin: Origin, integers: np.ndarray) -> None:
        key = f"{origin.operator} {origin.module}"  # not its line, which moves with any edit
        self.values[key] = zlib.crc32(integers.tobytes(), self.values[key])
        self.origins.setdefault(key, origin)


def _fingerprint(data: Sequence[Any]) -> list[int]:
    return [zlib.crc32(b"".join(np.asarray(tensor).tobytes() for tensor in sample)) for sample in data]


def _record(path: Path, data: Sequence[Any], results: list[list[np.ndarray]], checksums: _Checksums) -> None:
    file = io.BytesIO()
    np.savez_compressed(
        file,
        *map(np.stack, zip(*results)),
        samples=_fingerprint(data),
        layers=np.array(list(checksums.values), str),
        checksums=list(checksums.values.values()),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, file.getvalue())


def _recorded(path: Path) -> tuple[list[int], list[tuple[np.ndarray, ...]], dict[str, int]]:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(path.read_bytes()), allow_pickle=False) as file:
            outputs = [file[name] for name in file if name.startswith("arr_")]
            return file["samples"].tolist(), list(zip(*outputs)), dict(zip(file["layers"], file["checksums"]))
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        raise FileFormatError(f"{path} is not a file of golden outputs. {_UPDATE}") from None
