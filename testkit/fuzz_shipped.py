"""Runs random payloads from Vela's output, and holds the results to the payload's as deploying does.

usage: python -m testkit.fuzz_shipped {operators,roundings,moves,graphs,cases,models} COUNT [FIRST_SEED]

operators: COUNT of each TFLite operator alone, with the most steps by which each differs from TFLite Micro
roundings: the same for those that may differ, on many values
moves:     COUNT of each operator, between slices, reshapes, transposes, pads and concatenations
graphs:    COUNT random graphs of many operators
cases:     the first COUNT of PyTorch's operator cases
models:    COUNT random PyTorch models

A PyTorch model gives its partitions and, if it has CPU operators, the one TFLite file that holds all of it. One payload
in four is compiled for size. A faulty one is shrunk and printed.
"""

import gc
import os
import random
import sys
import warnings
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import chdir, suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
from ethosu.vela.vela import main as run_vela

import nxp_backend
from nxp_backend import DataError, FileFormatError, ModelError, Simulator, ToolError, UnsupportedError, passes
from nxp_backend.ir import Builder, Graph, Node, Op, Quantization, Tensor
from nxp_backend.ir.ops import ELEMENTWISE
from nxp_backend.tflite import write
from nxp_backend.vendor import vela
from nxp_backend.vendor.agreement import STEPS, Shipped

from .among_moves import among_moves
from .random_graphs import random_graph
from .single_operators import CASES, random_array
from .vela import TARGET, accepted_cases

FAULTS = (ToolError, FileFormatError, RuntimeError)  # The last is Vela's own, in this process.
Named = Iterator[tuple[str, Graph]]


def _run_here(tool: str, arguments: Sequence[str], folder: Path, result: Path) -> bytes:
    """Starting a process for Vela would take most of the time."""
    with chdir(folder):
        run_vela(arguments[2:])
    return result.read_bytes()


