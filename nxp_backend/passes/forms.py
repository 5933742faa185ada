"""Exact stand-ins for forms that a board's kernels get wrong, or that nothing shows its NPU to run.

A form is a function that builds a node's result in another way. It need not check that what it builds is any better:
the builder rewrites that in turn, and refuses the form if some node is left that will not do.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from ..errors import UnsupportedError
from ..ir import Activation, Graph, Node, Op, Padding, Quantization, Tensor, Window, verify, window
from ..ir.any_rank import AnyRankBuilder
from ..ir.ops import POOLS, has_unquantized_values
from ..refusals import Code, Refusal
from ..targets import Target, unsafe_form
from ..targets.libraries import cropped
from ..targets.micro import MAX_CONCATENATION_INPUTS

Check = Callable[[Node], Refusal | None]
Form = Callable[["_Rewriter", Node], Tensor | None]
_FORMS: dict[Op, list[Form]] = defaultdict(list)


def safe_forms(graph: Graph, target: Target) -> Graph:
    """The same results with no unsafe form, and with the target's own forms for those that it may lack.

    It takes operators for the CPU too. If there is nothing to rewrite, it gives back the graph itself.
    """

    def runs(node: Node) -> Refusal | None:
        return unsafe_form(node) or target.refusal(node)

    def is_proven(node: Node) -> Refusal | None:
        return Refusal(Code.LIMIT, "it is only assumed to run") if target.assumes(node) else runs(node)

    b, new = _Rewriter(), dict[Tensor, Tensor]()
    b.inputs = list(graph.inputs)
    for old in graph.nodes:
        node = replace(old, inputs=tuple(new.get(x, x) for x in old.inputs))
        result = b.rewritten(node, [unsafe_form] if has_unquantized_values(node) else [is_proven, runs, unsafe_form])
        if result is not old.output:
            new[old.output] = result
    if not new:
        return graph
    rewritten = b.finish(*(new.get(y, y) for y in graph.outputs), names=[y.name for y in graph.outputs])
    verify(rewritten)
    return rewritten


class _Rewriter(AnyRankBuilder):
    def __init__(self) -> None:
        super().__init__()
        self._check: Check = unsafe_form
        self._open: set[Hashable] = set()  # the nodes being rewritten, which a form must not lead back to
        self._reshaped: dict[Tensor, Tensor] = {}
        self._deep_slices: dict[Tensor, Node] = {}

    def rewritten(self, node: Node, checks: Sequence[Check]) -> Tensor:
        """Under the first of the checks that can be met."""
        self.origin = node.origin
        for self._check in checks[:-1]:
            with suppress(UnsupportedError):
                return self.append(node)
        self._check = checks[-1]
        return self.append(node)

    def append(self, node: Node) -> Tensor:
        if node.op is Op.RESHAPE:  # no kernel has work to do for it
            source = self._reshaped[node.output] = self._reshaped.get(node.inputs[0], node.inputs[0])
            return super().append(replace(node, inputs=(source,)))
        if node.op is Op.SLICE and node.output.rank > 4 and max(node["step"]) == 1:
            self._deep_slices[node.output] = node
        if not (refusal := self._check(node)):
            return super().append(node)
        key = node.op, *(x.shape for x in node.inputs), *node.options.items()
        if key not in self._open:
            self._open.add(key)
            try:
                for form in _FORMS[node.op]:
                    with suppress(UnsupportedError):
                        if result := form(self, node):
                            return result
            finally:
                self._open.remove(key)
        raise UnsupportedError(refusal.message, refusal.code)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """A slice of rank 5 before it is done again at rank 3: Vela crashes on one that is reshaped into a batch."""
        if cut := self._deep_slices.get(self._reshaped.get(x, x)):
            x, sizes = cut.inputs[0], list(cut.inputs[0].shape)
            for axis, (begin, size) in enumerate(zip(cut["begin"], cut["size"])):
                if size < sizes[axis]:
                    x = self.narrow(self._around(super().reshape(x, sizes), axis), 1, begin, size)
                    sizes[axis] = size
        return super().reshape(x, shape)

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        most, join = MAX_CONCATENATION_INPUTS, partial(AnyRankBuilder.concatenate, self, axis=axis)
        while len(parts) > most:
            parts = [join(parts[first : first + most]) for first in range(0, len(parts), most)]
        return join(parts)

    def number(self, value: int, like: Tensor) -> Tensor:
        """An operand for `like`, at a scale of 1."""
        q = like.quantization and Quantization.of(1, bits=like.q.bits)
        return self.constant(np.full((1,) * like.rank, value, like.dtype), q)


def _form(*ops: Op) -> Callable[[Form], Form]:
    """An operator's forms are tried in the order of this file."""

    def register(form: Form) -> Form:
        for op in ops:
            _FORMS[op].append(form)
        return form

    return register


