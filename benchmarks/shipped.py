"""Deploys whole models for the i.MX 93, and runs the shipped `.pte` beside the one that it was made from.

usage: python -m benchmarks.shipped [--data DATA] [NAME...]

A name is of an architecture, compiled with `effort="fast"` and run on made-up images, or of a product, compiled with
the defaults and run on all its test data. Deploying, for ExecuTorch and for TFLite Micro, makes its own check first.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import nxp_backend
from testkit import zoo
from testkit.harness import channels_last, compile_fast
from testkit.vela import TARGET

from . import architectures
from .product_models import PRODUCTS, Run


def compared(compiled: nxp_backend.CompiledModel, exercise: Callable[[Run], object]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        nxp_backend.write_board_files(compiled, folder, runtime="tflite-micro")
        shipped = nxp_backend.load(nxp_backend.write_board_files(compiled, folder, runtime="executorch").files[0])
    plain, equal = nxp_backend.load(compiled.pte), []

    def run(x: torch.Tensor) -> object:
        results = shipped.run(x)
        equal.append(all(map(torch.equal, tree_leaves(results), tree_leaves(plain.run(x)))))
        return results

    exercise(run)
    return f"{sum(equal)} of {len(equal)}"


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
    print("| Model | Samples with equal results |\n|---|---|")
    for name in arguments.names or [*architectures.MODELS, *(PRODUCTS if arguments.data else ())]:
        try:
            cell = row(name, arguments.data)
        except nxp_backend.NxpError as error:
            cell = f"{type(error).__name__}: {' '.join(str(error).split())}"
        print(f"| `{name}` | {cell} |", flush=True)
