"""Finds residual streams: sums of layers' results that only norms and other layers read."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from ...frontend.rows import NORMS, RESHAPES, SHUFFLES, commutes, has_rows
from ...fx.constants import Constants
from ...fx.nodes import arguments, aten, example, family, first_input
from ...fx.runner import call
from ...partitioner.options import KeepOnCpu

# With fewer channels, none can hide the rest by much.
_NARROWEST = 16


@dataclass
class Stream:
    width: int
    inside: list[Node] = field(default_factory=list)  # the operators that work in any basis, norms among them
    writers: list[Node] = field(default_factory=list)  # the tensors that those read from outside

    @property
    def norms(self) -> list[Node]:
        return [node for node in self.inside if family(node) in NORMS]

    def readers(self, tensor: Node) -> list[Node]:
        return [user for user in tensor.users if user not in self.inside]


def residual_norms(constants: Constants, keep: KeepOnCpu) -> list[Node]:
    """The norms over one axis that read a sum."""

    def reads_a_sum(node: Node) -> bool:
        source = first_input(node)
        return reads_a_sum(source) if family(source) in RESHAPES | SHUFFLES else family(source) is aten.add

    norms = (node for node in constants.module.graph.nodes if family(node) in NORMS and node not in constants)
    return [
        norm
        for norm in norms
        if has_rows(norm, 1)
        and len(arguments(norm)["normalized_shape"]) == 1
        and example(norm).shape[-1] >= _NARROWEST
        and reads_a_sum(norm)
        and not keep.reason(norm)
    ]


def find_streams(constants: Constants, keep: KeepOnCpu) -> Iterator[Stream]:
    """Each is looked for only once the one before has been dealt with."""
    taken = set[Node]()
    for norm in residual_norms(constants, keep):
        if norm not in taken and (stream := _around(norm, constants, taken)).inside:
            taken.update(stream.inside)
            yield stream


def _around(norm: Node, constants: Constants, taken: set[Node]) -> Stream:
    width = example(norm).shape[-1]
    inside, writers, seen, pending = set[Node](), set[Node](), {norm}, [norm]

    def turned(rows: torch.Tensor) -> torch.Tensor:
        """Any reflection that keeps a row's mean stands for all such rotations."""
        normal = torch.linspace(0, 1, width) ** 3
        normal = torch.nn.functional.normalize(normal - normal.mean(), dim=0)
        return rows - 2 * (rows @ normal)[..., None] * normal

    while pending:
        node = pending.pop()
        if node not in constants and node not in taken and commutes(node, width, turned, turned):
            inside.add(node)
            sources = {source for source in node.all_input_nodes if has_rows(source, width)}
            writers |= sources
            siblings = {user for source in sources if source not in constants for user in source.users}
            pending += (found := {*sources, *siblings, *node.users} - seen)
            seen |= found
    nodes = constants.module.graph.nodes
    return Stream(width, [n for n in nodes if n in inside], [n for n in nodes if n in writers and n not in inside])


def convolution_behind(tensor: Node) -> Node | None:
    """The convolution whose channels, and nothing else, are moved to this tensor's last axis."""
    moves, node = list[Node](), tensor
    while family(node) in RESHAPES | SHUFFLES and len(first_input(node).users) == 1:
        moves.insert(0, node)
        node = first_input(node)
    if family(node) not in (aten.conv1d, aten.conv2d, aten.conv3d) or arguments(node)["groups"] > 1:
        return None
    shape, spatial = example(node).shape, example(node.all_input_nodes[1]).dim() - 2
    channels = torch.arange(float(shape[-1 - spatial]))
    moved = channels.reshape(-1, *[1] * spatial).expand(shape).contiguous()
    for move in moves:
        moved = call(move, lambda _: moved)  # noqa: B023
    return node if moved.shape[-1] == len(channels) and bool((moved == channels).all()) else None
