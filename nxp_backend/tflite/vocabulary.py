"""How the IR's operators, options and dtypes are encoded in a TFLite file. The reader and the writer share it."""

from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..ir import Activation, Op, Padding

IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3
VELA_OPERATOR, NEUTRON_OPERATOR = "ethos-u", "NeutronGraph"


def names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


TENSOR_TYPES = {
    np.dtype(name): getattr(schema.TensorType, name.upper())
    for name in ("bool", "float32", "int8", "uint8", "int16", "int32", "int64")
}
_SIZELESS = ("STRING", "RESOURCE", "VARIANT", "unknown")


def storage_of(type_name: str) -> np.dtype | None:
    """What holds one value of a tensor. None where the shape does not give the size."""
    if type_name in _SIZELESS:
        return None
    return np.dtype(type_name.lower() if type_name.lower() in np.sctypeDict else "V2" if "16" in type_name else "V1")


class Field(NamedTuple):
    """Where an option is stored in an options table: in one field, or in one for each half of a pair."""

    names: tuple[str, ...]
    enumeration: tuple[Any, type] | None = None

    def store(self, table: Any, value: Any) -> None:
        if self.enumeration:
            value = getattr(self.enumeration[1], value)
        for name, part in zip(self.names, value if len(self.names) > 1 else [value], strict=True):
            setattr(table, name, part)

    def load(self, table: Any) -> Any:
        values = tuple(getattr(table, name) for name in self.names)
        if self.enumeration:
            ours, theirs = self.enumeration
            return ours(names_of(theirs).get(values[0], values[0]))
        return values if len(values) > 1 else values[0]


FIELDS = {
    "activation": Field(("fusedActivationFunction",), (Activation, schema.ActivationFunctionType)),
    "adjoint": Field(("adjX", "adjY")),
    "align_corners": Field(("alignCorners",)),
    "alpha": Field(("alpha",)),
    "axis": Field(("axis",)),
    "beta": Field(("beta",)),
    "dilation": Field(("dilationHFactor", "dilationWFactor")),
    "half_pixel_centers": Field(("halfPixelCenters",)),
    "keep_dims": Field(("keepDims",)),
    "kernel": Field(("filterHeight", "filterWidth")),
    "padding": Field(("padding",), (Padding, schema.Padding)),
    "stride": Field(("strideH", "strideW")),
    "symmetric": Field(("mode",)),
}


class Encoding(NamedTuple):
    """An operator's versions for int8 and int16, its options table, and the options that are constant inputs.

    Unquantized, every operator is version 1.
    """

    int8: int = 1
    int16: int = 1
    table: str = ""
    fields: tuple[str, ...] = ()
    operands: tuple[str, ...] = ()


_CONVOLUTION = ("stride", "dilation", "padding", "activation")
_POOL = Encoding(2, 3, "Pool2DOptions", ("kernel", "stride", "padding", "activation"))
_REDUCTION = Encoding(2, 3, "ReducerOptions", ("keep_dims",), ("axes",))
_RESIZE = ("align_corners", "half_pixel_centers")

ENCODINGS = {
    **dict.fromkeys(Op, Encoding()),
    Op.CONV_2D: Encoding(3, 4, "Conv2DOptions", _CONVOLUTION),
    Op.DEPTHWISE_CONV_2D: Encoding(3, 5, "DepthwiseConv2DOptions", _CONVOLUTION),
    Op.TRANSPOSE_CONV: Encoding(3, 3, "TransposeConvOptions", ("stride", "padding", "activation")),
    Op.FULLY_CONNECTED: Encoding(4, 7, "FullyConnectedOptions", ("activation",)),
    Op.AVERAGE_POOL_2D: _POOL,
    Op.MAX_POOL_2D: _POOL,
    Op.BATCH_MATMUL: Encoding(2, 3, "BatchMatMulOptions", ("adjoint",)),
    Op.ADD: Encoding(2, 3, "AddOptions", ("activation",)),
    Op.SUB: Encoding(2, 5, "SubOptions", ("activation",)),
    Op.MUL: Encoding(2, 4, "MulOptions", ("activation",)),
    Op.MAXIMUM: Encoding(2, 4),
    Op.MINIMUM: Encoding(2, 4),
    Op.SQUARED_DIFFERENCE: Encoding(2, 2),
    Op.ABS: Encoding(2, 3),
    Op.DEQUANTIZE: Encoding(2, 3),
    Op.EXP: Encoding(2, 2),
    Op.LEAKY_RELU: Encoding(1, 2, "LeakyReluOptions", ("alpha",)),
    Op.LOG: Encoding(2, 2),
    Op.LOGISTIC: Encoding(2, 3),
    Op.QUANTIZE: Encoding(1, 2),
    Op.RELU: Encoding(2, 3),
    Op.RELU6: Encoding(2, 3),
    Op.RSQRT: Encoding(2, 3),
    Op.SOFTMAX: Encoding(2, 3, "SoftmaxOptions", ("beta",)),
    Op.TANH: Encoding(2, 3),
    Op.MEAN: _REDUCTION,
    Op.SUM: _REDUCTION._replace(int16=2),
    Op.REDUCE_MAX: _REDUCTION,
    Op.REDUCE_MIN: _REDUCTION,
    Op.ARG_MAX: Encoding(2, 2, "ArgMaxOptions", operands=("axis",)),
    Op.RESIZE_BILINEAR: Encoding(3, 4, "ResizeBilinearOptions", _RESIZE, ("size",)),
    Op.RESIZE_NEAREST_NEIGHBOR: Encoding(3, 4, "ResizeNearestNeighborOptions", _RESIZE, ("size",)),
    Op.CONCATENATION: Encoding(2, 3, "ConcatenationOptions", ("axis",)),
    Op.GATHER: Encoding(2, 4, "GatherOptions", ("axis",)),
    Op.MIRROR_PAD: Encoding(2, 3, "MirrorPadOptions", ("symmetric",), ("pads",)),
    Op.PAD: Encoding(2, 3, operands=("pads",)),
    Op.RESHAPE: Encoding(1, 1, operands=("shape",)),
    Op.SLICE: Encoding(2, 4, operands=("begin", "size")),
    Op.TRANSPOSE: Encoding(2, 5, operands=("perm",)),
    Op.DIV: Encoding(table="DivOptions", fields=("activation",)),
    Op.CUMSUM: Encoding(table="CumsumOptions", operands=("axis",)),
}
