"""TFLite files to read: one of ours with both plans, and some encoded as other converters do."""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from nxp_backend.ir import Accessor, Activation, Arena, Builder, Op, Origin, Padding, Quantization
from nxp_backend.tflite import write

SCALE, ZERO = 0.05, -3
KERAS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "tests" / "keras").glob("*.tflite"))}


def small_graph():
    """A convolution whose first two channels are joined to the input."""
    b = Builder()
    x = b.input((1, 4, 4, 3), Quantization.of(SCALE, ZERO), name="image")
    weights = (np.arange(4 * 27) * 37 % 255 - 127).astype(np.int8).reshape(4, 3, 3, 3)
    operands = b.constant(weights, Quantization.of([0.001, 0.002, 0.003, 0.004])), b.constant(np.int32([5, -5, 50, 0]))
    b.origin = Origin("aten.conv2d", "stem", "/home/someone/model.py:12")
    y = b.emit(
        Op.CONV_2D, x, *operands, stride=(1, 1), dilation=(1, 1), padding=Padding.SAME, activation=Activation.RELU
    )
    b.origin = Origin("aten.cat", "", "model.py:13")
    return b.finish(b.concatenate([b.narrow(y, 3, 0, 2), x], 3), names=["joined"])


def small_plans(graph):
    """Offline, everything is apart. Strided, the slice is a view and the input lies in the output."""
    x, y, part, joined = activations = [t for t in graph.tensors if not t.is_constant]
    offline = Arena(320, {t: Accessor.dense(80 * i, t.shape) for i, t in enumerate(activations)})
    whole, features = Accessor.dense(0, joined.shape), Accessor.dense(80, y.shape)
    views = {x: whole.slice((0, 0, 0, 2), x.shape), part: features.slice((0, 0, 0, 0), part.shape)}
    return offline, Arena(144, {**views, y: features, joined: whole})


def small_file():
    graph = small_graph()
    return write(graph, *small_plans(graph))


def unpack(data):
    return schema.ModelT.InitFromPackedBuf(bytearray(data))


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _made(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


class Foreign:
    """Builds a file with the schema's own classes, and none of our code."""

    def __init__(self):
        self.graph = _made("SubGraph", tensors=[], operators=[], inputs=[])
        self.model = _made("Model", version=3, subgraphs=[self.graph], buffers=[_made("Buffer")], operatorCodes=[])

    def tensor(self, *shape, dtype="int8", scales=(SCALE,), zero=ZERO, buffer=0):
        tensor = _made("Tensor", shape=list(shape), type=getattr(schema.TensorType, dtype.upper()), buffer=buffer)
        if len(scales) and dtype != "float32":
            tensor.quantization = _made("QuantizationParameters", scale=list(scales), zeroPoint=[zero] * len(scales))
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *shape, **details):
        self.graph.inputs.append(self.tensor(*shape, **details))
        return self.graph.inputs[-1]

    def constant(self, values, dtype="int32", scales=()):
        data = np.array(values, dtype)
        self.model.buffers.append(_made("Buffer", data=np.frombuffer(data.tobytes(), np.uint8)))
        return self.tensor(*data.shape, dtype=dtype, scales=scales, zero=0, buffer=len(self.model.buffers) - 1)

    def operator(self, name, inputs, outputs, table=None, **options):
        """Any name that is not a builtin one is a custom code."""
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        custom = name if code == schema.BuiltinOperator.CUSTOM else None
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), custom, 1, code))
        operator = _made("Operator", opcodeIndex=len(self.graph.operators), inputs=inputs, outputs=outputs)
        if table:
            operator.builtinOptions = _made(f"{table}Options", **options)
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
        self.graph.operators.append(operator)
        self.graph.outputs = outputs
        return outputs[0]

    def bytes(self):
        return pack(self.model)


def _weights(f, *shape):
    values = np.random.default_rng(0).integers(-127, 128, shape)
    return f.constant(values, "int8", np.linspace(0.001, 0.003, shape[0]))


