"""Runs a whole program's one TFLite file, in TFLite Micro and in the simulator."""

from functools import partial

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from nxp_backend import Simulator
from nxp_backend.fx.functional import functionalized
from nxp_backend.fx.nodes import example, outputs, placeholders
from nxp_backend.program import Method, TensorInfo
from nxp_backend.program.trees import Tree
from nxp_backend.targets import get_target
from nxp_backend.whole.stitching import stitch

from .micro import run_litert, run_micro


def all_on_cpu(function, inputs):
    """The method that runs all of `function` in TFLite Micro's own kernels. Far quicker than `compile`."""

    def info(node):
        like = example(node)
        return TensorInfo(node.name, tuple(like.shape), str(like.dtype).removeprefix("torch."), (*range(like.dim()),))

    with torch.no_grad():
        module = make_fx(lambda *given: function(*given), pre_dispatch=True)(*(x.clone() for x in inputs))
    module = functionalized(module)
    ports = (tuple(map(info, side(module.graph))) for side in (placeholders, outputs))
    return stitch(module, Method("forward", *ports, (), (), (), (), (), Tree()), get_target("imxrt700"))


class WholeFile:
    """Takes and gives real values in PyTorch's order of axes, and keeps the state. `runtime` is "simulator",
    "litert" or "micro", which gets the arena that the plan declares.
    """

    def __init__(self, method, runtime="micro"):
        self.method, (self.partition,) = method, method.partitions
        payload, self.graph = self.partition.payload, self.partition.model.graph
        runs = {"micro": partial(run_micro, arena_size=self.partition.plan.arena_bytes), "litert": run_litert}
        self._run = partial(runs[runtime], payload) if runtime in runs else Simulator(payload).run
        self._arrays = {state.input.position: state.initial for state in method.state}

    def __call__(self, *inputs):
        for x, ports in zip(inputs, self.method.input_ports, strict=True):
            for info, position in ((self.partition.inputs[port.position], port.position) for port in ports):
                stored = x.numpy().transpose(info.dim_order)
                is_real = info.quantization and x.is_floating_point()
                self._arrays[position] = info.quantization.quantize(stored) if is_real else stored.astype(info.dtype)
        results = self._run(*(self._arrays[i].reshape(tensor.shape) for i, tensor in enumerate(self.graph.inputs)))
        self._arrays |= {state.input.position: results[state.output.position] for state in self.method.state}
        given = []
        for port in filter(None, self.method.output_ports):
            info = self.partition.outputs[port.position]
            y = results[port.position].reshape(info.stored_shape).transpose(np.argsort(info.dim_order))
            given.append(info.quantization.dequantize(y) if info.quantization else y)
        return given


def assert_within_rounding(actual, expected):
    """Integers and booleans are equal. A float may be off by 3e-6 of itself plus that of the largest beside it."""
    for got, wanted in zip(actual, (np.asarray(torch.as_tensor(y).resolve_neg()) for y in expected), strict=True):
        assert got.shape == wanted.shape and got.dtype.kind == wanted.dtype.kind
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.abs(wanted) < 1e30]).max(initial=0)
            got, wanted = (np.clip(x, -1e30, 1e30) for x in (got, wanted))  # TFLite Micro's ADD has no infinity
            np.testing.assert_allclose(got, wanted, rtol=3e-6, atol=3e-6 * largest)
        else:
            np.testing.assert_array_equal(got, wanted)
