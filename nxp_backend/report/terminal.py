"""Draws a report in a terminal. All text goes in as `Text`, so that no name is read as markup."""

import io
from collections.abc import Iterator

import rich.table
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from .layout import Cell, Table, printable
from .report import Report
from .sections import headlines, sections, subtitle

_SHORT_ROWS = 6
_PLAIN_WIDTH = 120
_STYLES = {"": "", "good": "green", "warn": "yellow", "bad": "bold red"}


def plain_text(report: Report, full: bool) -> str:
    text = io.StringIO()
    Console(file=text, width=_PLAIN_WIDTH, color_system=None, force_jupyter=False).print(draw(report, full))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def draw(report: Report, full: bool = False) -> RenderableType:
    summary = Table(["", "", ""], [(line.label, line.value, line.detail) for line in headlines(report)])
    blocks: list[RenderableType] = [Text.assemble((printable(report.title), "bold"), f"  {subtitle(report)}")]
    blocks.append(_indented(draw_table(summary)))
    for section in sections(report):
        blocks += [Text(), Text(section.title, "bold cyan")]
        for index, part in enumerate(section.parts):
            blocks += [Text()] * (index > 0)
            blocks.append(_indented(Text(printable(part), "dim") if isinstance(part, str) else draw_table(part, full)))
    return Group(*blocks)


def _indented(block: RenderableType) -> RenderableType:
    return Padding(block, (0, 0, 0, 2), expand=False)


def draw_table(table: Table, full: bool = True) -> RenderableType:
    return Group(*_table_blocks(table, full))


def _table_blocks(table: Table, full: bool) -> Iterator[RenderableType]:
    rows = table.cells(None if full else _SHORT_ROWS)
    if table.title:
        yield Text(table.title, "bold")
    if any(heading == "Remedy" for heading, _ in table.columns):
        yield from _paragraphs(table, rows)
        return
    drawn = rich.table.Table(box=None, pad_edge=False, header_style="dim", show_header=any(table.headings))
    for heading, kind in table.columns:
        drawn.add_column(
            heading, justify="right" if kind == "number" else "left", overflow="fold", no_wrap=kind == "number"
        )
    for row in rows:
        drawn.add_row(*map(_text, row))
    yield drawn
    if len(rows) < len(table.rows):
        yield Text(f"and {len(table.rows) - len(rows):,} more", "dim")


def _paragraphs(table: Table, rows: list[list[Cell]]) -> Iterator[RenderableType]:
    """Sentences do not fit in columns, so the rows that share them are listed above them."""
    names = sum(kind == "code" for _, kind in table.columns)
    groups: dict[tuple[Cell, ...], list[list[Cell]]] = {}
    for row in rows:
        groups.setdefault(tuple(row[names:]), []).append(row[:names])
    for sentences, members in groups.items():
        for first, *rest in members:
            yield Text("  ").join([Text(printable(first.text), "yellow"), *(_text(cell) for cell in rest if cell.text)])
        labelled = [(heading, cell) for (heading, _), cell in zip(table.columns[names:], sentences)]
        yield _indented(draw_table(Table(["", ""], labelled)))


def _text(cell: Cell) -> Text:
    return Text(printable(cell.text), _STYLES[cell.tone])
