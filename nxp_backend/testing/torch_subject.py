"""What the assertions on outputs need of a compiled PyTorch model."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..accuracy.measurement import as_arrays
from ..compiled import CompiledModel
from ..errors import ModelError
from ..frontend.capture import signature_of
from ..frontend.inputs import is_result
from ..fx.nodes import arguments, first_input, is_getitem, origin, outputs
from ..fx.qdq import is_dequantize, is_quantize
from ..fx.runner import Observer
from ..internals import pytree
from ..ir import Origin
from ..simulator import Evaluator

Record = Callable[[Origin, np.ndarray], None]


class TorchSubject:
    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled, self.comparisons = compiled, compiled.comparisons

    def read(self, samples: Iterable[Any]) -> list[Any]:
        return list(self._compiled.read(samples, "test"))

    def results(self, data: Sequence[Any], record: Record | None = None) -> list[list[np.ndarray]]:
        """Real values, from the initial state on. `record` is given each layer's integers."""
        run, observe = self._compiled.real_runner(), record and self._observer(record)
        return [run(sample, observe) for sample in data]

    def _observer(self, record: Record) -> Observer:
        """Of the operators as first converted, which tiling and fusions do not change."""
        conversions = (partition.conversion for partition in self._compiled.partitions)
        calls = {call: (c, Evaluator(c.graph)) for call, c in zip(self._compiled.lowered.outline.calls, conversions)}
        inputs: dict[Node, Any] = dict.fromkeys(node for call in calls for node in call.all_input_nodes)

        def observe(node: Node, value: Any) -> Any:
            if node in inputs:
                inputs[node] = value
            if node in calls:
                conversion, evaluator = calls[node]
                given = zip(arguments(node)["inputs"], conversion.inputs)
                trace = evaluator.trace(*(np.atleast_1d(inputs[x].numpy().transpose(port.order)) for x, port in given))
                for tensor in conversion.graph.inputs:
                    record(Origin(f"the quantized input {tensor.name}"), trace[tensor])
                for operator in conversion.graph.nodes:
                    record(operator.origin, trace[operator.output])
            return value

        return observe

    def runner_of(self, reference: Callable[..., Any] | ExportedProgram) -> Callable[[Any], list[np.ndarray]]:
        model = reference.module() if isinstance(reference, ExportedProgram) else reference
        if isinstance(model, torch.nn.Module):
            if model.training and not isinstance(model, torch.fx.GraphModule):
                raise ModelError("The reference is in training mode. Call `model.eval()` first.")
            model = copy.deepcopy(model)
        signature = signature_of(self._compiled.lowered.quantized)

        @torch.no_grad()
        def run(sample: Any) -> list[np.ndarray]:
            args, kwargs = signature.nest(tensor.clone() for tensor in sample)
            return as_arrays(pytree.tree_leaves(model(*args, **kwargs)))

        return run

    def sources(self) -> Iterator[str]:
        """Where each output comes from."""
        for node in filter(is_result, outputs(self._compiled.lowered.quantized.graph)):
            while isinstance(node, Node) and (is_dequantize(node) or is_quantize(node) or is_getitem(node)):
                node = first_input(node)
            yield str(origin(node)) if isinstance(node, Node) else ""

    def blame(self, data: Sequence[Any]) -> str:
        worst = "".join(f"\n  {layer}" for layer in self._compiled.diagnose(data).worst())
        return f"\nThe layers that lose the most to quantization:{worst}" * bool(worst)
