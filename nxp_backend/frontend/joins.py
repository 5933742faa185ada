"""Parts that are joined and then sliced apart again are not joined at all, so each keeps a scale of its own."""

from itertools import accumulate, pairwise
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from ..fx.constants import Constants
from ..fx.copies import copied_input
from ..fx.nodes import arguments, aten, derive, example, family, first_input, float_reason, is_float
from ..partitioner.options import KeepOnCpu
from .driver import rewrite
from .rows import axis_before_reshape

_RESHAPES = (aten.reshape, aten.flatten, aten.unflatten, aten.unsqueeze, aten.squeeze)
_TRANSPOSES = (aten.permute, aten.transpose)


@rewrite(aten.cat, *_RESHAPES, *_TRANSPOSES)
def slice_parts_instead(node: Node, constants: Constants, keep: KeepOnCpu) -> None:
    """Before: slices of cat(a, b), which may have been moved in between.  After: a and b, or slices of them."""
    cuts = [_cuts(user) for user in node.users]
    pieces = {result: cut for found in cuts for result, cut in found.items()}
    if not all(cuts) or not all(_falls_between_parts(node, *cut, top=True) for cut in pieces.values()):
        return
    for result, cut in pieces.items():
        with node.graph.inserting_before(result):
            piece = _piece(node, *cut)
            if example(piece).dim() != example(result).dim():
                piece = _call(result, aten.reshape.default, piece, list(example(result).shape))
        result.replace_all_uses_with(piece)


def _cuts(user: Node) -> dict[Node, tuple[int, range]]:
    """For each of a slicing operator's results, the axis and the positions that it takes."""
    if family(user) not in (aten.slice, aten.select, aten.split, aten.split_with_sizes) or float_reason(user):
        return {}
    given, shape = arguments(user), example(first_input(user)).shape
    axis = given["dim"] % len(shape)
    positions = range(shape[axis])
    if family(user) is aten.slice:
        taken = positions[given["start"] : given["end"] : given["step"]]
        return {user: (axis, taken)} if taken and taken.step == 1 else {}
    if family(user) is aten.select:
        return {user: (axis, positions[given["index"] :][:1])}
    spans = _spans([part.shape[axis] for part in example(user)])
    items: dict[Node, Any] = {item: item.args[1] for item in user.users}
    return {item: (axis, spans[index]) for item, index in items.items()} if all(spans) else {}


def _spans(sizes: list[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _axis_before(node: Node, axis: int) -> int | None:
    """Which axis of a move's inputs becomes this one, whole."""
    shape = example(node).shape
    if family(node) is aten.cat or copied_input(node):
        return axis
    if family(node) is aten.permute:
        return arguments(node)["dims"][axis] % len(shape)
    if family(node) is aten.transpose:
        first, second = (arguments(node)[name] % len(shape) for name in ("dim0", "dim1"))
        return {first: second, second: first}.get(axis, axis)
    return axis_before_reshape(node, axis) if family(node) in _RESHAPES else None


def _parts(node: Node, axis: int) -> list[tuple[Node, range]] | None:
    """If the node joins along that axis, where each part lies."""
    if family(node) is not aten.cat or arguments(node)["dim"] % example(node).dim() != axis:
        return None
    parts = arguments(node)["tensors"]
    return list(zip(parts, _spans([example(part).shape[axis] for part in parts])))


def _falls_between_parts(node: Node, axis: int, taken: range, top: bool = False) -> bool:
    """Whether the piece is whole parts, or lies within one, of joins that nothing else needs."""
    if node.op != "call_function" or float_reason(node) or not (top or len(node.users) == 1):
        return False
    if not all(map(is_float, (node, *node.all_input_nodes))) or (before := _axis_before(node, axis)) is None:
        return False
    if parts := _parts(node, axis):
        met = [span for _, span in parts if span.start < taken.stop and taken.start < span.stop]
        return len(met) == 1 or (met[0].start, met[-1].stop) == (taken.start, taken.stop)
    return all(_falls_between_parts(each, before, taken) for each in node.all_input_nodes)


def _piece(node: Node, axis: int, taken: range) -> Node:
    if parts := _parts(node, axis):
        met = [(part, span) for part, span in parts if span.start < taken.stop and taken.start < span.stop]
        (part, span), *others = met
        if others:
            return _call(node, aten.cat.default, [part for part, _ in met], axis)
        start = taken.start - span.start
        return part if span == taken else _call(node, aten.slice.Tensor, part, axis, start, start + len(taken))
    before = _axis_before(node, axis)
    assert before is not None
    args = map_arg(node.args, lambda each: _piece(each, before, taken))
    if family(node) in _RESHAPES:
        shape = [len(taken) if index == axis else size for index, size in enumerate(example(node).shape)]
        return _call(node, aten.reshape.default, args[0], shape)
    return _call(node, node.target, *args, **node.kwargs)


def _call(parent: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    return derive(parent, op, *args, like=op(*map_arg(args, example), **kwargs), **kwargs)
