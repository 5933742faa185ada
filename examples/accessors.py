"""One fusion, one composition and one skip, in a layer that keeps a history of its features."""

import torch
from torch import nn

import nxp_backend


class WithHistory(nn.Module):
    """Time runs along the rows."""

    def __init__(self) -> None:
        super().__init__()
        self.encode, self.decode, self.summarize = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 1)

    def forward(self, frames: torch.Tensor, history: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.encode(frames)
        window = torch.cat([history[:, :, -2:], features], 2)
        return self.decode(window), self.summarize(features[:, :, -2:])


torch.manual_seed(0)
samples = [tuple(torch.randn(1, 16, 8, 8).to(memory_format=torch.channels_last) for _ in range(2)) for _ in range(8)]
compiled = nxp_backend.compile(WithHistory().eval(), samples, effort="fast")
compiled.validate(samples)

plan = compiled.partitions[0].plan
print(plan.graph, end="\n\n")
for fusion in plan.fusions:
    if fusion.rule == "contiguous":
        print(fusion)
