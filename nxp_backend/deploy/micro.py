"""The TFLite Micro route: one `.tflite`, and the C that runs it."""

import numpy as np

from ..errors import FileFormatError, UnsupportedError
from ..ir import Op
from ..memory import BOARD, micro_arena
from ..memory.micro import HOST
from ..targets import micro_refusal
from ..tflite.tables import tables_of
from ..vendor.arena import file_arena
from .deployment import Deployment, Request
from .golden import golden_values
from .kernels import kernels_for, missing_kernel
from .single_file import SingleFile
from .sources import render

_SOURCES = (".h", ".cpp", "_data.c", "_self_test.c")


def for_micro(request: Request) -> tuple[dict[str, bytes], Deployment]:
    file, name = SingleFile(request), request.name
    source, interface = file.partition.model, file.interface
    if source.unsized:
        raise UnsupportedError(
            f"TFLite Micro cannot run the file, because {source.unsized}. Convert it with fixed shapes."
        )
    board_arena = None
    if file.model:
        arena = file.model.arena_bytes
    elif interface.is_tflite:
        arena = file_arena(source, tables_of(file.data)).needed
    elif source.offline:
        arena, board_arena = (micro_arena(source.graph, source.offline, build).needed for build in (HOST, BOARD))
    else:
        raise FileFormatError("The partition has no memory plan for TFLite Micro.")
    deployment = file.deployment("tflite-micro", arena_bytes=arena)
    for node in (
        node for subgraph in source.decoded for nodes in subgraph for node in nodes if node.op is not Op.RESULT
    ):
        on_cpu = request.cpu or node.op is Op.CALL or node.op in deployment.cpu_kernels
        if on_cpu and (reason := missing_kernel(node) if node.op is Op.CALL else micro_refusal(node)):
            where = f" It is {node.origin}." if node.origin.operator else ""
            raise UnsupportedError(f"{reason}, and this one would have to run on the CPU.{where}")
    golden = golden_values(interface, request.sample, on_npu=not (request.cpu or file.run), shipped=file.run)
    values = {
        "interface": interface,
        "board_arena": board_arena,
        "data": np.frombuffer(file.data, np.uint8),
        "kernels": kernels_for(file.model.operators if file.model else file.cpu_operators, name),
        "unknown": sorted(
            {node.name for node in source.graph.nodes if node.op is Op.CALL and node["operator"].refusal}
        ),
        "has_plan": bool(source.offline),
        "places": file.places,
        "golden": [*golden.inputs, *golden.outputs],
        "tolerances": golden.tolerances,
    }
    templates = {name + suffix: f"micro{suffix}" for suffix in _SOURCES}
    templates |= {"CMakeLists.txt": "micro.cmake", "README.md": "micro.md"}
    return {f"{name}.tflite": file.data} | render(templates, request, deployment, **values), deployment