@_form(Op.TRANSPOSE)
def _transpose_of_few_axes(b: _Rewriter, node: Node) -> Tensor:
    """Neighbouring axes merged, or moved a run at a time. A matrix gets a third axis."""
    x, perm = node.inputs[0], node["perm"]
    if x.rank == 2:
        x, perm = b.reshape(x, (1, *x.shape)), (0, *(axis + 1 for axis in perm))
    return b.reshape(b.transpose(x, perm), node.output.shape)


@_form(Op.PAD)
def _pad_of_rank_4(b: _Rewriter, node: Node) -> Tensor:
    """An axis without padding merges into the one before. If too many have padding, they take turns."""
    (x,), shape, pads = node.inputs, list(node.inputs[0].shape), list(node["pads"])
    while len(shape) > 4 and (0, 0) in pads[1:]:
        axis = pads.index((0, 0), 1)
        size, (before, after) = shape.pop(axis), pads[axis - 1]
        shape[axis - 1] *= size
        pads[axis - 1 : axis + 1] = [(before * size, after * size)]
    if len(shape) > 4:
        return b.pad(x, node["pads"], node["value"])
    extra = 4 - len(shape)
    padded = b.like(node, b.reshape(x, [1] * extra + shape), pads=((0, 0),) * extra + tuple(pads))
    return b.reshape(padded, node.output.shape)


@_form(Op.MIRROR_PAD)
def _mirrored_as_columns(b: _Rewriter, node: Node) -> Tensor:
    """Each padded axis in turn as the columns of one image."""
    (x,), outer = node.inputs, 1
    for size, pads in zip(node.inputs[0].shape, node["pads"]):
        if any(pads):
            x = b.like(
                node, b.reshape(x, (1, outer, size, x.size // outer // size)), pads=((0, 0), (0, 0), pads, (0, 0))
            )
        outer *= size + sum(pads)
    return b.reshape(x, node.output.shape)


@_form(Op.MAXIMUM, Op.MINIMUM)
def _extreme_of_few_axes(b: _Rewriter, node: Node) -> Tensor:
    """The larger operand first, and neighbouring axes that broadcast alike merged. Past four, a slice at a time."""
    # Floats keep their order, which decides what becomes of a NaN.
    operands, rank = sorted(node.inputs, key=lambda x: -x.size if x.quantization else 0), node.output.rank
    axes = [sizes for sizes in zip(*((1,) * (rank - x.rank) + x.shape for x in operands)) if max(sizes) > 1]
    runs = [np.prod(list(run), 0).tolist() for _, run in groupby(axes, lambda sizes: [size > 1 for size in sizes])]
    operands = list(map(b.reshape, operands, zip(*[(1, 1)] * (2 - len(runs)), *runs)))
    return b.reshape(b.like(node, *operands), node.output.shape) if len(runs) <= 4 else _by_slices(b, node, operands)


@_form(Op.BATCH_MATMUL)
def _one_batch_axis(b: _Rewriter, node: Node) -> Tensor:
    """The batch axes merged, unless they broadcast."""
    if any(math.prod(x.shape[:-2]) != math.prod(node.output.shape[:-2]) for x in node.inputs):
        return _by_slices(b, node, node.inputs)
    stacks = (b.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:])) for x in node.inputs)
    return b.reshape(b.like(node, *stacks), node.output.shape)


def _by_slices(b: _Rewriter, node: Node, operands: Sequence[Tensor]) -> Tensor:
    """An operator of one rank less for each index of the first axis."""
    rank = max(x.rank for x in operands)

    def part(x: Tensor, index: int) -> Tensor:
        return x if x.rank < rank else b.reshape(b.narrow(x, 0, index % x.shape[0], 1), x.shape[1:])

    count = max(x.shape[0] for x in operands if x.rank == rank)
    parts = [b.like(node, *(part(x, index) for x in operands)) for index in range(count)]
    return b.reshape(b.concatenate(parts, 0), node.output.shape)


