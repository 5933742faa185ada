"""The sections, tables and cells that both the terminal and the HTML page draw."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

Tone = Literal["", "good", "warn", "bad"]


@dataclass(frozen=True)
class Cell:
    text: str
    tone: Tone = ""
    share: float | None = None  # the length of a bar, from 0 to 1


Row = Sequence[Cell | str]


class Column(NamedTuple):
    heading: str
    kind: str
    optional: bool

    @classmethod
    def of(cls, marked: str) -> "Column":
        kind = {">": "number", "`": "code", "~": "sentence"}.get(marked[:1], "word")
        return cls(marked.strip(">`~?"), kind, marked.endswith("?"))


@dataclass(frozen=True)
class Table:
    """A heading starts with > over numbers, ` over names from code and ~ over sentences, which come last.

    It ends with ? if a narrow terminal can do without the column. A short report keeps the rows with the greatest
    `importance`, or all of them if there is none.
    """

    headings: Sequence[str]
    rows: Sequence[Row]
    title: str = ""
    importance: Sequence[float] = ()

    @cached_property
    def _filled(self) -> list[int]:
        """A column with nothing in it is left out."""
        return [index for index in range(len(self.headings)) if any(row[index] for row in self.rows)]

    @cached_property
    def columns(self) -> list[Column]:
        return [Column.of(self.headings[index]) for index in self._filled]

    def cells(self, limit: int | None = None) -> list[list[Cell]]:
        rows = self.rows
        if self.importance and limit and len(rows) > limit:
            ranked = sorted(range(len(rows)), key=lambda index: -self.importance[index])
            rows = [rows[index] for index in ranked[:limit] if self.importance[index]]
        return [[_cell(row[index]) for index in self._filled] for row in rows]


def _cell(value: Cell | str) -> Cell:
    return value if isinstance(value, Cell) else Cell(value)


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    parts: Sequence[Table | str]


@dataclass(frozen=True)
class Headline:
    label: str
    value: Cell
    detail: str


def printable(text: object) -> str:
    """Control characters in a user's names would otherwise drive the terminal, or reorder the text around them."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain_json(value: object) -> Any:
    """Nothing but dicts, lists, strings, finite numbers and None, which also stands for what is not finite."""
    return json.loads(json.dumps(value, default=vars), parse_constant=lambda _: None)


def size(count: float) -> str:
    for unit, step in (("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= step:
            return f"{_three_digits(count / step)} {unit}"
    return f"{count:.0f} B"


def amount(count: float) -> str:
    for unit, step in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= step:
            return f"{_three_digits(count / step)} {unit}"
    return f"{count:.0f}"


def duration(milliseconds: float) -> str:
    return f"{_three_digits(milliseconds)} ms" if milliseconds >= 0.1 else f"{_three_digits(milliseconds * 1000)} us"


def _three_digits(value: float) -> str:
    return f"{value:.3g}" if value < 999 else f"{value:.0f}"


def dimensions(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
