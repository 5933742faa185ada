"""Runs a command so that only its own words reach the terminal, and turns errors into exit codes."""

import json
import os
import shlex
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from .. import errors, progress
from ..report.layout import plain_json, printable
from ..report.terminal import PLAIN_WIDTH
from .arguments import Exit

_EXITS: dict[type[BaseException], Exit] = {
    errors.ValidationError: Exit.CHECK_FAILED,
    errors.FidelityError: Exit.CHECK_FAILED,
    errors.OptionError: Exit.BAD_OPTION,
    errors.BudgetError: Exit.DOES_NOT_FIT,
    errors.UnsupportedError: Exit.DOES_NOT_FIT,
    errors.ToolError: Exit.TOOL_FAILED,
    errors.GraphError: Exit.BUG,
    errors.NxpError: Exit.BAD_FILE,
    OSError: Exit.BAD_FILE,
    KeyboardInterrupt: Exit.INTERRUPTED,
}


@dataclass(frozen=True)
class Result:
    """Only the form that was asked for is worked out. `failure` says which check failed."""

    data: Callable[[], dict[str, Any]]
    lines: Callable[[int], Iterable[Text]]  # for a width
    failure: str = ""


Note = Callable[[str], None]
Command = Callable[[Namespace, Note], Result]


def execute(command: Command, options: Namespace) -> int:
    (context := copy_context()).run(errors.SPELLING.set, _as_flags)
    with suppress(BrokenPipeError), _own_streams(mute=not options.verbose) as (out, err):
        return context.run(_execute, command, options, _console(out), _console(err))
    return Exit.CLOSED_PIPE


def _execute(command: Command, options: Namespace, out: Console, err: Console) -> int:
    notes: list[str] = []

    def note(message: str) -> None:
        if message not in notes:
            notes.append(message)
            _say(err, "note", "cyan", message)

    data: dict[str, Any] = {}
    lines: list[Text] = []
    failure: BaseException | None
    try:
        with progress.display(err), _warnings_as(note):
            result = command(options, note)
            data, lines = (result.data(), []) if options.json else ({}, list(result.lines(out.width)))
        failure = errors.ValidationError(result.failure) if result.failure else None
    except (Exception, KeyboardInterrupt) as error:
        failure = error
        if options.verbose:
            traceback.print_exc(file=err.file)
    if lines:
        out.print(Text("\n").join(lines), soft_wrap=True)
    code, message = _explain(failure) if failure else (Exit.OK, "")
    if failure:
        _say(err, "error", "bold red", message)
        data["error"] = {"type": type(failure).__name__, "message": message, "exit_code": code}
    if options.json:
        print(json.dumps(plain_json(data | {"notes": notes})), file=out.file)
    return code


@contextmanager
def _warnings_as(note: Note) -> Iterator[None]:
    """Ours are for the user, while those of other libraries stay with their logs."""
    show_other, package = warnings.showwarning, os.path.dirname(errors.__file__)

    def show(message: Any, category: type[Warning], filename: str, *rest: Any) -> None:
        if category is UserWarning and filename.startswith(package):
            note(str(message))
        else:
            show_other(message, category, filename, *rest)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _explain(error: BaseException) -> tuple[Exit, str]:
    code = next((code for kind, code in _EXITS.items() if isinstance(error, kind)), Exit.BUG)
    if code is Exit.BUG:
        return code, f"{type(error).__name__}: {error}\nThis is a bug in nxp-backend. --verbose shows where."
    if isinstance(error, OSError) and error.filename:
        return code, f"{error.filename}: {error.strerror}."
    return code, "Interrupted." if code is Exit.INTERRUPTED else str(error)


def _as_flags(name: str, value: object) -> str:
    flag = f"--{name.removesuffix('_db').replace('_', '-')}"
    values = value if isinstance(value, list) else ["none" if value is None else value]
    return " ".join(f"{flag} {shlex.quote(str(each))}" for each in values)


def _say(console: Console, label: str, style: str, message: str) -> None:
    console.print(Text.assemble((f"{label}: ", style), "\n".join(map(printable, message.split("\n")))), soft_wrap=True)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def _console(stream: TextIO) -> Console:
    # Rich would ask descriptors 0 to 2 for the width, and two of those are muted.
    width = os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0
    return _Console(file=stream, width=width or PLAIN_WIDTH, highlight=False)


@contextmanager
def _own_streams(mute: bool) -> Iterator[tuple[TextIO, TextIO]]:
    """Gives the real stdout and stderr. Whatever else is printed, by Python or C++, goes nowhere or to stderr."""
    with ExitStack() as stack:
        out, err = (
            stack.enter_context(open(os.dup(number), "w", 1, sys.stdout.encoding, "backslashreplace"))
            for number in (1, 2)
        )
        elsewhere = stack.enter_context(open(os.devnull, "w", errors="ignore")) if mute else err
        for number, stream in ((1, out), (2, err)):
            os.dup2(elsewhere.fileno(), number)
            stack.callback(os.dup2, stream.fileno(), number)
        stack.callback(sys.stdout.flush)
        stack.callback(sys.stderr.flush)
        yield out, err
