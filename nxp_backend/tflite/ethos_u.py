"""Finds the command streams in a `.tflite` that Vela compiled, or in the payload of ExecuTorch's `EthosUBackend`."""

import struct
from collections import Counter
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, cast

import numpy as np

from ..errors import FileFormatError, GraphError
from ..ir import Accessor, Arena, Graph, Node, Op, Origin, Tensor
from ..ir.verify import verify_bounds
from . import metadata
from .calls import FIRST_TOKEN, Kept
from .reader import MAX_BYTES, Model, Reader, Source
from .tables import as_format_errors
from .vocabulary import VELA_OPERATOR


class _Custom(StrEnum):
    ETHOS_U = VELA_OPERATOR


NPU = cast(Op, _Custom.ETHOS_U)  # The IR has no such operator. A call of the NPU is one node for each of its outputs.

_CUSTOM_NAME = f"custom {NPU.value!r}"
_FIRST_BLOCK = b"vela_bin_stream\0"
_BLOCK = struct.Struct("<16sIB11x")  # A name, a length, and whether the data is in another file.
_PORT = struct.Struct("<6i3i")  # A shape, then an item size, an offset and a region.
# An ExecuTorch payload does not state the size of the fast memory. This is what NXP's Vela settings allow.
_FAST_BYTES = 384 << 10


@dataclass(frozen=True)
class Call:
    """`scratch` is region 1, and holds the call's inputs and outputs. `fast` is region 2. Both lie in the arena."""

    commands: bytes
    constants: bytes
    scratch: Tensor
    fast: Tensor
    outputs: tuple[Tensor, ...]

    def nodes(self, inputs: tuple[Tensor, ...]) -> list[Node]:
        if not (inputs and self.outputs) or any(tensor.is_constant for tensor in (*inputs, *self.outputs)):
            raise GraphError("an NPU operator needs inputs and outputs, and none of them constant")
        return [Node(NPU, inputs, output, {"call": self}) for output in self.outputs]


def read_any(data: bytes) -> Model:
    """Takes any valid file, and makes a CALL of each operator that the IR lacks.

    In one that Vela has compiled, the model's `offline` plan is Vela's.
    """
    with as_format_errors():
        if data.startswith(_FIRST_BLOCK):
            return _read_blocks(data)
        return _VelaReader(Source(data)).model()


def _bytes(count: int) -> Tensor:
    if not 0 <= count <= MAX_BYTES:
        raise FileFormatError(f"The file is corrupt or too large: the NPU needs {count} bytes of memory.")
    return Tensor((count,), np.dtype(np.uint8))


def _placed(graph: Graph, offsets: dict[Tensor, int]) -> Arena:
    """What Vela did not place comes after the rest."""
    size = max((offset + tensor.nbytes for tensor, offset in offsets.items()), default=0)
    calls = (node["call"] for node in graph.nodes if node.op is NPU)
    for tensor in (*graph.tensors, *(region for call in calls for region in (call.scratch, call.fast))):
        if not tensor.is_constant and tensor not in offsets:
            offsets[tensor] = size + -size % metadata.ALIGNMENT
            size = offsets[tensor] + tensor.nbytes
    views = {tensor: Accessor.dense(offset, tensor.shape, tensor.dtype.itemsize) for tensor, offset in offsets.items()}
    arena = Arena(_bytes(size).size, views)
    verify_bounds(arena)
    return arena


class _VelaReader(Reader):
    def __init__(self, source: Source, number: int = 0) -> None:
        super().__init__(source, number)
        self._fast: dict[int, Tensor] = {}  # The plan gives it a place, which the driver does not use.
        self._writers = Counter[int]()
        if _CUSTOM_NAME in source.names:
            for table in map(self.subgraph.Operators, range(self.subgraph.OperatorsLength())):
                self._writers.update(
                    self.listed(table.OutputsAsNumpy()) * (source.names[table.OpcodeIndex()] == _CUSTOM_NAME)
                )
            source.metadata.pop(metadata.ORIGINS, None)  # Vela keeps them, but they are of other operators.

    def nodes(self, name: str, table: Any, inputs: list[int], outputs: list[int], origin: Origin) -> list[Node]:
        if name != _CUSTOM_NAME:
            return super().nodes(name, table, inputs, outputs, origin)
        commands, constants, scratch, fast, *inputs = inputs
        # Several calls may each write a part of a concatenation, which only the last one completes.
        self._writers.subtract(outputs)
        outputs = [index for index in outputs if not self._writers[index]]
        # These four may be longer than any axis of an ordinary tensor.
        tables = [self.subgraph.Tensors(range(self.count)[each]) for each in (commands, constants, scratch, fast)]
        call = Call(
            commands=self.source.buffer(tables[0].Buffer()).tobytes(),
            constants=self.source.buffer(tables[1].Buffer()).tobytes(),
            scratch=self.tensors.setdefault(scratch, _bytes(tables[2].Shape(0))),
            fast=self._fast.setdefault(fast, _bytes(tables[3].Shape(0))),
            # A call may leave all its results in the scratch memory, for a later one.
            outputs=tuple(map(self.tensor, outputs)) or (_bytes(0),),
        )
        return call.nodes(tuple(map(self.tensor, inputs)))

    def kept(self, index: int, name: str, inputs: list[int], outputs: list[int], refusal: str) -> Kept:
        kept = super().kept(index, name, inputs, outputs, refusal)
        if name != _CUSTOM_NAME:
            return kept
        # Nothing writes its two regions of memory.
        return replace(kept, tensors={**kept.tensors, **dict.fromkeys(inputs[2:4], FIRST_TOKEN)})

    def plans(self) -> tuple[Arena | None, Arena | None]:
        if _CUSTOM_NAME not in self.source.names:
            return super().plans()
        if metadata.OFFLINE not in self.source.metadata:
            raise GraphError(f"it has an NPU operator and no {metadata.OFFLINE}")
        offsets = np.frombuffer(self.source.metadata[metadata.OFFLINE], "<i4")[3:].tolist()
        placed = {t: offsets[i] for i, t in self.tensors.items() if not t.is_constant and offsets[i] >= 0}
        return _placed(self.graph, placed), None


def _read_blocks(data: bytes) -> Model:
    blocks, at = {}, 0
    while at < len(data):
        name, length, is_external = _BLOCK.unpack_from(data, at)
        if is_external:
            raise FileFormatError("The EthosUBackend payload keeps a part in another file, which cannot run here.")
        blocks[name.rstrip(b"\0").decode()] = data[at + _BLOCK.size : at + _BLOCK.size + length]
        at += _BLOCK.size + length + -length % 16
    scratch = _bytes(*struct.unpack("<I", blocks["scratch_size"]))
    offsets = {scratch: 0}

    def ports(kind: str) -> tuple[Tensor, ...]:
        """They are only integers here: the program that calls the payload knows what they stand for."""
        tensors = []
        for *shape, itemsize, offset, _ in _PORT.iter_unpack(blocks[kind][4:]):
            if min(shape) < 1 or itemsize not in (1, 2, 4, 8):
                raise GraphError(f"one of its {kind} has shape {shape} and items of {itemsize} bytes")
            tensors.append(Tensor(tuple(shape), np.dtype(f"i{itemsize}")))
            offsets[tensors[-1]] = offset
        return tuple(tensors)

    inputs, outputs = ports("inputs"), ports("outputs")
    call = Call(blocks["cmd_data"], blocks["weight_data"], scratch, _bytes(_FAST_BYTES), outputs)
    graph = Graph(inputs, tuple(call.nodes(inputs)), outputs)
    return Model(graph, _placed(graph, offsets), is_compiled=True)
