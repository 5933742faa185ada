"""Equalization scales that are equal within blocks of channels, for an NPU that applies tables.

With a scale for each channel, SiLU is another function in each channel, and takes two more passes over its tensor.
With one for each block, the layer before computes a block at a time and applies that block's table.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Node

from ...fx.nodes import aten, example, first_input
from ...targets.ethos_u import BRICK
from ..layers import Layer
from .channels import PINNED, Channels
from .noise import NoiseModel

# Costs, as bytes of activations. By Vela's estimates, a gated value takes a cycle more than one from a table, and a
# block some 2,000. At this rate, 1% of EfficientNet-B0's time is worth 5% of its noise.
_BYTES_PER_GATED_VALUE = 10
_BYTES_PER_BLOCK = 20_000


def ties_for_tables(
    model: NoiseModel, layers: Iterable[Layer], gains: torch.Tensor, noise_per_byte: float
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """For the gates whose passes are not worth the noise that they save."""
    channels = model.channels
    # A hardswish's passes need no table, and together take no longer than one.
    sources = [first_input(gate) for gate in channels.gates if gate.target is aten.sigmoid.default]
    if not (sources := [x for x in sources if _is_free(channels, x)]):
        return
    lanes, leaders, noise = _lanes(channels, layers), torch.arange(channels.count), model.channel_noise(gains)
    for numbers in _reordered_together(channels, lanes, sources):
        for members in _blocks(gains[numbers], noise[numbers], noise_per_byte * _BYTES_PER_BLOCK * len(numbers)):
            block = numbers[:, members]
            leaders[block] = block.gather(1, gains[block].argmin(1, keepdim=True))
    neighbours = defaultdict(list)  # blocks are quick only if they go on as blocks, so these stand or fall together
    for x in sources:
        neighbours[tuple(lanes.of(x).tolist())].append(x)
    for tensors in neighbours.values():
        numbers = torch.cat([channels.of(x) for x in tensors])
        tied = gains.index_put((numbers,), gains[leaders[numbers]])
        added = (model.activation_noise(tied) - model.activation_noise(gains)).sum()
        if added < noise_per_byte * _BYTES_PER_GATED_VALUE * sum(example(x).numel() for x in tensors):
            gains = tied
            yield numbers, leaders[numbers]


def _is_free(channels: Channels, x: Node) -> bool:
    return bool((channels.of(x) != PINNED).all())


def _lanes(channels: Channels, layers: Iterable[Layer]) -> Channels:
    """With one number on both sides of a depthwise layer, which cannot change the channels' order."""
    depthwise = (layer for layer in layers if layer.groups == len(channels.of(layer.node)) > 1)
    free = (layer for layer in depthwise if _is_free(channels, layer.source) and _is_free(channels, layer.node))
    return channels.tied((channels.of(layer.source), channels.of(layer.node)) for layer in free)


def _reordered_together(channels: Channels, lanes: Channels, sources: Iterable[Node]) -> list[torch.Tensor]:
    """Numbers as [gate, lane], for each set of lanes that the same tensors hold. Within it, any order will do."""
    holders, generator = torch.zeros(channels.count, dtype=torch.int64), torch.Generator().manual_seed(0)
    for node in lanes.numbers:
        holders[lanes.of(node)] += torch.randint(1 << 40, (), generator=generator)  # a hash of the set
    rows = defaultdict(list)
    for x in sources:
        own, order = lanes.of(x).sort(stable=True)
        for key in holders[own].unique():
            row = channels.of(x)[order][holders[own] == key]
            rows[int(key), len(row)].append(row)
    return [torch.stack(each).unique(dim=0) for each in rows.values()]


def _blocks(gains: torch.Tensor, noise: torch.Tensor, price: float) -> Iterator[torch.Tensor]:
    """The channels of each block. A block is cut in two if that saves more noise than `price`.

    `gains` and the `noise` with them have a row for each gate. A block takes its smallest scale, which clips nothing.
    """
    waiting, at_one = [torch.arange(gains.shape[1])], noise * gains**2
    while waiting:
        members = waiting.pop()
        keys = torch.cat([gains[:, members], gains[:, members].prod(0, keepdim=True)])
        orders = members[torch.cat([keys, -keys]).argsort(stable=True)]
        heads, tails = (
            (at_one[:, each].cumsum(2) / gains[:, each].cummin(2).values ** 2).sum(0)
            for each in (orders, orders.flip(1))
        )
        cut = (heads[:, :-1] + tails.flip(1)[:, 1:])[:, BRICK - 1 :: BRICK]
        if cut.numel() and heads[0, -1] - cut.min() > price:
            order, bricks = divmod(int(cut.argmin()), cut.shape[1])
            waiting += orders[order].tensor_split([BRICK * (bricks + 1)])
        else:
            yield members
