"""Reading a `.pte`, which needs no torch, and running one in ExecuTorch's own runtime."""

import os
from typing import TYPE_CHECKING

from .pte import BACKEND, Method, Partition, Port, Pte, State, TensorInfo, read

if TYPE_CHECKING:
    from .loaded import LoadedModel

__all__ = ["BACKEND", "Method", "Partition", "Port", "Pte", "State", "TensorInfo", "load", "read"]


def load(source: str | os.PathLike[str] | bytes) -> "LoadedModel":
    """Loads a `.pte` into ExecuTorch's C++ runtime, with the simulator in place of the NPU."""
    pte = read(source)
    from .loaded import LoadedModel

    return LoadedModel(pte)
