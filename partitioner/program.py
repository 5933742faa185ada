"""Takes an outlined module through ExecuTorch's own stages."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..errors import ModelError, first_line
from ..fx.exclusive import exclusive
from ..fx.functional import export
from ..fx.nodes import dtype_of, operator_of, origin
from ..fx.qdq import DEQUANTIZE, QUANTIZE
from ..internals import edge_config, quietly, undecomposed_edge_program
from ..program.payload import MemoryGoal
from ..targets import Target
from .cpu_kernels import doubtful_operators, lacks_kernel
from .delegate_op import PARTITION
from .outline import plain_nesting

with quietly():
    from executorch.exir import EdgeProgramManager, ExecutorchProgramManager, to_edge_transform_and_lower
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

    from .backend import OutlinePartitioner

_NOTHING_TO_DECOMPOSE = (None, PARTITION, QUANTIZE, DEQUANTIZE, operator.getitem)


@exclusive()
def to_executorch(
    outline: GraphModule, target: Target, constants: dict[str, Any] | None = None, goal: MemoryGoal | None = None
) -> ExecutorchProgramManager:
    on_cpu = [node for node in outline.graph.nodes if operator_of(node) not in _NOTHING_TO_DECOMPOSE]
    try:
        with quietly(), torch.no_grad():  # or state that a parameter flows into could not be written
            return _to_edge(
                outline, OutlinePartitioner(target, goal or MemoryGoal()), constants, decompose=bool(on_cpu)
            ).to_executorch()
    except Exception as error:
        if not on_cpu:
            raise
        suspects = [node for node in doubtful_operators(outline) if dtype_of(node)] or on_cpu
        raise _refusal(f"cannot lower an operator that stays on the CPU ({first_line(error)})", suspects) from error


def require_kernels(outline: GraphModule, target: Target) -> None:
    """An operator outside ATen is the user's own, and so is its kernel."""
    program = to_executorch(outline, target).exported_program()
    for graph in (each.graph for each in program.graph_module.modules() if isinstance(each, GraphModule)):
        for node in graph.nodes:
            if getattr(op := operator_of(node), "namespace", None) == "aten" and lacks_kernel(op):
                raise _refusal(f"has no kernel for {op.name()}, so the program could never load", [node])


def _refusal(problem: str, nodes: list[Node]) -> ModelError:
    places = "".join(dict.fromkeys(f"\n  {origin(node)}" for node in nodes))
    return ModelError(f"ExecuTorch {problem}. Rewrite this with other operators, or move it out of the model:{places}")


def planned_bytes(program: ExecutorchProgramManager) -> int:
    return sum(program.executorch_program.execution_plan[0].non_const_buffer_sizes)


def _to_edge(
    outline: GraphModule, partitioner: OutlinePartitioner, constants: dict[str, Any] | None, decompose: bool
) -> EdgeProgramManager:
    config = edge_config()
    program = export(outline)
    nesting: Any = program.module_call_graph[0].signature
    nesting.in_spec, nesting.out_spec = plain_nesting(nesting.in_spec), plain_nesting(nesting.out_spec)
    if not decompose:
        return EdgeProgramManager(undecomposed_edge_program(program), constants, config).to_backend(partitioner)
    edge = to_edge_transform_and_lower(
        program, partitioner=[partitioner], constant_methods=constants, compile_config=config
    )
    constant_prop_pass(edge.exported_program())  # or a CPU linear layer transposes its weights into RAM
    return edge
