"""What TFLite Micro's kernels run. They define the arithmetic, so their limits hold on every chip."""

from ..ir import Node, Op
from ..ir.ops import UNQUANTIZED_DTYPES, WEIGHTED, Trait, has_unquantized_values, having, value_inputs
from ..refusals import Code, Refusal
from .limits import SAME_QUANTIZATION, Limit, at_most, first_breach, is_int16, is_strided, limit, rank_at_most

MAX_CONCATENATION_INPUTS = 10
NO_INT8 = frozenset({Op.EXP, Op.LOG})
# The last one it has, but LiteRT has not.
NO_INT16 = NO_INT8 | {
    *(Op.ARG_MAX, Op.GATHER, Op.HARD_SWISH, Op.MIRROR_PAD, Op.REDUCE_MAX, Op.REDUCE_MIN, Op.RESIZE_BILINEAR),
    Op.SQUARED_DIFFERENCE,
}


def _scale_ratio(node: Node) -> float:
    return max(x.q.scale for x in node.inputs) / node.output.q.scale


def _has_plain_weights(node: Node) -> bool:
    weights = node.inputs[1]
    return all(x.is_constant for x in node.inputs[1:]) and weights.dtype == "int8" and not weights.q.zero_point


_QUANTIZED = limit(
    "a quantized input", lambda node: node.inputs[0].dtype, lambda node: node.inputs[0].quantization is not None
)
_WEIGHTS = limit("constant, symmetric int8 weights and a constant bias", lambda _: "others", _has_plain_weights)
_SUM_SCALE = limit(
    "input scales under 2^19 times the output's (2^14 in int16)",
    _scale_ratio,
    lambda node: _scale_ratio(node) < 2 ** (14 if is_int16(node) else 19),
)
_LIMITS: dict[Op, tuple[Limit, ...]] = {
    **dict.fromkeys(WEIGHTED, (_WEIGHTS,)),
    **dict.fromkeys(having(Trait.ONE_SCALE), (SAME_QUANTIZATION,)),
    **dict.fromkeys([Op.ADD, Op.SUB], (_SUM_SCALE,)),
    Op.HARD_SWISH: (
        limit("an input scale under 128 times the output's", _scale_ratio, lambda node: _scale_ratio(node) < 128),
    ),
    Op.PRELU: (limit("int8 slopes", lambda node: node.inputs[1].dtype, lambda node: node.inputs[1].dtype == "int8"),),
    Op.SLICE: (at_most("a rank, with steps,", 4, lambda node: node.output.rank if is_strided(node) else 0),),
}
_UP_TO_RANK_5 = {Op.BATCH_MATMUL, Op.PAD, Op.SLICE, Op.TRANSPOSE}

# Only a reshape takes plain integers, such as those that ARG_MAX gives.
KERNEL_LIMITS = {
    op: (rank_at_most(5 if op in _UP_TO_RANK_5 else 6), *[_QUANTIZED] * (op is not Op.RESHAPE), *_LIMITS.get(op, ()))
    for op in Op
}
# A chip has no such limit, and `passes.optimize` splits what is over it.
_FEW_PARTS = at_most("an input count", MAX_CONCATENATION_INPUTS, lambda node: len(node.inputs))
_ON_SCALES = (_QUANTIZED, _WEIGHTS, _SUM_SCALE, SAME_QUANTIZATION, *_LIMITS[Op.HARD_SWISH], *_LIMITS[Op.PRELU])
_DTYPE = limit(
    "another dtype",
    lambda node: node.inputs[-1].dtype,
    lambda node: (
        node.op not in UNQUANTIZED_DTYPES or value_inputs(node.op, node.inputs)[0].dtype in UNQUANTIZED_DTYPES[node.op]
    ),
)


def micro_refusal(node: Node) -> Refusal | None:
    """Why TFLite Micro cannot run the node on a CPU, or None if it can."""
    if node.op is Op.ARG_MAX and node.output.dtype != "int32":
        return Refusal(Code.LIMIT, f"ARG_MAX on TFLite Micro needs an output of int32, but has {node.output.dtype}")
    if has_unquantized_values(node):
        shapes = (each for each in KERNEL_LIMITS[node.op] if each not in _ON_SCALES)
        return first_breach((_DTYPE, *shapes, _FEW_PARTS), node, "TFLite Micro")
    if node.op in (NO_INT16 if is_int16(node) else NO_INT8):
        return Refusal(Code.NO_OPERATOR, f"TFLite Micro has no {'int16' if is_int16(node) else 'int8'} {node.op}")
    return first_breach((*KERNEL_LIMITS[node.op], _FEW_PARTS), node, "TFLite Micro")
