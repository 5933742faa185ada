"""Deploys each zoo model for the i.MX 93 by both routes, and for TFLite Micro on the CPU.

The CPU files are checked from their C alone: TFLite Micro's Python interpreter gets the array, the stated arena and
the golden inputs, and must give the golden outputs.

usage: python -m benchmarks.deploy [MODEL...]
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from tflite_micro import runtime

import nxp_backend
from nxp_backend.runtime import read
from testkit import zoo


def arrays(source: Path) -> dict[str, np.ndarray]:
    found = re.findall(r"const (\w+)_t (\w+)\[\w+\] = \{(.*?),\n\};", source.read_text(), re.DOTALL)
    return {name: np.fromstring(values, dtype, sep=",") for dtype, name, values in found}


def reproduces_golden_outputs(folder: Path) -> bool:
    (arena,) = re.findall(r"MODEL_ARENA_BYTES (\d+)", (folder / "model.h").read_text())
    interpreter = runtime.Interpreter.from_bytes(
        arrays(folder / "model_data.c")["model_data"].tobytes(), arena_size=int(arena)
    )
    golden = arrays(folder / "model_self_test.c")
    places = re.findall(r"model_((in|out)put\d+)\(void\) \{\n.*?put\((\d+)\)", (folder / "model.cpp").read_text())
    for label, side, index in places:
        if side == "in":
            shape = interpreter.get_input_details(int(index))["shape"]
            interpreter.set_input(golden.pop(f"golden_{label}").reshape(shape), int(index))
    interpreter.invoke()
    got = {
        f"golden_{label}": interpreter.get_output(int(index)).ravel() for label, side, index in places if side == "out"
    }
    return bool(golden) and all(np.array_equal(got[name], expected) for name, expected in golden.items())


def measure(name: str, folder: Path) -> list[object]:
    model, shapes = zoo.load(name)
    data = [
        tuple(x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in sample)
        for sample in zoo.samples(shapes, 8)
    ]
    pte = nxp_backend.compile(model, data, "imx93", effort="fast").pte
    start = time.perf_counter()
    delegated = nxp_backend.write_board_files(pte, folder)
    seconds = time.perf_counter() - start
    assert read(delegated.files[0]).methods["forward"].partitions[0].model.is_compiled
    on_npu = nxp_backend.write_board_files(pte, folder, runtime="tflite-micro")
    assert not on_npu.cpu_kernels
    on_cpu = nxp_backend.write_board_files(pte, folder, runtime="tflite-micro", cpu=True, sample=data[0])
    assert reproduces_golden_outputs(folder)
    figures = (
        delegated.cycles,
        delegated.scratch_bytes,
        delegated.fast_memory_bytes,
        on_npu.arena_bytes,
        on_cpu.arena_bytes,
    )
    return [*(f"{figure:,}" for figure in figures), f"{seconds:.1f}"]


def main(names: list[str]) -> None:
    print("| Model | Vela's cycles | NPU scratch | Fast memory | Micro arena, NPU | Micro arena, CPU | Seconds |")
    print(f"|{'---|' * 7}")
    failed = 0
    for name in names:
        try:
            with tempfile.TemporaryDirectory() as folder:
                row = measure(name, Path(folder))
        except nxp_backend.NxpError as error:
            row, failed = [f"FAILED: {error}"], failed + 1
        print(f"| {name} | {' | '.join(map(str, row))} |", flush=True)
    print(f"\n{len(names) - failed} of {len(names)} deploy by all three routes and reproduce their golden outputs.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(sys.argv[1:] or list(zoo.MODELS))
