"""Runs what ExecuTorch's Arm backend makes in our simulator, beside Arm's reference model on the same TOSA graph.

usage: python -m benchmarks.arm_backend [--save FOLDER] [MODEL...]

It needs `tosa-tools`, whose pins conflict with ours: install it with --no-deps. `--save` writes each `.pte`, and its
input with the reference model's results. tests/golden has those of `sampler`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import tosa_reference_model
from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import nxp_backend
from testkit import zoo


class Sampler(nn.Module):
    """Small, with forms that only TOSA leads to: transposes at the ports, and sums and rescales in 32 bits."""

    def __init__(self) -> None:
        super().__init__()
        self.enter, self.depthwise = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.grow, self.head = nn.ConvTranspose2d(8, 4, 2, 2), nn.Linear(8, 5)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.enter(x).relu()
        x = x + self.depthwise(x).tanh()
        return self.grow(x), self.head(torch.max_pool2d(x, 2).mean((2, 3)))


def compare(name: str, save: Path | None) -> str:
    torch.manual_seed(0)
    model, shapes = (Sampler().eval(), [(1, 3, 8, 8)]) if name == "sampler" else zoo.load(name)
    samples = zoo.samples(shapes, 4)
    spec = EthosUCompileSpec("ethos-u65-256", system_config="Ethos_U65_High_End", memory_mode="Dedicated_Sram_384KB")
    quantizer = EthosUQuantizer(spec).set_global(get_symmetric_quantization_config(is_per_channel=True))
    prepared = prepare_pt2e(torch.export.export(model, samples[0]).module(check_guards=False), quantizer)
    for sample in samples:
        prepared(*sample)
    with tempfile.TemporaryDirectory() as folder:
        partitioner = EthosUPartitioner(spec.dump_intermediate_artifacts_to(folder))
        program, config = (
            torch.export.export(convert_pt2e(prepared), samples[0]),
            EdgeCompileConfig(_check_ir_validity=False),
        )
        pte = (
            to_edge_transform_and_lower(program, partitioner=[partitioner], compile_config=config)
            .to_executorch()
            .buffer
        )
        tosa = next(Path(folder).glob("*.tosa")).read_bytes()
    loaded = nxp_backend.load(pte)
    (partition,) = loaded.methods["forward"].partitions
    inputs = [port.quantization.quantize(x.numpy()) for port, x in zip(partition.inputs, samples[0])]
    expected, _ = tosa_reference_model.run(tosa, inputs)
    results = [port.quantization.quantize(y.numpy()) for port, y in zip(partition.outputs, loaded.run(*samples[0]))]
    if save:
        (save / f"arm_{name}.pte").write_bytes(pte)
        real = (port.quantization.dequantize(y) for port, y in zip(partition.outputs, expected))
        np.savez_compressed(save / f"arm_{name}.npz", *samples[0], *real)
    return ", ".join(str(np.abs(a.astype(int) - b).max()) for a, b in zip(expected, results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path)
    parser.add_argument("models", nargs="*", default=["sampler", "ds_cnn", "resnet8", "unet", "streaming_tcn"])
    arguments = parser.parse_args()
    print("| Model | Most steps from TOSA's reference model, for each output |\n|---|---|")
    for name in arguments.models:
        print(f"| {name} | {compare(name, arguments.save)} |", flush=True)
