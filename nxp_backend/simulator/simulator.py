"""Runs a TFLite file on the host, in its planned arena."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ..errors import DataError, OptionError, require_choice
from ..ir import Graph, Node, Op, Tensor
from ..ir.ops import OPAQUE, has_calls
from ..tflite import NPU, read_any
from . import ethos_u
from .checks import bad_index, checked_inputs, negative_root, require_numbers
from .evaluator import function_of, new_state
from .native import Program, Workspace, lower, needs_numpy
from .placement import place
from .state import State

_copy = np.ndarray.copy


class Simulator:
    """Gives TFLite Micro's results: integers bit for bit, and floats within rounding. Threads may share one.

    `model` is the bytes or the path of a `.tflite`, which Vela may have compiled.
    `plan` picks the memory plan to run in: "strided", as an NPU
    that addresses strides would, or "offline", as TFLite Micro does. A file without it runs in the next best.
    `inputs` and `outputs` give each tensor's name, shape, dtype and quantization.
    """

    _stand_ins = False

    def __init__(self, model: bytes | str | os.PathLike[str], plan: Literal["strided", "offline"] = "strided") -> None:
        require_choice("plan", plan, "strided", "offline")
        if isinstance(model, str | os.PathLike):
            model = Path(model).read_bytes()
        elif not isinstance(model, bytes | bytearray | memoryview):
            raise OptionError(f"model must be the bytes or the path of a .tflite file, not {type(model).__name__}.")
        self._data, self._plan = bytes(model), plan
        parsed = read_any(self._data)
        parsed = parsed if self._stand_ins else parsed.runnable()
        self.graph = parsed.graph
        self.inputs, self.outputs = self.graph.inputs, self.graph.outputs
        self.arena = (plan == "strided" and parsed.strided) or parsed.offline or place(self.graph)
        self._program = lower(self.graph, self.arena, {NPU: ethos_u.lower_call})
        self._state = new_state(self._stand_ins) if has_calls(self.graph) else None
        self._turn = threading.Lock()
        self._idle = [_Runner(self._program, self.graph, self._state)]

    def __reduce__(self) -> tuple[Any, ...]:
        """A program holds addresses, so a copy starts again from the file, and from its initial state."""
        return type(self), (self._data, self._plan)

    def reset(self) -> None:
        """Puts the file's variables back to their initial values."""
        if self._state:
            with self._turn:
                self._state.reset()

    def run(self, *arrays: ArrayLike) -> tuple[np.ndarray, ...]:
        """The file's variables carry over to the next call."""
        if self._state:
            with self._turn:
                return self._run(arrays)
        return self._run(arrays)

    def _run(self, arrays: Sequence[ArrayLike]) -> tuple[np.ndarray, ...]:
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = _Runner(self._program, self.graph, self._state)
        try:
            runner.feed(arrays)
            if step := runner.run():
                raise runner.error(step)
            return tuple(map(_copy, runner.outputs))
        finally:
            self._idle.append(runner)

    def trace(self, *arrays: ArrayLike) -> dict[Tensor, np.ndarray]:
        """Every activation of `graph`, as it was in the arena just after it was made. Variables stay as they were."""
        runner = _Runner(self._program, self.graph, self._state and self._state.copy())
        runner.feed(arrays)
        values = dict(zip(self.inputs, map(_copy, runner.inputs)))
        for number, node in enumerate(self.graph.nodes):
            if step := runner.stretch(number, number + 1)():
                raise runner.error(step)
            values[node.output] = runner.array(node.output).copy()
        return values

    def run_batch(self, *batches: ArrayLike, threads: int | None = None) -> tuple[np.ndarray, ...]:
        """Runs many samples, on every core unless `threads` says otherwise.

        Each input and output has the samples along a new first axis. If the model's own first axis is a batch of one,
        the samples may take its place instead. For a file with variables they are a stream, and run in order.
        """
        if threads is not None and threads < 1:
            raise OptionError(f"threads must be at least 1, not {threads}.")
        arrays = [np.asarray(batch) for batch in batches]
        counts = {len(array) if array.ndim else 0 for array in arrays}
        if len(counts) != 1 or 0 in counts:
            shapes = [list(array.shape) for array in arrays]
            raise DataError(
                f"Every input needs the same number of samples, at least one, along its first axis: {shapes}."
            )
        (count,) = counts
        merged = all(array.ndim == t.rank and t.shape[0] == 1 for array, t in zip(arrays, self.inputs))
        arrays = [array[:, None] for array in arrays] if merged else arrays
        results = [np.empty((count, *tensor.shape), tensor.dtype) for tensor in self.outputs]
        workers = 1 if self._state else min(threads or os.cpu_count() or 1, count)

        def work(share: np.ndarray) -> None:
            for sample in share:
                for result, output in zip(results, self.run(*(array[sample] for array in arrays))):
                    result[sample] = output

        pool = ThreadPoolExecutor(workers)
        try:
            # Shares are short, so that an error or an interrupt ends the batch soon.
            list(pool.map(work, np.array_split(np.arange(count), max(workers, count // 32))))
        finally:
            pool.shutdown(cancel_futures=True)
        return tuple(result[:, 0] if merged and result.shape[1:2] == (1,) else result for result in results)


class StandInSimulator(Simulator):
    """Takes operators that we cannot run too, as `State` describes. Its results are only good for comparing."""

    _stand_ins = True


@np.errstate(all="ignore")
def _until_one_fails(steps: Sequence[Callable[[], Any]]) -> int:
    for step in steps:
        if failed := step():
            return failed
    return 0


class _Runner(Workspace):
    def __init__(self, program: Program, graph: Graph, state: State | None) -> None:
        super().__init__(program)
        self.graph, self._state = graph, state
        self.run = self.stretch(0, len(graph.nodes))
        self.inputs, self.outputs = list(map(self.array, graph.inputs)), list(map(self.array, graph.outputs))
        self._slots = [(number, array, array.shape, array.dtype) for number, array in enumerate(self.inputs)]

    def stretch(self, first: int, end: int) -> Callable[[], int]:
        """The compiled kernels, with the steps that NumPy takes between them."""
        steps = []
        for number, node in enumerate(self.graph.nodes[first:end], start=first):
            if step := self._numpy_step(node):
                steps += [*[super().stretch(first, number)] * (first < number), step]
                first = number + needs_numpy(node)
        steps.append(super().stretch(first, end))
        return steps[0] if len(steps) == 1 else partial(_until_one_fails, steps)

    def _numpy_step(self, node: Node) -> Callable[[], Any] | None:
        if needs_numpy(node):
            inputs, output = [self.array(t) if t.data is None else t.data for t in node.inputs], self.array(node.output)
            if (state := self._state) and node.op in OPAQUE:
                return lambda: np.copyto(output, state.evaluate(node, inputs))
            compute, shape = function_of(node), output.shape
            return lambda: np.copyto(output, np.asarray(compute(*inputs)).reshape(shape), "unsafe")
        if node.op is Op.QUANTIZE and node.activations and node.inputs[0].dtype.kind == "f":
            return partial(require_numbers, self.array(node.inputs[0]))
        return None

    def feed(self, arrays: Sequence[Any]) -> None:
        if len(arrays) == len(self._slots):
            # For a tiny model the general checks would take longer than the run.
            for number, target, shape, dtype in self._slots:
                array = arrays[number]
                if type(array) is not np.ndarray or array.shape != shape or array.dtype is not dtype:
                    break
                target[...] = array
            else:
                return
        for target, array in zip(self.inputs, checked_inputs(self.graph.inputs, arrays)):
            target[...] = array

    def error(self, step: int) -> DataError:
        node = self.graph.nodes[self.failed_node(step)]
        return bad_index(node) if node.op is Op.GATHER else negative_root(node)
