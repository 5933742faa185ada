"""Refuses at once a model that would take minutes to find too large."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

from ..errors import BudgetError, ModelError, spelled
from ..fx.aliasing import may_be_view
from ..fx.constants import Constants
from ..fx.nodes import example, has_static_shape, is_float, operator_name, origin, tensor_inputs
from ..targets import Target

# An LSTM's step is about 16 operators and 65 ms at the fast effort, so either limit is over a minute's work.
MOST_OPERATORS, MOST_STEPS = 20_000, 1_000
# In multiples of the chip's memory. External flash may hold the weights, and tiling may never make a tensor whole.
WEIGHTS_FACTOR, TENSOR_FACTOR = 8, 32
LARGEST_FILE = 2**31 - 1  # a flatbuffer's offsets have 32 bits and a sign
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class UnrolledSize(TorchFunctionMode):
    """Stops an eager call that is too long to unroll, since tracing it would be hundreds of times slower."""

    operators = steps = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count_steps(getattr(func, "__name__", ""), args)
        result = func(*args, **kwargs or {})
        self.operators += isinstance(result, torch.Tensor | tuple) and not isinstance(result, torch.Size)
        self.require_small()
        return result

    def count_steps(self, name: str, args: Any) -> None:
        if name in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):  # or else it is packed
            x, _, _, _, layers, _, _, bidirectional, batch_first = args
            self.steps += x.shape[int(batch_first)] * layers * (1 + bidirectional)
            self.require_small()

    def require_small(self) -> None:
        if self.steps > MOST_STEPS:
            size = f"{self.steps:,} recurrent steps, over all layers and directions, and the limit is {MOST_STEPS:,}"
        elif self.operators > MOST_OPERATORS:
            size = f"more than {MOST_OPERATORS:,} operators, which is the limit"
        else:
            return
        raise ModelError(
            f"One call of the model runs {size}. An NPU has no loops, so each pass through one is compiled apart. "
            "Compile one step or a short chunk, keep the state in a buffer, and call it repeatedly."
        )


def require_short_recurrences(module: GraphModule) -> None:
    """For a model that came already exported."""
    size = UnrolledSize()
    for node in module.graph.nodes:
        size.count_steps(operator_name(node).removeprefix("aten."), map_arg(node.args, example))


def require_memory(module: GraphModule, target: Target, sram_budget: int | None, float_io: bool) -> None:
    """Counts one byte for each value, which is the least that it can take."""
    constants = Constants(module)
    tensors = [n for n in module.graph.nodes if isinstance(example(n), torch.Tensor) and has_static_shape(n)]
    weights = sum({n.target: _values(n) for n in tensors if n.op == "get_attr" and n.users}.values())
    if weights > LARGEST_FILE:
        raise BudgetError(f"The model has {weights:,} weights, and a TFLite file holds at most 2 GB.")
    if target.sram_budget is None:
        return
    sram = max(target.sram_budget, sram_budget or 0)
    memory, more = sram + (target.flash_bytes or 0), "If the board has more memory, raise sram_budget."
    if weights > WEIGHTS_FACTOR * memory:
        raise BudgetError(
            f"The model has {weights:,} weights, and {target.name} has {memory:,} bytes of memory for a model. The "
            f"limit is {WEIGHTS_FACTOR} times that. Use a smaller model. {more}"
        )
    refusal = f"The model does not fit in {sram_budget or sram:,} bytes of SRAM on {target.name}."
    inputs = tensor_inputs(module.graph)
    if (size := sum(_values(n) * (1 if is_float(n) and not float_io else example(n).itemsize) for n in inputs)) > sram:
        advice = f" With {spelled('io', 'int8')} they are much smaller." * (float_io and any(map(is_float, inputs)))
        raise BudgetError(f"{refusal} Its inputs alone take {size:,}.{advice} {more}")
    for node in tensors:
        if node not in constants and not may_be_view(node) and _values(node) > TENSOR_FACTOR * sram:
            raise BudgetError(
                f"{refusal} {origin(node)} gives {_values(node):,} values, and the limit for one tensor is "
                f"{TENSOR_FACTOR} times the SRAM. Use smaller inputs or fewer channels. {more}"
            )


def _values(node: Node) -> int:
    return example(node).numel()
