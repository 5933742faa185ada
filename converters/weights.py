"""Weights and biases as TFLite wants them."""

from dataclasses import dataclass

import numpy as np

from ..errors import UnsupportedError
from ..ir import Builder, Quantization, Tensor
from .values import Constant

# Leaves the other half of the accumulator to the products.
_BIAS_LIMITS = {8: 2.0**30, 16: 2.0**38}


@dataclass(frozen=True)
class Weights:
    """Integers with the output channel first, one scale for each channel or one in all, and the real bias."""

    integers: np.ndarray
    scales: np.ndarray
    bias: np.ndarray | None

    @classmethod
    def of(cls, weight: object, bias: object = None) -> "Weights":
        """From a quantized constant whose first axis is the output channel."""
        if not isinstance(weight, Constant) or not isinstance(bias, Constant | None):
            raise UnsupportedError("its weights or bias depend on the model's inputs")
        if weight.scale is None:
            raise UnsupportedError("its weights are not quantized")
        everywhere = np.broadcast_to(weight.scale, weight.shape)
        scales = everywhere[(slice(None), *[slice(1)] * (weight.rank - 1))]
        if weight.zero_point or (any(everywhere.strides[1:]) and (everywhere != scales).any()):
            raise UnsupportedError(
                "its weights need a zero point of 0, and one scale in all or for each output channel"
            )
        integers = np.rint(weight.real / scales)
        if not -128 <= integers.min() <= integers.max() <= 127:
            raise UnsupportedError("its weights are not int8")
        if bias is not None and not np.isfinite(bias.real).all():
            raise UnsupportedError("its bias is not finite")
        real_bias = None if bias is None else np.broadcast_to(bias.real.ravel(), weight.shape[:1])
        return cls(integers.astype(np.int8), scales.ravel() if np.ptp(scales) else scales.ravel()[:1], real_bias)

    def channels(self, part: slice) -> "Weights":
        scales = self.scales[part] if len(self.scales) > 1 else self.scales
        return Weights(self.integers[part], scales, None if self.bias is None else self.bias[part])

    def tensors(self, source: Quantization, channel_last: bool = False) -> tuple[Tensor, Tensor]:
        """The weights and the bias, for an input quantized as `source`."""
        integers, scales = self.integers, self.scales.astype(np.float32)
        bias = np.zeros(len(integers)) if self.bias is None else self.bias.astype(np.float64)
        needed = (np.abs(bias) / (source.scale * _BIAS_LIMITS[source.bits])).astype(np.float32)
        if (needed > scales).any():
            # Such weights are tiny beside their bias, so coarser steps lose nothing that the output could show.
            coarser = np.maximum(scales, needed if len(scales) > 1 else needed.max())
            integers = np.rint((integers.T * (scales / coarser)).T).astype(np.int8)
            scales = coarser
        steps = np.rint(bias / (source.scale * scales.astype(np.float64)))
        axis = integers.ndim - 1 if channel_last else 0
        data = np.ascontiguousarray(np.swapaxes(integers, 0, axis))
        return (
            Builder.constant(data, Quantization.of(scales, axis=axis)),
            Builder.constant(steps.astype(np.int32 if source.bits == 8 else np.int64)),
        )
