"""A model of TFLite Micro's arena, with its reference kernels and with CMSIS-NN's, which NXP's library has."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ..ir import Arena, Graph, Node, Op
from ..ir.ops import BINARY, PADS, POOLS, REDUCTIONS, WEIGHTED, is_quantized
from .liveness import ALIGNMENT, aligned, block, lifetimes

TENSOR_BYTES = 24


@dataclass(frozen=True)
class Build:
    """The bytes of the interpreter's own structures."""

    interpreter: int
    operator: int
    tensor: int
    boundary_tensor: int  # more, for an input or output
    lifetime: int  # the planner's note on each tensor
    # A kernel's options and data, rounded up to what alignment can make of them. Those not listed keep 32 or fewer.
    kernels: Mapping[Op, int]


# Measured on the reference kernels in a 64-bit build. That is enough for any build.
HOST = Build(
    *(640, 64, TENSOR_BYTES, 112, 32),
    {
        **dict.fromkeys(WEIGHTED | {Op.BATCH_MATMUL, Op.SQUARED_DIFFERENCE}, 112),
        **dict.fromkeys(POOLS | REDUCTIONS | (BINARY - {Op.SQUARED_DIFFERENCE}), 80),
        **dict.fromkeys(PADS | {Op.MUL}, 64),
        **dict.fromkeys([Op.SOFTMAX, Op.CONCATENATION], 96),
        **dict.fromkeys([Op.LEAKY_RELU, Op.RESHAPE, Op.GATHER], 48),
        **dict.fromkeys([Op.SLICE, Op.TRANSPOSE], 0),
        Op.TRANSPOSE_CONV: 128,
    },
)
# Measured on an emulated Cortex-M33 with TF_LITE_STATIC_MEMORY, as the larger of CMSIS-NN's and NXP's.
BOARD = Build(
    *(384, 32, 12, 64, 24),
    {
        **HOST.kernels,
        **dict.fromkeys(WEIGHTED | POOLS, 96),
        **dict.fromkeys(REDUCTIONS, 64),
        **dict.fromkeys([Op.MUL, Op.CONCATENATION, Op.PRELU], 48),
        **dict.fromkeys([Op.LOGISTIC, Op.TANH], 16),
        **dict.fromkeys([Op.MAXIMUM, Op.MINIMUM], 0),
        Op.TRANSPOSE_CONV: 112,
    },
)
_CMSIS_BORROWERS = {Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV, Op.AVERAGE_POOL_2D}
# The options that the file holds as constant tensors.
_OPERANDS = ("axes", "begin", "pads", "perm", "shape", "size")


@dataclass(frozen=True)
class MicroArena:
    head: int  # tensors and the reference kernels' scratch
    tail: int  # the interpreter's own state, and each operator's
    needed: int  # enough to allocate with any of the kernels, which takes room of its own for a moment


def scratch(node: Node) -> list[int]:
    """The buffers that a kernel borrows from the head while it runs."""
    if node.op is Op.TRANSPOSE_CONV:
        return [aligned(node.output.size * 4 * node.output.dtype.itemsize)]
    if node.op in REDUCTIONS:
        sums = [aligned(node.output.size * 4)] if node.op in (Op.MEAN, Op.SUM) and is_quantized(node) else []
        return [*sums, aligned(4 * node.inputs[0].rank), aligned(4 * len(node["axes"]))]
    return [aligned(4 * node.output.rank)] * 2 if node.op is Op.MIRROR_PAD else []


def weight_scales(node: Node) -> int:
    return len(node.inputs[1].q.scales) if is_quantized(node) else 0


