"""Follows values through the quantization, casts and copies that surround a delegate call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..ir import Quantization
from .program import Call, Plan, Tensor

_QUANTIZE = "quantized_decomposed::quantize_per_tensor.out"
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor.out"
_COPIES = ("aten::_to_copy.out", "dim_order_ops::_to_dim_order_copy.out", "dim_order_ops::_clone_dim_order.out")
_BITS = {"int8": 8, "int16": 16}
_LONGEST_ROUTE = 8


@dataclass(frozen=True)
class Route:
    """How a value came from the value `start`, with nothing changed but its representation."""

    start: int
    calls: tuple[Call, ...]
    quantization: Quantization | None


class Boundary:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        kernels = [call for call in plan.calls if isinstance(call.callee, str)]
        self._producers = {call.arguments[-1]: call for call in kernels if self._converts(call)}
        self._copies = {
            call.arguments[0]: call for call in kernels if call.callee == "aten::copy_" and self._fits(call, 1)
        }

    def tensor(self, value: int) -> Tensor:
        tensor = self._plan.values[value]
        assert isinstance(tensor, Tensor)
        return tensor

    def into(self, value: int) -> Route:
        """Back from a delegate's input."""
        return self._trace(value, _QUANTIZE)

    def out_of(self, value: int) -> Route:
        """Back towards a delegate's output."""
        return self._trace(value, _DEQUANTIZE)

    def after(self, results: Iterable[int]) -> Iterator[Call]:
        """The calls that only convert one of `results`."""
        starts = set(results)
        return (call for value, call in self._producers.items() if self.out_of(value).start in starts)

    def copy_into(self, value: int) -> Call | None:
        """The call that writes a mutable buffer's next value."""
        is_buffer = value in self._copies and value not in self._plan.inputs
        return (
            self._copies[value]
            if is_buffer and self.tensor(value).dtype in ("float32", *_BITS, "int32", "int64")
            else None
        )

    def _trace(self, value: int, conversion: str) -> Route:
        calls: list[Call] = []
        quantization = None
        while (call := self._producers.get(value)) and len(calls) < _LONGEST_ROUTE:
            if call.callee == conversion and not quantization:
                quantization = self._quantization(call)
            elif call.callee not in _COPIES:
                break
            calls.append(call)
            value = call.arguments[0]
        return Route(value, tuple(calls), quantization)

    def _fits(self, call: Call, other: int) -> bool:
        """Whether the first argument and another are tensors of one shape."""
        if len(call.arguments) < 3:
            return False
        a, b = (self._plan.values[call.arguments[index]] for index in (0, other))
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape

    def _converts(self, call: Call) -> bool:
        if call.callee not in (_QUANTIZE, _DEQUANTIZE, *_COPIES) or not self._fits(call, -1):
            return False
        if call.callee not in _COPIES:
            return self._quantization(call) is not None
        dtypes = {self.tensor(call.arguments[index]).dtype for index in (0, -1)}
        return len(dtypes) == 1 or dtypes == {"int32", "int64"}

    def _quantization(self, call: Call) -> Quantization | None:
        scale, zero_point = (self._plan.values[index] for index in call.arguments[1:3])
        bits = _BITS.get(self.tensor(call.arguments[-1 if call.callee == _QUANTIZE else 0]).dtype)
        if bits and isinstance(scale, float) and isinstance(zero_point, int) and 1e-37 < scale < 1e37:
            return Quantization.of(scale, zero_point, bits=bits)
        return None
