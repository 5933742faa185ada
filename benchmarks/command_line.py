"""Times each command in a new process, with empty and with filled caches.

usage: python -m benchmarks.command_line [MODEL...]
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from . import zoo

COMMANDS = (
    "--help",
    "compile model.pt2 data.npz --target imx93 --channels-last --effort fast --report report.html",
    "inspect model.pte",
    "run model.pte data.npz --limit 1",
    "validate model.pt2 data.npz --pte model.pte",
    "deploy model.pte --runtime tflite-micro",
    "deploy model.pte",
)


def cpu_seconds(arguments: list[str], folder: Path, cache: Path) -> float:
    """Of the process and its children, which a busy machine disturbs less than it does the clock."""
    settings = {"NXP_BACKEND_CACHE": str(cache), "PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], cwd=folder, env=os.environ | settings, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(names: list[str]) -> None:
    for name in names:
        model, shapes = zoo.load(name)
        samples = zoo.samples(shapes, 8)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            torch.export.save(torch.export.export(model, samples[0]), folder / "model.pt2")
            np.savez(folder / "data.npz", *(torch.stack(column).numpy() for column in zip(*samples)))
            floor = cpu_seconds(["-c", "import executorch.exir"], folder, folder)
            print(f"{name}, in CPU seconds; importing executorch.exir alone takes {floor:.1f}\n  cold   warm")
            for index, command in enumerate(COMMANDS):
                arguments = ["-m", "nxp_backend", *command.split()]
                cold, warm = (cpu_seconds(arguments, folder, folder / f"cache{index}") for _ in range(2))
                print(f"{cold:6.2f} {warm:6.2f}  {command}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["resnet8", "mobilenet_v2"])
