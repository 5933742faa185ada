"""An ordinary ExecuTorch export script. Only the quantizer and the partitioner are ours."""

from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import nxp_backend

torch.manual_seed(0)
features = nn.Conv2d(1, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(1)
model = nn.Sequential(*features, nn.Flatten(), nn.Linear(16, 4)).eval()
calibration = [(torch.randn(1, 1, 49, 10),) for _ in range(16)]
example = calibration[0]

prepared = prepare_pt2e(torch.export.export(model, example).module(), nxp_backend.NxpQuantizer())
for sample in calibration:
    prepared(*sample)
program = torch.export.export(convert_pt2e(prepared), example)

partitioner = nxp_backend.NxpPartitioner(target="imxrt700")
edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
Path("keywords.pte").write_bytes(edge.to_executorch().buffer)

print("Left on the CPU:", *partitioner.cpu_operators or ["nothing"])
print("Float model:", model(*example).detach())
print("keywords.pte:", *nxp_backend.load("keywords.pte").run(*example))
