"""What other converters write and ours never do, in forms that the other rules know and that the target runs."""

import contextlib

import numpy as np

from ..errors import UnsupportedError
from ..ir import Node, Op, Tensor
from ..ir.ops import POOLS, VIEWS
from ..targets.micro import MAX_CONCATENATION_INPUTS
from .channels import copy_channels, picks_in_range, spans_of
from .editor import Editor, Replacement, rewrite
from .slices import box_of

_LONGEST_CHAIN = 12  # A shuffle that went through ONNX takes 6 moves.


@rewrite(*VIEWS, Op.GATHER)
def moves_as_channel_picks(b: Editor, node: Node) -> Replacement:
    """Before: x -> moves to NCHW and back that only pick channels of each pixel.  After: x -> GATHER of channels."""
    chain, pixels = [node], node.output.shape[:-1]
    while (x := chain[0].inputs[0]).shape[:-1] != pixels:
        if len(chain) == _LONGEST_CHAIN or not (move := b.producer(x, *VIEWS, Op.GATHER)):
            return None
        chain.insert(0, move)
    gathers = [move for move in chain if move.op is Op.GATHER]
    if not pixels or len(gathers) + sum(move.op is Op.TRANSPOSE for move in chain) < 2:
        return None
    if not all(map(picks_in_range, gathers)):
        return None
    sources = np.arange(x.size, dtype=np.int32).reshape(x.shape)
    for move in chain:
        sources = _moved(move, sources)
    picks = sources.reshape(-1, sources.shape[-1]) - np.arange(0, x.size, x.shape[-1])[:, None]
    if (picks != picks[0]).any():
        return None
    if picks[0].tolist() == list(range(x.shape[-1])):
        return x
    # The target need not have GATHER: the layers around it take it in, or else `lower_gather` does.
    output = Tensor(node.output.shape, x.dtype, x.quantization)
    b.nodes.append(Node(Op.GATHER, (x, b.constant(picks[0].astype(np.int32))), output, {"axis": x.rank - 1}, b.origin))
    return output


def _moved(move: Node, values: np.ndarray) -> np.ndarray:
    if move.op is Op.GATHER:
        return values.take(move.inputs[1].values, move["axis"])
    if move.op is Op.SLICE:
        return values[np.ix_(*box_of(move))]
    return values.transpose(move["perm"]) if move.op is Op.TRANSPOSE else values.reshape(move.output.shape)


def _by_slices(b: Editor, gather: Node, most: int) -> Tensor | None:
    x, indices, axis = *gather.inputs, gather["axis"]
    if not picks_in_range(gather) or len(spans := spans_of(tuple(indices.values.ravel().tolist()))) > most:
        return None
    parts = [b.narrow(x, axis, span.start, len(span), span.step) for span in spans]
    return b.reshape(b.concatenate(parts, axis), gather.output.shape)


@rewrite(Op.GATHER)
def gather_as_slice(b: Editor, gather: Node) -> Replacement:
    """Before: x -> GATHER of evenly spaced indices.  After: x -> SLICE, which can be a view."""
    return _by_slices(b, gather, 1)


@rewrite(Op.GATHER)
def lower_gather(b: Editor, gather: Node) -> Replacement:
    """Before: x -> GATHER of fixed indices, which the target lacks.  After: joined slices, or a copying CONV_2D."""
    x, indices = gather.inputs
    if not picks_in_range(gather) or not b.target.refusal(gather):
        return None
    with contextlib.suppress(UnsupportedError):
        if joined := _by_slices(b, gather, MAX_CONCATENATION_INPUTS):
            return joined
    order = [*(axis for axis in range(x.rank) if axis != gather["axis"]), gather["axis"]]
    picked = copy_channels(b, b.transpose(x, order), indices.values.ravel().tolist())
    return b.reshape(b.transpose(picked, np.argsort(order).tolist()), gather.output.shape)


@rewrite(*POOLS)
def pool_along_the_row(b: Editor, pool: Node) -> Replacement:
    """Before: a row -> RESHAPE to a column -> pooling, as in Keras.  After: the row -> pooling -> RESHAPE.

    The reshapes between 1-D layers then cancel, and bands can run through them all.
    """
    reshape, (batch, height, width, channels) = b.producer(pool.inputs[0], Op.RESHAPE), pool.inputs[0].shape
    if not reshape or width != 1 or height == 1 or reshape.inputs[0].shape != (batch, 1, height, channels):
        return None
    turned = b.like(pool, reshape.inputs[0], kernel=pool["kernel"][::-1], stride=pool["stride"][::-1])
    return b.reshape(turned, pool.output.shape)
