"""What `compile_tflite` makes of other converters' files, by TFLite Micro's count and by stock Vela's estimate.

usage: python -m benchmarks.tflite_files [--inputs N] FOLDER_OR_FILE...
       python -m benchmarks.tflite_files --zoo

It exits with 1 if a result differs from the original's, or if a file is worse in arena or in Vela's cycles.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import nxp_backend
from nxp_backend.ir import Op
from nxp_backend.simulator.state import noise
from nxp_backend.tflite import read_any, without_plans
from testkit import judge
from testkit.micro import stream_micro


def measured(function, data):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tflite")).write_bytes(data)
        return function(path)


def arena(data: bytes) -> int:
    return (measured(judge.micro_arena, data) or {}).get("total", 0)


def is_same(results, expected) -> bool:
    return all(np.array_equal(a, b) for got, wanted in zip(results, expected) for a, b in zip(got, wanted, strict=True))


def is_image_model(graph) -> bool:
    shape = graph.inputs[0].shape
    return len(shape) == 4 and min(shape[1:3]) >= 32 and any(node.op is Op.CONV_2D for node in graph.nodes)


def files(paths: list[Path], count: int) -> bool:
    gains, is_good = [], True
    print("| File | Arena | With `memory` | Gain | Its cycles | Vela's cycles | For `imx93` | Same | Seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|---|--:|")
    for path in paths:
        data, random = path.read_bytes(), np.random.default_rng(0)
        model = read_any(data)
        assert all(nxp_backend.inspect(path, target).to_html() for target in (None, "mcxn94x", "imx93"))
        if model.is_compiled or model.flaw or not (before := arena(data)):
            why = "compiled already" if model.is_compiled else "not for TFLite Micro"
            print(f"| `{path.stem}` | | | | | | | {why} | |")
            continue
        start = time.process_time()
        small = nxp_backend.compile_tflite(data, "mcxn94x", optimize="memory")
        seconds = time.process_time() - start
        fast, frugal = (nxp_backend.compile_tflite(data, "imx93", optimize=goal) for goal in ("speed", "memory"))
        samples = [[noise(x, random) for x in model.graph.inputs] for _ in range(count)]
        expected = stream_micro(data, samples)
        made = {each.tflite for each in (small, fast, frugal)} - {data}
        same = all(is_same(stream_micro(each, samples), expected) for each in made)
        if not model.refusal and all(y.dtype.kind != "f" for y in model.graph.outputs):
            for simulator in map(nxp_backend.Simulator, {data, *made}):
                same &= is_same([simulator.run(*sample) for sample in samples], expected)
        arenas = {each: arena(each) for each in made} | {data: before}
        vela = {each: measured(judge.vela, each) for each in {data, fast.tflite, frugal.tflite}}
        cycles = {each: found["cycles"] if found else 0 for each, found in vela.items()}
        worse = max(arenas.values()) > before or max(cycles.values()) > cycles[data] or 0 in arenas.values()
        is_good &= same and not worse
        gains += [before / arenas[small.tflite]] * is_image_model(model.graph)
        old, new = small.report.rewriting.before, small.report.rewriting.after
        print(
            f"| `{path.stem}` | {before:,} | {arenas[small.tflite]:,} | {before / arenas[small.tflite]:.2f}x "
            f"| {new.cycles / old.cycles - 1 if old.cycles else 0:+.0%} | {cycles[data]:,} | {cycles[fast.tflite]:,} "
            f"| {'yes' if same else 'NO'}{', but WORSE' * worse} | {seconds:.1f} |",
            flush=True,
        )
    if gains:
        print(f"\nThe {len(gains)} image models gain {statistics.geometric_mean(gains):.3f}x, as a geometric mean.")
    return is_good


def zoo_payloads() -> bool:
    from testkit import zoo
    from testkit.harness import channels_last, compile_fast

    print("| Model | Goal | Our arena | Without its plan | Compiled again |\n|---|---|--:|--:|--:|")
    is_good = True
    for name in zoo.MODELS:
        model, shapes = zoo.load(name)
        for goal in ("speed", "memory"):
            payload = compile_fast(model, shapes, layout=channels_last, optimize=goal)[0].partitions[0].tflite
            again = nxp_backend.compile_tflite(bare := without_plans(payload), optimize=goal).tflite
            samples = [[noise(x, np.random.default_rng(0)) for x in read_any(payload).graph.inputs]]
            sizes = list(map(arena, (payload, bare, again)))
            fine = is_same(stream_micro(again, samples), stream_micro(payload, samples)) and sizes[2] <= sizes[0]
            print(
                f"| `{name}` | {goal} | {' | '.join(f'{size:,}' for size in sizes)}{' LOSS' * (not fine)} |", flush=True
            )
            is_good &= fine
    return is_good


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--inputs", type=int, default=100)
    parser.add_argument("--zoo", action="store_true")
    options = parser.parse_args()
    paths = [file for path in options.paths for file in (sorted(path.glob("*.tflite")) if path.is_dir() else [path])]
    sys.exit(not (zoo_payloads() if options.zoo else files(paths, options.inputs)))
