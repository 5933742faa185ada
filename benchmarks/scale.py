"""How compile time and peak memory grow with operators and with weights, each size in a process of its own.

usage: python -m benchmarks.scale
"""

import concurrent.futures
import multiprocessing
import time
from pathlib import Path

import torch
from torch import nn

import nxp_backend


class Block(nn.Module):
    """Five TFLite operators."""

    def __init__(self):
        super().__init__()
        self.spread, self.mix = nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 16, 1)

    def forward(self, x):
        y = self.mix(self.spread(x).relu())
        return x + y * y.sigmoid()


def deep(operators):
    return nn.Sequential(*(Block() for _ in range(operators // 5))), (1, 16, 16, 16)


def heavy(megabytes):
    """Of int8 weights."""
    return nn.Sequential(*(nn.Conv2d(1000, 1000, 1) for _ in range(megabytes))), (1, 1000, 4, 4)


def kilobytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def compile_and_save(model, shape):
    data = [torch.randn(shape).contiguous(memory_format=torch.channels_last) for _ in range(8)]
    return nxp_backend.compile(model.eval(), data, "imx93", effort="fast", min_sqnr_db=None).pte


def measure(build, size):
    """The seconds, and the megabytes by which the process grew at its peak."""
    compile_and_save(*deep(5))
    model, shape = build(size)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = kilobytes("VmRSS"), time.perf_counter()
    compile_and_save(model, shape)
    return time.perf_counter() - start, (kilobytes("VmHWM") - before) / 1000


def main():
    print("| Model | Compile and save, s | Peak, MB |\n|---|--:|--:|")
    for build, unit, sizes in [(deep, "operators", (200, 600, 2000)), (heavy, "MB of weights", (4, 12, 40))]:
        for size in sizes:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                figures = pool.submit(measure, build, size).result()
            print("| {:,} {} | {:.1f} | {:.0f} |".format(size, unit, *figures), flush=True)


if __name__ == "__main__":
    main()
