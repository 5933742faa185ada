"""How much of ExecuTorch's cross-backend operator suite is delegated, and whether every result is right.

usage: python -m benchmarks.coverage [--target imx93] [--saved-every N] [FAMILY...]

Each case is calibrated on its own inputs. Delegated or not, it must pass `validate`, be close to the float model and
equal TFLite Micro; every Nth also runs from its `.pte` in ExecuTorch's runtime.
"""

import argparse
import copy
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import nxp_backend
from nxp_backend.targets import DEFAULT_TARGET, TARGETS
from testkit.harness import assert_equal, assert_equals_micro

from .op_suite import cases

UPSTREAM_WHOLE = 365
LEAST_DECIBELS = 20


def require_close(name: str, model: nn.Module, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    with torch.no_grad():
        expected = pytree.tree_leaves(model(*copy.deepcopy(inputs)))
    x = inputs[0].double()
    step = float(x.max().clamp(min=0) - x.min().clamp(max=0)) / 255 if x.numel() else 0
    for want, have in zip(expected, results, strict=True):
        assert (want.shape, want.dtype) == (have.shape, have.dtype), f"{have.dtype} {have.shape}, not {want.shape}"
        if torch.allclose(want, have, rtol=0, atol=0, equal_nan=True):
            continue
        if not want.is_floating_point():
            assert name.startswith("test_arg"), "its integers differ"
            # Rounding can make a tie, so the index must point at a value within a step of the extreme.
            values, axis = (x.flatten(), 0) if model.dim is None else (x, model.dim)
            shape = values.amax(axis, keepdim=True).shape
            gap = values.gather(axis, want.reshape(shape)) - values.gather(axis, have.reshape(shape))
            assert gap.abs().max() <= step, "an index is not that of an extreme"
            continue
        error = (want - have).double()
        decibels = 10 * torch.log10(want.double().square().sum() / error.square().sum())
        assert decibels >= LEAST_DECIBELS, f"{decibels:.1f} dB from float"


def outcome(name: str, model: nn.Module, inputs: tuple[Tensor, ...], target: str, saved: bool) -> tuple[str, str]:
    """Whole, part or cpu, with the reason for the first operator that is left."""
    compiled = nxp_backend.compile(model, [inputs], target, effort="fast")
    try:
        require_close(name, model, inputs, compiled.run(*copy.deepcopy(inputs)))
    except AssertionError as error:
        # The default goal is lower than this benchmark's. Given that, `compile` must reach it.
        print(f"{name} is {error} by default, so it is compiled with min_sqnr_db={LEAST_DECIBELS}", flush=True)
        compiled = nxp_backend.compile(model, [inputs], target, effort="fast", min_sqnr_db=LEAST_DECIBELS)
    compiled.validate([inputs])
    results = compiled.run(*copy.deepcopy(inputs))
    require_close(name, model, inputs, results)
    assert_equals_micro(compiled)
    if saved and compiled.partitions:
        assert_equal(results, nxp_backend.load(compiled.pte).run(*inputs))
    left = compiled.report.cpu_operators
    reason = f"{left[0].operator}: {left[0].reason}" if left else ""
    if left or len(compiled.partitions) != 1:
        return "part" if compiled.partitions else "cpu", reason
    return "assumed" if any(map(TARGETS[target].assumes, compiled.partitions[0].plan.graph.nodes)) else "whole", reason


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--target", choices=TARGETS, default=DEFAULT_TARGET)
    parser.add_argument("--saved-every", type=int, default=25)
    options = parser.parse_args()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    reasons: dict[str, Counter[str]] = defaultdict(Counter)
    assumed: list[str] = []
    for number, (name, model, inputs) in enumerate(cases()):
        family = type(model).__module__.rpartition(".test_")[2]
        if options.families and family not in options.families:
            continue
        try:
            result, reason = outcome(name, model, inputs, options.target, number % options.saved_every == 0)
        except nxp_backend.ModelError:
            result, reason = "refused", "it would stay on the CPU, where ExecuTorch cannot run it"
        except Exception as error:
            result, reason = "failed", ""
            print(f"FAILED {name}: {type(error).__name__}: {error}", flush=True)
        assumed += [name] * (result == "assumed")
        counts[family]["whole" if result == "assumed" else result] += 1
        reasons[family].update([reason] if reason else [])
    columns = ["whole", "part", "cpu", "refused", "failed"]
    counts["all"] = sum(counts.values(), Counter())
    print(
        "| Family | Cases | Whole | In part | On the CPU | Refused | Failed | Commonest reason |\n" + "|---" * 8 + "|"
    )
    for family, count in counts.items():
        reason = "".join(reason for reason, _ in reasons[family].most_common(1))
        print("|", " | ".join(map(str, [family, count.total(), *(count[key] for key in columns), reason])), "|")
    print(f"\n{len(assumed)} of the whole cases rest on an assumed operator or form:", *assumed)
    print(f"\nThe upstream backend delegates {UPSTREAM_WHOLE} of the 925 cases whole on imxrt700.")
    raise SystemExit(counts["all"]["failed"] > 0)


if __name__ == "__main__":
    main()
