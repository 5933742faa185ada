"""How each operator is added to TFLite Micro's `MicroMutableOpResolver`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ai_edge_litert.schema_py_generated import TensorType

from ..ir import Node, Op
from ..ir.ops import OPAQUE, WEIGHTED
from ..tflite.calls import LSTM, VARIABLE_OPERATORS
from ..tflite.tables import listed
from ..vendor import neutron, vela
from ..vendor.arena import DETECTION, operator_name
from ..vendor.model import Operator


class Kernel(NamedTuple):
    call: str
    header: str = ""
    supplied: str = ""  # the function through which the firmware gives a custom kernel


_METHODS = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2", LSTM: "UnidirectionalSequenceLSTM"}
_SIGNAL = """Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction FilterBankSquareRoot
    Framer Irfft OverlapAdd PCAN Rfft Stacker Window"""
# The custom operators that come with TFLite Micro.
_CUSTOM_METHODS = {
    vela.OPERATOR: "EthosU",
    DETECTION: "DetectionPostprocess",
    "CIRCULAR_BUFFER": "CircularBuffer",
    "TFLM_DECODE": "Decode",
    **{f"Signal{method}": method for method in _SIGNAL.split()},
}
# Its builtin ones, beside those of the IR.
_OTHERS = """ADD_N ARG_MIN BATCH_TO_SPACE_ND BROADCAST_ARGS BROADCAST_TO CEIL DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE ELU
    EMBEDDING_LOOKUP EXPAND_DIMS FILL FLOOR_DIV FLOOR_MOD GATHER_ND GREATER GREATER_EQUAL IF L2_NORMALIZATION L2_POOL_2D
    LOG_SOFTMAX NEG PACK PADV2 REDUCE_ALL REVERSE_V2 SHAPE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQUARE SQUEEZE
    STRIDED_SLICE SVDF UNPACK WHILE ZEROS_LIKE"""
BUILTINS = frozenset({*set(Op) - OPAQUE, *_OTHERS.split(), *VARIABLE_OPERATORS, LSTM})
_NEUTRON = Kernel("AddCustom(tflite::GetString_NEUTRON_GRAPH(), tflite::Register_NEUTRON_GRAPH())", "neutron/neutron.h")
# With CMSIS-NN, these have a registration that links only the int8 code. Elsewhere it is the general one.
_HAVE_INT8 = "ADD AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED MAX_POOL_2D MUL SOFTMAX TRANSPOSE_CONV"


def kernels_for(operators: Sequence[Operator], model_name: str = "model") -> list[Kernel]:
    not_int8 = {operator.name for operator in operators if not operator.is_int8}
    return [kernel(name, name not in not_int8, model_name) for name in sorted({each.name for each in operators})]


def kernel(operator: str, only_int8: bool = False, model_name: str = "model") -> Kernel:
    if operator == neutron.OPERATOR:
        return _NEUTRON
    if operator in _CUSTOM_METHODS:
        return Kernel(f"Add{_CUSTOM_METHODS[operator]}()")
    if operator not in BUILTINS:
        function = f"{model_name}_register_" + re.sub("[^A-Za-z0-9_]", lambda c: f"_{ord(c[0]):x}", operator)
        literal = "".join(
            chr(byte) if re.match(rb"\w", bytes([byte])) else f"\\{byte:03o}" for byte in operator.encode()
        )
        return Kernel(f'AddCustom("{literal}", {function}())', supplied=function)
    registration = f"tflite::Register_{operator}_INT8()" if only_int8 and operator in _HAVE_INT8.split() else ""
    return Kernel(f"Add{_METHODS.get(operator) or operator.title().replace('_', '')}({registration})")


def missing_kernel(call: Node) -> str:
    """Why TFLite Micro cannot run a CALL, as far as we can tell. The firmware may bring any custom kernel."""
    kept = call["operator"]
    name, types = operator_name(kept.code), [kept.subgraph.tensors[index].type for index in kept.inputs]
    if name == DETECTION and not all(listed(kept.subgraph.tensors[index].shape) for index in kept.results):
        return f"TFLite Micro would overrun the outputs of {name}, whose shapes the file does not state"
    if kept.code.customCode:
        return f"TFLite Micro has no TensorFlow operators such as {name}" * name.startswith("Flex")
    if name not in BUILTINS:
        return f"TFLite Micro has no {name}"
    is_layer = name in WEIGHTED - {Op.TRANSPOSE_CONV} or name == LSTM
    if is_layer and types[:2] == [TensorType.FLOAT32, TensorType.INT8]:
        return f"TFLite Micro has no {name} of floats with int8 weights, which dynamic-range quantization makes"
    if TensorType.FLOAT16 in types or (is_layer and TensorType.UINT8 in types):
        return f"TFLite Micro has no {name} of {'float16' if TensorType.FLOAT16 in types else 'uint8'}"
    return ""
