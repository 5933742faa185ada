"""The Linux route: one `.tflite`, and a Python runner for LiteRT or tflite-runtime."""

import io
from typing import Any

import numpy as np

from ..tflite import without_plans
from ..tflite.calls import LSTM
from .deployment import Deployment, Request
from .golden import golden_values, without_outputs
from .single_file import SingleFile
from .sources import render


def for_litert(request: Request) -> tuple[dict[str, bytes], Deployment]:
    file, name = SingleFile(request), request.name
    if request.cpu:
        # LiteRT has no use for our memory plans, and a vendor's compiler would take them for its own.
        file.data = without_plans(file.data)
    interface, deployment = file.interface, file.deployment("litert", fast_memory_bytes=None)
    if any(node.name == LSTM and node.inputs[1].quantization for node in file.partition.model.graph.nodes):
        golden = without_outputs(interface, request.sample)  # LiteRT's integer LSTM is far from TFLite Micro's.
    else:  # Its fast kernels round in their own way, as an NPU may.
        golden = golden_values(interface, request.sample, not file.run or bool(file.cpu_operators), file.run)
    slots = (*interface.inputs, *interface.outputs)
    arrays: dict[str, Any] = {slot.label: array for slot, array in zip(slots, (*golden.inputs, *golden.outputs))}
    arrays |= {f"state{index}": state.initial for index, state in enumerate(interface.method.state)}
    np.savez_compressed(archive := io.BytesIO(), **arrays)
    templates = {f"{name}_runner.py": "litert.py", "README.md": "litert.md"}
    texts = render(
        templates, request, deployment, interface=interface, places=file.places, tolerances=golden.tolerances
    )
    return {f"{name}.tflite": file.data, f"{name}_data.npz": archive.getvalue()} | texts, deployment