def _boundaries(dtype):
    def build(f):
        x = f.operator("QUANTIZE", [f.input(2, 50, dtype=dtype, scales=(0.04,), zero=120)], [f.tensor(2, 50)])
        f.operator("DEQUANTIZE" if dtype == "float32" else "QUANTIZE", [x], [f.tensor(2, 50, dtype=dtype, zero=100)])

    return build


def _masked_slice(f):
    bounds = [f.constant(values) for values in ([9, -2, 1], [3, 0, -1], [1, 1, 2])]
    masks = {"beginMask": 1, "endMask": 2, "shrinkAxisMask": 2}
    f.operator("STRIDED_SLICE", [f.input(4, 5, 8), *bounds], [f.tensor(3, 3)], "StridedSlice", **masks)


def _grouped(f):
    inputs = [f.input(1, 5, 5, 6), _weights(f, 9, 3, 3, 2), f.constant(np.arange(9) * 99, scales=(1,))]
    f.operator("CONV_2D", inputs, [f.tensor(1, 5, 5, 9)], "Conv2D", strideH=1, strideW=1)


def _split_v(f):
    inputs = [f.input(2, 7), f.constant([2, -1, 1]), f.constant(1)]
    f.operator("SPLIT_V", inputs, [f.tensor(2, n) for n in (2, 4, 1)], "SplitV", numSplits=3)


def _split(f):
    f.operator("SPLIT", [f.constant(-1), f.input(2, 6)], [f.tensor(2, 3), f.tensor(2, 3)], "Split", numSplits=2)


def _flattening_linear(f):
    f.operator("FULLY_CONNECTED", [f.input(2, 3, 3, 4), _weights(f, 5, 36), -1], [f.tensor(2, 5)], "FullyConnected")


def _keras_flatten(f):
    x, integers = f.input(1, 3, 4), {"dtype": "int32", "scales": ()}
    shape = f.operator("SHAPE", [x], [f.tensor(3, **integers)], "Shape", outType=schema.TensorType.INT32)
    bounds = [f.constant([value]) for value in (0, 1, 1)]
    batch = f.operator("STRIDED_SLICE", [shape, *bounds], [f.tensor(**integers)], "StridedSlice", shrinkAxisMask=1)
    flat = f.operator("PACK", [batch, f.constant(12)], [f.tensor(2, **integers)], "Pack", valuesCount=2)
    f.operator("RESHAPE", [x, flat], [f.tensor(1, 12)])


def _unpack(f):
    f.operator("UNPACK", [f.input(3, 2, 4)], [f.tensor(3, 4), f.tensor(3, 4)], "Unpack", axis=1, num=2)


def _blocks(name, table, before, after):
    return lambda f: f.operator(name, [f.input(*before)], [f.tensor(*after)], table, blockSize=2)


def _batched(name, before, after, sides):
    return lambda f: f.operator(name, [f.input(*before), f.constant([2, 3]), f.constant(sides)], [f.tensor(*after)])


def convolution(f, x, channels):
    *pixels, depth = f.graph.tensors[x].shape
    bias = f.constant(np.arange(channels) * 9, scales=SCALE * np.linspace(0.001, 0.003, channels))
    inputs = [x, _weights(f, channels, 3, 3, depth), bias]
    return f.operator("CONV_2D", inputs, [f.tensor(*pixels, channels)], "Conv2D", strideH=1, strideW=1)


def around_a_custom_operator(name="Mystery"):
    """It has three outputs, of which one is unread, and the layers around it are worth tiling."""
    f = Foreign()
    x = convolution(f, convolution(f, f.input(1, 32, 32, 4), 48), 4)
    outputs = [f.tensor(1, 32, 32, 4), f.tensor(7, dtype="uint32", scales=()), f.tensor(3, dtype="float32")]
    y = f.operator(name, [x, -1, f.constant([1, 2, 3], "float16")], outputs)
    f.graph.operators[-1].customOptions = list(b"its own")
    f.graph.outputs = [outputs[2], convolution(f, convolution(f, y, 48), 4)]
    return f.bytes()


