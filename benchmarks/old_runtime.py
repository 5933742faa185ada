"""Lists those of our files that fail or differ under tflite-runtime 2.14, in an environment of its own.

usage: python -m benchmarks.old_runtime [ZOO_MODEL | FILE.tflite]...

The operator cases are always checked, compiled for the chips that run Linux, and the whole zoo unless models are named.
Its last wheels are for Python 3.11. It exits with 1 if a file is refused or crashes.
"""

import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np

import nxp_backend
from nxp_backend import Simulator
from testkit.operator_cases import CASES, Model

from .simulation import payload, random_inputs

_FORMS = [("imx93", "int8"), ("imx93", "mixed"), ("imx95", "int8")]
CHILD = """
import multiprocessing, pathlib, sys, numpy
from tflite_runtime.interpreter import Interpreter, OpResolverType
def check(path):
    arrays = list(numpy.load(path.with_suffix(".npz")).values())
    try:
        for kernels in (OpResolverType.AUTO, OpResolverType.BUILTIN_REF):
            interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels)
            interpreter.allocate_tensors()
            inputs = interpreter.get_input_details()
            for details, array in zip(inputs, arrays):
                interpreter.set_tensor(details["index"], array)
            interpreter.invoke()
    except (RuntimeError, ValueError) as error:
        print(path.stem, "was refused:", " ".join(str(error).split()))
        sys.exit(1)
    outputs = [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]
    steps = max(abs(ours.astype(float) - theirs).max() for ours, theirs in zip(arrays[len(inputs):], outputs))
    if steps:
        print(path.stem, f"ran; its reference kernels are up to {steps:g} steps from the simulator")
failures = 0
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.tflite")):
    (child := multiprocessing.Process(target=check, args=[path])).start()
    child.join()
    failures += bool(child.exitcode)
    if child.exitcode < 0:
        print(path.stem, "crashed")
sys.exit(failures and f"{failures} files failed")
"""


def operator_cases() -> Iterator[tuple[str, bytes]]:
    for (name, case), (target, activations) in product(CASES.items(), _FORMS):
        options = {"effort": "fast", "activations": activations, "min_sqnr_db": None}
        stem = f"{name.replace('.', ' ').replace('/', ' ')}, {target}, {activations}"
        with suppress(nxp_backend.ModelError):  # it is left on the CPU, which has no kernel for it
            compiled = nxp_backend.compile(Model(case), case.samples(), target, **options)
            yield from ((f"{stem}, {number}", each.tflite) for number, each in enumerate(compiled.partitions))


def main(models: list[str]) -> None:
    if not models:
        from testkit.zoo import MODELS

        models = list(MODELS)
    files = {Path(name).stem: payload(name) for name in models} | dict(operator_cases())
    with tempfile.TemporaryDirectory() as scratch:
        folder, python = Path(scratch), f"{scratch}/venv/bin/python"
        for name, data in files.items():
            simulator = Simulator(data)
            arrays = [x % 2 if x.dtype in (np.int32, np.int64) else x for x in random_inputs(simulator)]  # indices
            (folder / f"{name}.tflite").write_bytes(data)
            np.savez(folder / name, *arrays, *simulator.run(*arrays))
        venv.create(folder / "venv", with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "tflite-runtime==2.14.0", "numpy<2"], check=True)
        print(f"Running {len(files)} files", flush=True)
        sys.exit(subprocess.run([python, "-u", "-c", CHILD, scratch]).returncode)


if __name__ == "__main__":
    main(sys.argv[1:])
