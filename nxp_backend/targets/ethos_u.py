"""The i.MX 93. Limits are those of Vela 5.2's `--supported-ops-report` for the Ethos-U65, and of Vela's own runs."""

import math

from ..ir import Node, Op, Padding
from ..ir.ops import QUANTIZABLE
from .limits import Limit, at_most, input_shapes, is_int16, largest_stride, limit, resize_factors
from .micro import NO_INT16
from .target import Compiler, Evidence, Support, Target

NATIVE_STRIDE = 3  # beyond it, Vela runs an operator piece by piece, if at all
NATIVE_DILATION = 2  # beyond it, the kernel is filled with zeros
BRICK = 16  # channels; the NPU stores a tensor in groups of so many
FAST_MEMORY_BYTES = 384 * 1024

_STRIDE = at_most("a stride", NATIVE_STRIDE, largest_stride)
_WIDE_STRIDE = limit(
    f"a stride of at most {NATIVE_STRIDE}, unless it neither pads nor dilates",
    largest_stride,
    lambda node: (
        largest_stride(node) <= NATIVE_STRIDE
        or (node["padding"] is Padding.VALID and node.options.get("dilation", (1, 1)) == (1, 1))
    ),
)
_POOL = (
    _WIDE_STRIDE,
    at_most("a kernel height", 256, lambda node: node["kernel"][0]),
    at_most("a kernel area", 65536, lambda node: math.prod(node["kernel"])),
)


_LONGEST_AXIS = 65536
_ONE_IMAGE = at_most("a batch", 1, lambda node: math.prod(node.inputs[0].shape[:-3]))
_NO_SCALARS = limit(
    "a rank of at least 1", lambda _: 0, lambda node: all(t.rank for t in (*node.activations, node.output))
)
# Vela's limit is on the sum of the weights' sizes, which so few int8 weights cannot pass.
_FAN_IN = at_most(
    "a count of weights for each output", _LONGEST_AXIS, lambda node: node.inputs[1].size // node.output.shape[-1]
)
_LAST_AXIS = at_most("a last axis", _LONGEST_AXIS, lambda node: node.inputs[0].shape[-1])


def _resizes_evenly(node: Node) -> bool:
    sizes, factors = node.inputs[0].shape[1:3], resize_factors(node)
    if sizes == (1, 1):
        return True
    if node.op is Op.RESIZE_BILINEAR and node["half_pixel_centers"]:
        return factors == (2, 2)
    return {factor for factor, *ends in zip(factors, sizes, node["size"]) if ends != [1, 1]} in ({2}, {4}, {8})


def _transposed_stride_fits(node: Node) -> bool:
    flat = [node.inputs[0].shape[axis] == node.inputs[1].shape[axis] == 1 for axis in (1, 2)]
    return node["stride"] in [(1, 1), (2, 2), *[(1, 2)] * flat[0], *[(2, 1)] * flat[1]]


def _transposed_size_fits(node: Node) -> bool:
    sides = zip(node.inputs[0].shape[1:3], node["stride"], node.inputs[1].shape[1:3])
    valid = node["padding"] is Padding.VALID
    return node["size"] == tuple(size * stride + valid * max(kernel - stride, 0) for size, stride, kernel in sides)


def _mean_fits(node: Node) -> bool:
    shape = node.inputs[0].shape
    return len(shape) - 1 not in node["axes"] or len(shape) < 3 or 1 in shape[-3:]


def _reduced(node: Node) -> list[int]:
    return [node.inputs[0].shape[axis] for axis in node["axes"]]


def _sum_extent(node: Node) -> int:
    """Vela sums along the last axis, and first transposes any other axis there."""
    shape = node.inputs[0].shape
    others = [axis for axis in node["axes"] if axis < len(shape) - 1]
    return max(
        [math.prod(_reduced(node))] + [math.prod(side) for axis in others for side in (shape[:axis], shape[axis + 1 :])]
    )


def _transposed_extent(node: Node) -> int:
    sizes = sorted(node.inputs[0].shape)
    return sizes[-1] if math.prod(node.inputs[0].shape[:-3]) == 1 else math.prod(sizes[2:])


