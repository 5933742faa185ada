"""Runs a TFLite file on the host, in its planned arena."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..ir import Tensor
from ..tflite import read
from .checks import checked_inputs
from .evaluator import Evaluator, evaluate


class Simulator:
    def __init__(self, model: bytes | str | os.PathLike[str], plan: str = "strided") -> None:
        parsed = read(Path(model).read_bytes() if isinstance(model, str | os.PathLike) else model)
        self.graph = parsed.graph
        self.inputs, self.outputs = self.graph.inputs, self.graph.outputs
        self.arena = (plan == "strided" and parsed.strided) or parsed.offline

    def run(self, *arrays: ArrayLike) -> tuple[np.ndarray, ...]:
        if (arena := self.arena) is None:
            return Evaluator(self.graph).run(*arrays)
        memory = np.zeros(arena.size, np.uint8)

        def view(tensor: Tensor) -> np.ndarray:
            if tensor.data is not None:
                return tensor.data
            place = arena.accessors[tensor]
            return np.ndarray(place.shape, tensor.dtype, memory, place.offset, place.strides)

        for tensor, array in zip(self.inputs, checked_inputs(self.inputs, arrays)):
            view(tensor)[...] = array
        for node in self.graph.nodes:
            if not arena.is_free(node):
                view(node.output)[...] = evaluate(node, [view(tensor) for tensor in node.inputs])
        return tuple(view(tensor).copy() for tensor in self.outputs)

    def trace(self, *arrays: ArrayLike) -> dict[Tensor, np.ndarray]:
        return Evaluator(self.graph).trace(*arrays)
