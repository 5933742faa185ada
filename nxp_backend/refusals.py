"""Why an operator does not run on the NPU, and what to do about it."""

from dataclasses import dataclass
from enum import Enum, unique


@unique
class Code(Enum):
    """The kinds of refusal. Each one's value is its remedy."""

    KEPT = "Take it out of keep_on_cpu or precision, if the NPU's accuracy will do."
    NO_CONVERTER = "Write it with operators from docs/operators.md, or move it into the code around the model."
    NO_OPERATOR = "Use another operator from docs/operators.md, or a target that has this one."
    NO_INT16 = 'Compile with activations="int8".'
    LIMIT = "Change the layer so that it is within that limit, or split it into smaller ones."
    FORM = "Change the layer so that this no longer holds; docs/operators.md gives each operator's limits."
    DYNAMIC_SHAPE = "Make the shapes fixed: mask values instead of selecting them, or do it after the model."
    NOT_CONSTANT = "Make those a parameter or buffer of the model, or write it with mul or matmul."
    NOT_FINITE = "Keep its values finite: clamp its input, or mask with a moderate negative number instead of -inf."
    NOT_FLOAT = "Keep this part of the model in float32."
    INTEGER_INPUT = "Nothing needs doing: it is one pass over the input, and saves the firmware a float copy."
    NOT_QUANTIZED = "Quantize the model with NxpQuantizer, or use compile."
    PASSED_THROUGH = "Use an int8 layer that converts to operators in docs/operators.md, or do this after the model."
    STATEFUL = "Nothing needs doing for a variable. An LSTM converted with unroll=True is made of ordinary operators."
    FLOAT_FILE = "Convert the model with a representative dataset and TFLITE_BUILTINS_INT8, if it has an int8 form."
    FLOAT_PORT = "At an input or output, it goes if the converter's inference types are tf.int8."
    BOOLEAN = "Use a float mask of 0 and 1 and multiply by it, or compare after the model."
    INDICES = "Use only its values, or find the indices after the model."
    TRAINING = "Put the model in eval mode, and pass dropout_p=0."
    PRECISION = "Int8 cannot follow it over its calibrated range. Narrow its input with a clamp, or leave it here."
    REPAIRED = 'This keeps the answers. To hold it to int8, name it in precision={...: "int8"}.'
    UNLIKE_PARTS = "This keeps the values. To avoid it, return the parts as separate outputs."
    UNSUITED = "Move it out of the model, into the code before or after it."
    SPECTRUM = "This keeps the quiet frequencies. The layers after the spectrum can still run on the NPU."
    COMPLEX = "Work on the real and imaginary parts, as torch.view_as_real gives them."
    IDLE = "It follows its neighbours: get those onto the NPU."
    ROUTE = "Lower with to_edge_transform_and_lower, or use compile."


@dataclass(frozen=True)
class Refusal:
    """The message is for people, and has the offending value. Code goes by the code."""

    code: Code
    message: str

    @property
    def remedy(self) -> str:
        return self.code.value

    def __str__(self) -> str:
        return self.message
