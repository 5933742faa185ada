"""Mutates TFLite files. Each must be refused with a clear error, or else run and stay inside its memory.

usage: python -m testkit.fuzz_reader [--imported] [MUTATIONS] [FIRST_SEED]

With --imported, the files are other converters', and each mutant is compiled too.
"""

import collections
import faulthandler
import resource
import sys
import time
import warnings
from collections.abc import Callable

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from nxp_backend import BudgetError, CompiledTflite, DataError, FileFormatError, Simulator, compile_tflite
from nxp_backend.memory import plan
from nxp_backend.simulator import Evaluator, StandInSimulator
from nxp_backend.targets import DEFAULT_TARGET, get_target
from nxp_backend.tflite import read_any, write

from .random_graphs import random_graph
from .single_operators import CASES, random_array, random_case
from .tflite_files import FOREIGN, KERAS, around_a_custom_operator, foreign_file, lstm_file, pack, small_file, unpack

MEMORY_CAP = 2 << 30
SECONDS_CAP = 20
TELLING_WORDS = np.array([0, 1, 2, 3, 4, 7, 16, 255, 4096, 1 << 16, 1 << 24, (1 << 31) - 1, -1, -2, -(1 << 31)], "<i4")
TELLING_FLOATS = np.array([np.nan, np.inf, -1, 1e-45, 1e-29, 1e29, 3e38], "<f4")


def corpus() -> list[bytes]:
    target = get_target(DEFAULT_TARGET)
    plans = [plan(random_graph(seed, target), target) for seed in range(20)]
    files = [write(p.graph, p.offline, p.strided) for p in plans] + [small_file()] * 10
    # The smallest of a few, so that mutations land on structure more often than on weights.
    files += [min((write(random_case(op, seed, bits)[0]) for seed in range(3)), key=len) for op, bits in CASES]
    return files + [foreign_file(name) for name in FOREIGN]


def imported_corpus() -> list[bytes]:
    """Files with variables, subgraphs, signatures, open shapes and operators that we lack."""
    return [
        *(path.read_bytes() for path in KERAS.values()),
        around_a_custom_operator(),
        lstm_file(),
        lstm_file("int16"),
    ]


def mutated(rng: np.random.Generator, original: bytes) -> bytes:
    data = np.frombuffer(original, np.uint8).copy()
    words = data[: len(data) // 4 * 4].view("<i4")
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        byte, word = rng.integers(len(data)), rng.integers(len(words))
        match rng.integers(8):
            case 0:
                data[byte] ^= 1 << rng.integers(8)
            case 1:
                data[byte] = rng.integers(256)
            case 2:
                words[word] = rng.choice(TELLING_WORDS)
            case 3:
                words[word] = rng.choice(TELLING_FLOATS.view("<i4"))
            case 4:
                words[word : word + 1] += rng.choice([-4, -1, 1, 4])
            case 5:
                words[word] = rng.choice(words)
            case 6:  # A size that changes everywhere at once keeps the shapes consistent.
                words[words == rng.integers(2, 8)] = rng.choice(TELLING_WORDS)
            case 7:
                return data[:byte].tobytes()
    return data.tobytes()


def outcome(files: list[bytes], seed: int) -> str:
    """Raises whatever a mutant should not cause."""
    rng = np.random.default_rng(seed)
    data = mutated(rng, files[rng.integers(len(files))])
    try:
        simulator = Simulator(data, rng.choice(["strided", "offline"]))
        arrays = [random_array(rng, tensor) for tensor in simulator.inputs]
        outputs = simulator.run(*arrays)
    except FileFormatError:
        return "refused"
    except DataError:
        return "stopped on its data"
    # A kernel that strayed would differ from NumPy, which checks every index. A mutated plan may overlap, though.
    if len(simulator.graph.nodes) == 1 and simulator.arena.size < 1 << 20 and b"OfflineMemory" not in data:
        with warnings.catch_warnings(action="ignore"):
            np.testing.assert_equal(outputs, Evaluator(simulator.graph).run(*arrays))
    return "ran"


def imported_outcome(files: list[bytes], seed: int) -> str:
    """Whatever can be read must also get a report, and compile to a file that gives the same results."""
    rng = np.random.default_rng(seed)
    data = mutated(rng, files[rng.integers(len(files))])
    try:
        compiled = compile_tflite(data, "mcxn94x", optimize=rng.choice(["speed", "memory"], p=[0.9, 0.1]))
    except (FileFormatError, BudgetError):
        return "refused"
    report = compiled.report
    assert report.to_text(full=True) and report.to_dict()
    return "reported" if report.simulator_refusal else outcome(files, seed)


def check_with_custom_operators(seed: int, target: str = DEFAULT_TARGET) -> CompiledTflite:
    """A valid random graph, of which a fifth of the operators are called custom ones."""
    rng, model = np.random.default_rng(seed), unpack(write(random_graph(seed, get_target(DEFAULT_TARGET))))
    model.operatorCodes.append(schema.OperatorCodeT(schema.BuiltinOperator.CUSTOM, b"Other"))
    for operator in model.subgraphs[0].operators:
        operator.opcodeIndex = len(model.operatorCodes) - 1 if rng.random() < 0.2 else operator.opcodeIndex
    compiled = compile_tflite(data := pack(model), target, optimize=rng.choice(["speed", "memory"]))
    original = Evaluator(read_any(data).graph, stand_ins=True)
    arrays = [random_array(rng, tensor) for tensor in original.graph.inputs]
    np.testing.assert_equal(StandInSimulator(compiled.tflite, "offline").run(*arrays), original.run(*arrays))
    return compiled


def sweep(files: list[bytes], outcome: Callable[[list[bytes], int], str], mutations: int, first: int = 0) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    faulthandler.enable()
    warnings.simplefilter("error")
    counts, slowest = collections.Counter[str](), 0.0
    for seed in range(first, first + mutations):
        faulthandler.dump_traceback_later(SECONDS_CAP, exit=True)
        start = time.process_time()
        try:
            counts[outcome(files, seed)] += 1
        except Exception as error:
            counts["FAULT"] += 1
            print(f"seed {seed}: {error!r:.300}", flush=True)
        slowest = max(slowest, time.process_time() - start)
    faulthandler.cancel_dump_traceback_later()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{dict(counts)}; slowest {slowest:.2f} s; peak memory {peak} MB")
    sys.exit("FAULT" in counts)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--imported"]:
        sweep(imported_corpus(), imported_outcome, *map(int, sys.argv[2:] or [3000]))
    sweep(corpus() + imported_corpus(), outcome, *map(int, sys.argv[1:] or [100_000]))
