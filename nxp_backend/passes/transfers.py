"""Images of few channels, moved between main memory and the NPU in long bursts.

A convolution fetches the channels of one pixel at a time, and a burst of 3 bytes takes as long as one of 128. Seen
as rows of words, the same image moves at full speed. Slices and concatenations of whole rows cost nothing under either
memory plan. In that view they also make Vela copy each band into the NPU's own memory, or out of it.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..errors import UnsupportedError
from ..ir import Node, Op, Tensor, Window
from ..targets.ethos_u import BRICK, FAST_MEMORY_BYTES, NATIVE_STRIDE
from ..targets.micro import MAX_CONCATENATION_INPUTS
from .cost import CHANNELS_AT_ONCE
from .editor import Editor, Replacement, rewrite
from .fusion import unpadded

# Each of these was found by comparing Vela's estimates for the Ethos-U65.
_BAND_BYTES = 256 * 1024
_SMALLEST_IMAGE = 8 * 1024  # bytes; for less, the added operators cost what the bursts save
_MOST_PIXELS = 4  # that a convolution computes at once; with more, it multiplies too many zeros


@rewrite(Op.CONV_2D, is_tuned=True)
def read_in_bursts(b: Editor, conv: Node) -> Replacement:
    """Before: image -> CONV_2D [-> MAX_POOL_2D].  After: the same on bands of rows of words, concatenated."""
    image, (_, horizontal) = unpadded(b, conv)
    if not _is_given(b, image) or not _is_narrow(image):
        return None
    if image.shape[3] == horizontal.stride == 1:  # one byte for each output pixel: the arithmetic takes longer
        return None
    _, height, width, _ = conv.output.shape
    if _pixels_at_once(conv, image, horizontal) and 2 * height * width * BRICK <= FAST_MEMORY_BYTES:
        return _band(b, [conv], range(height))
    chain = [conv, *_pooling_after(b, conv.output)]
    return {chain[-1].output: b.concatenate([_band(b, chain, rows) for rows in _bands(chain)], 1)}


@rewrite(Op.CONV_2D, is_tuned=True)
def write_in_bursts(b: Editor, conv: Node) -> Replacement:
    """Before: CONV_2D -> image.  After: CONV_2D on bands of rows, which are concatenated as words."""
    if not b.is_output(conv.output) or not _is_narrow(conv.output):
        return None
    bands = [_as_words(b, _band(b, [conv], rows)) for rows in _bands([conv])]
    return b.reshape(b.concatenate(bands, 1), conv.output.shape)


@rewrite(Op.QUANTIZE)
def shift_bytes_in_bursts(b: Editor, node: Node) -> Replacement:
    """Before: a uint8 image -> QUANTIZE.  After: the same on rows of words."""
    (image,) = node.inputs
    if image.dtype != np.uint8 or image.rank != 4 or not _is_narrow(image):
        return None
    words = _as_words(b, image)
    return b.reshape(b.like(node, words), image.shape) if words.shape[3] >= CHANNELS_AT_ONCE else None


def _is_given(b: Editor, image: Tensor) -> bool:
    """Whether it is an input, or a uint8 one as int8, perhaps with a border."""
    x = image
    while node := b.producer(x, Op.RESHAPE, Op.CONCATENATION, Op.QUANTIZE):
        if len(node.activations) != 1:
            return False
        x = node.activations[0]
    return b.is_input(image) or x.dtype == np.uint8


def _is_narrow(image: Tensor) -> bool:
    batch, height, _, channels = image.shape
    return batch == 1 and height > 1 and channels < CHANNELS_AT_ONCE and image.nbytes >= _SMALLEST_IMAGE


def _pooling_after(b: Editor, x: Tensor) -> list[Node]:
    """Left outside the bands, a pooling's PAD would copy all of `x` once more."""
    padded = x
    while b.is_private(padded) and (reader := b.readers(padded)[0]).op is Op.PAD:
        padded = reader.output
    pools = [node for node in b.readers(padded) if node.op is Op.MAX_POOL_2D and unpadded(b, node)[0] is x]
    return pools if b.is_private(padded) else []


