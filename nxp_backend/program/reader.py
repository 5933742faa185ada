"""Opens a saved file of either kind."""

from functools import partial

from .. import memory, tflite
from ..errors import FileFormatError, OptionError
from ..ir import Node, Op, Tensor
from ..ir.ops import has_unquantized_values, operators
from ..refusals import Code
from ..targets import Target
from ..tflite.vocabulary import NEUTRON_OPERATOR
from .description import CpuOperator, File, Partition, Program, TensorInfo
from .pte import read_pte
from .trees import Tree
from .wiring import Wiring


def read_program(
    data: bytes, name: str = "The file", target: Target | None = None, plan: memory.Plan | None = None
) -> Program:
    """Goes by what the file holds, whatever it is called. Only a `.tflite` needs to be told its target.

    `plan` is the one that the `.tflite` was written from.
    """
    if data[4:8] == b"TFL3":
        return _read_tflite(data, target, plan)
    if data[4:6] != b"ET":
        advice = " It looks like a PyTorch archive: compile it first." if data[:2] == b"PK" else ""
        raise FileFormatError(f"{name} is neither a .pte nor a .tflite file.{advice}")
    pte = read_pte(data, target)
    if target and pte.target_names not in ([], [target.name]):
        raise OptionError(f"{name} was compiled for {' and '.join(pte.target_names)}, not for {target.name}.")
    return pte


def _read_tflite(data: bytes, target: Target | None, plan: memory.Plan | None) -> Program:
    """One partition, whose CPU operators are those that the vendor's compiler can be expected to leave."""

    def info(tensor: Tensor) -> TensorInfo:
        return TensorInfo(tensor.name, tensor.shape, tensor.dtype.name, tuple(range(tensor.rank)), tensor.quantization)

    model = tflite.read_any(data)
    graph = model.graph
    inputs, outputs = tuple(map(info, graph.inputs)), tuple(map(info, graph.outputs))
    partition = Partition(data, target.name if target else "", model, inputs, outputs, plan)
    left = [each for node in operators(plan.graph if plan else graph) if (each := _on_cpu(node, model, target))]
    wiring = Wiring([(partition, graph.inputs, graph.outputs)])
    flat = Tree(dict.fromkeys(range(len(inputs)), Tree()))
    method = wiring.method("forward", [*zip(graph.inputs, inputs)], [*zip(graph.outputs, outputs)], left, flat)
    return Program({method.name: method}, target, lambda: File(data, None), is_tflite=True)


def _on_cpu(node: Node, model: tflite.Model, target: Target | None) -> CpuOperator | None:
    origin = node.origin
    left = partial(CpuOperator, node.name, origin.module or origin.operator * (not origin.source), origin.source)
    if model.is_compiled:
        is_npu = node.op is tflite.NPU or node.name in (
            f"custom {name!r}" for name in (NEUTRON_OPERATOR, tflite.NPU.value)
        )
        return None if is_npu else left("the vendor's compiler left it there")
    if node.op is Op.CALL:
        if problem := node["operator"].refusal:
            return left(f"it {problem}, and passes through as it is", Code.PASSED_THROUGH.value)
        return left("the interpreter keeps its state", Code.STATEFUL.value)
    if not (refusal := target and target.refusal(node)):
        return None
    if not has_unquantized_values(node):
        return left(refusal.message, refusal.remedy)
    is_port = node.op in (Op.QUANTIZE, Op.DEQUANTIZE)
    return left(refusal.message, (Code.FLOAT_PORT if is_port else Code.FLOAT_FILE).value)
