"""Deploys whole models for the i.MX 93, and runs each shipped file beside the one that it was made from.

usage: python -m benchmarks.shipped [--data DATA] [NAME...]

A name is of an architecture, compiled with `effort="fast"` and run on made-up images, or of a product, compiled with
the defaults and run on all its test data. The `.pte` runs in ExecuTorch's runtime, and the `.tflite` behind the
generated C. Every call is held to the check of a deployment, so what is not equal comes from an operator that Vela is
documented to round otherwise.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import nxp_backend
from nxp_backend.runtime import session
from nxp_backend.simulator import Simulator
from nxp_backend.vendor import compile_for_npu
from nxp_backend.vendor.agreement import Shipped
from testkit import zoo
from testkit.firmware import Firmware
from testkit.harness import channels_last, compile_fast
from testkit.vela import TARGET

from . import architectures
from .product_models import PRODUCTS, Run

Exercise = Callable[[Run], object]


class Checked(Shipped):
    """Stands in for a payload's simulator, and runs what Vela makes of the payload."""

    def __init__(self, payload: bytes) -> None:
        (self.model,) = compile_for_npu([payload], TARGET)
        self.graph = self.model.source.graph
        super().__init__(self.model, TARGET)


def as_pte(compiled: nxp_backend.CompiledModel, exercise: Exercise, folder: Path) -> list[bool]:
    shipped = nxp_backend.load(nxp_backend.write_board_files(compiled, folder, runtime="executorch").files[0])
    plain, equal = nxp_backend.load(compiled.pte), []
    with patch.object(session, "Simulator", Checked):
        checked = nxp_backend.load(compiled.pte)

    def run(x: torch.Tensor) -> object:
        results = shipped.run(x)
        assert all(map(torch.equal, results, checked.run(x)))
        equal.append(all(map(torch.equal, results, plain.run(x))))
        return results

    exercise(run)
    return equal


def as_tflite(compiled: nxp_backend.CompiledModel, exercise: Exercise, folder: Path) -> list[bool]:
    files = []
    for cpu in (False, True):
        nxp_backend.write_board_files(compiled, folder / str(cpu), runtime="tflite-micro", cpu=cpu)
        files.append((folder / str(cpu) / "model.tflite").read_bytes())
    shipped, plain, equal = Checked(files[1]), Simulator(files[1]), []
    assert shipped.model.data == files[0]

    def npu(_: bytes, *arrays: np.ndarray) -> object:
        results = shipped.run(*arrays)
        equal.append(all(map(np.array_equal, results, plain.run(*arrays))))
        return results

    firmware = Firmware(folder / "True", npu=npu)
    exercise(lambda x: [torch.from_numpy(y) for y in firmware.predict(x)])
    return equal


def compared(compiled: nxp_backend.CompiledModel, exercise: Exercise) -> str:
    with tempfile.TemporaryDirectory() as folder:
        routes = [route(compiled, exercise, Path(folder, route.__name__)) for route in (as_pte, as_tflite)]
    return " | ".join(f"{sum(equal)} of {len(equal)}" for equal in routes)


def row(name: str, data: Path) -> str:
    if name in PRODUCTS:
        product = PRODUCTS[name](data)
        return compared(nxp_backend.compile(product.model, product.calibration, TARGET.name), product.score)
    model, shapes = zoo.load(name, architectures.MODELS)
    compiled, samples = compile_fast(model, shapes, 4, channels_last, target=TARGET.name, min_sqnr_db=None)
    return compared(compiled, lambda run: [run(x) for (x,) in samples])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of benchmarks.products")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    print("| Model | Equal results, `.pte` | Equal results, `.tflite` |\n|---|---|---|")
    for name in arguments.names or [*architectures.MODELS, *(PRODUCTS if arguments.data else ())]:
        try:
            cell = row(name, arguments.data)
        except nxp_backend.NxpError as error:
            cell = f"{type(error).__name__}: {' '.join(str(error).split())}"
        print(f"| `{name}` | {cell} |", flush=True)
