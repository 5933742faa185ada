"""What became of a model: in a terminal, as JSON and as one HTML page. Only lowering CPU operators takes torch."""

import json
import os
from pathlib import Path
from typing import Any

from ..files import write_atomically
from ..program import read_program
from ..targets import get_target
from .findings import Findings
from .layout import plain_json

_FIELDS = (
    *("title", "target", "inputs", "outputs", "cpu_operators", "other_delegates", "assumptions"),
    *("ram", "flash", "cpu", "tflite_refusal", "estimate", "fidelity", "widenings", "noise", "partitions"),
    *("rewriting", "simulator_refusal"),
)


class Report(Findings):
    """Print it, or call `to_dict` or `save`. docs/report.md explains each figure."""

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON."""
        return plain_json({field: getattr(self, field) for field in _FIELDS})

    def to_text(self, full: bool = False) -> str:
        """The verdict and what needs action, or with `full` everything."""
        from .terminal import draw

        return "\n".join(line.plain for line in draw(self, full))

    def to_html(self) -> str:
        """One page, which needs no other file and no network."""
        from .page import render

        return render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON or text if the name ends in `.json` or `.txt`, and otherwise as HTML."""
        writers = {".json": lambda: json.dumps(self.to_dict(), indent=1), ".txt": lambda: self.to_text(full=True)}
        write_atomically(path, writers.get(os.path.splitext(path)[1].lower(), self.to_html)().encode())

    def __repr__(self) -> str:
        return self.to_text()


def inspect(source: str | os.PathLike[str] | bytes, target: str | None = None) -> Report:
    """The report of a saved `.pte` or of any `.tflite`. Only a `.tflite` needs to be told its target."""
    title, data = ("model", source) if isinstance(source, bytes) else (Path(source).name, Path(source).read_bytes())
    return Report(read_program(data, title, get_target(target) if target else None), title)
