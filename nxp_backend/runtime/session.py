"""One method of a `.pte` in ExecuTorch's C++ runtime, with the simulator in place of the NPU. All data is bytes."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ExecutionError, FileFormatError
from ..simulator import Simulator
from . import bridge
from .flatbuffer import need
from .program import Tensor
from .pte import Method, Pte

_BOARD_BACKENDS = {"EthosUBackend", "NeutronBackend"}
_SHARED_STATE = 1  # The planned buffer in which `share_mutable_buffers=True` puts the state of all methods.
_ALIGNMENT = 128


def open_sessions(pte: Pte) -> dict[str, "Session"]:
    if board := _BOARD_BACKENDS.intersection(name for m in pte.methods.values() for name in m.other_delegates):
        raise FileFormatError(
            f"This .pte was compiled for a board's {min(board)} and cannot run on the host. "
            "Load the .pte that it was made from."
        )
    file = _aligned(len(pte.data))
    file[:] = np.frombuffer(pte.data, np.uint8)
    shared: dict[int, np.ndarray] = {}
    sessions = {}
    for name, method in pte.methods.items():
        planned = [_aligned(size) for size in method.plan.buffer_sizes]
        if len(planned) > _SHARED_STATE:
            planned[_SHARED_STATE] = shared.setdefault(planned[_SHARED_STATE].size, planned[_SHARED_STATE])
        sessions[name] = Session(file, method, planned)
    return sessions


def _aligned(size: int) -> np.ndarray:
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


class Session:
    def __init__(self, file: np.ndarray, method: Method, planned: list[np.ndarray]) -> None:
        self._file, self._method, self._planned = file, method, planned
        self._bridge = bridge.library()
        unique = {file.ctypes.data + partition.offset: partition for partition in method.partitions}
        self._partitions = {address: (Simulator(p.payload), p.model.graph) for address, p in unique.items()}
        self._load()

    def _load(self) -> None:
        self._handle = self._bridge.nxp_new()
        self._close = weakref.finalize(self, _delete, self._bridge, self._handle, self._file)
        name, planned = self._method.name, bridge.buffers(self._planned)
        if complaint := self._bridge.nxp_load(
            self._handle, bridge.buffers([self._file]), name.encode(), planned, len(planned)
        ):
            raise FileFormatError(f"ExecuTorch cannot load method {name!r}: {_sentence(complaint)}")

    def reset(self) -> None:
        self._close()
        for memory in self._planned:
            memory.fill(0)
        self._load()

    def run(self, inputs: Sequence[np.ndarray]) -> list[tuple[np.ndarray, tuple[int, ...]]]:
        """Gives the bytes and the shape of each output."""
        plan = self._method.plan
        values = [plan.values[index] for index in plan.outputs]
        outputs = [
            np.empty(v.nbytes if isinstance(v, Tensor) else 1 if isinstance(v, bool) else 8, np.uint8) for v in values
        ]
        results = bridge.buffers(outputs)
        failures: list[BaseException] = []

        def serve(payload: int, arguments: Any, count: int) -> bool:
            try:
                self._simulate(payload, arguments[:count])
            except BaseException as error:  # Even an interrupt: ctypes would print it and carry on.
                failures.append(error)
            return not failures

        if complaint := self._bridge.nxp_run(self._handle, bridge.Serve(serve), bridge.buffers(inputs), results):
            self._rewind()
            if failures:
                raise failures.pop()
            raise ExecutionError(f"ExecuTorch could not run method {plan.name!r}: {_sentence(complaint)}")
        ranks = [len(value.shape) if isinstance(value, Tensor) else 0 for value in values]
        answers = [(data, tuple(result.sizes[:rank])) for data, result, rank in zip(outputs, results, ranks)]
        return answers[len(answers) - len(self._method.outputs) :]

    def _rewind(self) -> None:
        """A method that stopped halfway cannot start again, so load it anew around the state that it had."""
        saved = [memory.copy() for memory in self._planned]
        self.reset()
        for memory, copy in zip(self._planned, saved):
            memory[:] = copy

    def _simulate(self, payload: int, arguments: list[bridge.Buffer]) -> None:
        simulator, graph = self._partitions[payload]
        for tensor, argument in zip((*graph.inputs, *graph.outputs), arguments):
            need(argument.data and argument.nbytes == tensor.nbytes, "a delegate's argument has the wrong size")
        inputs = [argument.bytes().view(t.dtype).reshape(t.shape) for t, argument in zip(graph.inputs, arguments)]
        for result, argument in zip(simulator.run(*inputs), arguments[len(inputs) :]):
            argument.bytes().view(result.dtype)[:] = result.ravel()


def _delete(library: Any, handle: int, file: np.ndarray) -> None:
    """Takes `file` because the runtime reads it to the last."""
    library.nxp_delete(handle)


def _sentence(complaint: bytes) -> str:
    return "; ".join(complaint.decode(errors="replace").strip().splitlines()[:3])