def cmsis_scratch(node: Node) -> list[int]:
    """As `scratch`, for CMSIS-NN on a Cortex-M33. Only Arm's own compiler needs any for a 1x1 convolution."""
    x, is_int8 = node.inputs[0], node.inputs[0].dtype == "int8"
    if not x.quantization or node.op not in _CMSIS_BORROWERS:
        return scratch(node)
    if node.op is Op.AVERAGE_POOL_2D:
        return [aligned(4 * x.shape[3])]
    weights, outputs = node.inputs[1], node.output.shape[-1]
    columns = aligned(4 * weights.size // outputs)  # two patches of the input, widened to int16
    if node.op is Op.CONV_2D:
        return [columns]
    if node.op is Op.DEPTHWISE_CONV_2D:
        is_general = x.shape[3] < outputs or max(node["dilation"]) > 1
        return [] if is_general or (is_int8 and weights.shape[1:3] == (3, 3)) else [aligned(2 * weights.size)]
    if not is_int8:
        return scratch(node)
    if x.shape[3] > 16 and max(node["stride"]) <= 2:  # as a convolution, with a reversed copy of the weights
        return [columns, aligned(weights.size)]
    height, width = (max(taps, node["stride"][0]) for taps in weights.shape[1:3])
    return [aligned(4 * height * ((x.shape[2] - 1) * node["stride"][1] + width) * outputs), 0]


def state_bytes(node: Node, build: Build = HOST) -> int:
    """What one more operator adds to the tail, with its output but without its constants."""
    if node.op is Op.RESULT:
        return build.tensor
    size = build.operator + build.tensor + build.kernels.get(node.op, 32)
    if node.op in WEIGHTED and (node.op is not Op.FULLY_CONNECTED or weight_scales(node) > 1):
        return size + 2 * aligned(4 * node.output.shape[-1])  # a multiplier and a shift for each channel
    if node.op is Op.BATCH_MATMUL:
        transposed = zip(node.inputs, (node["adjoint"][0], not node["adjoint"][1]))
        return size + sum(aligned(tensor.nbytes) + 80 for tensor, copied in transposed if copied)
    if node.op is Op.SOFTMAX and node.inputs[0].dtype.itemsize == 2:
        return size + 2080  # two lookup tables
    return size + 128 * (node.op is Op.SLICE and max(node["step"]) > 1)


def constant_count(graph: Graph) -> int:
    """At least as many as the file has, which stores equal ones once."""
    constants: set[object] = {tensor for tensor in graph.tensors if tensor.is_constant}
    for node in graph.nodes:
        names = ("axis",) if node.op in (Op.ARG_MAX, Op.CUMSUM) else _OPERANDS
        constants.update(node[name] for name in names if name in node.options)
        if node.op in WEIGHTED:  # the bias is written with the scale of its input, and as zeros if there is none
            constants.difference_update(node.inputs[2:])
            constants.add((node.inputs[0].quantization, *node.inputs[1:]))
        elif node.op is Op.PAD and node["value"] != node.output.zero:
            constants.add((node["value"], node.output.quantization))
        elif node.op is Op.SLICE and max(node["step"]) > 1:
            constants.update([(node["begin"], node["size"], node["step"]), node["step"]])
    return len(constants)


def tail_bytes(graph: Graph, build: Build = HOST) -> int:
    boundary = build.boundary_tensor * (len(graph.inputs) + len(graph.outputs))
    tensors = build.tensor * (len(graph.inputs) + constant_count(graph))
    return aligned(build.interpreter + boundary + tensors + sum(state_bytes(node, build) for node in graph.nodes))


def lowest_gap(taken: Iterable[tuple[int, int]], size: int) -> int:
    """Where TFLite Micro's planner puts a buffer, among these ranges of bytes."""
    offset = 0
    for low, high in sorted(taken):
        if low - offset >= size:
            break
        offset = max(offset, high)
    return offset


def head_bytes(graph: Graph, offline: Arena, borrowed: Callable[[Node], list[int]]) -> int:
    """Scratch goes, largest first, into the lowest gap between the tensors that are live."""
    blocks = [block(offline.accessors[tensor], lifetime) for tensor, lifetime in lifetimes(graph).items()]
    head = max(high for *_, high in blocks)
    for step, sizes in enumerate(map(borrowed, graph.nodes)):
        taken = [(low, high) for first, last, low, high in blocks if first <= step <= last] if sizes else []
        for size in sorted(sizes, reverse=True):
            offset = lowest_gap(taken, size)
            taken.append((offset, offset + size))
            head = max(head, offset + size)
    return head


def micro_arena(graph: Graph, offline: Arena, build: Build = HOST) -> MicroArena:
    head, tail = head_bytes(graph, offline, scratch), tail_bytes(graph, build)
    buffers = len(graph.inputs) + sum(1 + max(len(scratch(node)), len(cmsis_scratch(node))) for node in graph.nodes)
    scales = max((weight_scales(node) for node in graph.nodes if node.op in WEIGHTED), default=0)
    most, tensors = max(head, head_bytes(graph, offline, cmsis_scratch)), buffers + constant_count(graph)
    return with_setup(head, most, tail, buffers, tensors, buffers - len(graph.nodes), scales, build)


def with_setup(
    head: int, most: int, tail: int, buffers: int, tensors: int, requests: int, scales: int, build: Build = HOST
) -> MicroArena:
    """Before the tensors move in, the head holds one kernel's view of its operands, and then the planner's tables.

    `most` is the largest head with any of the kernels, which make `requests` for scratch.
    """
    setup = 512 + 16 * requests + max(1536 + 12 * scales, 40 * buffers + build.lifetime * tensors)
    return MicroArena(head, tail, max(most, aligned(setup)) + tail + 2 * ALIGNMENT)
