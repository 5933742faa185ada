"""Spends a transformer's work on the one token that its result is read from.

Past the last attention the other tokens are of no use, so they are not computed. And in DeiT-tiny, half of all the
noise comes from rounding that one token. So several copies of it go through the model. They start a hair apart, each
is rounded in its own way, and their mean is read.
"""

import torch
from torch.fx import GraphModule, Node

from ...frontend.row_wise import row_operands
from ...frontend.rows import NORMS, RESHAPES
from ...fx.constants import Constants, remove_dead_nodes
from ...fx.nodes import (
    VIEWS,
    arguments,
    aten,
    dtype_of,
    example,
    family,
    first_input,
    float_reason,
    is_float,
    is_getitem,
    retarget,
    stand_in,
)
from ...fx.tracing import inserted
from ...internals import pytree
from ...partitioner.options import KeepOnCpu

_TOKENS_PER_COPY, _MOST_COPIES = 24, 8  # so they add at most 4% to the work. DeiT-tiny and ViT-tiny gain 0.8 dB
# Of the position embedding's usual value. It cancels in the mean. On DeiT-tiny, 0.01 loses half of the gain, and
# 0.1 leaves the float model only 51 dB from what it was.
_APART = 0.05


def focus_on_class_token(module: GraphModule, keep: KeepOnCpu) -> GraphModule:
    constants = Constants(module)
    for read in [node for node in module.graph.nodes if family(node) in (aten.select, aten.slice)]:
        if (place := _one_row(read)) and read not in constants and not keep.reason(read):
            path = _Path(read, *place, constants, keep)
            if any(family(node) in NORMS and node not in path.whole for node in path.axes):
                path.rewrite()
    remove_dead_nodes(module)
    return module


def _one_row(read: Node) -> tuple[int, int] | None:
    """The axis and the position that it takes."""
    given, x = arguments(read), first_input(read)
    if not is_float(read) or len(x.users) > 1 or not all(isinstance(size, int) for size in example(x).shape):
        return None
    axis = given["dim"] % example(x).dim()
    rows = range(example(x).shape[axis])
    taken = (
        rows[given["index"] :][:1]
        if family(read) is aten.select
        else rows[given["start"] : given["end"] : given["step"]]
    )
    return (axis, taken[0]) if len(taken) == 1 < len(rows) else None


class _Path:
    """The operators that make the row that is read from the same row of their inputs."""

    def __init__(self, read: Node, axis: int, row: int, constants: Constants, keep: KeepOnCpu) -> None:
        self.read, self.row, self.constants = read, row, constants
        self.length = example(first_input(read)).shape[axis]
        self.operands = {read: {first_input(read): axis}}
        self.axes = dict[Node, int]()  # along which each operator's result has the rows
        self.whole = set[Node]()  # those whose other rows are read too
        pending = {first_input(read)}
        while pending:
            pending.remove(node := max(pending))  # the latest, so that all its readers are known
            uses = {user: self.operands.get(user, {}).get(node) for user in node.users}
            axes = {each for each in uses.values() if each is not None}
            if len(axes) != 1 or node in constants or float_reason(node) or keep.reason(node):
                continue
            found = row_operands(node, next(iter(axes)), constants)
            if found and not any(_is_mask(source, node) for source in found if source not in constants):
                self.operands[node], self.axes[node] = found, axes.pop()
                pending |= found.keys()
                if any(each is None or user in self.whole for user, each in uses.items()):
                    self.whole.add(node)
        items = {item for node in self.axes for item in (node, *node.users) if is_getitem(item)}
        for item in items:  # an operator's results all have the same rows
            self.axes.pop(item, None)
            if (source := first_input(item)) in self.axes:
                self.axes[item] = self.axes[source]
                self.whole |= {item} if source in self.whole else set()

    def rewrite(self) -> None:
        """An operator's first rows become the copies. All the old rows follow only if it is read whole."""
        start = self._position_embedding()
        copies = max(min(self.length // _TOKENS_PER_COPY, _MOST_COPIES), 1) if start else 1
        changed = {node: axis for node, axis in self.axes.items() if copies > 1 or node not in self.whole}
        for node in list(self.read.graph.nodes):
            rows = self.operands.get(node, {}) if node in changed or node is self.read else {}
            for source in node.all_input_nodes if not is_getitem(node) else ():
                given, has_copies = source, source in changed and rows.get(source) == changed[source]
                with node.graph.inserting_before(node):
                    if source in changed and source in self.whole and not (has_copies and node in self.whole):
                        span = (0, copies) if has_copies else (copies, copies + self.length)
                        given = inserted(source, aten.slice.Tensor, source, changed[source], *span)
                    if source in rows and not has_copies:
                        given = self._with_copies(node, given, rows[source], copies, (node, source) == start)
                node.replace_input_with(source, given)
            if node in changed:
                _resize(node, changed[node], copies + self.length * (node in self.whole))
        for node in list(self.read.graph.nodes):  # a view may not fit the new strides, nor a size the new rows
            if node.target in VIEWS or (node in changed and family(node) in RESHAPES):
                retarget(node, aten.reshape.default, first_input(node), list(example(node).shape))
        x, (axis,) = first_input(self.read), self.operands[self.read].values()
        if copies > 1:
            retarget(self.read, aten.mean.dim, x, [axis], family(self.read) is aten.slice)
        else:
            retarget(self.read, aten.reshape.default, x, list(example(self.read).shape))

    def _position_embedding(self) -> tuple[Node, Node] | None:
        """The first sum of the tokens and a constant with a row for each, and that constant."""
        widths = {example(node).shape[-1] for node in self.axes if family(node) in NORMS}
        sums = sorted(node for node in self.whole if family(node) is aten.add and example(node).shape[-1] in widths)
        return next(((node, each) for node in sums for each in self.operands[node] if each in self.constants), None)

    def _with_copies(self, reader: Node, source: Node, axis: int, copies: int, apart: bool) -> Node:
        others = [source] if reader in self.whole else []
        if source not in self.constants:
            row = inserted(reader, aten.slice.Tensor, source, axis, self.row, self.row + 1)
            return inserted(reader, aten.cat.default, [row] * copies + others, axis) if copies > 1 else row
        value = self.constants[source]
        rows = value.index_select(axis, torch.full((copies,), self.row))
        if apart:
            noise = torch.randn(rows.shape) * _APART * value.abs().median()
            rows = rows + noise - noise.mean(axis, keepdim=True)
        return self.constants.add(torch.cat([rows, *(value for _ in others)], axis))


def _is_mask(source: Node, reader: Node) -> bool:
    """The NPU could not cut it, for its truth values or infinities."""
    is_attention = family(reader) is aten.scaled_dot_product_attention
    return dtype_of(source) == torch.bool or (is_attention and source is arguments(reader)["attn_mask"])


def _resize(node: Node, axis: int, rows: int) -> None:
    def resized(like: torch.Tensor) -> torch.Tensor:
        shape = [*like.shape[:axis], rows, *like.shape[axis + 1 :]]
        return stand_in(node.graph, torch.empty_permuted(shape, like.dim_order(), dtype=like.dtype))

    node.meta["val"] = pytree.tree_map(resized, example(node))
