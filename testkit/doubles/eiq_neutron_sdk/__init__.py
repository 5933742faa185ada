"""A stand-in for NXP's SDK, which misbehaves in the ways that NEUTRON_DOUBLE lists.

The "weights" of its NeutronGraph are a TFLite file that does the operator's work, so that tests can run the result.
"""

import os
import signal
import time
from itertools import groupby
from types import SimpleNamespace

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

HABITS = os.environ.get("NEUTRON_DOUBLE", "").split()
TARGETS = ["imx95"] if "other_chips" in HABITS else ["imxrt700", "mcxn94x", "mcxn54x", "imx95"]


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def compile_model(values, context):
    assert isinstance(values, list) and context.targetOpts in TARGETS and context.compilationOpts.minNumOpsPerGraph == 1
    os.write(1, b"Converting model\n")
    os.write(2, b"Something went wrong in the microcode generator\n")
    if "crash" in HABITS:
        signal.raise_signal(signal.SIGKILL)
    if "exit" in HABITS:
        os._exit(0)
    if "hang" in HABITS:
        time.sleep(60)
    if "garbage" in HABITS:
        return values[:100]
    fetch = context.compilationOpts.fetchConstantsToSRAM
    return values if "idle" in HABITS else list(with_neutron_graphs(bytes(values), fetch))


def with_neutron_graphs(data, fetch):
    """One for each stretch of quantized operators. The others stay as they are."""
    model = schema.ModelT.InitFromPackedBuf(data)
    graph = model.subgraphs[0]
    assert not {b"OfflineMemoryAllocation", b"NxpAccessors"} & {entry.name for entry in model.metadata}
    for operator in graph.operators:
        if model.operatorCodes[operator.opcodeIndex].builtinCode == schema.BuiltinOperator.RESHAPE:
            assert graph.tensors[operator.inputs[1]].type == schema.TensorType.INT32

    def activations(operators, side):
        listed = (tensor for operator in operators for tensor in getattr(operator, side))
        return [tensor for tensor in listed if tensor >= 0 and model.buffers[graph.tensors[tensor].buffer].data is None]

    def is_taken(operator):
        tensors = activations([operator], "inputs") + activations([operator], "outputs")
        is_left = "leave" in HABITS and operator is graph.operators[-1]
        return not is_left and all(graph.tensors[tensor].quantization for tensor in tensors)

    operators, done = [], 0
    for taken, stretch in [(taken, list(group)) for taken, group in groupby(graph.operators, is_taken)]:
        inner = schema.ModelT.InitFromPackedBuf(data)
        inner.subgraphs[0].operators, done = stretch, done + len(stretch)
        read, made = activations(stretch, "inputs"), activations(stretch, "outputs")
        inputs = sorted(set(read) - set(made))
        outputs = [
            t for t in dict.fromkeys([*graph.outputs, *activations(graph.operators[done:], "inputs")]) if t in made
        ]
        operators += [neutron_graph(model, inner, inputs, outputs, fetch)] if taken else stretch
    graph.operators = operators
    model.operatorCodes.append(schema.OperatorCodeT(32, "NeutronGraph", 1, 32))
    if "reorder_graph" in HABITS:
        graph.inputs, graph.outputs = graph.inputs[::-1].copy(), graph.outputs[::-1].copy()
    if "rename" in HABITS:
        for index, tensor in enumerate(graph.tensors):
            tensor.name = f"renamed{index}"
    return packed(model)


def neutron_graph(model, inner, inputs, outputs, fetch):
    tensors = model.subgraphs[0].tensors

    def add(name, data=None, size=0):
        model.buffers.append(schema.BufferT(data and np.frombuffer(data, np.uint8)))
        tensors.append(
            schema.TensorT([len(data) if data else size], schema.TensorType.UINT8, len(model.buffers) - 1, name)
        )
        return len(tensors) - 1

    if "reorder" in HABITS:
        inputs, outputs = inputs[::-1], outputs[::-1]
    inner.subgraphs[0].inputs, inner.subgraphs[0].outputs = inputs, outputs
    weights = packed(inner) + bytes(3)
    version_1 = "version_0" not in HABITS
    counts = [100 * fetch, len(inputs), len(outputs)]
    counts = [1 << 31 | 200, 300, *counts] if version_1 else [*counts, 0, 0]
    words = [0x64434D6E, 0xF157AEB4, 1300, 0, 0x32200514, 8, 60, len(weights) + ("lie" in HABITS), 0, 40960, *counts]
    operator = schema.OperatorT(len(model.operatorCodes))
    constants = {
        "NeutronMicrocode": np.array(words, "<u4").tobytes(),
        "NeutronWeights": weights,
        "NeutronKernels": b"k",
    }
    operator.inputs = inputs + [add(name, data) for name, data in constants.items()]
    operator.outputs = [*outputs, add("NeutronScratch", size=40960)]
    if version_1:
        operator.outputs += [add("NeutronProfile"), add("NeutronDebug")]
    return operator


def without_neutron_graphs(data):
    """The operators that each one stands for, back in its place."""
    model = schema.ModelT.InitFromPackedBuf(data)
    graph, operators = model.subgraphs[0], []
    for operator in graph.operators:
        if model.operatorCodes[operator.opcodeIndex].customCode:
            weights = model.buffers[graph.tensors[operator.inputs[-2]].buffer].data.tobytes()
            operators += schema.ModelT.InitFromPackedBuf(weights).subgraphs[0].operators
        else:
            operators.append(operator)
    graph.operators, model.operatorCodes = operators, model.operatorCodes[:-1]
    return packed(model)


neutron_library_utils = SimpleNamespace(
    isNeutronTarget=lambda name: name in TARGETS,
    getNeutronTargets=lambda: [SimpleNamespace(name=name) for name in TARGETS],
)
_common = {
    "CompilationContext": lambda: SimpleNamespace(compilationOpts=SimpleNamespace()),
    "getNeutronTarget": lambda name: name if name in TARGETS else os.abort(),
}
if "version_0" in HABITS:
    neutron_converter = SimpleNamespace(**_common, convertModel=compile_model)
else:
    neutron_compiler = SimpleNamespace(**_common, compileModel=compile_model)
