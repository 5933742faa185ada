"""Runs the CALLs that keep values from one run to the next: resource variables, their set-up, and LSTMs."""

import copy
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..errors import FileFormatError
from ..ir import Graph, Node, Op, Tensor
from ..tflite.calls import LSTM, Kept
from .lstm import Lstm

Array = np.ndarray


def noise(tensor: Tensor, random: np.random.Generator) -> Array:
    """Wide integers may be indices, and 0 is the one that every table has."""
    if tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 2:
        return np.frombuffer(random.bytes(tensor.nbytes), tensor.dtype).reshape(tensor.shape)
    if tensor.dtype.kind == "f":
        return np.array(random.uniform(0.1, 1, tensor.shape), tensor.dtype)
    return np.zeros(tensor.shape, tensor.dtype)


class State:
    """`run_setup` runs a subgraph on a state.

    With `stand_ins`, an operator that we cannot run gives noise that depends on its operands. Two files that hold the
    same such operators can then be compared.
    """

    def __init__(self, run_setup: Callable[[Graph, "State"], Any], stand_ins: bool) -> None:
        self._run_setup, self._stand_ins = run_setup, stand_ins
        self._values: dict[Hashable, Any] = {}  # An array here is replaced, and never changed.
        self._results: Sequence[Array] = ()  # of the last CALL
        self._lstms: dict[Kept, Lstm] = {}

    def reset(self) -> None:
        self._values = {}

    def copy(self) -> "State":
        other = copy.copy(self)
        other._values = dict(self._values)
        return other

    def evaluate(self, node: Node, inputs: Sequence[Array]) -> Array:
        """A CALL's results are read before the next CALL runs."""
        if node.op is Op.RESULT:
            return self._results[node["position"]]
        self._results = self.call(node, inputs[1:])
        return inputs[0]

    def call(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        kept, values = node["operator"], self._values
        if kept.refusal:
            if not self._stand_ins:
                raise FileFormatError(f"{node.name} {kept.refusal}.")
            given = (array.tobytes() for array, x in zip(operands, node.inputs[1:]) if not x.is_constant)
            random = np.random.default_rng(zlib.crc32(b"".join(given)))
            return [noise(kept.tensors[index], random) for index in kept.results]
        if node.name == LSTM:
            lstm = self._lstms[kept] = self._lstms.get(kept) or Lstm(kept)
            hidden, cell = node.inputs[-2:]
            state = (values.get(variable, variable.values) for variable in (hidden, cell))
            result, values[hidden], values[cell] = lstm(operands[0], *state)
            return [result]
        if node.name == "READ_VARIABLE":
            y = kept.tensors[kept.results[0]]
            # TFLite Micro fills a variable that was never assigned with the low byte of its zero point.
            stored = values.get(kept.variable) or bytes([y.zero % 256]) * y.nbytes
            return [np.frombuffer(stored, y.dtype).reshape(y.shape)]
        if node.name == "ASSIGN_VARIABLE":
            values[kept.variable] = operands[1].tobytes()
        elif kept.setup and kept not in values:
            values[kept] = self._run_setup(kept.setup, self)
        return ()
