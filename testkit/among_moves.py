"""Random graphs of one operator between slices, reshapes, transposes, pads and concatenations.

A compiler folds such moves into their neighbours, and that is where it goes wrong.
"""

import random
from dataclasses import replace

from nxp_backend.ir import Builder, Graph, Tensor
from nxp_backend.ir.ops import WEIGHTED


def among_moves(single: Graph, seed: int | str) -> Graph:
    (node,), b, rng = single.nodes, Builder(), random.Random(seed)
    made = {x: _made_by_moves(b, rng, x, x.shape) for x in single.inputs}
    y = b.append(replace(node, inputs=tuple(made.get(x, x) for x in node.inputs)))
    outputs = [y] * (rng.random() < 0.2)
    if rng.random() < 0.3:  # A compiler may also confuse operators that share constants.
        twin = [x if x.is_constant else b.input(x.shape, x.quantization, x.dtype) for x in node.inputs]
        if node.op in WEIGHTED:
            twin[2:] = (b.constant(-bias.values) for bias in twin[2:])
        outputs.append(b.append(replace(node, inputs=tuple(twin), output=replace(node.output, name=""))))
    for _ in range(rng.randrange(3) if y.quantization and y.rank else 0):
        y = _moved(b, rng, y)
    return b.finish(y, *outputs)


def _made_by_moves(b: Builder, rng: random.Random, like: Tensor, shape: tuple[int, ...]) -> Tensor:
    axis = rng.randrange(len(shape))

    def source(size: int) -> Tensor:
        return _made_by_moves(b, rng, like, (*shape[:axis], size, *shape[axis + 1 :]))

    size = shape[axis]
    match rng.randrange(10):
        case 0 | 1:
            begin, step = rng.randrange(3), rng.choice([1, 1, 2])
            return b.narrow(source(begin + size * step + rng.randrange(2)), axis, begin, size, step)
        case 2:
            other = rng.choice([shape[::-1], (1, *shape)[-4:] if len(shape) < 4 else (shape[0] * shape[1], *shape[2:])])
            return b.reshape(_made_by_moves(b, rng, like, other), shape)
        case 3:
            return b.transpose(_made_by_moves(b, rng, like, (*shape[:-2], *shape[-2:][::-1])), _swapping(len(shape)))
        case 4 if size > 1:
            return b.concatenate([source(1), source(size - 1)], axis)
        case 5 if size > 2:
            return b.pad(source(size - 2), [(1, 1) if each == axis else (0, 0) for each in range(len(shape))])
    return b.input(shape, like.quantization, like.dtype)


def _moved(b: Builder, rng: random.Random, y: Tensor) -> Tensor:
    axis = rng.randrange(y.rank)
    match rng.randrange(4):
        case 0:
            return b.narrow(y, axis, y.shape[axis] // 2, y.shape[axis] - y.shape[axis] // 2)
        case 1:
            return b.reshape(y, rng.choice([y.shape[::-1], (y.size,), (1, y.size)]))
        case 2:
            return b.transpose(y, _swapping(y.rank))
    return b.concatenate(rng.sample([y, b.input(y.shape, y.quantization)], 2), axis)


def _swapping(rank: int) -> list[int]:
    """The permutation that swaps the last two axes."""
    axes = list(range(rank))
    return axes[:-2] + axes[-2:][::-1]
