"""What is wrong with a caller's data."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..errors import NAN_INPUT, DataError
from ..ir import Node, Tensor


def checked_inputs(tensors: Sequence[Tensor], arrays: Sequence[ArrayLike], quantize: bool = False) -> list[np.ndarray]:
    """With `quantize`, an input that has a scale takes real values too."""
    if len(arrays) != len(tensors):
        names = ", ".join(tensor.name or str(list(tensor.shape)) for tensor in tensors)
        raise DataError(
            f"The model takes {len(tensors)} input{'s' * (len(tensors) != 1)} ({names}), not {len(arrays)}."
        )
    given = [_quantized(t, np.asarray(array)) if quantize else np.asarray(array) for t, array in zip(tensors, arrays)]
    return [_checked(tensor, array, number) for number, (tensor, array) in enumerate(zip(tensors, given))]


def _quantized(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f" or not tensor.quantization:
        return array
    require_numbers(array)
    return tensor.q.quantize(array)


def _checked(tensor: Tensor, array: np.ndarray, number: int) -> np.ndarray:
    if array.shape == tensor.shape and array.dtype == tensor.dtype:
        return array
    name = f"Input {number}" + (f" ({tensor.name})" if tensor.name else "")
    if array.shape != tensor.shape:
        raise DataError(f"{name} must have shape {list(tensor.shape)}, not {list(array.shape)}.")
    if tensor.dtype.kind == array.dtype.kind == "f":
        return array.astype(tensor.dtype)
    # Indices may come in any integer type. Quantized values in another type were most likely quantized otherwise.
    if tensor.quantization is None and tensor.dtype.kind == "i" and array.dtype.kind in "iu":
        if np.array_equal(narrowed := array.astype(tensor.dtype), array):
            return narrowed
        raise DataError(f"{name} must be {tensor.dtype}, and these {array.dtype} values do not fit.")
    advice = f" Quantize it with {tensor.quantization}." if tensor.quantization else ""
    raise DataError(f"{name} must be {tensor.dtype}, not {array.dtype}.{advice}")


def require_numbers(array: np.ndarray) -> None:
    """For what is about to be quantized."""
    if np.isnan(array).any():
        raise DataError(NAN_INPUT)


def _place(node: Node) -> str:
    return f"{node.op} ({node.origin})" if str(node.origin) else node.op


def bad_index(node: Node) -> DataError:
    return DataError(f"{_place(node)} got an index outside 0 to {node.inputs[0].shape[node['axis']] - 1}.")


def negative_root(node: Node) -> DataError:
    return DataError(f"{_place(node)} got a negative value, on which TFLite Micro stops with an error.")
