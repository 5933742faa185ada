"""Which operators work on each position of an axis alone, as most of a transformer does on each token."""

from contextlib import suppress
from functools import cache
from itertools import islice, product
from typing import Any

import torch
from torch.fx import Node

from ..fx.constants import Constants
from ..fx.nodes import dtype_of, example, family, first_input, has_static_shape, is_getitem
from ..fx.runner import call, seeded
from ..internals import pytree
from .rows import RESHAPES, axis_before_reshape

_MOST_GUESSES = 32


def row_operands(node: Node, axis: int, constants: Constants) -> dict[Node, int]:
    """The inputs whose rows are the result's rows along `axis`, each with its own axis. The others are read whole.

    It is empty if the operator mixes the rows. Trying it covers every spelling.
    """
    sources = node.all_input_nodes
    if node.op != "call_function" or not sources or not all(map(has_static_shape, (node, *sources))):
        return {}
    if is_getitem(node):
        return {first_input(node): axis}
    if family(node) in RESHAPES:
        return {} if (before := axis_before_reshape(node, axis)) is None else {first_input(node): before}
    if not all(source in constants or dtype_of(source) in (torch.float32, torch.bool) for source in sources):
        return {}
    lengths = {result.shape[axis] if axis < result.dim() else None for result in pytree.tree_leaves(example(node))}
    if not (length := lengths.pop()) or lengths:
        return {}
    choices = [[None, *(i for i, size in enumerate(example(source).shape) if size == length)] for source in sources]
    with seeded(0):
        values = {source: constants[source] if source in constants else _noise(example(source)) for source in sources}
        # Each row must do without the others, and the operator must take more rows than it has now.
        samples = [*torch.randperm(length).tensor_split(2), torch.arange(length + 1) % length]

    def results_for(guess: dict[Node, int], rows: torch.Tensor) -> list[torch.Tensor]:
        moved = values | {source: values[source].index_select(each, rows) for source, each in guess.items()}
        return pytree.tree_leaves(call(node, moved.__getitem__))

    whole = cache(lambda: results_for({}, samples[0]))
    for axes in islice(product(*choices), 1, _MOST_GUESSES):
        guess = {source: each for source, each in zip(sources, axes) if each is not None}
        with suppress(RuntimeError, IndexError):
            pairs = (zip(results_for(guess, rows), (y.index_select(axis, rows) for y in whole())) for rows in samples)
            if all(_are_alike(*pair) for each in pairs for pair in each):
                return guess
    return {}


def _noise(like: Any) -> torch.Tensor:
    values = torch.rand(like.shape) + 0.5
    return values > 1 if like.dtype == torch.bool else values


def _are_alike(got: torch.Tensor, expected: torch.Tensor) -> bool:
    return got.shape == expected.shape and bool(torch.dist(got.float(), expected.float()) <= 1e-5 * got.float().norm())