def _as_words(b: Editor, image: Tensor, sizes: Sequence[int] = (BRICK, CHANNELS_AT_ONCE)) -> Tensor:
    row = math.prod(image.shape[2:])
    size = next((size for size in sizes if row % size == 0), row)
    return b.reshape(image, (*image.shape[:2], row // size, size))


def _bands(chain: Sequence[Node]) -> list[range]:
    """The rows of the chain's output, in bands that fit the NPU's memory."""
    rows = chain[-1].output.shape[1]
    held = max(node.inputs[0].nbytes + node.output.nbytes for node in chain)
    count = min(max(math.ceil(held / _BAND_BYTES), 2), MAX_CONCATENATION_INPUTS, rows)
    if count == 1:
        raise UnsupportedError("one row makes no bands")
    return [range(*ends) for ends in pairwise(rows * band // count for band in range(count + 1))]


def _band(b: Editor, chain: Sequence[Node], rows: range) -> Tensor:
    """Some rows of the output of a chain of convolutions and max poolings."""
    *earlier, node = chain
    x, (vertical, horizontal) = unpadded(b, node)
    first = rows[0] * vertical.stride - vertical.before
    end = rows[-1] * vertical.stride - vertical.before + vertical.span
    read = range(max(first, 0), min(end, x.shape[1]))
    if not read:
        raise UnsupportedError("a band would read only padding")
    windows = vertical.padded(read.start - first, end - read.stop), horizontal
    if earlier:
        band = _band(b, earlier, read)
    elif not _is_given(b, x) or not _is_narrow(x):
        band = b.narrow(x, 1, read.start, len(read))
    elif pixels := _pixels_at_once(node, x, horizontal):
        words = b.narrow(_as_words(b, x, [CHANNELS_AT_ONCE]), 1, read.start, len(read))
        return _convolve_words(b, node, words, windows, pixels)
    else:
        band = b.reshape(b.narrow(_as_words(b, x), 1, read.start, len(read)), (1, len(read), *x.shape[2:]))
    return b.like_windowed(node, band, *node.inputs[1:], windows=windows)


def _pixels_at_once(conv: Node, image: Tensor, w: Window) -> int | None:
    """After how many output pixels the kernel meets a word's start again, if the convolution should read words."""
    (_, _, width, outputs), (_, _, length, channels) = conv.output.shape, image.shape
    pixels = CHANNELS_AT_ONCE // math.gcd(CHANNELS_AT_ONCE, w.stride * channels)
    fits = w.dilation == 1 and width % pixels == 0 and length * channels % CHANNELS_AT_ONCE == 0
    # The output is no longer in bricks, which slows its readers unless one brick holds it.
    pays = (
        pixels <= _MOST_PIXELS and outputs <= BRICK and pixels * w.stride * channels <= NATIVE_STRIDE * CHANNELS_AT_ONCE
    )
    return pixels if fits and pays else None


def _convolve_words(b: Editor, conv: Node, words: Tensor, windows: Sequence[Window], pixels: int) -> Tensor:
    """The convolution with each word as a pixel's channels, and `pixels` of its output as the channels of one."""
    (vertical, w), (_, weights, *bias), size = windows, conv.inputs, words.shape[3]
    (outputs, height, _, channels), width = weights.shape, conv.output.shape[2]
    before = math.ceil(w.before * channels / size)
    starts = [before * size + (pixel * w.stride - w.before) * channels for pixel in range(pixels)]
    kernel, stride = math.ceil((starts[-1] + w.kernel * channels) / size), pixels * w.stride * channels // size
    taps = np.zeros((pixels, outputs, height, kernel * size), weights.dtype)
    for pixel, start in enumerate(starts):
        taps[pixel, ..., start : start + w.kernel * channels] = weights.values.reshape(outputs, height, -1)
    repeated = tuple(range(outputs)) * pixels
    spread = b.constant(taps.reshape(-1, height, kernel, size), weights.take(0, repeated).q)
    after = max((width // pixels - 1) * stride + kernel - before - words.shape[2], 0)
    windows = vertical, Window(kernel, stride, 1, before, after)
    wide = b.like_windowed(conv, words, spread, *(t.take(0, repeated) for t in bias), windows=windows)
    return b.reshape(b.narrow(wide, 2, 0, width // pixels), (*wide.shape[:2], width, outputs))
