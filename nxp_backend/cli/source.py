"""Where a model comes from. Mistakes here are caught before the seconds that importing torch takes."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..errors import ModelError, OptionError

_EXPORT = "Save the model with torch.export.save, or give module:callable."


def is_tflite(text: str) -> bool:
    """By what the file holds. One that is too short to tell goes by its name."""
    if not os.path.isfile(text):
        return False
    with open(text, "rb") as file:
        start = file.read(8)
    return start[4:] == b"TFL3" or (len(start) < 8 and text.endswith(".tflite"))


@dataclass(frozen=True)
class Source:
    """A `.pt2` file, or else an attribute of a module or of a Python file."""

    place: str
    attribute: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        place, _, attribute = text.rpartition(":")
        if place and all(part.isidentifier() for part in attribute.split(".")) and not Path(text).exists():
            if place.endswith(".py"):
                Path(place).stat()
            return cls(place, attribute)
        with open(text, "rb") as file:
            start = file.read(8)
        if start[4:6] == b"ET" or start[4:] == b"TFL3":
            raise ModelError(
                f"{text} is compiled already, and MODEL is the PyTorch model: a .pt2 file or module:callable. "
                "To validate a saved file, give it with --pte."
            )
        if text.endswith((".keras", ".h5")):
            raise ModelError(f"{text} is a Keras model. Convert it to an int8 .tflite first, as docs/tflite.md shows.")
        if text.endswith(".py"):
            raise ModelError(f"Say which function or class of {text} makes the model, as in {text}:build.")
        try:
            with zipfile.ZipFile(text) as archive:
                names = {Path(name).name for name in archive.namelist()}
        except zipfile.BadZipFile:
            raise ModelError(f"{text} is not a .pt2 file, or is cut short. {_EXPORT}") from None
        if names.isdisjoint({"archive_format", "serialized_exported_program.json"}):
            raise ModelError(f"{text} is not a .pt2 file, but may be a checkpoint or TorchScript. {_EXPORT}")
        return cls(text)

    @classmethod
    def of_function(cls, text: str) -> Self:
        if ":" not in text:
            raise OptionError(f"Say where the function {text} is, as in metrics.py:{Path(text).stem}.")
        return cls.parse(text)

    @property
    def name(self) -> str:
        return self.attribute.rpartition(".")[2] or Path(self.place).stem

    def __str__(self) -> str:
        return f"{self.place}:{self.attribute}" if self.attribute else self.place
