"""The interpreters that we did not write: TFLite Micro, which is the arithmetic reference, and LiteRT."""

from ai_edge_litert import schema_py_generated as schema
from tflite_micro import runtime


def micro_interpreter(tflite, arena_size=1 << 25):
    return runtime.Interpreter.from_bytes(tflite, arena_size=arena_size)


def run_micro(tflite, *arrays, arena_size=1 << 25):
    return stream_micro(tflite, [arrays], arena_size)[0]


def stream_micro(tflite, samples, arena_size=1 << 25):
    """The outputs for each sample in turn, with variables carried over."""
    interpreter, results = micro_interpreter(tflite, arena_size), []
    count = schema.Model.GetRootAs(tflite).Subgraphs(0).OutputsLength()
    for arrays in samples:
        for index, array in enumerate(arrays):
            interpreter.set_input(array.copy(order="C"), index)
        interpreter.invoke()
        results.append(tuple(interpreter.get_output(index).copy() for index in range(count)))
    return results


def run_litert(tflite, *arrays):
    """With LiteRT's reference kernels, the only ones for int8 EXP and LOG."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(model_content=tflite, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    for details, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return tuple(interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details())
