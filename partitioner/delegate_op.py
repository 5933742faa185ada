"""One PyTorch operator that stands for a whole partition.

ExecuTorch's stages each trace the program again, at a cost that grows with its nodes. With every partition already a
single node they have next to nothing to do, and cannot decompose what we had matched.

Its first result is a dummy, because ExecuTorch's verifier iterates over that tensor, and so fails on a scalar.
"""

import json
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..converters.values import inverse
from ..fx.nodes import example
from ..ir import Graph
from ..simulator import Simulator
from .conversion import Port

_library = torch.library.Library("nxp_backend", "DEF")
_library.define("partition(Tensor[] inputs, Tensor payload, str layout) -> Tensor[]")
PARTITION = torch.ops.nxp_backend.partition.default


def describe(inputs: Sequence[Port], outputs: Sequence[Port], graph: Graph) -> str:
    """The operator's `layout` argument: each tensor's order in memory, and each output's shape and dtype."""
    results = [(port.order, list(example(port.node).shape), str(t.dtype)) for port, t in zip(outputs, graph.outputs)]
    return json.dumps({"inputs": [port.order for port in inputs], "outputs": results})


class Call:
    """Runs a partition in the simulator, on PyTorch's tensors."""

    def __init__(self, payload: bytes, layout: str) -> None:
        self._simulator = Simulator(payload)
        described = json.loads(layout)
        self._input_orders = described["inputs"]
        self._output_orders = [inverse(order) for order, _, _ in described["outputs"]]

    def __call__(self, inputs: Sequence[Tensor], *_: object) -> list[Tensor]:
        # A scalar has one axis in the file.
        arrays = [np.atleast_1d(x.numpy().transpose(order)) for x, order in zip(inputs, self._input_orders)]
        results = self._simulator.run(*arrays)
        return [torch.zeros(1)] + [
            torch.from_numpy(y.transpose(order) if order else y.reshape(()))
            for y, order in zip(results, self._output_orders)
        ]


@torch.library.impl(_library, "partition", "CPU")
def _run(inputs: Sequence[Tensor], payload: Tensor, layout: str) -> list[Tensor]:
    return Call(payload.numpy().tobytes(), layout)(inputs)


@torch.library.register_fake("nxp_backend::partition")
def results_like(inputs: Sequence[Tensor], payload: Tensor, layout: str) -> list[Tensor]:
    results = [([0], [1], "float32"), *json.loads(layout)["outputs"]]
    return [torch.empty_permuted(shape, order, dtype=getattr(torch, dtype)) for order, shape, dtype in results]
