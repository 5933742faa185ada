"""From a float graph to one with quantize and dequantize nodes, in one call or through PT2E."""

from importlib import import_module
from typing import Any

from .post_training import quantize

__all__ = ["NxpQuantizer", "quantize"]


def __getattr__(name: str) -> Any:
    # torchao takes seconds to import, and only PT2E needs it.
    if name != "NxpQuantizer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(".pt2e", __name__).NxpQuantizer
