"""Parts of the calibration data, read from its file as they are needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule

from ..fx.functional import stores
from ..fx.nodes import first_input
from ..samples import Samples
from .fading import faded, is_image


@dataclass(frozen=True, eq=False)
class Subset(Sequence[list[torch.Tensor]]):
    """For a model with state the samples are one stream, so a part of them is always an unbroken run."""

    samples: Samples
    indices: Sequence[int]  # past the last sample, they count on through its faded copies
    is_stream: bool

    @classmethod
    def of(cls, samples: Samples, module: GraphModule) -> "Subset":
        return cls(samples, range(len(samples)), any(first_input(store).op == "get_attr" for store in stores(module)))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: Any) -> Any:
        is_copy, index = divmod(self.indices[position], len(self.samples))
        return [faded(x, index) if is_copy and is_image(x) else x for x in self.samples[index]]

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        return map(self.__getitem__, range(len(self)))

    def with_faded_copies(self) -> "Subset":
        """Twice as many, if they hold images."""
        if self.is_stream or not any(map(is_image, self[0])):
            return self
        return replace(self, indices=[*self.indices, *(index + len(self.samples) for index in self.indices)])

    def spread(self, count: int) -> "Subset":
        """At most `count` samples, from all over."""
        return replace(self, indices=sorted(self._shuffled()[:count]))

    def split(self, held_back: int) -> tuple["Subset", "Subset"]:
        """The samples to fit to, and `held_back` others to judge by."""
        order = self._shuffled()
        return replace(self, indices=sorted(order[:-held_back])), replace(self, indices=sorted(order[-held_back:]))

    def rounds(self, count: int) -> list[int]:
        """The positions of all the samples, `count` times over, each time in another order."""
        generator = torch.Generator().manual_seed(0)
        shuffled = torch.cat([torch.randperm(len(self), generator=generator) for _ in range(count)])
        return [*range(len(self))] * count if self.is_stream else shuffled.tolist()

    def _shuffled(self) -> list[int]:
        # Not every n-th, because data often cycles through its classes or sources.
        return [self.indices[position] for position in self.rounds(1)]
