"""Products with a constant matrix."""

import math
from typing import Any

from ..errors import UnsupportedError
from ..fx.nodes import aten
from ..ir import Op
from .lowering import Lowering
from .registry import Rule, converter
from .values import Constant, Value
from .weights import Weights


def _rule(name: str, operand: int = 0) -> Rule:
    # One scale for all the weights, because a scale for each channel costs flash and arena.
    return Rule(takes_activation=True, operands=(operand,), weights=lambda _: (name, None))


def fully_connected(b: Lowering, x: Value, weights: Weights) -> Value:
    """Along PyTorch's last axis. The other axes become rows in whatever order they are."""
    order = (*(axis for axis in x.order if axis != x.rank - 1), x.rank - 1)
    tensor = b.arrange(x, order)
    *leading, inputs = tensor.shape
    rows = b.reshape(tensor, (math.prod(leading), inputs))
    y = b.emit(Op.FULLY_CONNECTED, rows, *weights.tensors(x.q), quantization=b.wanted)
    return Value(b.reshape(y, (*leading, y.shape[1])), order)


@converter(aten.linear.default, rule=_rule("weight"))
def linear(b: Lowering, x: Value, weight: Constant, bias: Constant | None) -> Value:
    if weight.rank != 2 or not isinstance(x, Value):
        raise UnsupportedError("it is not an activation times a matrix")
    if bias is not None and math.prod(bias.shape[:-1]) != 1:
        raise UnsupportedError(f"its bias has shape {list(bias.shape)}, not one value for each output")
    return fully_connected(b, x, Weights.of(weight, bias))


@converter(aten.mm.default, rule=_rule("mat2"))
def mm(b: Lowering, x: Value, weight: Any, bias: Constant | None = None) -> Value:
    return linear(b, x, weight.transposed(1, 0) if isinstance(weight, Constant) else weight, bias)


@converter(aten.addmm.default, rule=_rule("mat2", operand=1))
def addmm(b: Lowering, bias: Constant, x: Value, weight: Any, beta: float, alpha: float) -> Value:
    if (beta, alpha) != (1, 1):
        raise UnsupportedError(f"it has beta {beta} and alpha {alpha}, not 1")
    return mm(b, x, weight, bias)
