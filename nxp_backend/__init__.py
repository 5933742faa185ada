"""Put PyTorch models on NXP's embedded NPUs, and check them on the host."""

from importlib import import_module
from typing import Any

from .errors import (
    BudgetError,
    DataError,
    ExecutionError,
    FidelityError,
    FileFormatError,
    ModelError,
    NxpError,
    OptionError,
    ToolError,
    UnsupportedError,
    ValidationError,
)

# Loaded on first use, because importing torch takes seconds and the simulator does not need it.
_HOMES = {
    "CleanupPass": "partitioner",
    "CompiledModel": "compiled",
    "CompiledTflite": "recompile",
    "Frames": "frontend.preprocessing",
    "NxpPartitioner": "partitioner",
    "NxpQuantizer": "quantizer.pt2e",
    "Pcm": "frontend.preprocessing",
    "Simulator": "simulator",
    "compile": "compiler",
    "compile_tflite": "recompile",
    "inspect": "report",
    "load": "runtime",
    "quantize": "compiler",
    "write_board_files": "deploy",
}

__all__ = [*_HOMES, *(name for name in dir() if name.endswith("Error"))]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted(__all__)
