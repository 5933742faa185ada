"""The self-test's inputs and outputs, and how far a board may stray from those outputs."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import DataError
from ..ir import Graph, Node, Op, Tensor
from ..ir.ops import MOVES, is_quantized
from ..program import Partition, TensorInfo
from ..simulator import Evaluator, Simulator, evaluate
from ..simulator.checks import checked_inputs
from ..targets import Target
from ..tflite.calls import LSTM
from ..vendor import VendorModel
from ..vendor.agreement import Shipped
from .interface import Interface

_DISTURBED_RUNS = 4
_LEAST_STEPS, _MOST_STEPS = 3, 32  # Of int8. With much more, a wrong result would pass.
_LEAST_SHARE, _MOST_SHARE = 1e-4, _MOST_STEPS / 128  # Of the largest float in an output.
Arrays = Sequence[np.ndarray]


class Runner(Protocol):
    def run(self, *arrays: np.ndarray) -> Arrays: ...

    def reset(self) -> None: ...


class Golden(NamedTuple):
    inputs: Arrays
    outputs: Arrays
    tolerances: Sequence[float]


def checked(model: VendorModel, partition: Partition, target: Target) -> Runner | None:
    """Runs the vendor's file, if we can simulate it. That raises `ToolError` if it computes other than the payload."""
    if not target.uses_vela:
        return None
    shipped, random = Shipped(model, target), np.random.default_rng(1)
    for tame in (False, True):
        with suppress(DataError):
            ports = zip(partition.inputs, partition.model.graph.inputs)
            shipped.run(*(_made_up(info, random, tame).reshape(tensor.shape) for info, tensor in ports))
    return shipped


def golden_values(interface: Interface, sample: Sequence[Any] | None, on_npu: bool, shipped: Runner | None) -> Golden:
    """`shipped` runs the very file. `on_npu` is for kernels that we cannot simulate, which may round in their own way.

    So may a board's floats. No silicon has told us by how much, so an output may stray twice as far as it does with
    one step of noise wherever such values are quantized.
    """
    if interface.partition.model.refusal:
        return without_outputs(interface, sample)
    simulator, random = Simulator(interface.partition.payload), np.random.default_rng(0)
    graph, run = simulator.graph, shipped or simulator
    if sample is not None:
        inputs = _given(interface, sample)
        outputs = _run(interface, graph, run, inputs)
    else:
        inputs, outputs = _made_up_run(interface, graph, run, random)
    inexact = _inexact(graph, on_npu)
    if not inexact:
        return Golden(inputs, outputs, [0] * len(outputs))
    inner = {node.output for node in graph.nodes if node.inputs[0].dtype.kind == "f"}
    inner = inexact & (inner | {node.inputs[0] for node in graph.nodes if node.op is Op.DEQUANTIZE})

    def noisily(node: Node, operands: Arrays) -> np.ndarray:
        result = evaluate(node, operands)
        return _disturbed(result, node.output, random) if node.output in inner else result

    def disturbed_run() -> Arrays:
        given = [_disturbed(x, slot.tensor, random) if on_npu else x for x, slot in zip(inputs, interface.inputs)]
        return _run(interface, graph, Evaluator(graph, noisily) if inner else simulator, given)

    noisy = [disturbed_run() for _ in range(_DISTURBED_RUNS)]
    tolerances = [
        _tolerance(slot.tensor, exactly, others) if graph.outputs[slot.position] in inexact else 0
        for slot, exactly, *others in zip(interface.outputs, outputs, *noisy)
    ]
    return Golden(inputs, outputs, tolerances)


def without_outputs(interface: Interface, sample: Sequence[Any] | None) -> Golden:
    """For a model whose results on the board nothing here can tell."""
    made_up = [_made_up(slot.tensor, np.random.default_rng(0), tame=True) for slot in interface.inputs]
    return Golden(made_up if sample is None else _given(interface, sample), [], [])


