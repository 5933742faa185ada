"""The i.MX 93. Limits are those of Vela 5.2's `--supported-ops-report` for the Ethos-U65."""

import math

from ..ir import Node, Op, Padding
from .limits import at_most, input_shapes, largest_stride, limit, resize_factors
from .target import Support, Target

_STRIDE = at_most("a stride", 3, largest_stride)
_WIDE_STRIDE = limit(
    "a stride of at most 3, unless it neither pads nor dilates",
    largest_stride,
    lambda node: (
        largest_stride(node) <= 3
        or (node["padding"] is Padding.VALID and node.options.get("dilation", (1, 1)) == (1, 1))
    ),
)
_POOL = (
    _WIDE_STRIDE,
    at_most("a kernel height", 256, lambda node: node["kernel"][0]),
    at_most("a kernel area", 65536, lambda node: math.prod(node["kernel"])),
)


def _resizes_evenly(node: Node) -> bool:
    factors = {2} if node.op is Op.RESIZE_BILINEAR and node["half_pixel_centers"] else {2, 4, 8}
    rows, columns = resize_factors(node)
    return node.inputs[0].shape[1:3] == (1, 1) or (rows == columns and rows in factors)


def _transposed_stride_fits(node: Node) -> bool:
    flat = [node.inputs[0].shape[axis] == node.inputs[1].shape[axis] == 1 for axis in (1, 2)]
    return node["stride"] in [(1, 1), (2, 2), *[(1, 2)] * flat[0], *[(2, 1)] * flat[1]]


def _mean_fits(node: Node) -> bool:
    shape = node.inputs[0].shape
    over_depth = len(shape) - 1 in node["axes"]
    return math.prod(shape[:-3]) == 1 and (not over_depth or len(shape) < 3 or 1 in shape[-3:])


_LIMITS = {
    Op.ARG_MAX: (
        at_most("a last axis", 127, lambda node: node.inputs[0].shape[-1]),
        limit(
            "the last axis", lambda node: f"axis {node['axis']}", lambda node: node["axis"] == node.inputs[0].rank - 1
        ),
    ),
    Op.AVERAGE_POOL_2D: (
        *_POOL,
        at_most(
            "a kernel, when it pads,", 8, lambda node: max(node["kernel"]) if node["padding"] is Padding.SAME else 1
        ),
    ),
    Op.MAX_POOL_2D: _POOL,
    Op.CONV_2D: (_WIDE_STRIDE,),
    Op.DEPTHWISE_CONV_2D: (_STRIDE,),
    Op.TRANSPOSE_CONV: (
        limit("strides of 1 or of 2 on both axes", lambda node: node["stride"], _transposed_stride_fits),
    ),
    Op.MEAN: (
        limit("a batch of 1, and an axis of size 1 to reduce the last one", input_shapes, _mean_fits),
        at_most("a reduced axis", 4095, lambda node: max(node.inputs[0].shape[axis] for axis in node["axes"])),
    ),
    Op.RESIZE_BILINEAR: (limit("a factor of 2, or 4 or 8 with aligned corners", resize_factors, _resizes_evenly),),
    Op.RESIZE_NEAREST_NEIGHBOR: (limit("a factor of 2, 4 or 8 on both axes", resize_factors, _resizes_evenly),),
    Op.SOFTMAX: (at_most("a row count", 65535, lambda node: math.prod(node.output.shape[:-1])),),
    Op.SLICE: (limit("a step of 1 on the last axis", lambda node: node["step"], lambda node: node["step"][-1] == 1),),
}
_ABSENT = {Op.GATHER, Op.DEQUANTIZE}
_INT8_ONLY = {Op.BATCH_MATMUL, Op.HARD_SWISH, Op.ARG_MAX}

IMX93 = Target(
    name="imx93",
    chip="i.MX 93",
    npu="Ethos-U65-256",
    operators={op: Support(_LIMITS.get(op, ()), int16=op not in _INT8_ONLY) for op in Op if op not in _ABSENT},
    macs_per_cycle=256,
    clock_hz=1_000_000_000,
    sram_bytes=None,
)
