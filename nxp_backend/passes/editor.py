"""The one driver: it owns traversal, rewiring, dead nodes, common subexpressions and the fixed point."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ..errors import GraphError, UnsupportedError
from ..ir import Builder, Graph, Node, Op, Tensor, Window
from ..ir.builder import needed_for
from ..ir.ops import OPAQUE, has_unquantized_values
from ..refusals import Code, Refusal
from ..targets import Target

# What stands in for the output of the node that a rule looked at, or for each of several tensors.
Replacement = Tensor | Mapping[Tensor, Tensor] | None

_REWRITES_PER_NODE = 200
# Wide rules go by estimates of cost, so nothing proves that they would ever stop.
_WIDE_SWEEPS = 4


@dataclass(frozen=True)
class Rewrite:
    ops: frozenset[Op]
    apply: Callable[[Editor, Node], Replacement]
    is_tuned: bool = False  # found faster in Vela's estimates, so any other target's cycle model must agree

    @property
    def name(self) -> str:
        return self.apply.__name__


class Stage(NamedTuple):
    """`wide` rules weigh a whole region, so each waits until no `local` rule has anything left to do."""

    local: Sequence[Rewrite]
    wide: Sequence[Rewrite] = ()


def rewrite(*ops: Op, is_tuned: bool = False) -> Callable[[Callable[[Editor, Node], Replacement]], Rewrite]:
    """Makes a rule of a function that builds a replacement for a node of one of `ops`, or gives None."""
    return lambda function: Rewrite(frozenset(ops), function, is_tuned)


class Editor(Builder):
    """A graph under change. Rules query it, and build on it: their nodes join the graph only if all goes well."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(self._refuse)
        self.target = target
        # Notes that spare wide rules from repeating themselves: for one sweep, and for good.
        self.settled: set[Hashable] = set()
        self.weighed: set[Hashable] = set()
        self._graph = graph
        self._outputs = list(graph.outputs)
        self._is_output = set(graph.outputs)
        self._producer: dict[Tensor, Node] = {}
        self._readers: dict[Tensor, dict[Tensor, None]] = defaultdict(dict)  # by the readers' outputs
        self._position: dict[Tensor, int] = {}
        self._computed: dict[Hashable, list[Node]] = defaultdict(list)
        self._constants: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()
        self._allowance = _REWRITES_PER_NODE * len(graph.nodes)
        self._queue: deque[Tensor] = deque()
        self._queued: set[Tensor] = set()
        for position, node in enumerate(graph.nodes):
            self._link(node)
            self._position[node.output] = position
        self._prune(node.output for node in graph.nodes)

    def producer(self, tensor: Tensor, *ops: Op) -> Node | None:
        """The node that writes `tensor`, provided that it is one of `ops` if any are given."""
        node = self._producer.get(tensor)
        return node if node and (not ops or node.op in ops) else None

    def private_producer(self, tensor: Tensor, *ops: Op) -> Node | None:
        """Like `producer`, for a tensor that only one node reads."""
        return self.producer(tensor, *ops) if self.is_private(tensor) else None

    def readers(self, tensor: Tensor) -> list[Node]:
        return [self._producer[output] for output in self._readers[tensor]]

    def is_input(self, tensor: Tensor) -> bool:
        return tensor in self._graph.inputs

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self._is_output

    def is_private(self, tensor: Tensor) -> bool:
        return len(self._readers[tensor]) == 1 and tensor not in self._is_output

    def like_windowed(self, node: Node, *inputs: Tensor, windows: Sequence[Window]) -> Tensor:
        """Like `like`, for a convolution or pooling with other windows."""
        outer, self.origin = self.origin, node.origin
        output = self.windowed(
            node.op, *inputs, windows=windows, quantization=node.output.quantization, activation=node["activation"]
        )
        self.origin = outer
        return output

    def once(self, function: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
        """A constant made by `function`, and made once: the steps of an unrolled loop share their weights."""
        constant = self._constants.get(key := (function, *arguments)) or function(*arguments)
        return self._constants.setdefault(key, constant)

    def in_order(self, nodes: Iterable[Node]) -> list[Node]:
        """Writers before readers, and otherwise as near to the first order as can be."""
        waiting = {node.output: node for node in nodes}
        stack = sorted(waiting, key=self._position.__getitem__)[::-1]
        ordered = []
        while stack:
            node = waiting.get(stack[-1])
            if node and (missing := [tensor for tensor in node.inputs if tensor in waiting]):
                stack.extend(reversed(missing))
            elif waiting.pop(stack.pop(), None) and node:
                ordered.append(node)
        return ordered

    def run(self, stage: Stage) -> None:
        """Applies the rules, the earlier ones first, until none applies."""
        local, wide = ({op: [rule for rule in rules if op in rule.ops] for op in Op} for rules in stage)
        allowance, wide_sweeps = None, 0
        while allowance != self._allowance:
            allowance = self._allowance
            self.settled.clear()
            self._computed.clear()
            self._visit(node.output for node in self.in_order(self._producer.values()))
            self._drain(local)
            if (wide_sweeps := wide_sweeps + 1) > _WIDE_SWEEPS:
                continue
            for tensor in [node.output for node in self.in_order(self._producer.values()) if wide[node.op]]:
                if (node := self._producer.get(tensor)) and any(self._attempt(rule, node) for rule in wide[node.op]):
                    self._drain(local)

    def _drain(self, rules: Mapping[Op, Sequence[Rewrite]]) -> None:
        while self._queue:
            self._queued.remove(tensor := self._queue.popleft())
            if (node := self._producer.get(tensor)) is None:
                continue
            if twin := self._twin(node):
                self._rewire(tensor, twin.output)
                self._prune([tensor])
                self._allowance -= 1
            else:
                any(self._attempt(rule, node) for rule in rules[node.op])

    def graph(self) -> Graph:
        builder = Builder()
        builder.inputs, builder.nodes = list(self._graph.inputs), self.in_order(self._producer.values())
        return builder.finish(*self._outputs, names=[tensor.name for tensor in self._graph.outputs])

    def _refuse(self, node: Node) -> Refusal | None:
        return self.target.refusal(node) if node.activations else Refusal(Code.IDLE, "it reads only constants")

    def _twin(self, node: Node) -> Node | None:
        """Another node that computes the same."""
        alike = self._computed[_signature(node)]
        alike[:] = [other for other in alike if other is not node and self._producer.get(other.output) is other]
        for other in alike:
            if all(a is b or np.array_equal(a.values, b.values) for a, b in zip(node.inputs, other.inputs)):
                return other
        alike.append(node)
        return None

    def _attempt(self, rule: Rewrite, node: Node) -> bool:
        if has_unquantized_values(node) and node.op is not Op.RESHAPE:
            return False
        self.nodes, self.origin = [], node.origin
        try:
            result = rule.apply(self, node)
        except UnsupportedError:
            return False
        except GraphError as error:
            raise GraphError(f"the rewrite {rule.name} broke {node.op}: {error}") from error
        if result is None:
            return False
        changes = {node.output: result} if isinstance(result, Tensor) else result
        if any(new.is_constant for new in changes.values()) or (rule.is_tuned and not self._is_faster(changes)):
            return False
        for old, new in changes.items():
            if (old.shape, old.dtype, old.quantization) != (new.shape, new.dtype, new.quantization):
                raise GraphError(f"the rewrite {rule.name} changed the shape or quantization of a tensor")
        self._allowance -= 1
        if self._allowance < 0:
            raise GraphError(f"the rewrite {rule.name} never comes to rest")
        for made in self.nodes:
            self._link(made)
            self._position[made.output] = self._position[node.output]
        fresh = [made.output for made in self.nodes]
        self._visit(fresh)
        for old, new in changes.items():
            self._rewire(old, new)
        self._prune([*changes, *fresh])
        return True

    def _is_faster(self, changes: Mapping[Tensor, Tensor]) -> bool:
        """Whether the new nodes take fewer cycles than those that nothing would read any more."""
        if (model := self.target.cycle_model) is None:
            return self.target.uses_vela  # whose estimates the rules were tuned on
        made = needed_for(list(changes.values()), self.nodes)
        kept = self._is_output.union(changes.values(), *(node.inputs for node in made))
        freed = list(changes)
        for tensor in freed:
            for source in self._producer[tensor].activations:
                is_unread = source not in kept and all(reader in freed for reader in self._readers[source])
                if is_unread and source in self._producer and source not in freed:
                    freed.append(source)
        return sum(map(model.cycles, made)) < sum(model.cycles(self._producer[tensor]) for tensor in freed)

    def _rewire(self, old: Tensor, new: Tensor) -> None:
        for reader in self.readers(old):
            self._link(replace(reader, inputs=tuple(new if tensor is old else tensor for tensor in reader.inputs)))
            self._visit([reader.output])
        del self._readers[old]
        if old in self._is_output:
            self._outputs = [new if tensor is old else tensor for tensor in self._outputs]
            self._is_output = set(self._outputs)

    def _link(self, node: Node) -> None:
        self._producer[node.output] = node
        for tensor in node.activations:
            self._readers[tensor][node.output] = None

    def _prune(self, suspects: Iterable[Tensor]) -> None:
        stack = list(suspects)
        while stack:
            tensor = stack.pop()
            if self.is_private(tensor):  # which many rules wait for
                self._visit(self._readers[tensor])
            elif not (self._readers[tensor] or tensor in self._is_output) and self._is_prunable(tensor):
                for source in self._producer.pop(tensor).activations:
                    self._readers[source].pop(tensor, None)
                    stack.append(source)

    def _is_prunable(self, tensor: Tensor) -> bool:
        return tensor in self._producer and self._producer[tensor].op not in OPAQUE

    def _visit(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self._queued:
                self._queued.add(tensor)
                self._queue.append(tensor)


def _signature(node: Node) -> Hashable:
    """Equal for nodes that compute the same. Constants count only by their first values, to keep this cheap."""
    inputs = tuple(t if t.data is None else (t.shape, t.quantization, t.data.flat[:8].tobytes()) for t in node.inputs)
    return node.op, inputs, node.output.quantization, frozenset(node.options.items())
