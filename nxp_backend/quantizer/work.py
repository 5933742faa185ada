"""How many samples a step can afford. Work is counted, and not timed, so that no result depends on the machine."""

import torch
from torch.fx import GraphModule

from ..converters.driver import converter_of, rule_of
from ..converters.registry import Kind
from ..fx.nodes import example
from .layers import multiply_adds

# In multiply-adds, of which a core does about 5e10 in a second.
_PER_VALUE, _PER_OPERATOR = 60, 1e6
_BUDGET = 1e11  # for one step: 85 samples of MobileNetV2, or 30 of DeiT-tiny
_FEWEST = 4


def work_of(module: GraphModule) -> float:
    """Of one call in PyTorch."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    working = [node for node in calls if not converter_of(node) or rule_of(node).kind is not Kind.RENAMES]
    sized = [n for n in working if isinstance(example(n), torch.Tensor) and isinstance(example(n).numel(), int)]
    return _PER_OPERATOR * len(calls) + sum(_PER_VALUE * example(node).numel() + multiply_adds(node) for node in sized)


def affordable(module: GraphModule, wanted: int, budget: float = _BUDGET) -> int:
    return min(wanted, max(int(budget / max(work_of(module), 1)), _FEWEST))
