"""Addition, subtraction and multiplication, with broadcasting."""

from typing import Any

from ..errors import UnsupportedError
from ..fx.nodes import aten
from ..ir import Op
from .lowering import Lowering
from .registry import Rule, converter
from .values import Operand, Value

_BINARY = Rule(takes_activation=True, operands=(0, 1))


def binary(b: Lowering, op: Op, x: Operand, y: Operand, **options: Any) -> Value:
    tensors, order = b.aligned([b.value(x), b.value(y)])
    if any(tensor.quantization is None for tensor in tensors):
        raise UnsupportedError("it has an integer operand")
    return Value(b.emit(op, *tensors, **({"quantization": b.wanted} | options)), order)


def _require_no_alpha(alpha: float) -> None:
    if alpha != 1:
        raise UnsupportedError(f"it has alpha {alpha}, not 1")


@converter(aten.add.Tensor, aten.add.Scalar, rule=_BINARY)
def add(b: Lowering, x: Operand, y: Operand, alpha: float) -> Value:
    _require_no_alpha(alpha)
    return binary(b, Op.ADD, x, y)


@converter(aten.sub.Tensor, aten.sub.Scalar, rule=_BINARY)
def sub(b: Lowering, x: Operand, y: Operand, alpha: float) -> Value:
    _require_no_alpha(alpha)
    return binary(b, Op.SUB, x, y)


@converter(aten.mul.Tensor, aten.mul.Scalar, rule=_BINARY)
def mul(b: Lowering, x: Operand, y: Operand) -> Value:
    return binary(b, Op.MUL, x, y)


@converter(aten.neg.default, rule=Rule(takes_activation=True))
def neg(b: Lowering, x: Value) -> Value:
    return binary(b, Op.MUL, x, -1.0)
