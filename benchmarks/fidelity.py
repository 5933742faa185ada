"""How well pretrained classifiers keep the float model's answers, through the simulator, beside the peers.

usage: python -m benchmarks.fidelity [--target T] [--effort E] [--activations A] [--cycles] [--seed N] [TIMM_MODEL...]
"""

import argparse
import json
import time
from pathlib import Path

import torch

import nxp_backend

from . import photos
from .cycles import shipped_cycles

PEERS = json.loads((Path(__file__).parent / "peers.json").read_text())["photos"]


def channels_last(crops: list[tuple[torch.Tensor]]) -> list[torch.Tensor]:
    return [x.contiguous(memory_format=torch.channels_last) for (x,) in crops]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=photos.PRETRAINED)
    parser.add_argument("--target", default="imxrt700")
    parser.add_argument("--effort", default="accurate")
    parser.add_argument("--activations", default="int8")
    parser.add_argument("--cycles", action="store_true", help="also ask Vela")
    parser.add_argument("--seed", type=int, default=0, help="of the calibration crops")
    options = vars(parser.parse_args())
    names, cycles, seed = map(options.pop, ("models", "cycles", "seed"))
    calibration = channels_last(photos.crops(photos.CALIBRATION, 64, seed))
    evaluation = channels_last(photos.crops(photos.EVALUATION, 192, 1))
    for name in names:
        model = photos.load(name)
        start = time.process_time()
        compiled = nxp_backend.compile(model, calibration, min_sqnr_db=None, **options)
        seconds = time.process_time() - start
        with torch.no_grad():
            expected = torch.cat([model(x) for x in evaluation])
        row = photos.fidelity(expected, torch.cat([compiled.run(x)[0] for x in evaluation]))
        row |= {"cpu_seconds": round(seconds), "partitions": len(compiled.partitions)}
        row |= {"bytes": sum(len(partition.tflite) for partition in compiled.partitions)}
        row |= {"vela_cycles": shipped_cycles(compiled)} if cycles else {}
        print(name, json.dumps(row | {"peers": PEERS.get(name)}), flush=True)


if __name__ == "__main__":
    main()