def _inexact(graph: Graph, on_npu: bool) -> set[Tensor]:
    """What follows from an NPU's arithmetic, from that of floats, or from an LSTM, whose libraries differ."""
    found = set[Tensor]()
    for node in graph.nodes:
        in_float = node.output.dtype.kind == "f" and node.op not in MOVES | {Op.CAST, Op.DEQUANTIZE}
        if in_float or node.name == LSTM or (on_npu and is_quantized(node)) or found.intersection(node.inputs):
            found.add(node.output)
    return found


def _tolerance(tensor: TensorInfo, exactly: np.ndarray, others: Arrays) -> float:
    finite = np.isfinite(exactly)
    change = 2 * float(np.nan_to_num(np.abs(np.array(others, np.float64)[:, finite] - exactly[finite])).max(initial=0))
    if q := tensor.quantization:
        return int(np.clip(change, _LEAST_STEPS << q.bits - 8, _MOST_STEPS << q.bits - 8))
    if exactly.dtype.kind != "f":
        return 0
    peak = float(np.abs(exactly[finite]).max(initial=0))
    return float(f"{np.clip(change, _LEAST_SHARE * peak, _MOST_SHARE * peak):.3g}")


def _run(interface: Interface, graph: Graph, runner: Runner, inputs: Arrays) -> Arrays:
    states = interface.method.state
    runner.reset()
    arrays = {slot.position: array for slot, array in zip(interface.inputs, inputs)}
    arrays |= {state.input.position: state.initial for state in states}
    for _ in range(interface.runs):
        results = runner.run(*(arrays[position].reshape(tensor.shape) for position, tensor in enumerate(graph.inputs)))
        arrays |= {state.input.position: results[state.output.position] for state in states}
    return [results[slot.position] for slot in interface.outputs]


def _given(interface: Interface, sample: Sequence[Any]) -> Arrays:
    sample = sample if isinstance(sample, tuple | list) else [sample]
    if interface.is_tflite:
        return checked_inputs(interface.partition.model.graph.inputs, sample, quantize=True)
    from ..runtime.loaded import stored_inputs  # It imports torch.

    stored = stored_inputs(interface.method, sample)
    return [slot.tensor.convert(stored[slot.number], interface.method.inputs[slot.number]) for slot in interface.inputs]


def _made_up_run(interface: Interface, graph: Graph, run: Runner, random: np.random.Generator) -> tuple[Arrays, Arrays]:
    """Noise, or else tamer values, for a model that takes a logarithm of its input or looks it up in a table."""
    for tame in (False, True):
        inputs = [_made_up(slot.tensor, random, tame) for slot in interface.inputs]
        try:
            outputs = _run(interface, graph, run, inputs)
        except DataError:
            continue
        if not any(np.isnan(output).any() for output in outputs):
            return inputs, outputs
    raise DataError("The model cannot run on made-up inputs, so its self-test needs real ones. Give the option sample.")


def _made_up(tensor: TensorInfo, random: np.random.Generator, tame: bool) -> np.ndarray:
    shape, dtype = tensor.stored_shape, np.dtype(tensor.dtype)
    if q := tensor.quantization:
        noise = random.normal(0, q.limits[1] / 4, shape)
        return np.array(np.clip(np.rint((np.abs(noise) if tame else noise) + q.zero_point), *q.limits), q.dtype)
    if dtype.kind == "f":
        return np.array(random.uniform(0.1, 0.9, shape) if tame else random.normal(0, 1, shape), dtype)
    if dtype.kind == "b":
        return np.full(shape, tame)
    if tame or dtype.itemsize > 2:  # 0 is the one index that every table has.
        return np.zeros(shape, dtype)
    return np.frombuffer(random.bytes(tensor.size * dtype.itemsize), dtype).reshape(shape)


def _disturbed(array: np.ndarray, tensor: TensorInfo | Tensor, random: np.random.Generator) -> np.ndarray:
    if not (q := tensor.quantization) or array.dtype != q.dtype:
        return array
    return np.array(np.clip(array + random.integers(-1, 2, array.shape), *q.limits), q.dtype)
