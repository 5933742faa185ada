"""Functions of one tensor, element by element."""

import torch
from torch import Tensor

from ..fx.nodes import aten
from .registry import Rule, decomposition, pointwise
from .tables import SIGNED_UNIT_INTERVAL, UNIT_INTERVAL

pointwise(aten.abs.default, aten.hardswish.default, aten.leaky_relu.default)
pointwise(aten.sigmoid.default, rule=Rule(fixed_output=UNIT_INTERVAL))
pointwise(aten.tanh.default, rule=Rule(fixed_output=SIGNED_UNIT_INTERVAL))


@decomposition(aten.silu.default)
def silu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


@decomposition(aten.hardsigmoid.default)
def hardsigmoid(x: Tensor) -> Tensor:
    return (x + 3).clamp(0, 6) * (1 / 6)
