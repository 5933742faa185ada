"""Small .pte files built by hand around IR graphs, so that runtime and board tests do not depend on the compiler."""

import warnings
from functools import cache

import numpy as np
import torch
import torch.ao.quantization.fx._decomposed
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import nn

from nxp_backend import tflite
from nxp_backend.ir import Builder, Op, Quantization, Window
from nxp_backend.memory import plan
from nxp_backend.runtime import read
from nxp_backend.targets import get_target

Q = Quantization.of(1 / 32, 3)
UNCHECKED = EdgeCompileConfig(_check_ir_validity=False)


def quantize(x, q=Q):
    return torch.ops.quantized_decomposed.quantize_per_tensor(x, q.scale, q.zero_point, -128, 127, torch.int8)


def dequantize(x, q=Q):
    return torch.ops.quantized_decomposed.dequantize_per_tensor(x, q.scale, q.zero_point, -128, 127, torch.int8)


def example(tensor):
    zeros = torch.zeros(tensor.shape, dtype=getattr(torch, tensor.dtype.name))
    return zeros.permute(0, 3, 1, 2) if tensor.rank == 4 else zeros


def planned(graph):
    result = plan(graph, get_target("imx93"))
    return tflite.write(result.graph, result.offline, result.strided)


def delegate_calls(data):
    """The backend, payload and arguments of each."""
    method = read(data).methods["forward"].plan
    calls = [call for call in method.calls if not isinstance(call.callee, str)]
    assert all(call.callee.payload.start % 16 == 0 for call in calls)
    return [
        (
            c.callee.backend,
            data[c.callee.payload.start : c.callee.payload.stop],
            [method.values[i] for i in c.arguments],
        )
        for c in calls
    ]


def delegate(graph, target="imx93", payload=None):
    """A module that becomes one delegate call. Its 4-D arguments are channels-last."""

    class Shapes(nn.Module):
        def forward(self, *inputs):
            return tuple(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in outputs)

    outputs = [example(tensor) for tensor in graph.outputs]
    program = torch.export.export(Shapes(), tuple(map(example, graph.inputs)))
    specs = [CompileSpec("target", target.encode())]
    return LoweredBackendModule(program, "NxpBackend", payload or planned(graph), specs)


def export(methods, constant_methods=None, partitioner=None, **config):
    """`methods` maps names to a module and its example arguments."""
    import executorch.kernels.quantized  # noqa: F401

    with warnings.catch_warnings(action="ignore"):
        programs = {name: torch.export.export(*arguments) for name, arguments in methods.items()}
        edge = to_edge(programs, constant_methods, compile_config=UNCHECKED)
        edge = edge.to_backend(partitioner) if partitioner else edge
        config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["total"])], **config)
        return edge.to_executorch(config).buffer


def program(module, *inputs, **config):
    return export({"forward": (module, inputs)}, **config)


@cache
def convolution_graph():
    b = Builder()
    weights = np.random.default_rng(0).integers(-127, 128, (4, 3, 3, 3), np.int8)
    kernel = b.constant(weights, Quantization.of([1 / 512] * 4))
    x = b.input((1, 6, 5, 3), Q, name="image")
    y = b.windowed(Op.CONV_2D, x, kernel, windows=[Window(3, before=1, after=1)] * 2)
    return b.finish(y, names=["features"])


@cache
def accumulator_graph():
    """(total, x) -> (total - x, total + x), where the sum is the next total."""
    b = Builder()
    total, x = b.input((1, 4), Q, name="total"), b.input((1, 4), Q, name="x")
    return b.finish(b.emit(Op.SUB, total, x), b.emit(Op.ADD, total, x), names=["difference", "sum"])


class Wrapped(nn.Module):
    def __init__(self, graph, target="imx93", payload=None, after=lambda y: y):
        super().__init__()
        self.npu, self.after = delegate(graph, target, payload), after

    def forward(self, x):
        return self.after(dequantize(self.npu(quantize(x))[0]))


class Accumulator(nn.Module):
    INITIAL = torch.tensor([[0.5, -0.25, 1.0, 0.0]])

    def __init__(self, target):
        super().__init__()
        self.npu = delegate(accumulator_graph(), target)
        self.register_buffer("total", self.INITIAL.clone())

    def forward(self, x):
        difference, total = self.npu(quantize(self.total), quantize(x))
        self.total.copy_(dequantize(total))
        return dequantize(difference)


IMAGE = torch.randn(1, 3, 6, 5, generator=torch.Generator().manual_seed(0)).to(memory_format=torch.channels_last)


@cache
def convolution(target="imx93"):
    return program(Wrapped(convolution_graph(), target), IMAGE)


@cache
def accumulator(target="imx93"):
    return program(Accumulator(target), torch.zeros(1, 4))


@cache
def mixed(target="imx93"):
    """Two partitions with CPU operators between them."""

    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Wrapped(convolution_graph(), target), delegate(accumulator_graph(), target)
            self.register_buffer("table", torch.arange(12.0).reshape(3, 4) / 8)

        def forward(self, image, row):
            pooled = self.first(image).contiguous().amax((2, 3))
            looked_up = torch.sin(nn.functional.embedding(row, self.table))
            return tuple(map(dequantize, self.second(quantize(pooled), quantize(looked_up))))

    return program(Mixed(), IMAGE, torch.tensor([1]))
