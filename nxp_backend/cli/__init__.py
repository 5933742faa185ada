"""The `nxp-backend` command. See docs/command-line.md."""

from collections.abc import Sequence

from .arguments import parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    # Not before, so that `--help` and mistyped options answer at once.
    from .commands import COMMANDS
    from .terminal import execute

    return execute(COMMANDS[options.command], options)
