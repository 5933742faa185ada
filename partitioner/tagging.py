"""Partitions an edge graph without changing it, as `to_backend` demands."""

from collections.abc import Iterator, Sequence

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ..errors import ModelError, UnsupportedError
from ..fx.constants import Constants
from ..fx.functional import require_static_shapes
from ..fx.nodes import dtype_of, example, operator_name, outputs, placeholders
from ..fx.qdq import is_dequantize
from ..inputs import is_channels_last
from ..targets import Target
from .cleanup import clean_up
from .conversion import Conversion, Port, boundary, convert
from .options import KeepOnCpu
from .selection import Selection, select
from .units import Unit, find_units, operators

_WRONG_ON_CHANNELS_LAST = ("aten.cat", "aten.constant_pad_nd")


def select_in_place(program: ExportedProgram, target: Target, keep: KeepOnCpu) -> tuple[Selection, list[set[Node]]]:
    """The selection, and the nodes to tag for each of its partitions."""
    require_static_shapes(program.graph_module)
    constants = Constants(program.graph_module, program)

    def veto(units: Sequence[Unit]) -> Iterator[tuple[Unit, str]]:
        tagged, (inputs, results) = _to_tag(units, constants), boundary(units)
        crossing = {*inputs, *results}
        for unit in units:
            if any(not tagged.issuperset(node.users) for node in _helpers(unit, constants)):
                yield unit, "it shares a dequantize node with the CPU, which only to_edge_transform_and_lower can undo"
            if any(node in crossing and dtype_of(node) == torch.int64 for node in (*unit.inputs, *unit.exits)):
                yield unit, "its int64 indices need a cast, which only to_edge_transform_and_lower can add"

    selection = select(program.graph, constants, target, keep, lambda units: _ports(*boundary(units)), veto)
    for node in operators(program.graph, constants):
        if selection.stages[node] % 2 == 0 and operator_name(node) in _WRONG_ON_CHANNELS_LAST:
            _require_contiguous(node)
    return selection, [_to_tag(conversion.units, constants) for conversion in selection.conversions.values()]


def convert_tagged(program: ExportedProgram, target: Target) -> Conversion:
    """Converts the program that ExecuTorch cut out for one tag."""
    module = program.graph_module
    clean_up(module)
    constants = Constants(module, program)
    inputs = [node for node in placeholders(module.graph) if node not in constants]

    def refuse(unit: Unit, reason: str) -> None:
        raise UnsupportedError(f"NxpBackend was given nodes that it cannot run: {reason}")

    units = find_units(module.graph, constants)
    conversion = convert(units, *_ports(inputs, outputs(module.graph)), constants, target, refuse)
    assert conversion is not None
    return conversion


def _ports(inputs: Sequence[Node], results: Sequence[Node]) -> tuple[list[Port], list[Port]]:
    def port(node: Node, name: str) -> Port:
        like = example(node)
        return Port(node, tuple(range(like.dim()) if like.is_contiguous() else like.dim_order()), name)

    entering = [port(node, f"input_{index}") for index, node in enumerate(inputs)]
    return entering, [port(node, f"output_{index}") for index, node in enumerate(results)]


def _helpers(unit: Unit, constants: Constants) -> set[Node]:
    """The dequantize nodes and computed constants that must go into the partition with a unit."""
    found = {entry for entry in unit.entries if is_dequantize(entry)}
    pending = [source for node in unit.body for source in node.all_input_nodes if source in constants]
    while pending:
        node = pending.pop()
        if node.op == "call_function" and node not in found:
            found.add(node)
            pending += [source for source in node.all_input_nodes if source in constants]
    return found


def _to_tag(units: Sequence[Unit], constants: Constants) -> set[Node]:
    return {node for unit in units for node in (*unit.nodes, *_helpers(unit, constants))}


def _require_contiguous(node: Node) -> None:
    if any(is_channels_last(example(n)) for n in (node, *node.all_input_nodes)):
        raise ModelError(
            f"{operator_name(node)} would run on the CPU with channels-last tensors, where ExecuTorch's kernel gives "
            "wrong values, and `to_backend` lets a partitioner change nothing. Lower with "
            "`to_edge_transform_and_lower`, or export with contiguous inputs."
        )
