"""Every way in which this package refuses to go on."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from .refusals import Code, Refusal

NAN_INPUT = "A NaN would reach the NPU, which has no such value. An input holds it, or a CPU operator made it of one."


class NxpError(Exception):
    """The base of all our errors."""


class OptionError(NxpError, ValueError):
    """An option has a value that does not exist or cannot be honoured."""


class ModelError(NxpError, ValueError):
    """The PyTorch model cannot be compiled as it was given."""


class DataError(NxpError, ValueError):
    """Calibration data or inputs do not fit the model."""


class FileFormatError(NxpError, ValueError):
    """A `.tflite` or `.pte` file is corrupt, foreign or newer than this release."""


class GraphError(NxpError):
    """An IR graph or its memory plan breaks an invariant."""


class UnsupportedError(NxpError):
    """An operator cannot run on the target. The message is the reason."""

    def __init__(self, message: str = "", code: Code = Code.FORM) -> None:
        super().__init__(message)
        self.refusal = Refusal(code, message)


class BudgetError(NxpError):
    """The model does not fit the memory that it was given."""


class FidelityError(NxpError):
    """An output is below `min_sqnr_db`, and no repair reaches it. `compiled` is the best that was made."""

    compiled: Any = None


class ValidationError(NxpError, AssertionError):
    """The compiled model disagrees with PyTorch."""


class ExecutionError(NxpError, RuntimeError):
    """ExecuTorch's runtime stopped partway through a method."""


class ToolError(NxpError, RuntimeError):
    """An outside program, such as a C++ or vendor compiler, is missing or failed."""


def first_line(error: Exception) -> str:
    """What another library's error says, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _as_keyword(name: str, value: object) -> str:
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"


# The command line spells options as its flags.
SPELLING: ContextVar[Callable[[str, Any], str]] = ContextVar("spelling", default=_as_keyword)


def spelled(name: str, value: object) -> str:
    """An option of `compile` for a message, as the caller would write it."""
    return SPELLING.get()(name, value)


def require_choice(option: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise OptionError(f"{option} must be {' or '.join(map(repr, choices))}, not {value!r}.")
