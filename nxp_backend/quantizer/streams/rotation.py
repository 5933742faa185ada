"""Turns each residual stream to a basis in which no channel stands out, and takes the norms' means out of it.

A norm gives the same results in any basis that keeps a row's length and mean. So the layers that write the stream can
rotate it, and those that read it can rotate it back, at no cost on the chip. The idea is SliceGPT's and QuaRot's
(Ashkboos et al., 2024).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...frontend.driver import apply, set_parameters
from ...frontend.rewrites import (
    affine_of,
    fold_norm_into_layers_after,
    has_own_weights,
    is_own_linear,
    linear_readers,
    parameters_of,
    take_affine,
    without_affine,
)
from ...frontend.rows import NORMS, commutes, each_row
from ...fx.constants import Constants, copied
from ...fx.nodes import arguments, aten, example, family, first_input, retarget
from ...fx.runner import Runner
from ...fx.tracing import inserted
from ...partitioner.options import KeepOnCpu
from ...progress import track
from ..layers import multiply_adds
from ..subsets import Subset
from .finding import Stream, convolution_behind, find_streams, residual_norms
from .spellings import SPELLINGS

# Where no layer can take the rotation, one is added. BERT, whose norms scale the stream itself, needs a sixth more.
_MOST_ADDED = 0.25
# Spread out, channels with this share of the power would still cost the others 7 dB. A scale for each costs nothing.
_OUTLIER, _MOST_IN_OUTLIERS = 16, 0.8
_SAMPLES = 8


def rotate_streams(given: GraphModule, data: Subset, keep: KeepOnCpu, equalizes: bool = False) -> GraphModule:
    """A rotated copy, or the module itself if it has no stream or that would cost too much.

    If the quantizer later `equalizes`, it is left the streams that consist of little but a few channels.
    """
    if not any(family(node) in NORMS | {aten.rsqrt, aten.sqrt} for node in given.graph.nodes):
        return given
    module = copied(given)[0]
    editor = _Editor(Constants(module), keep)
    apply(SPELLINGS, editor.constants, keep)
    for norm in residual_norms(editor.constants, keep):
        editor.split_off_affine(norm)
    bounded = [(stream, *editor.bound(stream)) for stream in find_streams(editor.constants, keep)]
    layers = {layer for _, writers, readers in bounded for layer in (*writers, *readers)}
    if not bounded or _work(editor.added) > _MOST_ADDED * _work(layers - editor.added):
        return given
    moments = _moments(module, [norm for stream, *_ in bounded for norm in stream.norms], data.spread(_SAMPLES))
    totals = [torch.stack([moments[n] for n in s.norms if len(moments[n]) == s.width]).sum(0) for s, *_ in bounded]
    chosen = [(*each, total) for each, total in zip(bounded, totals) if not (equalizes and _is_lopsided(total))]
    for stream, writers, readers, total in chosen:
        basis = _even_basis(total)
        can_centre = _ignores_means(stream)
        editor.rotate(writers, readers, basis, _centred(basis) if can_centre else basis)
        for norm in stream.norms if can_centre else ():
            given_eps = arguments(norm)["eps"]
            retarget(norm, aten.rms_norm.default, first_input(norm), [stream.width], None, given_eps)
    apply([fold_norm_into_layers_after], editor.constants, keep)  # into one that was added, if a norm starts a stream
    return module if chosen else given


def _work(layers: set[Node]) -> int:
    return sum(multiply_adds(layer) for layer in layers if family(layer) is aten.linear)


def _centred(rows: torch.Tensor) -> torch.Tensor:
    return rows - rows.mean(-1, keepdim=True)


def _ignores_means(stream: Stream) -> bool:
    """Whether all that leaves the stream has been through a layer norm, which takes each row's mean away."""
    centred = set[Node]()
    for node in stream.inside:
        is_norm = family(node) is aten.layer_norm
        if not commutes(node, stream.width, _centred, (lambda rows: rows) if is_norm else _centred):
            return False
        if is_norm or centred.issuperset(node.all_input_nodes):
            centred.add(node)
        elif stream.readers(node):
            return False
    return True


def _moments(module: GraphModule, norms: Sequence[Node], samples: Subset) -> dict[Node, torch.Tensor]:
    """Of each norm's result, so that every row counts alike."""
    moments = dict.fromkeys(norms, torch.zeros(()))

    def note(node: Node, value: Any) -> Any:
        if node in moments:
            rows = value.reshape(-1, value.shape[-1]).nan_to_num(0, 0, 0)
            moments[node] = moments[node] + rows.T @ rows / len(rows)
        return value

    runner = Runner(module)
    for sample in track(samples, "Measuring the residual stream"):
        runner(sample, note)
    return moments


