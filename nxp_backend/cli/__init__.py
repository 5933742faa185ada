"""The `nxp-backend` command. See docs/command-line.md."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from .arguments import parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    # Not before, so that `--help` and mistyped options answer at once.
    from .commands import COMMANDS
    from .terminal import execute

    return execute(COMMANDS[options.command], options)


def program() -> NoReturn:
    """As a process of its own. Collecting garbage among torch's lasting objects would take much of its time."""
    gc.set_threshold(100_000)
    code = main()
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # at exit, some of torch's libraries report those objects as leaks
    raise SystemExit(code)
