"""Fuses moves away by making tensors views of one another.

Tensors form trees. The root of a tree is dense, and every other tensor has one link that derives its accessor from
its parent's. A link is never replaced: a later fusion moves the whole tree by linking its root, or is skipped.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto

from ..ir import Accessor, Graph, Node, Op, Origin, Quantization, Tensor
from ..ir.ops import ELEMENTWISE, VIEWS
from ..targets import Target
from .liveness import ALIGNMENT, Block, aligned, block, disjoint, lifetimes, overlap, profile
from .views import Shift, Slice, Step, embed, follow, head_start, interior, slots, step_of

_COPIES = VIEWS | {Op.CONCATENATION}
_FRAGMENTS = "the view would leave gaps in the arena that raise the memory peak"


class Addressing(StrEnum):
    CONTIGUOUS = auto()  # what stock TFLite Micro can use
    STRIDED = auto()  # what the target's NPU is modelled to address


class Kind(StrEnum):
    SLICE = auto()
    RESHAPE = auto()
    TRANSPOSE = auto()
    CONCATENATION = auto()
    PAD = auto()


class Outcome(StrEnum):
    MADE = auto()
    COMPOSED = auto()
    SKIPPED = auto()


@dataclass(frozen=True)
class Fusion:
    """What became of one copy: that of a slice, reshape, transpose or pad, or of an input of a concatenation."""

    rule: Addressing
    kind: Kind
    outcome: Outcome
    reason: str
    bytes_saved: int  # that each run no longer has to copy
    operator: int  # an index into the planned graph's nodes
    origin: Origin

    def __str__(self) -> str:
        return f"{self.kind} at operator {self.operator}, {self.outcome}: {self.reason}"


class _Skip(Exception):
    """Carries the reason why a fusion cannot be made."""


def overwritable(node: Node) -> list[Tensor]:
    """The inputs that a node could write its result over, because it reads each element just before writing it."""
    if node.op not in ELEMENTWISE:
        return []
    return [t for t in node.activations if (t.shape, t.dtype) == (node.output.shape, node.output.dtype)]


def _only_rescales(node: Node) -> bool:
    """A chip that is not known to run QUANTIZE gets a product with one."""
    factor = node.inputs[-1]
    is_one = factor.data is not None and factor.quantization == Quantization.of(1) and (factor.data == 1).all()
    return node.op is Op.QUANTIZE or (node.op is Op.MUL and bool(is_one))


class Forest:
    """The views of a graph under one rule."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        rule: Addressing,
        apart: Collection[Tensor] = (),
        peak: int = 0,
        plain: Collection[Tensor] = (),
    ) -> None:
        """The tensors in `apart` become views of no other, and those in `plain` stay contiguous and aligned.

        No strided view may take the live bytes above `peak`.
        """
        self.graph, self.rule, self._target = graph, rule, target
        self._apart, self._peak, self._plain = apart, peak, plain
        self.lifetimes = lifetimes(graph)
        self.accessors = {t: Accessor.dense(0, t.shape, t.dtype.itemsize) for t in self.lifetimes}  # from the root
        self.trees = {t: [t] for t in self.lifetimes if t.size}  # by root; parents come before their children
        self.fusions: list[Fusion] = []
        self._root = {t: t for t in self.lifetimes}
        self._links: dict[Tensor, tuple[Tensor, tuple[Step, ...]]] = {}
        self._inputs, self._outputs = set(graph.inputs), set(graph.outputs)
        self.blocks = {t: block(self.accessors[t], lifetime) for t, lifetime in self.lifetimes.items()}
        self._needed = {t: [t] for t in self.lifetimes}  # by root: the members that may still be live
        self._live = profile(self.blocks.values(), len(graph.nodes))
        for self._now, node in enumerate(graph.nodes):
            if node.op is Op.CONCATENATION:
                self._fuse_concatenation(node)
            elif node.op in VIEWS:
                self._fuse_view(node)
            elif node.op is Op.PAD:
                self._fuse_pad(node)
            else:
                self._run_in_place(node)

    def _record(self, node: Node, outcome: Outcome, reason: str, saved: int = 0) -> None:
        self.fusions.append(Fusion(self.rule, Kind[node.op], outcome, reason, saved, self._now, node.origin))

    def _fuse_view(self, node: Node) -> None:
        source, steps = node.inputs[0], (step_of(node),)
        try:
            if source.is_constant:
                raise _Skip("its source is a constant, which is not in the arena")
            self._link(node.output, source, steps, self._derive(node.output, source, steps))
        except _Skip as skip:
            return self._record(node, Outcome.SKIPPED, f"The copy stays, because {skip}.")
        if self._path(source):
            reason = "Its source is a view already, and the two compose into one."
            return self._record(node, Outcome.COMPOSED, reason, node.output.nbytes)
        self._record(node, Outcome.MADE, "The output is a view of its source.", node.output.nbytes)

    def _fuse_concatenation(self, node: Node) -> None:
        for index, (part, slot) in enumerate(zip(node.inputs, slots(node))):
            producer = self.graph.producer.get(part)
            if producer and _only_rescales(producer):
                found, needed = producer.inputs[0].quantization, part.quantization
                reason = f"Input {index} is requantized first, because it has {found} and the output has {needed}."
                self._record(node, Outcome.SKIPPED, reason)
            try:
                composed = self._place_part(node, part, slot)
            except _Skip as skip:
                self._record(node, Outcome.SKIPPED, f"Input {index} is copied, because {skip}.")
                continue
            if composed:
                reason = f"Input {index} has views from an earlier fusion, which move with it into the output."
                self._record(node, Outcome.COMPOSED, reason, part.nbytes)
            else:
                self._record(node, Outcome.MADE, f"Input {index} is written straight into the output.", part.nbytes)

    def _place_part(self, node: Node, part: Tensor, slot: Slice) -> bool:
        """Puts `part` on its slot, and says whether views had to be composed for that."""
        if part.is_constant:
            raise _Skip("it is a constant, which is not in the arena")
        root, whole = self._root[part], node.output
        if root is whole:
            if self.accessors[part] != slot(self.accessors[whole]):
                raise _Skip("an earlier fusion has put it elsewhere in this output")
            return True
        steps = embed(self._path(part), slot)
        if steps is None:
            raise _Skip("an earlier fusion has made it a view of a tensor that does not fit in this output")
        moved = self._derive(root, whole, steps)
        self._check_neighbours(node, moved)
        self._link(root, whole, steps, moved)
        return any(self._links[tensor][1] for tensor in moved if tensor is not root)

    def _fuse_pad(self, node: Node) -> None:
        """The producer writes between the borders if it can. Otherwise the input may at least overlap the output."""
        source, whole = node.inputs[0], node.output
        if source.is_constant or self._root[source].size > source.size or not self._is_expendable(source):
            return
        root, lead = self._root[source], aligned(head_start(node))
        strided = self.rule is Addressing.STRIDED and source not in self._plain
        if strided and (steps := embed(self._path(source), interior(node))):
            with suppress(_Skip):
                self._link(root, whole, steps, self._derive(root, whole, steps))
                return self._record(node, Outcome.MADE, "The input is written between the borders.", source.nbytes)
        if lead < whole.nbytes and self.accessors[source].is_contiguous:
            with suppress(_Skip):
                steps = (Shift(lead, root.shape),)
                self._link(root, whole, steps, self._derive(root, whole, steps))

    def _is_expendable(self, source: Tensor) -> bool:
        """Whether the current node may write over its input."""
        needed, accessor = self._needed[self._root[source]], self.accessors[source]
        needed[:] = (t for t in needed if self.lifetimes[t].last >= self._now or t in self._inputs)
        if self.lifetimes[source].last > self._now or source in self._inputs or source in self._outputs:
            return False
        return not any(overlap(accessor, self.accessors[t]) for t in needed if t is not source)

    def _run_in_place(self, node: Node) -> None:
        for source in overwritable(node):
            if self._root[source].size > source.size and any(
                user.op in _COPIES for user in self.graph.users[node.output]
            ):
                continue  # the result is better left free to move into a concatenation
            if self.accessors[source].is_contiguous and self._is_expendable(source):
                with suppress(_Skip):
                    return self._link(node.output, source, (), self._derive(node.output, source, ()))

    def _path(self, tensor: Tensor) -> list[Step]:
        """The steps from the root to a tensor."""
        path: list[Step] = []
        while tensor in self._links:
            tensor, steps = self._links[tensor]
            path[:0] = steps
        return path

    def _derive(self, root: Tensor, parent: Tensor, steps: tuple[Step, ...]) -> dict[Tensor, Accessor]:
        """The accessors that a tree would have with its root linked to `parent`."""
        if root in self._apart:
            raise _Skip(_FRAGMENTS)
        moved: dict[Tensor, Accessor] = {}
        for tensor in self.trees[root]:
            if tensor is root:
                accessor = follow(self.accessors[parent], steps)
            else:
                accessor = follow(moved[self._links[tensor][0]], self._links[tensor][1])
            if accessor is None:
                raise _Skip("no strides express a reshape of that view")
            self._check_addressable(tensor, accessor)
            moved[tensor] = accessor
        for output in self._outputs.intersection(moved):
            others = self._outputs.intersection(self.trees[self._root[parent]])
            if any(overlap(moved[output], self.accessors[other]) for other in others):
                raise _Skip("two model outputs would share bytes")
        return moved

    def _check_addressable(self, tensor: Tensor, accessor: Accessor) -> None:
        contiguous = accessor.is_contiguous
        if contiguous and accessor.offset % ALIGNMENT == 0:
            return
        if self.rule is Addressing.CONTIGUOUS:
            flaw = f"start {accessor.offset % ALIGNMENT} bytes past a multiple of 16" if contiguous else "have gaps"
            raise _Skip(f"TFLite Micro needs contiguous, aligned tensors, and the view would {flaw}")
        if tensor in self._inputs or tensor in self._outputs:
            raise _Skip(f"a model {'input' if tensor in self._inputs else 'output'} must stay contiguous and aligned")
        for node in () if contiguous else (self.graph.producer[tensor], *self.graph.users[tensor]):
            if node.op in _COPIES:
                continue
            if node.op not in self._target.strides.operators:
                raise _Skip(f"{node.op} on {self._target.name} cannot address a strided view")
            if accessor.strides[-1] not in (0, accessor.itemsize):
                raise _Skip(f"{node.op} on {self._target.name} cannot address a view with gaps along its last axis")
        if tensor in self._plain:
            raise _Skip(_FRAGMENTS)

    def _check_neighbours(self, node: Node, moved: dict[Tensor, Accessor]) -> None:
        """A tensor that is larger than the part it holds covers other slots, which is safe only if they take turns."""
        whole = self.accessors[node.output]
        places = [(part, slot(whole)) for part, slot in zip(node.inputs, slots(node))]
        foreign = [place for part, place in places if moved.get(part) != place]
        settled = [t for t in self._near(node.output, self._blocks(moved).values()) if t is not node.output]
        covers = any(overlap(next(iter(moved.values())), place) for place in foreign)
        for tensor, accessor in moved.items():
            lifetime = self.lifetimes[tensor]
            rivals = [self.accessors[other] for other in settled if lifetime.meets(self.lifetimes[other])]
            if covers and (lifetime.last >= self._now or tensor in self._inputs):
                rivals += foreign
            if any(overlap(accessor, rival) for rival in rivals):
                raise _Skip("it shares a tensor with values that another input would overwrite while they are needed")

    def _near(self, root: Tensor, blocks: Collection[Block]) -> list[Tensor]:
        """The members of a tree that could meet these blocks, in time and in place."""
        firsts, _, lows, highs = zip(*blocks)
        first, low, high, known = min(firsts), min(lows), max(highs), self.blocks
        return [t for t in self.trees[root] if (b := known[t]).last >= first and b.low < high and low < b.high]

    def _blocks(self, moved: dict[Tensor, Accessor]) -> dict[Tensor, Block]:
        return {tensor: block(accessor, self.lifetimes[tensor]) for tensor, accessor in moved.items()}

    def _link(self, root: Tensor, parent: Tensor, steps: tuple[Step, ...], moved: dict[Tensor, Accessor]) -> None:
        top, blocks = self._root[parent], self._blocks(moved)
        if self.rule is Addressing.STRIDED:
            self._charge(top, blocks)
        self._links[root] = parent, steps
        self.accessors |= moved
        self.blocks |= blocks
        self._root |= dict.fromkeys(moved, top)
        self.trees[top] += self.trees.pop(root)
        self._needed[top] += self._needed.pop(root)

    def _charge(self, top: Tensor, moved: dict[Tensor, Block]) -> None:
        """Updates the live bytes for a link. They can rise, because a strided view holds its gaps too."""
        staying = [self.blocks[tensor] for tensor in self._near(top, moved.values())]
        before = [*disjoint(staying), *disjoint([self.blocks[tensor] for tensor in moved])]
        change = profile(disjoint([*staying, *moved.values()]), len(self._live)) - profile(before, len(self._live))
        live = self._live + change
        if (reached := live.max(where=change > 0, initial=0)) > self._peak:
            raise _Skip(f"the view would raise the memory peak from {self._peak:,} to {reached:,} bytes")
        self._live = live