@patch.object(vela, "run_python", _run_here)
def steps(graph: Graph, frugal: bool = False) -> int:
    """The most by which an output differs from the payload's, or 1 for floats. Raises `FAULTS` if deploying would."""
    payload, rng = write(graph), np.random.default_rng(0)
    model = vela.run(payload, TARGET, frugal)
    is_partition = all(x.quantization for x in graph.inputs) and not any(map(TARGET.refusal, graph.nodes))
    if is_partition and any(node.op is not Op.RESHAPE for node in graph.nodes):
        model.only_operator()
    shipped, exact, differences = Shipped(model, TARGET), Simulator(payload), [0]
    for divisor in (1, 4):
        arrays = [random_array(rng, x) // divisor if x.quantization else _plain(rng, x) for x in graph.inputs]
        for a, b in zip(shipped.run(*arrays), exact.run(*arrays)):
            is_float = a.dtype.kind == "f"
            differences.append(
                not np.array_equal(a, b, equal_nan=True) if is_float else np.abs(a.astype(int) - b).max()
            )
    return int(max(differences))


def _plain(rng: np.random.Generator, x: Tensor) -> np.ndarray:
    """Integers may be indices, and zero is always in range."""
    return rng.normal(size=x.shape).astype(x.dtype) if x.dtype.kind == "f" else np.zeros(x.shape, x.dtype)


def shrunk(graph: Graph, frugal: bool = False) -> Graph:
    """A faulty graph, without all the nodes that the fault can do without."""

    def without(gone: Collection[Node]) -> Graph:
        nodes = tuple(node for node in graph.nodes if node not in gone)
        made, read = {node.output for node in nodes}, dict.fromkeys(x for node in nodes for x in node.activations)
        outputs = tuple(node.output for node in nodes if node.output not in read or node.output in graph.outputs)
        return Graph(tuple(x for x in read if x not in made), nodes, outputs)

    def is_faulty(smaller: Graph) -> bool:
        try:
            return bool(smaller.nodes) and steps(smaller, frugal) < 0
        except (DataError, *FAULTS) as error:
            return not isinstance(error, DataError)

    for size in (64, 16, 4, 1, 1):
        for gone in [graph.nodes[at : at + size] for at in reversed(range(0, len(graph.nodes), size))]:
            graph = smaller if is_faulty(smaller := without(gone)) else graph
    return graph


def operators(count: int, first: int, kinds: Iterable[tuple[Op, int]] = CASES) -> Named:
    for op, bits in kinds:
        for seed, (graph, _) in islice(enumerate(accepted_cases(op, bits, first + count)), first, None):
            yield f"{op} int{bits}, {seed}", graph


def roundings(count: int, first: int) -> Named:
    """The multipliers differ by one part in ten million, so it takes many values and scales to show."""

    def reaching(x: Tensor, top: float) -> Quantization:
        return Quantization.of(top / x.q.limits[1], x.zero, bits=x.q.bits)

    for name, single in operators(count, first, STEPS):
        (node,), b, rng = single.nodes, Builder(), random.Random(name)
        if node.op in ELEMENTWISE:
            inputs = [b.input((512, 256), reaching(x, rng.uniform(1, 2))) for x in node.inputs]
            wanted = reaching(node.output, rng.uniform(1, 2))
            single = b.finish(b.emit(node.op, *inputs, quantization=wanted, **node.options))
        yield name, single


def moves(count: int, first: int) -> Named:
    for name, single in operators(count, first):
        graph = among_moves(single, name)
        if not any(map(TARGET.refusal, graph.nodes)):
            yield name, passes.optimize(graph, TARGET)


def graphs(count: int, first: int) -> Named:
    for seed in range(first, first + count):
        graph = passes.optimize(random_graph(seed, TARGET), TARGET)
        yield f"graph, {seed}", passes.tune(graph, TARGET) if seed % 2 else graph


def _partitions(name: str, model: object, data: list, **options: str) -> Named:
    from nxp_backend.whole import whole_method

    try:
        compiled = nxp_backend.compile(model, data, TARGET.name, effort="fast", min_sqnr_db=None, **options)
    except ModelError as error:  # That is for `fuzz_models` to judge.
        print(f"{name} is refused: {error}", file=sys.stderr)
        return
    yield from ((name, partition.plan.graph) for partition in compiled.partitions)
    if compiled.partitions and compiled.lowered.cpu_operators:
        with suppress(UnsupportedError):  # Not every CPU operator has a TFLite form.
            yield f"whole {name}", whole_method(compiled.program).partitions[0].model.graph


def cases(count: int, first: int) -> Named:
    from .operator_cases import CASES, Model

    for name in list(CASES)[first : first + count]:
        yield from _partitions(f"case, {name}", Model(CASES[name]), CASES[name].samples(), activations="int8")


def models(count: int, first: int) -> Named:
    from .fuzz_models import draw

    for seed in range(first, first + count):
        model, data, *_ = draw(seed)
        yield from _partitions(f"model, {seed}", model, data, activations="int8" if seed % 5 else "mixed")
        if seed == first:
            gc.freeze()  # or the collector keeps walking all that torch imported


def main(kind: str, count: str, first: str = "0") -> bool:
    warnings.simplefilter("ignore")
    log = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Vela prints a page for each file.
    outcomes, worst = Counter[str](), Counter[str]()
    source = {each.__name__: each for each in (operators, roundings, moves, graphs, cases, models)}[kind]
    for name, graph in source(int(count), int(first)):
        frugal = zlib.crc32(name.encode()) % 4 == 0
        try:
            worst |= Counter({name.partition(",")[0]: (found := steps(graph, frugal))})
            outcomes["as documented" if found else "exact"] += 1
        except DataError:
            outcomes["stopped on its data"] += 1
        except FAULTS as error:
            outcomes["FAULT"] += 1
            print(f"{name}: {error}\n{shrunk(graph, frugal)}\n", file=log)
    print(dict(outcomes), "; most steps:", dict(worst), file=log)
    return "FAULT" in outcomes


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
