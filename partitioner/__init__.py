"""Cleanup, what is delegated and why not, and the hooks that ExecuTorch calls."""

import logging
from importlib import import_module
from typing import Any

from .cleanup import CleanupPass

__all__ = ["CleanupPass", "NxpBackend", "NxpPartitioner"]

# Importing ExecuTorch makes torch warn about torchao's code, which our users can do nothing about.
logging.getLogger("torch.utils._pytree").addFilter(lambda record: "KernelPreference" not in record.getMessage())


def __getattr__(name: str) -> Any:
    # ExecuTorch takes seconds to import, and nothing needs it until a `.pte` is made.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".hooks", __name__), name)