_LIMITS = {
    Op.ARG_MAX: (
        _ONE_IMAGE,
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
    Op.CONV_2D: (_WIDE_STRIDE, _FAN_IN),
    Op.DEPTHWISE_CONV_2D: (_STRIDE, _FAN_IN),
    Op.FULLY_CONNECTED: (_FAN_IN,),
    Op.BATCH_MATMUL: (at_most("an axis", _LONGEST_AXIS, lambda node: max(max(t.shape[-2:]) for t in node.inputs)),),
    Op.TRANSPOSE_CONV: (
        limit("strides of 1 or of 2 on both axes", lambda node: node["stride"], _transposed_stride_fits),
        limit(
            "an output of the input times the stride, plus the kernel's overhang unless it pads",
            lambda node: node["size"],
            _transposed_size_fits,
        ),
        _FAN_IN,
    ),
    Op.MEAN: (
        _ONE_IMAGE,
        _LAST_AXIS,
        limit("an axis of size 1, to reduce the last one", input_shapes, _mean_fits),
        at_most("a reduced axis", 4096, lambda node: max(_reduced(node))),
        at_most("an int16 count", 65536, lambda node: math.prod(_reduced(node)) if is_int16(node) else 1),
    ),
    Op.SUM: (at_most("a size along, before and after a reduced axis", _LONGEST_AXIS, _sum_extent),),
    Op.RESIZE_BILINEAR: (
        _ONE_IMAGE,
        limit("one factor of 2, or without half-pixel centres of 4 or 8", resize_factors, _resizes_evenly),
    ),
    Op.RESIZE_NEAREST_NEIGHBOR: (_ONE_IMAGE, limit("one factor of 2, 4 or 8", resize_factors, _resizes_evenly)),
    Op.SOFTMAX: (_LAST_AXIS, at_most("a row count", 65535, lambda node: math.prod(node.output.shape[-3:-1]))),
    Op.SLICE: (
        limit(
            "steps only along the two axes before the last",
            lambda node: node["step"],
            lambda node: max((*node["step"][:-3], *node["step"][-1:])) == 1,
        ),
    ),
    Op.TRANSPOSE: (
        at_most("an axis, or with a batch a product of all but the two shortest,", _LONGEST_AXIS, _transposed_extent),
    ),
}
# Vela 5.2 takes the other forms too, with no error, and its command stream then computes something else.
_COMPILED_RIGHT = {
    Op.MIRROR_PAD: (
        limit(
            "one image, with padding only around its rows and columns",
            lambda node: node["pads"],
            lambda node: node.output.shape[:-3] == (1,) and not any(node["pads"][3]),
        ),
    ),
    Op.MEAN: (at_most("a rank", 4, lambda node: node.inputs[0].rank),),
    Op.SUM: (
        limit(
            "one reduced axis, which it keeps", lambda n: n["axes"], lambda n: len(n["axes"]) == 1 and n["keep_dims"]
        ),
    ),
    **dict.fromkeys([Op.REDUCE_MAX, Op.REDUCE_MIN], (Limit("the form of a pooling", input_shapes),)),
}
_ABSENT = {Op.GATHER, Op.DEQUANTIZE}
# Vela refuses or fails on the first three, and is thousands of steps off on the fourth. TFLite Micro lacks the rest, so
# nothing says what they should compute.
_INT8_ONLY = {Op.BATCH_MATMUL, Op.HARD_SWISH, Op.PRELU, Op.RSQRT, *NO_INT16}
# What NXP's fork of Vela defaults to.
_VELA_ARGUMENTS = """--accelerator-config ethos-u65-256 --config Arm/vela.ini --system-config Ethos_U65_High_End
    --memory-mode Dedicated_Sram_384KB"""

IMX93 = Target(
    name="imx93",
    chip="i.MX 93",
    npu="Ethos-U65-256",
    operators={
        op: Support(
            (_NO_SCALARS, *_LIMITS.get(op, ())),
            Evidence.OBSERVED,
            None if op in _INT8_ONLY else Evidence.OBSERVED,
            _COMPILED_RIGHT.get(op, ()),
        )
        for op in Op
        if op in QUANTIZABLE - _ABSENT
    },
    compiler=Compiler("Vela", tuple(_VELA_ARGUMENTS.split())),
    runtimes=("executorch", "tflite-micro", "litert"),
    linux_delegate="libethosu_delegate.so",
    macs_per_cycle=256,
    clock_hz=1_000_000_000,
    sram_bytes=None,
)
