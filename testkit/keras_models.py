"""Makes the `.tflite` files of tests/keras and of the example, with TensorFlow's own converter.

usage: python testkit/keras_models.py    (where tensorflow 2.22 and tf_keras are installed; the tests need neither)

Only the example's model is trained. tf_keras is Keras 2, whose LSTM the converter fuses into one operator.
"""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

ROOT = Path(__file__).parent.parent
random = np.random.default_rng(0)


def quantized(converter, samples, io=tf.int8, **settings):
    converter.optimizations, converter.representative_dataset = [tf.lite.Optimize.DEFAULT], lambda: iter(samples)
    converter.inference_input_type = converter.inference_output_type = io
    vars(converter).update(settings)
    return converter.convert()


def noise(*shape):
    return [[random.uniform(-1, 1, shape).astype("f")] for _ in range(8)]


def model_of(shape, function, batch=None):
    x = keras.Input(shape, batch, name="x")
    return keras.Model(x, function(x))


def converter_of(shape, function, batch=None):
    return tf.lite.TFLiteConverter.from_keras_model(model_of(shape, function, batch))


def int8(shape, function, batch=None, **settings):
    return quantized(converter_of(shape, function, batch), noise(batch or 1, *shape), **settings)


def chain(*steps):
    def function(x):
        for step in steps:
            x = step(x)
        return x

    return function


def classifier(x):
    for channels in (16, 16):
        x = layers.MaxPooling2D()(layers.Conv2D(channels, 3, padding="same", activation="relu")(x))
    return layers.Dense(4)(layers.Flatten()(layers.AveragePooling2D(4)(x)))


def heads(x):
    """With an open batch, the converter states wrong shapes from each Reshape on."""
    fine = layers.Conv2D(8, 3, 2, padding="same", activation="elu")(x)
    coarse = layers.Conv2D(8, 3, 2, padding="same", groups=2)(fine)
    boxes = layers.Concatenate(1)([layers.Reshape((-1, 4))(layers.Conv2D(8, 1)(each)) for each in (fine, coarse)])
    return [boxes, layers.Dense(3)(layers.GlobalMaxPooling2D()(coarse))]


def shuffled(x):
    """As a ShuffleNet is after its way through ONNX."""
    x = layers.Conv2D(32, 3, 2, padding="same", activation="relu")(x)
    for _ in range(2):
        pairs = tf.transpose(tf.reshape(tf.transpose(x, [0, 3, 1, 2]), [16, 2, -1]), [1, 0, 2])
        kept, y = (tf.transpose(tf.gather(tf.reshape(pairs, [2, 1, 16, 8, 8]), k), [0, 2, 3, 1]) for k in (0, 1))
        x = layers.Concatenate()([kept, layers.Conv2D(16, 1)(layers.DepthwiseConv2D(3, padding="same")(y))])
    return layers.Conv2D(8, 1)(x)


def saved(module, signatures, samples, **settings):
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures)
        return quantized(tf.lite.TFLiteConverter.from_saved_model(folder), samples, **settings)


def streaming():
    module = tf.Module()
    module.history = tf.Variable(tf.fill([1, 6, 1, 8], 0.5))
    module.layers = model_of((8, 1, 8), chain(layers.Conv2D(8, (3, 1)), layers.Flatten(), layers.Dense(4)), 1)

    @tf.function(input_signature=[tf.TensorSpec([1, 2, 1, 8])])
    def step(x):
        window = tf.concat([module.history, x], 1)
        module.history.assign(window[:, 2:])
        return module.layers(window)

    return saved(module, step, noise(1, 2, 1, 8), _experimental_variable_quantization=True)


def two_signatures():
    module = tf.Module()
    module.first, module.second = model_of((32, 32, 3), classifier), model_of((4,), layers.Dense(2))
    shapes = {"classify": (1, 32, 32, 3), "project": (1, 4)}
    signatures = {
        "classify": tf.function(lambda x: {"scores": module.first(x)}, [tf.TensorSpec(shapes["classify"])]),
        "project": tf.function(lambda x: {"point": module.second(x)}, [tf.TensorSpec(shapes["project"])]),
    }
    return saved(module, signatures, [(key, {"x": x}) for key in shapes for (x,) in noise(*shapes[key])])


def rings():
    """Tells a ring from a disc, in 96x96 grey pictures."""
    count, (rows, columns) = 1024, np.ogrid[:96, :96]
    y, x, radius = (random.uniform(*span, (count, 1, 1)) for span in ((30, 66), (30, 66), (14, 28)))
    distance, labels = np.hypot(rows - y, columns - x), random.integers(0, 2, count)
    lit = (distance < radius) & (distance >= (radius - 5) * labels[:, None, None])
    images = (0.7 * lit + random.uniform(0, 0.3, lit.shape)).astype("f")[..., None]
    steps = [layers.Conv2D(16, 3, 2, "same", activation="relu"), layers.Conv2D(32, 1, activation="relu")]
    steps += [layers.SeparableConv2D(16, 3, 2, "same", activation="relu") for _ in range(3)]
    model = model_of((96, 96, 1), chain(*steps, layers.Flatten(), layers.Dense(2, activation="softmax")))
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", ["accuracy"])
    model.fit(images, labels, epochs=4, verbose=2)
    return quantized(tf.lite.TFLiteConverter.from_keras_model(model), [[each[None]] for each in images[:64]], tf.uint8)


def recurrent():
    return chain(layers.Conv1D(8, 3), layers.Bidirectional(layers.LSTM(6, return_sequences=True)), layers.LSTM(5))


def dilated():
    convolutions = layers.Conv1D(8, 5, activation="relu"), layers.Conv1D(8, 3, padding="causal", dilation_rate=2)
    return chain(convolutions[0], layers.MaxPooling1D(), convolutions[1], layers.Flatten(), layers.Dense(4))


def dynamic_range():
    converter = converter_of((64,), layers.Dense(32))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    return converter.convert()


MODELS = {
    "classifier": lambda: int8((32, 32, 3), classifier, io=tf.uint8),
    "dilated": lambda: int8((64, 3), dilated()),
    "dynamic_range": dynamic_range,
    "gru": lambda: converter_of((5, 4), chain(layers.Conv1D(4, 2), layers.GRU(3)), 1).convert(),
    "heads": lambda: int8((16, 16, 3), heads, io=tf.float32),
    "lstm": lambda: int8((12, 4), recurrent(), 2),
    "lstm_float": lambda: converter_of((12, 4), recurrent(), 1).convert(),
    "open_size": lambda: quantized(converter_of((None, None, 3), layers.Conv2D(4, 1)), noise(1, 8, 8, 3)),
    "shuffled": lambda: int8((16, 16, 3), shuffled, 1),
    "streaming": streaming,
    "two_signatures": two_signatures,
}

if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    for name, make in MODELS.items():
        (ROOT / "tests" / "keras" / f"{name}.tflite").write_bytes(make())
    (ROOT / "examples" / "keras_rings.tflite").write_bytes(rings())