def lstm_file(dtype="int8", power=-11, time_major=False, clip=0.0):
    f, random, zero = Foreign(), np.random.default_rng(0), ZERO * (dtype == "int8")
    step = 1 / 128 if dtype == "int8" else 1 / 32768
    x = f.input(*(5, 2)[:: 1 if time_major else -1], 3, dtype=dtype, scales=(3 * step,), zero=zero)
    weights = [f.constant(random.integers(-127, 128, (4, n)), "int8", (0.01,)) for n in [3] * 4 + [4] * 4]
    biases = [
        f.constant(random.normal(0, 30 / step, 4), "int32" if zero else "int64", (0.03 * step,)) for _ in range(4)
    ]
    states = [
        f.tensor(2, 4, dtype=dtype, scales=(step,), zero=zero),
        f.tensor(2, 4, dtype="int16", scales=(2.0**power,), zero=0),
    ]
    for state in states:
        f.graph.tensors[state].isVariable = True
    y = f.tensor(*f.graph.tensors[x].shape[:2], 4, dtype=dtype, scales=(step,), zero=zero)
    inputs = [x, *weights, *[-1] * 3, *biases, -1, -1, *states, *[-1] * 4]
    options = {"fusedActivationFunction": schema.ActivationFunctionType.TANH, "timeMajor": time_major, "cellClip": clip}
    f.operator("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [y], "UnidirectionalSequenceLSTM", **options)
    return f.bytes()


FOREIGN = {
    "space to batch": _batched("SPACE_TO_BATCH_ND", (2, 4, 6, 2), (12, 2, 2, 2), [[0, 0], [0, 0]]),
    "batch to space": _batched("BATCH_TO_SPACE_ND", (12, 2, 2, 2), (2, 3, 5, 2), [[1, 0], [0, 1]]),
    "reverse": lambda f: f.operator("REVERSE_V2", [f.input(2, 3, 4), f.constant([1])], [f.tensor(2, 3, 4)]),
    "float boundaries": _boundaries("float32"),
    "uint8 boundaries": _boundaries("uint8"),
    "masked slice": _masked_slice,
    "grouped convolution": _grouped,
    "flattening linear": _flattening_linear,
    "keras flatten": _keras_flatten,
    "split": _split,
    "split_v": _split_v,
    "unpack": _unpack,
    "pack": lambda f: f.operator(
        "PACK", [f.input(3, 4), f.input(3, 4)], [f.tensor(3, 2, 4)], "Pack", axis=-2, valuesCount=2
    ),
    "squeeze": lambda f: f.operator("SQUEEZE", [f.input(1, 3, 1, 4)], [f.tensor(3, 4)], "Squeeze"),
    "expand": lambda f: f.operator("EXPAND_DIMS", [f.input(3, 4), f.constant([1])], [f.tensor(3, 1, 4)]),
    "reshape": lambda f: f.operator("RESHAPE", [f.input(3, 4), f.constant([2, -1])], [f.tensor(2, 6)]),
    "open slice": lambda f: f.operator(
        "SLICE", [f.input(3, 4), f.constant([1, 1]), f.constant([-1, 2])], [f.tensor(2, 2)]
    ),
    "negative axes": lambda f: f.operator("MEAN", [f.input(2, 3, 4), f.constant([-1, 0, 2])], [f.tensor(3)], "Reducer"),
    "space to depth": _blocks("SPACE_TO_DEPTH", "SpaceToDepth", (2, 4, 6, 3), (2, 2, 3, 12)),
    "depth to space": _blocks("DEPTH_TO_SPACE", "DepthToSpace", (2, 2, 3, 12), (2, 4, 6, 3)),
}


def foreign_file(name):
    builder = Foreign()
    FOREIGN[name](builder)
    return builder.bytes()
