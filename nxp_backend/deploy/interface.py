"""A program's inputs, outputs and state as the tensors of its one partition."""

from dataclasses import dataclass

from ..ir.ops import has_calls
from ..program import Method, TensorInfo

STATEFUL_RUNS = 3


@dataclass(frozen=True)
class Slot:
    """An input or output that firmware deals with."""

    label: str  # Such as input0, numbered as in the PyTorch model.
    number: int
    position: int  # Among the partition's inputs, or among its outputs.
    tensor: TensorInfo


class Interface:
    """Of a method that is one partition, as `whole_method` gives it."""

    def __init__(self, method: Method, is_tflite: bool = False) -> None:
        self.method, self.partition, self.is_tflite = method, method.partitions[0], is_tflite
        self.inputs = [
            Slot(
                f"input{number}" + f"_{copy}" * bool(copy), number, port.position, self.partition.inputs[port.position]
            )
            for number, ports in enumerate(method.input_ports)
            for copy, port in enumerate(ports)
        ]
        self.outputs = [
            Slot(f"output{number}", number, port.position, self.partition.outputs[port.position])
            for number, port in enumerate(method.output_ports)
            if port
        ]

    @property
    def labelled(self) -> list[tuple[str, TensorInfo]]:
        return [(slot.label, slot.tensor) for slot in (*self.inputs, *self.outputs)]

    @property
    def arguments(self) -> list[int]:
        """The numbers of the model's inputs that are tensors."""
        return [number for number in range(len(self.method.inputs)) if number not in self.method.fixed]

    @property
    def has_variables(self) -> bool:
        """Whether the interpreter may keep state of its own."""
        return has_calls(self.partition.model.graph)

    @property
    def resource_variables(self) -> int:
        nodes = (node for subgraph in self.partition.model.decoded for nodes in subgraph for node in nodes)
        return len({node["operator"].variable for node in nodes if node.name == "VAR_HANDLE"})

    @property
    def runs(self) -> int:
        """How often the self-test runs the model: enough for state to come round."""
        return STATEFUL_RUNS if self.method.state or self.has_variables else 1
