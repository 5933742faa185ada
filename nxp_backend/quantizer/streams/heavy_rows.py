"""Keeps a few huge tokens from setting the scale of a residual stream.

Many transformers have a few hidden units that fire a hundred times as hard as the rest, for a few tokens, which then
stay huge to the end. What those units give beyond the others' range is computed apart. Each token is divided by about
as much as that adds to it, and so is all that later layers add to it. No norm sees the difference. The factor is 1
for all other tokens, and its own rounding does no harm, because the same factor is used everywhere.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...frontend.driver import set_parameters
from ...frontend.rewrites import is_own_linear, parameters_of
from ...frontend.rows import NORMS, RESHAPES, SHUFFLES, commutes
from ...fx.constants import Constants, remove_dead_nodes
from ...fx.nodes import arguments, aten, example, family, first_input
from ...fx.runner import Runner
from ...fx.tracing import inserted
from ...partitioner.options import KeepOnCpu
from ...progress import track
from ..subsets import Subset
from .finding import residual_norms

# Further than this from zero, each is a ReLU to within a thousandth.
_BENDS = {aten.relu: 0.0, aten.gelu: 4.0, aten.silu: 9.5}
# How many times the usual token's size a layer must add to one token. In DeiT-tiny none adds twice. In ViT-tiny,
# Whisper-tiny and MiniLM, those with huge units add from 5 to 50 times.
_HEAVY = 4
_SHARE_APART = 1 / 32  # of the hidden units; Whisper-tiny's last layer has 36 huge ones in 1,536
_MOST = 48.0  # by which a token is divided at once; the factor then still has five steps
_SAMPLES = 16


@dataclass(eq=False)
class _Block:
    """`total = stream + second(activation(first(x)))`."""

    first: Node
    activation: Node
    second: Node
    total: Node
    peaks: torch.Tensor = field(default_factory=lambda: torch.tensor(-torch.inf))  # of each hidden unit
    most_added: float = 0
    sizes: list[torch.Tensor] = field(default_factory=list)  # of the sum's rows

    @property
    def usual(self) -> float:
        return float(torch.cat(self.sizes).median())


def shrink_rows(module: GraphModule, data: Subset, keep: KeepOnCpu) -> GraphModule:
    constants = Constants(module)
    norms = residual_norms(constants, keep)
    blocks = [block for node in module.graph.nodes if norms and (block := _block_of(node, constants, keep))]
    if not blocks:
        return module
    _measure(module, blocks, data.spread(_SAMPLES))
    eps = max(arguments(norm)["eps"] or 0 for norm in norms)  # it is not scaled, so it must not matter
    heavy = {b.total: b for b in blocks if _HEAVY * b.usual < b.most_added < torch.inf and 500 * eps < b.usual**2}
    shrinker = _Shrinker(constants)
    for node in list(module.graph.nodes) if heavy else ():
        shrinker.visit(node, heavy.get(node))
    remove_dead_nodes(module)
    return module


def _block_of(second: Node, constants: Constants, keep: KeepOnCpu) -> _Block | None:
    def is_layer(node: Node) -> bool:
        return is_own_linear(node, constants, keep) and len(node.users) == 1

    if not is_layer(second) or family(activation := first_input(second)) not in _BENDS:
        return None
    first, (total,) = first_input(activation), second.users
    fits = is_layer(first) and len(activation.users) == 1 and _is_plain_sum(total) and _ends_in_norms(total)
    return _Block(first, activation, second, total) if fits and example(first).shape[-1] * _SHARE_APART >= 1 else None


def _is_plain_sum(node: Node) -> bool:
    shapes = [example(source).shape for source in node.all_input_nodes]
    return node.target is aten.add.Tensor and not node.kwargs and shapes == [example(node).shape] * 2


def _is_norm(node: Node) -> bool:
    return family(node) in NORMS and len(arguments(node)["normalized_shape"]) == 1


def _moves_rows(node: Node) -> bool:
    if family(node) not in RESHAPES | SHUFFLES or not (width := example(first_input(node)).shape[-1]):
        return False
    return example(node).shape[-1:] == (width,) and commutes(node, width, _running_sums, _running_sums)


def _running_sums(rows: torch.Tensor) -> torch.Tensor:
    return rows.cumsum(-1)


def _ends_in_norms(node: Node) -> bool:
    """Whether a norm reads it. Without one, nothing is gained."""
    return any(_is_norm(user) or (_moves_rows(user) and _ends_in_norms(user)) for user in node.users)


def _sizes(rows: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(rows, dim=-1).flatten() / rows.shape[-1] ** 0.5


def _measure(module: GraphModule, blocks: list[_Block], samples: Subset) -> None:
    watched = {node: block for block in blocks for node in (block.first, block.second, block.total)}

    def note(node: Node, value: Any) -> Any:
        if block := watched.get(node):
            if node is block.first:
                block.peaks = block.peaks.maximum(value.reshape(-1, value.shape[-1]).amax(0))
            elif node is block.second:
                block.most_added = max(block.most_added, float(_sizes(value).max()))
            else:
                block.sizes.append(_sizes(value))
        return value

    runner = Runner(module)
    for sample in track(samples, "Looking for huge tokens"):
        runner(sample, note)


class _Shrinker:
    """Goes through the graph in order. `factors` has what each row of a tensor has been multiplied by."""

    def __init__(self, constants: Constants) -> None:
        self.constants, self.factors = constants, dict[Node, Node]()

    def visit(self, node: Node, block: _Block | None) -> None:
        shrunk = [source for source in node.all_input_nodes if source in self.factors]
        factor = self.factors[shrunk[0]] if shrunk else None
        with node.graph.inserting_before(node):
            if factor and _is_plain_sum(node) and all(self.factors[source] is factor for source in shrunk):
                for source in [source for source in node.all_input_nodes if source not in shrunk]:
                    node.replace_input_with(source, inserted(node, aten.mul.Tensor, source, factor))
                self.factors[node] = factor
            elif factor and _moves_rows(node):
                shape = [*example(node).shape[:-1], 1]
                moved = (
                    (aten.reshape.default, factor, shape)
                    if family(node) in RESHAPES
                    else (node.target, factor, *node.args[1:])
                )
                self.factors[node] = inserted(node, *moved)
            elif not _is_norm(node):
                for source in shrunk:
                    undoing = inserted(source, aten.reciprocal.default, self.factors[source])
                    node.replace_input_with(source, inserted(source, aten.mul.Tensor, source, undoing))
        if block:
            self._take_apart(block)

    def _take_apart(self, block: _Block) -> None:
        first, second, total = block.first, block.second, block.total
        (weight, bias), (outgoing, shift) = (parameters_of(layer, self.constants) for layer in (first, second))
        order = block.peaks.argsort(descending=True, stable=True)
        huge, rest = (part.sort().values for part in order.tensor_split([int(len(order) * _SHARE_APART)]))
        bend = _BENDS[family(block.activation)]
        ceiling = max(float(block.peaks[rest].max()), bend)

        with first.graph.inserting_before(first):
            x = first_input(first)
            parts = [
                inserted(first, aten.clamp.default, self._layer(first, x, weight[units], bias[units]), -bend, top)
                for units, top in ((rest, None), (huge, ceiling))
            ]
            hidden = inserted(first, aten.cat.default, parts, -1)
            excess = inserted(first, aten.relu.default, self._layer(first, x, weight[huge], bias[huge] - ceiling))
        first.replace_all_uses_with(hidden)
        set_parameters(second, self.constants, outgoing[:, torch.cat([rest, huge])], shift)

        users, before = list(total.users), self.factors.get(total)
        with total.graph.inserting_before(total.next):
            excess = inserted(total, aten.mul.Tensor, excess, before) if before else excess
            growth = self._layer(total, excess, _sizes(outgoing[:, huge].T)[None] / block.usual, torch.ones(1))
            factor = inserted(total, aten.reciprocal.default, inserted(total, aten.clamp.default, growth, 0, _MOST))
            shrunk, excess = (inserted(total, aten.mul.Tensor, each, factor) for each in (total, excess))
            added = self._layer(second, excess, outgoing[:, huge], torch.zeros_like(shift))
            result = inserted(total, aten.add.Tensor, shrunk, added)
            self.factors[result] = inserted(total, aten.mul.Tensor, before, factor) if before else factor
        for user in users:
            user.replace_input_with(total, result)

    def _layer(self, parent: Node, x: Node, weight: torch.Tensor, bias: torch.Tensor) -> Node:
        return inserted(parent, aten.linear.default, x, self.constants.add(weight), self.constants.add(bias))
