"""Parts of the calibration data, read from its file as they are needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule

from ..frontend.samples import Samples
from ..fx.functional import stores
from ..fx.nodes import first_input


@dataclass(frozen=True, eq=False)
class Subset(Sequence[list[torch.Tensor]]):
    """For a model with state the samples are one stream, so a part of them is always an unbroken run."""

    samples: Samples
    indices: Sequence[int]
    is_stream: bool

    @classmethod
    def of(cls, samples: Samples, module: GraphModule) -> "Subset":
        return cls(samples, range(len(samples)), any(first_input(store).op == "get_attr" for store in stores(module)))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: Any) -> Any:
        return self.samples[self.indices[position]]

    def repeated(self, count: int) -> "Subset":
        """`count` samples, round after round."""
        rounds = map(self._shuffled, range(-(-count // len(self))))
        return replace(self, indices=[index for order in rounds for index in order][:count])

    def spread(self, count: int) -> "Subset":
        """At most `count` samples, from all over."""
        return replace(self, indices=sorted(self._shuffled()[:count]))

    def split(self, held_back: int) -> tuple["Subset", "Subset"]:
        """The samples to fit to, and `held_back` others to judge by."""
        order = self._shuffled()
        return replace(self, indices=sorted(order[:-held_back])), replace(self, indices=sorted(order[-held_back:]))

    def _shuffled(self, seed: int = 0) -> list[int]:
        # Not every n-th, because data often cycles through its classes or sources.
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed)).tolist()
        return list(self.indices) if self.is_stream else [self.indices[position] for position in order]
