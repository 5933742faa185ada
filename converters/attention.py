"""Attention, and masks that hold infinities."""

import math
from functools import partial

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..fx.nodes import aten
from ..fx.tracing import is_constant, on_cpu
from ..refusals import Code, Refusal
from .registry import cpu_decomposition, decomposition

# Adding this or less to a score is taken to hide it.
HIDING = -50.0
_SWAMPING = -1e7  # float32 loses a score that is added to less
SHORT_ROW = 64
# Of the row's length. A flat row gives a larger product than the rest, so the gain has a limit. On DeiT-tiny and
# ViT-tiny, with rows of 197, limits from 4 to 10 did alike, and 24 added half as much noise again.
_GAIN_PER_ROOT = 0.35
PREPARES_MASK = Refusal(
    Code.UNSUITED, "it prepares a mask that depends on the inputs, and int8 has no booleans or infinities"
)


def masked(scores: Tensor, mask: Tensor, hides: bool = False) -> Tensor:
    """Scores with the same softmax over the last axis as `scores + mask`, or as those that a boolean `mask` shows.

    No scale holds both scores and minus infinity. So the visible scores are lifted to a margin above zero, and the
    hidden ones become zero: together those then weigh less than half a step of the softmax.
    """
    with on_cpu(PREPARES_MASK):
        if mask.dtype != torch.bool and not is_constant(mask):  # adding the same to a whole row hides nothing
            mask = mask - mask.amax(-1, keepdim=True).clamp(_SWAMPING, 0)
        is_visible = (~mask if hides else mask) if mask.dtype == torch.bool else mask > HIDING
        visible = is_visible.float()
        bias = None if mask.dtype == torch.bool else torch.where(is_visible, mask, 0.0)
    if bias is not None and (not is_constant(bias) or bias.any()):
        scores = scores + bias
    if is_constant(visible) and visible.all():
        return scores
    if is_constant(visible) and not visible.any(-1).all():
        raise UnsupportedError("its mask hides a whole row")
    margin = math.log(512 * scores.shape[-1])
    return (scores - (scores.amin(-1, keepdim=True) - margin)) * visible


def weighted(scores: Tensor, values: Tensor, is_masked: bool) -> Tensor:
    """`scores.softmax(-1) @ values`. In a long row, most of the probabilities would round to zero.

    So each chunk of the row has a softmax of its own, and the chunks' shares are worked out apart. The row is then
    left unnormalized, with its largest value filling the range, until after the product.
    """
    length = scores.shape[-1]
    if length <= SHORT_ROW or values.dim() < 2:
        return scores.softmax(-1) @ values
    size = _chunk_size(length)
    parts = scores.split(length - length % size, -1) if length % size else [scores]
    chunks = [part.unflatten(-1, (-1, min(size, part.shape[-1]))) for part in parts]
    within = [chunk.softmax(-1) for chunk in chunks]
    tops, peaks = (_joined([each.amax(-1) for each in group]) for group in (chunks, within))
    # A chunk's sum of exponentials is its largest one, over the probability which that got.
    logits = (tops - tops.amax(-1, keepdim=True)).clamp(min=-math.log(512 * length)) - peaks.log()
    shares = logits.softmax(-1)
    largest = (shares * peaks).amax(-1, keepdim=True).clamp(min=1 / (_GAIN_PER_ROOT * length**0.5))
    gains = (shares * largest.reciprocal()).unsqueeze(-1)
    split = gains.split(length // size, -2) if length % size else [gains]
    weights = _joined([(each * gain).flatten(-2) for each, gain in zip(within, split)])
    if is_masked:  # with a mean of the values, hidden ones would leak in
        return (weights @ values) * largest
    mean = values.mean(-2, keepdim=True)  # it stands in for the values whose weights still round to zero
    return (weights @ (values - mean)) * largest + mean


def _chunk_size(length: int) -> int:
    """One that leaves nothing over, if there is one."""
    even = -(-length // -(-length // SHORT_ROW))
    return next((size for size in range(even, SHORT_ROW // 2, -1) if length % size == 0), even)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


@decomposition(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
    exactly: bool = False,
) -> Tensor:
    """Two matrix products and a softmax."""
    if dropout_p:
        raise UnsupportedError(f"it drops {dropout_p:.0%} of its weights at random", Code.TRAINING)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if is_causal:
        attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = (query if scale == 1 else query * scale) @ key.transpose(-1, -2)
    if exactly:
        if attn_mask is None:
            return scores.softmax(-1) @ value
        hidden = ~attn_mask if attn_mask.dtype == torch.bool else attn_mask == -math.inf
        scores = scores if attn_mask.dtype == torch.bool else scores + attn_mask
        result = scores.masked_fill(hidden, torch.finfo().min).softmax(-1) @ value
        return result.masked_fill(hidden.all(-1, keepdim=True), 0)
    if attn_mask is None:
        return weighted(scores, value, False)
    result = weighted(masked(scores, attn_mask), value, True)
    if is_constant(attn_mask):
        return result
    with on_cpu(PREPARES_MASK):
        sees = (attn_mask if attn_mask.dtype == torch.bool else attn_mask > -math.inf).float()
    return result * sees.amax(-1, keepdim=True)  # PyTorch gives zeros for a row that sees nothing


# Floats need none of int8's care with masks and long rows.
cpu_decomposition(aten.scaled_dot_product_attention.default)(partial(attention, exactly=True))