@_form(Op.MAXIMUM, Op.MINIMUM)
def _extreme_as_sums(b: _Rewriter, node: Node) -> Tensor | None:
    """x + relu(y - x), or x - relu(x - y). With the lowest zero point, a difference clamps itself and loses nothing."""
    x, y = sorted(node.inputs, key=lambda x: (-x.size, x.is_constant))
    if not x.quantization or x.q.bits != 8:
        return None
    sides, op = ((y, x), Op.ADD) if node.op is Op.MAXIMUM else ((x, y), Op.SUB)
    return b.emit(op, x, b.emit(Op.SUB, *sides, quantization=replace(x.q, zero_point=-128)))


@_form(Op.REDUCE_MIN)
def _minimum_of_negation(b: _Rewriter, node: Node) -> Tensor:
    """The mirrored zero point has room for every negated integer."""
    (x,) = node.inputs
    mirrored = x.quantization and replace(x.q, zero_point=-1 - x.q.zero_point)
    peak = b.emit(Op.REDUCE_MAX, b.emit(Op.MUL, x, b.number(-1, x), quantization=mirrored), **node.options)
    return b.emit(Op.MUL, peak, b.number(-1, peak), quantization=x.quantization)


@_form(Op.REDUCE_MAX)
def _maximum_as_pooling(b: _Rewriter, node: Node) -> Tensor:
    """One pooling for each run of reduced axes."""
    (x,), outer = node.inputs, 1
    for is_reduced, axes in groupby(range(x.rank), node["axes"].__contains__):
        size = math.prod(node.inputs[0].shape[axis] for axis in axes)
        if is_reduced:
            rows = b.reshape(x, (1, outer, size, x.size // outer // size))
            x = b.windowed(Op.MAX_POOL_2D, rows, windows=[Window(1), Window(size)])
        else:
            outer *= size
    return b.reshape(x, node.output.shape)


@_form(Op.MEAN, Op.SUM)
def _over_one_axis(b: _Rewriter, node: Node) -> Tensor:
    """The reduced axes side by side, where the last of them is."""
    (x,), axes = node.inputs, sorted(node["axes"])
    outer, inner = [axis for axis in range(axes[-1]) if axis not in axes], range(axes[-1] + 1, x.rank)
    shape = [math.prod(x.shape[axis] for axis in part) for part in (outer, axes, inner)]
    rows = b.reshape(b.transpose(x, [*outer, *axes, *inner]), shape)
    return b.reshape(b.like(node, rows, axes=(1,), keep_dims=True), node.output.shape)


@_form(Op.RESIZE_NEAREST_NEIGHBOR)
def _nearest_without_centres(b: _Rewriter, node: Node) -> Tensor | None:
    """By whole factors, centres pick the same pixels. By others, the rows and columns are sliced out and joined."""
    (x,) = node.inputs
    if node["align_corners"] or not node["half_pixel_centers"]:
        return None
    if not any(new % old for old, new in zip(x.shape[1:3], node["size"])):
        return b.like(node, x, half_pixel_centers=False)
    for axis, new in enumerate(node["size"], start=1):
        picks = (np.arange(new, dtype=np.float32) + 0.5) * (np.float32(x.shape[axis]) / np.float32(new))
        x = b.concatenate([b.narrow(x, axis, pick, 1) for pick in picks.astype(int).tolist()], axis)
    return x


@_form(*POOLS)
def _images_stacked(b: _Rewriter, node: Node) -> Tensor | None:
    """As one tall image, where no window would then reach into the next. A window over a whole image becomes a row."""
    (x,), (vertical, horizontal) = node.inputs, window(node)
    batch, height, width, channels = x.shape
    if vertical.kernel <= vertical.stride and height % vertical.stride == 0:
        y = b.like(node, b.reshape(x, (1, batch * height, width, channels)))
    elif (vertical.kernel, horizontal.kernel) == (height, width) and node.output.shape[1:3] == (1, 1):
        rows = b.reshape(x, (1, batch, height * width, channels))
        y = b.like(node, rows, kernel=(1, height * width), stride=(1, 1), padding=Padding.VALID)
    else:
        return None
    return b.reshape(y, node.output.shape)


@_form(Op.TRANSPOSE_CONV)
def _activation_apart(b: _Rewriter, node: Node) -> Tensor | None:
    """Every target can clamp a sum with zero, in any type."""
    activation, q = node["activation"], node.output.quantization
    if activation is Activation.NONE:
        return None
    y = b.like(node, *node.inputs, activation=Activation.NONE)
    if q and activation.limits(q) == q.limits:
        return y
    return b.emit(Op.ADD, y, b.constant(np.full((1,) * 4, q.zero_point if q else 0, y.dtype), q), activation=activation)


@_form(Op.TRANSPOSE_CONV)
def _uncropped_then_sliced(b: _Rewriter, node: Node) -> Tensor:
    """Taps of zero make the kernel cover its stride, and reach the outputs that no real tap does."""
    (x, weights, *bias), crop = node.inputs, cropped(node)
    starts = [(size - 1) * stride for size, stride in zip(x.shape[1:3], node["stride"])]
    sides = zip(weights.shape[1:3], node["stride"], starts, crop, node["size"])
    kernel = [max(taps, stride, before + size - start) for taps, stride, start, before, size in sides]
    zeros = [(0, 0), *((0, new - old) for new, old in zip(kernel, weights.shape[1:3])), (0, 0)]
    weights = b.constant(np.pad(weights.values, zeros), weights.quantization)
    whole = tuple(start + taps for start, taps in zip(starts, kernel))
    return b.slice(b.like(node, x, weights, *bias, padding=Padding.VALID, size=whole), (0, *crop, 0), node.output.shape)


@_form(*POOLS, Op.TRANSPOSE_CONV)
def _image_by_image(b: _Rewriter, node: Node) -> Tensor | None:
    """The memory plan can make these slices free. Many small images are cheaper to pool as channels."""
    x, *weights = node.inputs
    if x.shape[0] == 1 or (x.shape[0] > MAX_CONCATENATION_INPUTS and node.op in POOLS):
        return None
    return b.concatenate([b.like(node, b.narrow(x, 0, image, 1), *weights) for image in range(x.shape[0])], 0)


@_form(*POOLS)
def _images_as_channels(b: _Rewriter, node: Node) -> Tensor:
    (x,) = node.inputs
    batch, height, width, channels = x.shape
    deep = b.transpose(b.reshape(x, (batch, height * width, channels)), (1, 0, 2))
    pooled = b.like(node, b.reshape(deep, (1, height, width, batch * channels)))
    pixels = b.reshape(pooled, (math.prod(pooled.shape[1:3]), batch, channels))
    return b.reshape(b.transpose(pixels, (1, 0, 2)), node.output.shape)


@_form(Op.FULLY_CONNECTED)
def _on_a_matrix(b: _Rewriter, node: Node) -> Tensor:
    x, *weights = node.inputs
    return b.reshape(b.like(node, b.reshape(x, (x.size // x.shape[-1], x.shape[-1])), *weights), node.output.shape)


@_form(Op.FULLY_CONNECTED)
def _as_convolution(b: _Rewriter, node: Node) -> Tensor:
    x, weights, *bias = node.inputs
    outputs, inputs = weights.shape
    image, kernel = b.reshape(x, (1, 1, x.size // inputs, inputs)), b.reshape(weights, (outputs, 1, 1, inputs))
    options = {"quantization": node.output.quantization, "activation": node["activation"]}
    return b.reshape(
        b.windowed(Op.CONV_2D, image, kernel, *bias, windows=[Window(1)] * 2, **options), node.output.shape
    )


@_form(Op.QUANTIZE)
def _product_with_one(b: _Rewriter, node: Node) -> Tensor | None:
    (x,), y = node.inputs, node.output
    return b.emit(Op.MUL, x, b.number(1, x), quantization=y.q) if x.dtype == y.dtype else None


@_form(Op.PRELU)
def _halves_apart(b: _Rewriter, node: Node) -> Tensor | None:
    """relu(x) + slopes * min(x, 0). One of the two is zero, so the sum rounds nothing."""
    (x, slopes), q = node.inputs, node.output.q
    if q.bits != 8:
        return None
    negative = b.emit(Op.MUL, x, b.number(1, x), quantization=replace(x.q, zero_point=127))
    sloped = b.emit(Op.MUL, negative, slopes, quantization=q)
    return b.emit(Op.ADD, b.emit(Op.MUL, x, b.number(1, x), quantization=q, activation=Activation.RELU), sloped)
