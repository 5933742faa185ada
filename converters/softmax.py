"""Softmax over any axis."""

from typing import Any

from ..errors import UnsupportedError
from ..fx.nodes import aten
from ..ir import Op
from .lowering import Lowering
from .registry import Rule, converter
from .tables import UNIT_INTERVAL
from .values import Value


@converter(aten.softmax.int, aten._softmax.default, rule=Rule(fixed_output=UNIT_INTERVAL))
def softmax(b: Lowering, x: Value, dim: int, _: Any) -> Value:
    if not x.rank:
        raise UnsupportedError("its input is a scalar")
    if b.wanted.scale < UNIT_INTERVAL.scale / 2:
        raise UnsupportedError(f"SOFTMAX gives {UNIT_INTERVAL}, which is too coarse for {b.wanted}")
    order = (*(axis for axis in x.order if axis != dim % x.rank), dim % x.rank)
    return Value(b.emit(Op.SOFTMAX, b.arrange(x, order), quantization=UNIT_INTERVAL, beta=1.0), order)
