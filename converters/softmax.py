"""Softmax over any axis."""

from typing import Any

import torch

from ..errors import UnsupportedError
from ..fx.nodes import aten
from ..ir import Op, Tensor
from .lowering import Lowering
from .registry import Rule, converter, decomposition
from .tables import UNIT_INTERVAL
from .values import Value


@converter(aten.softmax.int, aten._softmax.default, rule=Rule(fixed_output=UNIT_INTERVAL))
def softmax(b: Lowering, x: Value, dim: int, _: Any) -> Value:
    """SOFTMAX, in parts if there are too many rows."""
    if not x.rank:
        raise UnsupportedError("its input is a scalar")
    if b.wanted.scale < UNIT_INTERVAL.scale / 2:
        raise UnsupportedError(f"SOFTMAX gives {UNIT_INTERVAL}, which is too coarse for {b.wanted}")
    x = b.with_last(x, dim)
    return x.holding(b.reshape(b.concatenate(_in_parts(b, x.tensor), 0), x.tensor.shape))


def _in_parts(b: Lowering, x: Tensor) -> list[Tensor]:
    """Halves the rows until the target takes that many."""
    try:
        return [b.emit(Op.SOFTMAX, x, quantization=UNIT_INTERVAL, beta=1.0)]
    except UnsupportedError:
        count = x.size // x.shape[-1]
        if count == 1:
            raise
    rows, half = b.reshape(x, (count, x.shape[-1])), count // 2
    return _in_parts(b, b.narrow(rows, 0, 0, half)) + _in_parts(b, b.narrow(rows, 0, half, count - half))


@decomposition(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(x: torch.Tensor, dim: int, _: Any = None) -> torch.Tensor:
    """The input less its `logsumexp`."""
    return x - x.logsumexp(dim, keepdim=True)