def _is_lopsided(moments: torch.Tensor) -> bool:
    powers = moments.diagonal()
    return bool(powers[powers > _OUTLIER * powers.median()].sum() > _MOST_IN_OUTLIERS * powers.sum())


def _even_basis(moments: torch.Tensor) -> torch.Tensor:
    """Spreads each principal direction over all the channels, and leaves the direction of the mean where it is."""
    total, width = _centred(_centred(moments.double()).T), len(moments)
    directions = torch.linalg.eigh(total - (1 + total.trace()) / width).eigenvectors  # so the mean's comes first
    angles = torch.outer(*[torch.arange(width).double()] * 2) * (2 * math.pi / width)
    hartley = (angles.cos() + angles.sin()) / width**0.5
    # What settles their signs ends up in the first channel alone. Were it one channel, that would be a huge weight.
    leaning = torch.rand(width, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) @ directions
    return (directions * leaning.sign().where(leaning != 0, 1)) @ hartley


class _Editor:
    def __init__(self, constants: Constants, keep: KeepOnCpu) -> None:
        self.constants, self.keep, self.added = constants, keep, set[Node]()

    def split_off_affine(self, norm: Node) -> None:
        """The layers that read the norm take its gain and shift. Its other readers get a layer for those."""
        if affine := affine_of(norm, self.constants):
            found = {user: linear_readers(user, self.constants, self.keep) for user in norm.users}
            for layer in dict.fromkeys(layer for layers in found.values() for layer in layers):
                take_affine(layer, self.constants, *affine)
            self._add_layer(norm, [user for user, layers in found.items() if not layers], *affine)
            norm.args, norm.kwargs = without_affine(norm), {}

    def bound(self, stream: Stream) -> tuple[list[Node], list[Node]]:
        """The nodes that can take the rotation on the way in, and on the way out. It adds those that are missing."""
        writers, readers = list[Node](), list[Node]()
        for tensor in stream.writers:
            users = [user for user in tensor.users if user in stream.inside]
            if tensor in self.constants:
                writers += [self.constants.own_copy(tensor, user) for user in users]
            elif len(users) == len(tensor.users) and (layer := self._maker(tensor)):
                writers.append(layer)
            else:
                writers += self._add_layer(tensor, users)
        for tensor in stream.inside:
            layers = [user for user in stream.readers(tensor) if is_own_linear(user, self.constants, self.keep)]
            readers += layers + self._add_layer(tensor, [user for user in stream.readers(tensor) if user not in layers])
        return writers, readers

    def rotate(self, writers: list[Node], readers: list[Node], basis: torch.Tensor, writing: torch.Tensor) -> None:
        def times(matrix: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
            return lambda x: each_row(lambda rows: rows @ matrix, x.double(), len(matrix)).float()

        constants, write = self.constants, times(writing)
        for node in writers:
            if node in constants:
                with node.graph.inserting_before(node):
                    node.replace_all_uses_with(constants.add(write(constants[node])))
            else:
                weight, bias = parameters_of(node, constants)
                set_parameters(node, constants, write(weight.movedim(0, -1)).movedim(-1, 0), write(bias))
        for layer in readers:
            weight, bias = parameters_of(layer, constants)
            set_parameters(layer, constants, times(basis)(weight), bias)

    def _maker(self, tensor: Node) -> Node | None:
        """The layer, or the table of embeddings, whose values the tensor has."""
        if family(tensor) is aten.embedding:
            return table if (table := first_input(tensor)) in self.constants and len(table.users) == 1 else None
        layer = tensor if family(tensor) is aten.linear else convolution_behind(tensor)
        return layer if has_own_weights(layer, self.constants, self.keep) else None

    def _add_layer(self, tensor: Node, users: list[Node], gain: Any = 1, shift: Any = 0) -> list[Node]:
        if not users:
            return []
        width = example(tensor).shape[-1]
        with tensor.graph.inserting_before(min(users)):
            parameters = map(self.constants.add, (torch.eye(width) * gain, torch.zeros(width) + shift))
            layer = inserted(
                tensor if tensor.op == "call_function" else users[0], aten.linear.default, tensor, *parameters
            )
        for user in users:
            user.replace_input_with(tensor, layer)
        self.added.add(layer)
        return [layer]
