"""The writer and the reader."""

from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from nxp_backend import FileFormatError, Simulator
from nxp_backend.ir import Builder, Op, Origin, Quantization
from nxp_backend.tflite import FORMAT_VERSION, read, without_plans, write
from testkit import fuzz_reader
from testkit.micro import run_litert, run_micro
from testkit.single_operators import CASES, random_array, random_case
from testkit.tflite_files import FOREIGN, Foreign, foreign_file, pack, small_file, small_graph, small_plans, unpack

GOLDEN = Path(__file__).parent / "golden" / "format_1.tflite"
FIXTURES = Path(__file__).parents[2] / "shared" / "fixtures"
IMAGE = (np.arange(48) * 11 % 256 - 128).astype(np.int8).reshape(1, 4, 4, 3)


def test_every_operator_survives_a_round_trip_and_runs_in_litert():
    for op, bits in CASES:
        for seed in range(3):
            graph, arrays = random_case(op, seed, bits)
            data = write(graph)
            assert write(read(data).graph) == data
            if (op, bits) != (Op.SQUARED_DIFFERENCE, 16):
                assert run_litert(data, *arrays)[0].shape == graph.outputs[0].shape


def test_plans_names_and_origins_survive():
    graph, model = small_graph(), read(small_file())
    for written, loaded in zip(small_plans(graph), (model.offline, model.strided)):
        assert loaded.size == written.size
        assert [loaded.accessors.get(t) for t in model.graph.tensors] == [
            written.accessors.get(t) for t in graph.tensors
        ]
    assert [t.name for t in (*model.graph.inputs, *model.graph.outputs)] == ["image", "joined"]
    assert model.graph.nodes[0].origin == Origin("aten.conv2d", "stem", "model.py:12")


def test_the_golden_file_is_still_what_we_write_and_still_runs():
    golden = GOLDEN.read_bytes()
    # Compared after a round trip, since the compressed origins depend on the zlib that wrote them.
    model = read(golden)
    assert write(model.graph, model.offline, model.strided) == small_file()
    for plan in ("strided", "offline"):
        np.testing.assert_equal(Simulator(GOLDEN, plan).run(IMAGE), run_micro(golden, IMAGE))


def test_equal_constants_are_stored_once_and_aligned():
    b, weights = Builder(), np.arange(25, dtype=np.int8).reshape(5, 5)
    x = b.input((1, 5), Quantization.of(0.1))
    for scale in (0.01, 0.01, 0.02):
        x = b.emit(Op.FULLY_CONNECTED, x, b.constant(weights.copy(), Quantization.of(scale)))
    data = write(b.finish(x))
    assert data.count(weights.tobytes()) == 1
    assert data.index(weights.tobytes()) % 16 == 0
    assert len(unpack(data).subgraphs[0].tensors) == 4 + 2


def test_without_plans_leaves_the_rest():
    data = without_plans(small_file())
    assert [entry.name for entry in unpack(data).metadata] == [b"NxpFormat", b"NxpOrigins"]
    model = read(data)
    assert (model.offline, model.strided, model.graph.nodes[0].origin.module) == (None, None, "stem")
    np.testing.assert_equal(run_micro(data, IMAGE), run_micro(small_file(), IMAGE))
    assert without_plans(data) == data


