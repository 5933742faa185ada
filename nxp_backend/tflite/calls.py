"""Operators that the IR has no form for. Each becomes a CALL, which goes through the compiler untouched."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..errors import GraphError
from ..ir import Builder, Graph, Node, Op, Origin, Tensor
from .operands import MAX_OPERATIONS, need, quantized, typed
from .tables import listed
from .vocabulary import names_of

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
VARIABLE_OPERATORS = frozenset({"VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"})
FIRST_TOKEN = Builder.constant(np.empty(0, np.int8))
_MAX_STEPS = 1 << 16
# Of an LSTM's 24 inputs: the sequence, the gates' weights for it and for the state, their biases, and the two states.
_LSTM_INPUTS = [*range(9), *range(12, 16), 18, 19]


@dataclass(frozen=True, eq=False)
class Kept:
    """An operator as its file has it. What lies outside the planned arena, such as a variable, counts as a constant."""

    source: Any  # the whole file's tables
    subgraph: Any
    table: Any
    tensors: Mapping[int, Tensor]  # its inputs and outputs, by their indices there
    refusal: str = ""  # why the simulator cannot run it
    variable: tuple[bytes, bytes] | None = None  # the one that it names, reads or assigns
    setup: Graph | None = None  # what CALL_ONCE runs

    @property
    def code(self) -> Any:
        return self.source.operatorCodes[self.table.opcodeIndex]

    @property
    def is_too_new(self) -> bool:
        """Whether it has a table of options that the schema's objects cannot hold."""
        kinds = (
            (self.table.builtinOptionsType, schema.BuiltinOptions),
            (self.table.builtinOptions2Type, schema.BuiltinOptions2),
        )
        return any(kind not in names_of(known) for kind, known in kinds)

    @property
    def inputs(self) -> list[int]:
        return [index for index in listed(self.table.inputs) if index != -1]

    @property
    def results(self) -> list[int]:
        return [index for index in listed(self.table.outputs) if not self.tensors[index].is_constant]

    def nodes(self, name: str, token: Tensor, origin: Origin) -> list[Node]:
        inputs = (token, *map(self.tensors.__getitem__, self.inputs))
        call = Node(Op.CALL, inputs, Tensor((0,), token.dtype), {"name": name, "operator": self}, origin)
        outputs = enumerate(map(self.tensors.__getitem__, self.results))
        return [
            call,
            *(Node(Op.RESULT, (call.output,), y, {"position": n, "shape": y.shape}, origin) for n, y in outputs),
        ]


def check_lstm(kept: Kept, variables: Sequence[Tensor]) -> None:
    """That it is the one kind that TFLite Micro runs, which is Keras's."""
    options, given = kept.table.builtinOptions, [n for n, index in enumerate(listed(kept.table.inputs)) if index != -1]
    need(isinstance(options, schema.UnidirectionalSequenceLSTMOptionsT), "its options")
    need(given == _LSTM_INPUTS and len(kept.results) == 1, "four gates, and no peephole, projection or layer norm")
    need(options.fusedActivationFunction == schema.ActivationFunctionType.TANH, "the activation TANH")
    need(math.isfinite(options.cellClip), "a finite limit on its cell")
    x, *constants, hidden, cell, y = (kept.tensors[index] for index in kept.inputs + kept.results)
    need(x.rank == 3 and hidden.rank == 2 and x.size and hidden.size, "a sequence of rank 3, and a state of rank 2")
    (batch, steps), width = x.shape[:2][:: -1 if options.timeMajor else 1], hidden.shape[1]
    shapes = [*[(width, x.shape[2])] * 4, *[(width, width)] * 4, *[(width,)] * 4, (*x.shape[:2], width)]
    need([t.shape for t in (*constants, y)] == shapes and hidden.size == cell.size == batch * width, "shapes that fit")
    need(
        all(t.is_constant for t in constants) and list(variables) == [hidden, cell], "constant weights, and two states"
    )
    need(steps <= _MAX_STEPS and 4 * y.size * (width + x.shape[2]) <= MAX_OPERATIONS, "a shorter sequence")
    if x.dtype.kind == "f":
        for tensor in (x, *constants, hidden, cell, y):
            typed(tensor, np.dtype("f4"))
        return
    quantized(x, np.dtype("i1"), np.dtype("i2"))
    for tensor in (hidden, y):
        quantized(tensor, x.dtype)
    quantized(cell, np.dtype("i2"))
    for weights in constants[:8]:
        quantized(weights, np.dtype("i1"))
    for bias in constants[8:]:
        typed(bias, np.dtype(f"i{4 * x.dtype.itemsize}"))
    need(not any(weights.zero for weights in constants[:8]), "weights quantized with zero point 0")
    if not 2**-30 <= cell.q.scale <= 1:
        raise GraphError(f"has a cell with {cell.q}")
