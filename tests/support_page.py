"""Writes docs/operators.md from the registry, the targets and the tested cases: python -m tests.support_page"""
# ruff: noqa: E501

import inspect
from collections import defaultdict
from pathlib import Path

from nxp_backend.converters.registry import CONVERTERS, DECOMPOSITIONS
from nxp_backend.converters.tables import MOST_WIDE_STEPS
from nxp_backend.ir import Op
from nxp_backend.ir.ops import QUANTIZABLE
from nxp_backend.targets import TARGETS, Evidence
from nxp_backend.targets.micro import KERNEL_LIMITS
from testkit.operator_cases import CASES, EVERYWHERE

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
TEMPLATE = """\
# Operators

<!-- Written by `python -m tests.support_page`. Edit that file, not this one. -->

An operator runs on the NPU if it converts to TFLite operators that are within the target's limits. If it does not, it
is decomposed into operators that do. What is left stays on the CPU in float, and `compiled.report.cpu_operators` gives
the reason. It still reaches [TFLite Micro](whole-program.md). Operators that PyTorch itself defines through others, such as `chunk`, `einsum` and `normalize`, are not
listed and run if their parts do. Whatever depends only on constants is computed at compile time.

Everything here is tested against PyTorch and TFLite Micro, and for `imx93` against Vela. Nothing has run on silicon.

## Converted

These hold for every target, except as [listed below](#left-on-the-cpu).

{converted}

## Functions of one tensor

{pointwise}

Each is known by its results for the 256 inputs that int8 has. These forms are simulated on all 256, in this order, and
the first that is never more than one step from PyTorch is used. A form whose small results are mostly off in one
direction adds up errors in the next layer, so it is passed over if a later one, other than the last, does better.

| Form | Usual for |
|---|---|
| One native operator: LOGISTIC, TANH, HARD_SWISH, RELU, ABS, MUL, RSQRT or LEAKY_RELU | the function of that name, `square` |
| A straight line that saturates, as DEPTHWISE_CONV_2D | `hardsigmoid`, `rsub` |
| The input times a LOGISTIC, in 2 to 5 operators | `gelu` |
| A piecewise-linear function, as two CONV_2D | any other |

The last form is always within one step, so in int8 no function is further off. Between its two convolutions it holds
the tensor once for each piece, about 10 times for a smooth function, so prefer another activation on large images. It
stands in for EXP and LOG too, which TFLite Micro lacks in int8. In int16 there are only the native LOGISTIC, TANH, ABS and
LEAKY_RELU, measured on 256 of the inputs and allowed {most_steps} steps of int16, an eighth of an int8 step.

## Decomposed

These are rewritten before calibration, so each part has its own scale and is validated alone. An operator that also has
a converter is decomposed only where that refuses it.

{decomposed}

| Pattern | What happens |
|---|---|
| A constant gain or shift, or `hardsigmoid`, after a convolution or linear layer | It is folded into that layer |
| A layer or RMS norm that only linear layers read | Its weight and bias are folded into them |
| A mask of -50 or less, or a boolean one, before a softmax | Visible scores are lifted and hidden ones set to zero. Together the hidden ones keep under 1/512 of the weight. A mask that depends on the inputs, be it boolean or added, is prepared on the CPU, ahead of the partition |
| A norm whose variances differ more than 32-fold in calibration, or with a value over 16 times the smallest deviation | It is done in two passes, the first by each row's largest magnitude. A small mean is taken out between them |
| A softmax over 512 values or more | Seven more operators add a column that takes all the weight of a nearly flat row, on which TFLite Micro's kernel would abort. Such a row's probabilities are all one step at most, and become zero. The longest row is 2,039 values on Neutron and 8,192 on `imx93` |
| `where`, `masked_fill` or `x[mask] = value`, on comparisons of one tensor with numbers | A clamp or a leaky ReLU if it is one. Otherwise one function of that tensor, lowered like an activation |
| `x[mask]` or `nonzero`, with a constant mask | Constant indices |
| Slices of a concatenation that nothing else reads, even after reshapes and transposes | The parts themselves, each with its own scale |
| A cast, scaling, mean and deviation of a uint8 input | [Folded into the first layer](inputs.md) |
| A softmax over more than 64 keys, times the values | [A softmax for each chunk of the row](transformers.md#long-rows-of-attention), so that small weights do not round to zero |

## Left on the CPU

Any operator that is not on this page stays on the CPU, as do float64, integer and boolean arithmetic. So do these cases,
each with a part of the reason that the report gives:

{cpu}

"Too steep" means that, within the calibrated range, rounding the input could move a result by an eighth of the output's
range, as in a division by values near zero. That check and the ones on a softmax go by the calibrated ranges, so
quantization-aware training does not make them. Only `compile` and `quantize` use the two-pass norm.

## Limits of the targets

An empty cell has no limit beyond the column for all targets, which is TFLite Micro's. "Assumed" marks an operator that
NXP does not document for that chip. Files also keep to [the forms that boards' kernels get right](kernels.md).

{limits}
"""

# Targets with one table of operators share a column.
DISTINCT = {
    ", ".join(name for name, other in TARGETS.items() if other.operators is target.operators): target
    for target in TARGETS.values()
}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def names(operators):
    return ", ".join(sorted({f"`{op.overloadpacket.__name__}`" for op in operators}))


def by_lowering(functions):
    """One row for each family and first line of documentation. A function without any only gives a reason."""
    rows = defaultdict(list)
    for op, function in functions.items():
        function = getattr(function, "func", function)
        if function.__doc__:
            family = function.__module__.rpartition(".")[2].removeprefix("general_")
            rows[family, inspect.getdoc(function).splitlines()[0]].append(op)
    return table(
        ["Family", "Operators", "Becomes"], [[key[0], names(ops), key[1]] for key, ops in sorted(rows.items())]
    )


def limits(op):
    def cell(support):
        if support is None:
            return "**absent**"
        return "; ".join(
            [support.evidence] * (support.evidence in (Evidence.INFERRED, Evidence.ASSUMED))
            + [each.demand for each in support.limits]
            + [f"assumed unless it has {each.demand}" for each in support.proven]
        )

    shared = "; ".join(each.demand for each in KERNEL_LIMITS[op])
    return [op, shared, *(cell(target.operators.get(op)) for target in DISTINCT.values())]


def page():
    return TEMPLATE.format(
        converted=by_lowering({op: entry.lower for op, entry in CONVERTERS.items() if entry.lower}),
        pointwise=names(op for op, entry in CONVERTERS.items() if not entry.lower) + ".",
        most_steps=MOST_WIDE_STEPS,
        decomposed=by_lowering(DECOMPOSITIONS),
        cpu=table(
            ["Case", *EVERYWHERE],
            [
                [name, *(case.cpu.get(t, "runs on the NPU") for t in EVERYWHERE)]
                for name, case in CASES.items()
                if case.cpu
            ],
        ),
        limits=table(["TFLite operator", "All", *DISTINCT], map(limits, sorted(QUANTIZABLE - {Op.DEQUANTIZE}))),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
