"""Vela's cycle estimate for the zoo's files as they ship to the i.MX 93, beside the best peer's.

usage: python -m benchmarks.cycles [--effort E] [MODEL...]
"""

import argparse
import json
import statistics
from pathlib import Path

from nxp_backend import CompiledModel, vendor
from nxp_backend.vendor.agreement import Shipped
from testkit import zoo
from testkit.harness import channels_last, compile_fast
from testkit.random_graphs import random_inputs
from testkit.vela import TARGET

FULL_OF_MOVES = ("shufflenet_v2", "ghostnet", "detector", "streaming_tcn")
PEERS = json.loads(Path(__file__).with_name("peers.json").read_text())["zoo"]


def shipped_cycles(compiled: CompiledModel) -> int:
    """First checks Vela's output against the payload, as deploying does."""
    (partition,) = compiled.partitions
    (model,) = vendor.compile_for_npu([partition.tflite], TARGET)
    # What stays on the CPU costs Vela no cycles, so such a figure would flatter.
    if compiled.report.cpu_operators or model.cpu_operators:
        raise SystemExit("The model does not run whole on the i.MX 93's NPU.")
    Shipped(model, TARGET).run(*random_inputs(partition.plan.graph))
    return model.cycles


def main(names: list[str], effort: str) -> None:
    print("| Model | Best peer | Its cycles | Ours | Gain |\n|---|---|--:|--:|--:|")
    gains = {}
    for name in names:
        compiled, _ = compile_fast(*zoo.load(name), layout=channels_last, target=TARGET.name, effort=effort)
        ours = shipped_cycles(compiled)
        theirs, peer = min((row["vela_cycles"], peer) for peer, row in PEERS[name].items() if "vela_cycles" in row)
        gains[name] = theirs / ours
        print(f"| {name} | {peer} | {theirs:,} | {ours:,} | {gains[name]:.3f}x |", flush=True)
    for label, group in (("The four full of moves", FULL_OF_MOVES), ("All", names)):
        if gains.keys() >= set(group):
            print(f"| {label}, geometric mean | | | | {statistics.geometric_mean(map(gains.get, group)):.3f}x |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--effort", default="fast")
    parser.add_argument("models", nargs="*", default=list(zoo.MODELS))
    arguments = parser.parse_args()
    main(arguments.models, arguments.effort)
