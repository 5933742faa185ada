"""What the assertions on outputs need of a compiled `.tflite`. `TorchSubject` explains each method."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..accuracy.comparison import Comparison
from ..errors import DataError
from ..ir import Op, Origin, Tensor
from ..recompile import CompiledTflite
from ..simulator import Evaluator, Simulator
from ..simulator.checks import checked_inputs
from ..tflite import read_any


def _real(tensors: Sequence[Tensor], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [t.q.dequantize(x) if t.quantization and x.dtype.kind != "f" else x for t, x in zip(tensors, arrays)]


def _listed(value: Any) -> list[np.ndarray]:
    several = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else [value]
    return list(map(np.asarray, several))


class TfliteSubject:
    def __init__(self, compiled: CompiledTflite) -> None:
        self._simulator, self._original = Simulator(compiled.tflite), compiled.original

    def read(self, samples: Iterable[Any]) -> list[Any]:
        """Each is an array, a tuple of them or a dict by name, of real values or of the file's own integers."""
        names = [tensor.name for tensor in self._simulator.inputs]
        ordered = (
            [each[name] for name in names] if isinstance(each, Mapping) and each.keys() == {*names} else each
            for each in samples
        )
        if not (data := [[array.copy() for array in _listed(sample)] for sample in ordered]):
            raise DataError("There are no test samples.")
        return data

    def results(self, data: Sequence[Any], record: Callable[[Origin, np.ndarray], None] | None = None) -> list[Any]:
        simulator, results = self._simulator, []
        simulator.reset()
        # The original's layers have names, and tiling does not change them.
        layers = Evaluator(read_any(self._original).graph)
        for sample in data:
            inputs = checked_inputs(simulator.inputs, sample, quantize=True)
            results.append(_real(simulator.outputs, simulator.run(*inputs)))
            if record:
                trace = layers.trace(*inputs)
                for node in layers.graph.nodes:
                    record(node.origin, trace[node.output])
        return results

    def runner_of(self, reference: Callable[..., Any]) -> Callable[[Any], list[np.ndarray]]:
        return lambda sample: _listed(reference(*_real(self._simulator.inputs, [array.copy() for array in sample])))

    def comparisons(self) -> list[Comparison]:
        graph, comparisons = self._simulator.graph, []
        for output in graph.outputs:
            node = graph.producer.get(output)
            stored = node.inputs[0] if node and node.op is Op.DEQUANTIZE else output
            comparisons.append(Comparison(output.name, stored.q.scale if stored.quantization else None))
        return comparisons

    def sources(self) -> list[str]:
        return [""] * len(self._simulator.outputs)

    def blame(self, data: Sequence[Any]) -> str:
        return ""
