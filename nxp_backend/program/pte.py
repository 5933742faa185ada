"""Describes a `.pte` from its instructions."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .. import tflite
from ..ir import Quantization
from ..targets import TARGETS, Target
from .description import CpuOperator, File, Method, Partition, Program, TensorInfo, plain_dim_order
from .execution_plan import Call, Delegate, Plan, Tensor, Value, parse
from .flatbuffer import need
from .payload import MemoryGoal
from .trees import Tree
from .wiring import Buffer, Kind, Step, Wiring

BACKEND, ETHOS_U_BACKEND = SIMULATED = "NxpBackend", "EthosUBackend"
PORTS = "ports"
_QUANTIZE = "quantized_decomposed::quantize_per_tensor.out"
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor.out"
_COPIES = ("aten::_to_copy.out", "dim_order_ops::_to_dim_order_copy.out", "dim_order_ops::_clone_dim_order.out")
_STORE = "aten::copy_"
_GLUE = (_QUANTIZE, _DEQUANTIZE, _STORE, *_COPIES)
_BITS = {"int8": 8, "int16": 16}


@dataclass(frozen=True, kw_only=True)
class PteMethod(Method):
    plan: Plan = field(repr=False)

    @property
    def planned_bytes(self) -> int:
        return sum(self.plan.buffer_sizes)


class Pte(Program):
    """A program that also has the instructions that running it takes."""

    methods: Mapping[str, PteMethod]


def read_pte(source: str | os.PathLike[str] | bytes, target: Target | None = None) -> Pte:
    """Raises `FileFormatError` for a file that is cut short, corrupt or no `.pte` at all."""
    data = Path(source).read_bytes() if isinstance(source, str | os.PathLike) else bytes(memoryview(source))
    payloads: dict[range, tuple[bytes, tflite.Model]] = {}
    methods = {plan.name: _method(plan, data, payloads) for plan in parse(data)}
    names = {partition.target for method in methods.values() for partition in method.partitions}
    file = File(data, sum(method.planned_bytes for method in methods.values() if method.plan.calls or method.inputs))
    callees = (call.callee for method in methods.values() for call in method.plan.calls)
    ours = (callee for callee in callees if isinstance(callee, Delegate) and callee.backend == BACKEND)
    goal = MemoryGoal.from_text(next((callee.options.get("memory", "") for callee in ours), ""))
    return Pte(methods, TARGETS.get(names.pop()) if len(names) == 1 else target, lambda: file, goal)


def _info(name: str, value: Value, quantization: Quantization | None = None) -> TensorInfo:
    if isinstance(value, Tensor):
        return TensorInfo(name, value.shape, value.dtype, plain_dim_order(value.shape, value.dim_order), quantization)
    return TensorInfo.of_number(name, value)


def _method(plan: Plan, data: bytes, payloads: dict[range, tuple[bytes, tflite.Model]]) -> PteMethod:
    calls, other_delegates, kernels, steps, buffers = [], [], [], {}, {}
    for call in plan.calls:
        if isinstance(call.callee, str):
            kernels.append((call.callee, call.arguments[0 if call.callee == _STORE else -1]))
            if step := _step(call, plan):
                steps[call.arguments[-1]] = step
            elif call.callee == _STORE and call.arguments[0] not in plan.inputs and (pair := _alike(call, 1, plan)):
                stored = data[pair[0].data.start : pair[0].data.stop] if pair[0].data else bytes(pair[0].nbytes)
                buffers[call.arguments[0]] = Buffer(_info("", pair[0]), stored, call.arguments[1])
        elif call.callee.backend in SIMULATED:
            partition = _partition(call, plan, data, payloads)
            calls.append((partition, call.arguments[: len(partition.inputs)], call.arguments[len(partition.inputs) :]))
        else:
            other_delegates.append(call.callee.backend)
    arguments = Tree.parse(plan.input_tree).arguments() if plan.input_tree else Tree({})
    input_names, output_names = list(arguments.names()), list(Tree.parse(plan.output_tree).names())
    need(len(input_names) == len(plan.inputs), "a method's inputs and their names differ in number")
    need(len(output_names) <= len(plan.outputs), "a method's outputs and their names differ in number")
    # ExecuTorch puts the inputs that a method writes to ahead of its results.
    returned = plan.outputs[len(plan.outputs) - len(output_names) :]
    wiring = Wiring(calls, steps, buffers)
    method = wiring.method(
        plan.name,
        [(value, _info(name, plan.values[value])) for name, value in zip(input_names, plan.inputs)],
        [(value, _info(name, plan.values[value])) for name, value in zip(output_names, returned)],
        [CpuOperator(name) for name, result in kernels if result not in wiring.glue or name not in _GLUE],
        arguments=arguments,
        fixed={i: plan.values[v] for i, v in enumerate(plan.inputs) if not isinstance(plan.values[v], Tensor)},
        other_delegates=tuple(other_delegates),
    )
    return PteMethod(**vars(method), plan=plan)


def _alike(call: Call, other: int, plan: Plan) -> tuple[Tensor, Tensor] | None:
    """The first argument and another, if they are tensors of one shape."""
    a, b = (plan.values[call.arguments[index]] if len(call.arguments) > 2 else None for index in (0, other))
    return (a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape else None


def _step(call: Call, plan: Plan) -> Step | None:
    if call.callee not in (_QUANTIZE, _DEQUANTIZE, *_COPIES) or not (pair := _alike(call, -1, plan)):
        return None
    source, dtypes = call.arguments[0], {tensor.dtype for tensor in pair}
    if call.callee in _COPIES:
        return Step(source, "copy") if len(dtypes) == 1 or dtypes == {"int32", "int64"} else None
    scale, zero_point = (plan.values[index] for index in call.arguments[1:3])
    quantization = _quantization(scale, zero_point, _BITS.get(pair[call.callee == _QUANTIZE].dtype))
    kind: Kind = "quantize" if call.callee == _QUANTIZE else "dequantize"
    return Step(source, kind, quantization) if quantization else None


def _quantization(scale: object, zero_point: object, bits: int | None) -> Quantization | None:
    if bits and bits in (8, 16) and isinstance(scale, float) and isinstance(zero_point, int) and 1e-37 < scale < 1e37:
        return Quantization.of(scale, zero_point, bits=bits)
    return None


def _partition(call: Call, plan: Plan, data: bytes, payloads: dict[range, tuple[bytes, tflite.Model]]) -> Partition:
    assert isinstance(call.callee, Delegate)
    span = call.callee.payload
    if span not in payloads:
        need(len(span) + sum(map(len, payloads)) <= len(data), "its payloads overlap")
        payload = data[span.start : span.stop]
        payloads[span] = payload, tflite.read_any(payload).runnable()
    payload, model = payloads[span]
    tensors = (*model.graph.inputs, *model.graph.outputs)
    need(len(tensors) == len(call.arguments), f"a payload takes {len(tensors)} arguments, not {len(call.arguments)}")
    infos, is_compiled = [], call.callee.backend == ETHOS_U_BACKEND
    stated = _stated_ports(call, plan) if is_compiled else [(tensor.name, tensor.quantization) for tensor in tensors]
    for tensor, index, (name, quantization) in zip(tensors, call.arguments, stated):
        value = plan.values[index]
        dtype = value.dtype if isinstance(value, Tensor) and value.nbytes == tensor.nbytes else None
        fits = dtype == tensor.dtype.name or (dtype and is_compiled)  # A command stream knows only sizes.
        need(fits, f"a payload's {tensor.dtype} tensor of shape {list(tensor.shape)} does not fit its argument")
        infos.append(_info(name, value, quantization))
    count = len(model.graph.inputs)
    target = call.callee.options.get("target", "")
    if is_compiled:  # ExecuTorch's Arm backend names the NPU as Vela does.
        target = next((name for name, chip in TARGETS.items() if target in chip.compiler.arguments), target)
    return Partition(payload, target, model, tuple(infos[:count]), tuple(infos[count:]))


def ports_option(ports: Sequence[TensorInfo]) -> str:
    """For the compile spec `PORTS`, which says what an `EthosUBackend` payload does not. The backend ignores it."""
    return json.dumps([[port.name, (q := port.quantization) and [q.scale, q.zero_point, q.bits]] for port in ports])


def _stated_ports(call: Call, plan: Plan) -> list[tuple[str, Quantization | None]]:
    """Each argument's name and quantization. In another exporter's file, only the conversions around the call tell."""
    assert isinstance(call.callee, Delegate)
    if PORTS in call.callee.options:
        with suppress(ValueError, TypeError, LookupError):
            stated = zip(call.arguments, json.loads(call.callee.options[PORTS]), strict=True)
            return [(str(name), q and _quantization(*q)) for _, (name, q) in stated]
    conversions = ((each, _step(each, plan)) for each in plan.calls if each.callee in (_QUANTIZE, _DEQUANTIZE))
    known = {c.arguments[-1 if c.callee == _QUANTIZE else 0]: step.quantization for c, step in conversions if step}
    return [("", known.get(index)) for index in call.arguments]
