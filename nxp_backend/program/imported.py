"""Somebody else's `.tflite`, written anew from its graph."""

from .. import memory, passes, tflite
from ..errors import UnsupportedError
from ..targets import Target, unsafe_form


def write_in_place_of(original: bytes, plan: memory.Plan, with_plans: bool = True) -> bytes:
    plans = (plan.offline, plan.strided) if with_plans else ()
    return tflite.in_place_of(original, tflite.write(plan.graph, *plans))


def fit_for_boards(data: bytes, model: tflite.Model, target: Target) -> bytes:
    """The file itself, unless TFLite Micro or a board's kernels would get it wrong."""
    unsafe = next(filter(None, map(unsafe_form, model.graph.nodes)), None)
    if not (unsafe or model.flaw) or model.unsized:  # Only LiteRT takes a file of no fixed size.
        return data
    if model.obstacle:
        problem = unsafe or f"TFLite Micro cannot run the file, since {model.flaw}"
        raise UnsupportedError(f"{problem}. The file cannot be rewritten, because {model.obstacle}.")
    return write_in_place_of(data, memory.plan(passes.safe_forms(model.graph, target), target))
