"""What pretrained models keep on labelled data, through the simulator, and what each step of the quantizer is worth.

usage: python -m benchmarks.pretrained DATA [TIMM_MODEL or minilm or whisper...] [--target T] [--effort E]
                                       [--cycles] [--leave-out STEP...] [--upstream]

`--leave-out` gives a row without each of those steps. `--upstream` also times that peer's export of the same samples.
"""

import argparse
import contextlib
import io
import logging
import time
from pathlib import Path

import torch

import nxp_backend
from nxp_backend import vendor
from testkit.vela import TARGET

from . import photos, upstream
from .encoders import ENCODERS
from .product_models import Product, classifier

CLASSIFIERS = [
    "resnet18.a1_in1k",
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "efficientnet_b0.ra_in1k",
    "deit_tiny_patch16_224.fb_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
]


def scored(product: Product, run) -> tuple[float, torch.Tensor]:
    """The score, and the first output for each test sample."""
    seen = []

    def keeping(*inputs):
        results = run(*inputs)
        seen.append(results[0].flatten())
        return results

    return product.score(keeping), torch.stack(seen)


def upstream_seconds(product: Product) -> float:
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        upstream.lower(torch.nn.Conv2d(8, 8, 1).eval(), [(torch.randn(1, 8, 4, 4),)])  # pays for its imports
        start = time.process_time()
        upstream.lower(product.model, [(x.contiguous(),) for x in product.calibration])[0].to_executorch()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=CLASSIFIERS)
    parser.add_argument("--target", default="imxrt700")
    parser.add_argument("--effort", default="accurate")
    parser.add_argument("--cycles", action="store_true", help="also ask Vela")
    parser.add_argument("--leave-out", nargs="+", default=[])
    parser.add_argument("--upstream", action="store_true")
    arguments = parser.parse_args()
    # A step's worth is measured with no repairs to make up for it.
    options = {"min_sqnr_db": None, "activations": "int8"} if arguments.leave_out else {}
    options |= {"min_sqnr_db": None} if arguments.effort == "fast" else {}
    for name in arguments.models:
        product = ENCODERS[name](arguments.data) if name in ENCODERS else classifier(name, arguments.data)
        in_float, expected = (None, None) if name in ENCODERS else scored(product, product.model)
        for step in arguments.leave_out or [None]:
            start = time.process_time()
            compiled = nxp_backend.compile(
                product.model,
                product.calibration,
                arguments.target,
                effort=arguments.effort,
                leave_out=[step] if step else [],
                **options,
            )
            row = {"without": step} if step else {}
            row |= {"bytes": len(compiled.pte), "cpu_seconds": round(time.process_time() - start)}
            score, got = scored(product, compiled.run)
            row |= {"score": round(score, 4), "partitions": len(compiled.partitions)}
            row |= {"cpu_operators": len(compiled.report.cpu_operators), "widenings": len(compiled.widenings)}
            if expected is not None:
                row |= {"float_score": round(in_float, 4)} | photos.fidelity(expected, got)
            if arguments.cycles:
                files = [partition.tflite for partition in compiled.partitions]
                row["vela_cycles"] = sum(model.cycles for model in vendor.compile_for_npu(files, TARGET))
            if arguments.upstream:
                row["upstream_cpu_seconds"] = round(upstream_seconds(product))
            print(name, row, flush=True)


if __name__ == "__main__":
    main()
