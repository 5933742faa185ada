"""What to do about an operator that stays on the CPU, going by the reason that it was given."""

import re

# The first match wins.
_REMEDIES = {
    r"^keep_on_cpu": "Take it out of keep_on_cpu, if the NPU's accuracy will do.",
    r"NaN|not finite": (
        "Keep its values finite: clamp its input, or mask with a moderate negative number instead of -inf."
    ),
    r"does no work|only moves data|copies a tensor": "It follows its neighbours: get those onto the NPU.",
    r"would erase": "This keeps the values. To avoid it, return the parts as separate outputs.",
    r"no such result": "Use only its values, or find the indices after the model.",
    r"no converter": (
        "Write it with operators from docs/operators.md, or move it out of the model into the code around it."
    ),
    r"depends? on the data": "Make the shapes fixed: mask values instead of selecting them, or do it after the model.",
    r"depends? on the model's inputs": "Make those a parameter or buffer of the model, or write it with mul or matmul.",
    r"rounds a quotient|orders \d+ values": "Move it out of the model, into the code before or after it.",
    r"at random": "Pass dropout_p=0 in eval mode.",
    r"torch\.bool|no booleans": "Use a float mask of 0 and 1 and multiply by it, or compare after the model.",
    r"not on float32|integer operand": "Keep this part of the model in float32.",
    r"has no int16|only for int8": 'Compile with activations="int8".',
    r"too coarse|steps off|near zero": (
        "Int8 cannot follow it over the range seen in calibration. Narrow its input with a clamp, or leave it here."
    ),
    r"not (all )?quantized|not int8|dequantizes with": "Quantize the model with NxpQuantizer, or use compile.",
    r" needs .*, but has ": "Change the layer so that it is within that limit, or split it into smaller ones.",
    r"^\w+ has no [A-Z_0-9]+$": "Use another operator from docs/operators.md, or a target that has this one.",
}
_OTHERWISE = "Change the layer so that this no longer holds; docs/operators.md gives each operator's limits."


def remedy(reason: str) -> str:
    return next((advice for pattern, advice in _REMEDIES.items() if re.search(pattern, reason)), _OTHERWISE)