@pytest.mark.parametrize("name", FOREIGN)
def test_other_converters_encodings(name):
    data = foreign_file(name)
    simulator = Simulator(data)
    arrays = [random_array(np.random.default_rng(seed), tensor) for seed, tensor in enumerate(simulator.inputs)]
    for actual, expected in zip(simulator.run(*arrays), run_micro(data, *arrays), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_weights_after_the_flatbuffer():
    model, tail, start = unpack(small_file()), b"", 4096
    for buffer in model.buffers[1:]:
        buffer.offset, buffer.size = start + len(tail), len(buffer.data)
        tail, buffer.data = tail + bytes(buffer.data), None
    np.testing.assert_equal(Simulator(pack(model).ljust(start) + tail).run(IMAGE), run_micro(small_file(), IMAGE))


def set_word(entry, index, value):
    def change(model):
        (number,) = (listed.buffer for listed in model.metadata if listed.name == entry)
        model.buffers[number].data.view("<i4")[index] = value

    return change


def set_field(find, **fields):
    return lambda model: vars(find(model.subgraphs[0])).update(fields)


def weights_of(graph):
    return graph.tensors[graph.operators[0].inputs[1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_word(b"NxpFormat", 0, FORMAT_VERSION + 1), "payload format 2.*Upgrade"),
        (set_word(b"NxpAccessors", 0, 143), "outside the arena of 143 bytes"),
        (set_word(b"NxpAccessors", 0, 1 << 30), "bytes of arena, and the limit"),
        (set_word(b"NxpAccessors", -1, -1), "outside the arena"),
        (set_word(b"OfflineMemoryAllocation", 3, -16), "outside the arena"),
        (set_word(b"OfflineMemoryAllocation", 2, 3), "places .* tensors"),
        (set_field(lambda g: g.tensors[1], shape=[1, 4, 5, 4]), "gives shape"),
        (set_field(lambda g: g.tensors[0], shape=[1, 1 << 20, 1 << 20, 3]), "bytes in a tensor, and the limit"),
        (set_field(lambda g: g.tensors[0], type=schema.TensorType.STRING), "type STRING"),
        (set_field(weights_of, shape=[8, 3, 3, 3]), "108 bytes of data"),
        (set_field(weights_of, buffer=0), "an encoding for each channel"),
        (
            set_field(lambda g: weights_of(g).quantization, scale=[1, 1], zeroPoint=[0, 0]),
            "one for each output channel",
        ),
        (set_field(lambda g: weights_of(g).quantization, scale=[1, np.nan, 1, 1]), "finite"),
        (set_field(lambda g: g.tensors[1].quantization, scale=[0.1]), "quantized differently"),
        (lambda model: model.subgraphs[0].operators.reverse(), "before it is written"),
        (set_field(lambda g: g.operators[0], outputs=[99]), "tensor 99"),
        (set_field(lambda g: g.operators[0].builtinOptions, strideH=0), "CONV_2D cannot take"),
        (lambda model: model.subgraphs.append(model.subgraphs[0]), "2 subgraphs"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(change, message):
    model = unpack(small_file())
    change(model)
    with pytest.raises(FileFormatError, match=message):
        read(pack(model))


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04" + bytes(99), small_file()[:-200], small_file()[:30]])
def test_truncated_and_foreign_bytes_are_refused(data):
    with pytest.raises(FileFormatError, match=r"not a TFLite file|truncated"):
        read(data)


@pytest.mark.parametrize(
    ("name", "dtype", "message"), [("GELU", "int8", r"0 \(GELU\) is not"), ("TANH", "int32", "float32")]
)
def test_what_cannot_run_is_named(name, dtype, message):
    f = Foreign()
    f.operator(name, [f.input(4, dtype=dtype)], [f.tensor(4, dtype=dtype)])
    with pytest.raises(FileFormatError, match=message):
        read(f.bytes())


def test_a_huge_window_over_a_tiny_input_is_refused():
    f, window = Foreign(), {"filterHeight": 1, "filterWidth": 1 << 27, "strideH": 1, "strideW": 1}
    f.operator("MAX_POOL_2D", [f.input(1, 1, 1, 2)], [f.tensor(1, 1, 1, 2)], "Pool2D", **window)
    with pytest.raises(FileFormatError, match="larger than its input"):
        read(f.bytes())


@pytest.mark.skipif(not FIXTURES.is_dir(), reason="needs NXP's compiled models")
def test_a_file_compiled_for_the_npu_is_refused():
    with pytest.raises(FileFormatError, match="NeutronGraph"):
        read((FIXTURES / "rt700_cifarnet_neutron.tflite").read_bytes())


def test_mutated_files_of_other_converters_are_refused_or_compile():
    files = fuzz_reader.imported_corpus()
    assert {fuzz_reader.imported_outcome(files, seed) for seed in range(25)} >= {"refused", "reported", "ran"}


def test_mutated_files_are_refused_or_run():
    files = fuzz_reader.corpus()
    outcomes = [fuzz_reader.outcome(files, seed) for seed in range(1500)]
    assert min(outcomes.count("refused"), outcomes.count("ran")) > 100
