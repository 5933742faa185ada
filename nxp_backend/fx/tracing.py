"""Writes a PyTorch function into a graph, in place of one node.

The function runs once on real tensors: zeros for activations, and the true values of constants. What it computes from
constants alone is therefore folded, and the whole costs far less than an export.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..errors import UnsupportedError
from ..internals import TorchDispatchMode, current_dispatch_mode, pytree, schema, without_dispatch_modes
from ..refusals import Code, Refusal
from .constants import Constants
from .nodes import (
    VIEWS,
    aten,
    derive,
    example,
    has_static_shape,
    is_getitem,
    leave_in_float,
    stand_in,
    zeros_for,
)

_SHAPE_QUERIES = {aten.sym_size, aten.sym_numel, aten.sym_stride, aten.size, aten.is_contiguous, aten.dim}


class _Recorder(TorchDispatchMode):
    def __init__(self, parent: Node, constants: Constants) -> None:
        super().__init__()
        self.parent, self.constants = parent, constants
        self.traced: dict[int, tuple[torch.Tensor, Node]] = {}  # holds the tensor so that its id stays its own
        self.stored: dict[int, tuple[torch.Tensor, Node]] = {}
        self.cpu_reason: Refusal | None = None

    def argument(self, node: Node) -> Any:
        if node in self.constants:
            return self.constants[node].clone()
        value = zeros_for(node)
        self.traced[id(value)] = value, node
        return value

    def node_for(self, tensor: torch.Tensor) -> Node:
        if id(tensor) in self.traced:
            return self.traced[id(tensor)][1]
        if id(tensor) not in self.stored:
            self.stored[id(tensor)] = tensor, self.constants.add(tensor)
        return self.stored[id(tensor)][1]

    def record(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        node = derive(self.parent, function, *args, like=stand_in(self.parent.graph, result), **kwargs)
        if self.cpu_reason:
            leave_in_float(node, self.cpu_reason)
        if isinstance(result, torch.Tensor):
            self.traced[id(result)] = result, node
        else:
            for index, item in enumerate(result):
                self.record(operator.getitem, (node, index), {}, item)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.overloadpacket in _SHAPE_QUERIES or self.traced.keys().isdisjoint(
            map(id, pytree.tree_leaves((args, kwargs)))
        ):
            return result
        if schema(func).is_mutable or not all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(result)):
            raise UnsupportedError(f"it would need {func.overloadpacket}", Code.NO_CONVERTER)
        with without_dispatch_modes():
            nodes = pytree.tree_map_only(torch.Tensor, self.node_for, (args, kwargs))
            self.record(aten.reshape.default if func in VIEWS else func, nodes[0], nodes[1], result)
        return result


def _recorder() -> _Recorder:
    recorder = current_dispatch_mode()
    assert isinstance(recorder, _Recorder)
    return recorder


def is_constant(tensor: torch.Tensor) -> bool:
    """Whether a function that is being traced has the tensor's true values."""
    return id(tensor) not in _recorder().traced


@contextmanager
def on_cpu(reason: Refusal) -> Iterator[None]:
    """What a function that is being traced computes in this block is meant for the CPU."""
    _recorder().cpu_reason = reason
    yield
    _recorder().cpu_reason = None


def inserted(parent: Node, function: Callable[..., Any], *args: Any) -> Node:
    """As `derive`, but it works out the result's shape."""
    return derive(parent, function, *args, like=stand_in(parent.graph, function(*map_arg(args, zeros_for))))


def expand(node: Node, function: Callable[..., Any], constants: Constants) -> None:
    """Replaces the node by what `function` makes of its arguments, unless that declines."""
    with suppress(UnsupportedError):
        Expansion(node, function, constants).commit()


class Expansion:
    """Puts what `function` makes of `node`'s arguments in the node's place, until `commit` or `undo`."""

    def __init__(self, node: Node, function: Callable[..., Any], constants: Constants) -> None:
        self._node, self._previous = node, node.prev
        self._replaced = [user for user in node.users if is_getitem(user)] or [node]
        self._readers = {user: (user.args, user.kwargs) for old in self._replaced for user in old.users}
        self._constants = constants
        try:
            results = self._trace(function)
        except UnsupportedError:
            self.undo()
            raise
        for old, new in zip(self._replaced, results):
            old.replace_all_uses_with(new)

    def operators(self) -> list[Node]:
        """The new nodes that compute something which is used."""
        for node in reversed(self._new_nodes()):
            if not node.users:
                node.graph.erase_node(node)
        return [node for node in self._new_nodes() if node not in self._constants and not is_getitem(node)]

    def commit(self) -> None:
        for node in dict.fromkeys([*self._replaced, self._node]):
            node.graph.erase_node(node)

    def undo(self) -> None:
        for user, (args, kwargs) in self._readers.items():
            user.args, user.kwargs = args, kwargs
        for node in reversed(self._new_nodes()):
            node.graph.erase_node(node)

    def _new_nodes(self) -> list[Node]:
        nodes, node = [], self._previous.next
        while node is not self._node:
            nodes.append(node)
            node = node.next
        return nodes

    def _trace(self, function: Callable[..., Any]) -> list[Node]:
        node = self._node
        if not all(map(has_static_shape, (node, *node.all_input_nodes))):
            raise UnsupportedError
        recorder = _Recorder(node, self._constants)
        # Only in inference mode do composite operators such as `linear` reach the recorder whole.
        with node.graph.inserting_before(node), torch.inference_mode():
            args, kwargs = map_arg((node.args, node.kwargs), recorder.argument)
            try:
                with recorder:
                    result = function(*args, **kwargs)
            except (RuntimeError, IndexError) as error:  # PyTorch's verdict on a dtype or a rank that is out of scope
                raise UnsupportedError(f"its decomposition does not take these arguments: {error}") from error
            if result is NotImplemented:
                raise UnsupportedError
            results = [result if old is node else result[old.args[1]] for old in self._replaced]
            for old, new in zip(self._replaced, results):
                if new is None:
                    raise UnsupportedError(f"its result {old.args[1]} is used, and the NPU lacks it", Code.INDICES)
                like = example(old)
                if not isinstance(new, torch.Tensor) or (new.shape, new.dtype) != (like.shape, like.dtype):
                    raise UnsupportedError
            return [recorder.node_for(new) for new in results]
