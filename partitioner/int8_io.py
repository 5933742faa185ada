"""Moves the quantization of a program's inputs and outputs out of it, to the caller."""

from collections.abc import Callable, Iterable, Sequence

from torch.fx import GraphModule, Node

from ..errors import OptionError, spelled
from ..fx.constants import remove_dead_nodes
from ..fx.nodes import example, first_input, float_reason, is_float, origin, outputs, placeholders
from ..fx.qdq import is_dequantize, is_quantize, quantization_of
from ..ir import Origin, Quantization
from ..program import CpuOperator
from ..refusals import Code
from .outline import output_names

Encodings = list[Quantization | None]


def no_encodings(module: GraphModule) -> tuple[Encodings, Encodings]:
    return [None] * len(placeholders(module.graph)), [None] * len(outputs(module.graph))


def strip_boundary_quantization(module: GraphModule, on_cpu: Sequence[CpuOperator]) -> tuple[Encodings, Encodings]:
    """Returns the quantization of each input and output, or None for one that holds no real numbers."""
    inputs = [
        _strip_input(node, on_cpu) if is_float(node) and node.users else None for node in placeholders(module.graph)
    ]
    results: Encodings = []
    for node, name in zip(outputs(module.graph), output_names(module)):
        if isinstance(node, Node) and is_float(node):
            if not is_dequantize(node):
                problem = f"every output to come from the NPU, and {name} is made on the CPU"
                raise _refusal(problem, [node], lambda each: each.all_input_nodes, on_cpu)
            results.append(quantization_of(node))
        else:
            results.append(None)
    for node in module.graph.output_node().all_input_nodes:
        if is_dequantize(node):
            module.graph.output_node().replace_input_with(node, first_input(node))
    remove_dead_nodes(module)
    module.recompile()
    return inputs, results


def _strip_input(node: Node, on_cpu: Sequence[CpuOperator]) -> Quantization:
    readers = list(node.users)
    if not all(map(is_quantize, readers)) or len(set(map(quantization_of, readers))) > 1:
        problem = f"every input to go straight to the NPU, at one scale, and the CPU reads {node.name}"
        raise _refusal(problem, readers, lambda each: each.users, on_cpu)
    node.meta = node.meta | {"val": example(readers[0])}
    for reader in readers:
        reader.replace_all_uses_with(node)
    return quantization_of(readers[0])


def _refusal(
    problem: str, nodes: list[Node], further: Callable[[Node], Iterable[Node]], on_cpu: Sequence[CpuOperator]
) -> OptionError:
    """Names the nearest CPU operator that is not there just because its neighbours are."""
    listed = {Origin(each.operator, each.module, each.source): each for each in on_cpu}
    found: dict[bool, CpuOperator] = {}
    for node in nodes:
        if not is_quantize(node) and not is_dequantize(node):
            nodes += [each for each in further(node) if each not in nodes]
            if node.op == "call_function" and origin(node) in listed:
                found.setdefault(getattr(float_reason(node), "code", None) is Code.IDLE, listed[origin(node)])
    cause = f"\n  {culprit}\n  {culprit.remedy}\nOr use" if (culprit := found.get(False) or found.get(True)) else " Use"
    return OptionError(f"{spelled('io', 'int8')} needs {problem}.{cause} {spelled('io', 'float')}.")
