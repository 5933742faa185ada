"""Takes an outlined module through ExecuTorch's own stages."""

import operator
import warnings
from collections import OrderedDict
from typing import Any

from executorch.exir import EdgeCompileConfig, EdgeProgramManager, ExecutorchProgramManager, to_edge_transform_and_lower
from executorch.exir.passes.constant_prop_pass import constant_prop_pass
from executorch.exir.program._program import _generate_edge_program
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from ..errors import ModelError, first_line
from ..fx.functional import export
from ..fx.nodes import operator_of, origin
from ..fx.qdq import DEQUANTIZE, QUANTIZE
from ..targets import Target
from .delegate_op import PARTITION
from .hooks import OutlinePartitioner

_NOTHING_TO_DECOMPOSE = (None, PARTITION, QUANTIZE, DEQUANTIZE, operator.getitem)


def to_executorch(
    outline: GraphModule, target: Target, constants: dict[str, Any] | None = None
) -> ExecutorchProgramManager:
    on_cpu = [node for node in outline.graph.nodes if operator_of(node) not in _NOTHING_TO_DECOMPOSE]
    try:
        with warnings.catch_warnings(action="ignore"):
            return _to_edge(outline, target, constants, decompose=bool(on_cpu)).to_executorch()
    except Exception as error:
        if not on_cpu:
            raise
        raise ModelError(
            f"ExecuTorch cannot lower one of the operators that stay on the CPU: {first_line(error)}\n"
            "Rewrite it, or move it out of the model. They are:"
            + "".join(dict.fromkeys(f"\n  {origin(node)}" for node in on_cpu))
        ) from error


def planned_bytes(outline: GraphModule, target: Target) -> int:
    return sum(to_executorch(outline, target).executorch_program.execution_plan[0].non_const_buffer_sizes)


def _to_edge(
    outline: GraphModule, target: Target, constants: dict[str, Any] | None, decompose: bool
) -> EdgeProgramManager:
    config, partitioner = EdgeCompileConfig(_check_ir_validity=False), OutlinePartitioner(target)
    program = export(outline)
    nesting: Any = program.module_call_graph[0].signature
    nesting.in_spec, nesting.out_spec = _plain(nesting.in_spec), _plain(nesting.out_spec)
    if not decompose:
        # Decomposing starts with a survey of all of PyTorch's operators, which takes longer than the rest together.
        return EdgeProgramManager(_generate_edge_program(config, program), constants, config).to_backend(partitioner)
    edge = to_edge_transform_and_lower(
        program, partitioner=[partitioner], constant_methods=constants, compile_config=config
    )
    constant_prop_pass(edge.exported_program())  # or a CPU linear layer transposes its weights into RAM
    return edge


def _plain(structure: pytree.TreeSpec) -> pytree.TreeSpec:
    """A `.pte` can describe only built-in containers, so named tuples and dataclasses become tuples."""

    def example(spec: pytree.TreeSpec) -> Any:
        if spec.is_leaf():
            return 0
        children = map(example, spec.children())
        return dict(zip(spec.context, children)) if spec.type in (dict, OrderedDict) else tuple(children)

    return pytree.tree_structure(example(structure))
