"""A program as the one TFLite file that TFLite Micro or LiteRT runs."""

from typing import Any

from ..errors import ToolError
from ..tflite.tables import tables_of
from ..vendor import compile_for_npu
from ..vendor.model import operators_of
from ..whole import whole_method
from .deployment import Deployment, Request
from .golden import Runner, checked
from .interface import Interface


class SingleFile:
    """`model` is what the vendor's compiler made of the partition, unless the request is for the CPU."""

    def __init__(self, request: Request) -> None:
        program, target = request.program, request.target
        self._target, self.interface = target, Interface(whole_method(program), program.is_tflite)
        self.partition = partition = self.interface.partition
        # Where each of the partition's inputs and outputs is in the file's lists.
        self.places = {"input": [*range(len(partition.inputs))], "output": [*range(len(partition.outputs))]}
        self.run: Runner | None = None  # Gives the results of `data` itself, where its NPU can be simulated.
        if request.cpu:
            self.model, self.data, self.cpu_operators = (
                None,
                partition.payload,
                operators_of(tables_of(partition.payload)),
            )
            return
        (model,) = compile_for_npu([partition.payload], target, program.goal.room(target))
        if len(model.cpu_operators) == len(model.operators):
            raise ToolError(f"{model.tool} put nothing on the NPU. For files that run on the CPU, give the option cpu.")
        self.model, self.data, self.cpu_operators = model, model.data, model.cpu_operators
        self.run = checked(model, partition, target)
        self.places = {
            "input": [model.listed_inputs.index(tensor) for tensor in model.inputs],
            "output": [model.listed_outputs.index(tensor) for tensor in model.outputs],
        }

    def deployment(self, runtime: str, **figures: Any) -> Deployment:
        kernels = tuple(sorted({operator.name for operator in self.cpu_operators}))
        return Deployment.of(
            self._target, runtime, [self.model] if self.model else [], kernels, len(self.data), **figures
        )
