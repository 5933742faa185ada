"""Fits what a caller passes to what a program expects, or says why it does not fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .errors import DataError


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Only where it matters: with one channel or one pixel, both formats are the same bytes."""
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> Self:
        return cls(name, tuple(tensor.shape), tensor.dtype, is_channels_last(tensor))

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def zeros(self) -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, memory_format=self.memory_format).zero_()

    def conform(self, value: object) -> torch.Tensor:
        """A copy of `value` with this dtype and memory format."""
        tensor = as_tensor(value, self.name)
        if tensor.shape != self.shape:
            raise DataError(f"Input {self.name} must have shape {list(self.shape)}, not {list(tensor.shape)}.")
        result = self.zeros()
        if tensor.is_floating_point() != result.is_floating_point() or tensor.is_complex() != result.is_complex():
            raise DataError(f"Input {self.name} must be {self.dtype}, not {tensor.dtype}.")
        result.copy_(tensor)
        if not result.is_floating_point() and not torch.equal(result.long(), tensor.long()):
            raise DataError(f"Input {self.name} must be {self.dtype}, and these {tensor.dtype} values do not fit.")
        return result


def as_tensor(value: object, name: str) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise DataError(f"Input {name} must be a tensor or an array of numbers, not {type(value).__name__}.")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def conform(values: Sequence[object], specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
    _require_count(len(values), specs)
    return [spec.conform(value) for value, spec in zip(values, specs)]


def _require_count(count: int, specs: Sequence[TensorSpec]) -> None:
    if count != len(specs):
        names = ", ".join(spec.name for spec in specs)
        raise DataError(f"The model takes {len(specs)} input{'s' * (len(specs) != 1)} ({names}), not {count}.")


@dataclass(frozen=True)
class Signature:
    """A model's inputs, and how they nest in its (args, kwargs)."""

    inputs: tuple[TensorSpec, ...]
    structure: pytree.TreeSpec

    def flatten(
        self, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, ignore_extra: bool = False
    ) -> list[Any]:
        """Takes the inputs nested as the model took them, or already flat."""
        places, named = pytree.tree_unflatten(range(len(self.inputs)), self.structure)
        if not kwargs and not any(isinstance(value, tuple | list | Mapping) for value in args[: len(self.inputs)]):
            leaves = list(args[: len(self.inputs)] if ignore_extra else args)
            _require_count(len(leaves), self.inputs)
            return leaves
        given = dict(zip(named, args[len(places) :])) | dict(kwargs or {})
        paths = [path for path, _ in pytree.tree_flatten_with_path((places, named))[0]]
        try:
            return [pytree.key_get((args, given), path) for path in paths]
        except (KeyError, IndexError, TypeError, AttributeError):
            names = pytree.tree_map(lambda index: self.inputs[index].name, (*places, *named.values()))
            raise DataError(f"The model takes its inputs nested as {names}.") from None
