"""How much an error in each tensor would show in the outputs.

The outputs are projected on a random direction, so the square of an error's product with the gradient is, on average,
the noise power that it adds to them. One backward pass thus prices every error in the model.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..errors import ToolError
from ..fx.constants import attribute
from ..fx.nodes import example, is_float
from ..fx.runner import Observer, Runner
from .work import affordable

Values = dict[Node, torch.Tensor]


def goals(module: GraphModule) -> list[Node]:
    """The float outputs and new state, and what is read to make an index or a truth value, which has no gradient."""

    def ends(reader: Node) -> bool:
        result = example(reader)
        is_discrete = isinstance(result, torch.Tensor) and not result.is_floating_point()
        return reader.op == "output" or not reader.users or is_discrete

    calls = (node for node in module.graph.nodes if node.op == "call_function" and is_float(node) and node.users)
    return [node for node in calls if any(map(ends, node.users))]


def probe(module: GraphModule, samples: Sequence[Sequence[torch.Tensor]]) -> Iterator[tuple[Values, Values]]:
    """Each sample's float values and their gradients. Noise comes out relative to the goals' power."""
    runner, generator = traceable_runner(module, {}), torch.Generator().manual_seed(0)
    power = power_of_goals(module, samples)
    values: Values = {}

    def keep(node: Node, value: Any) -> Any:
        if is_float(node):
            value = values[node] = value if value.requires_grad else value.detach().requires_grad_()
        return value

    for sample in samples:
        with torch.inference_mode(False), torch.enable_grad():
            runner.differentiably(list(map(traceable, sample)), keep)
        directions = {
            goal: (torch.randint(2, values[goal].shape, generator=generator) * 2 - 1) / (each * len(power)) ** 0.5
            for goal, each in power.items()
        }
        gradients = _backward(values, directions)
        yield {node: value.detach() for node, value in values.items()}, gradients
        values.clear()


def first_order_loss(error: torch.Tensor, gradient: torch.Tensor) -> float:
    """Errors within a channel add up, as in a flat part of an image. Taking channels apart steadies the estimate."""
    product = (error * gradient).nan_to_num(0, 0, 0)
    return float((product.sum([*range(2, product.dim())]) if product.dim() > 2 else product).double().square().sum())


def error_power(expected: torch.Tensor, got: torch.Tensor) -> float:
    """Values that are not finite in float do not count."""
    error = (got - expected).where(expected.isfinite(), 0)
    return float(torch.linalg.vector_norm(error, dtype=torch.float64).nan_to_num(torch.inf, torch.inf)) ** 2


def traceable(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd can save it, and leaves no gradient on the user's own."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()


@torch.inference_mode(False)
def traceable_runner(module: GraphModule, constants: Values) -> Runner:
    stored = {node: attribute(module, node) for node in module.graph.find_nodes(op="get_attr")} | constants
    return Runner(
        module, constants={n: traceable(each) for n, each in stored.items() if isinstance(each, torch.Tensor)}
    )


def start_autograd() -> bool:
    """Whether it works. Started only after an export, it gets a thread for an absent device, and no fork can use it."""
    with suppress(RuntimeError), torch.inference_mode(False), torch.enable_grad():
        (torch.ones((), requires_grad=True) * 2).backward()
        return True
    return False


def derivatives(
    results: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], directions: Sequence[torch.Tensor] | None = None
) -> Sequence[torch.Tensor | None] | None:
    """None if an operator between them has no derivative."""
    try:
        is_traced = all(result.requires_grad for result in results)
        return torch.autograd.grad(results, sources, directions, allow_unused=True) if is_traced else None
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or _meets_a_stub(results):
            return None
        if not start_autograd():
            raise ToolError(
                "PyTorch cannot compute gradients in this process, which was forked from one that had used them. "
                'Start workers with `multiprocessing.get_context("spawn")`.'
            ) from error
        raise


def _meets_a_stub(results: Sequence[torch.Tensor]) -> bool:
    """Autograd's stand-in for a missing derivative raises a plain `RuntimeError`."""
    seen, pending = set(), [result.grad_fn for result in results]
    while pending:
        if (function := pending.pop()) is not None and function not in seen:
            seen.add(function)
            pending += [earlier for earlier, _ in function.next_functions]
    return any(type(function).__name__ == "NotImplemented" for function in seen)


def _backward(values: Values, directions: Values) -> Values:
    goals = [values[goal] for goal in directions]
    found = derivatives(goals, list(values.values()), list(directions.values())) if goals else None
    # Without derivatives, each tensor's own relative noise has to do.
    found = found or [torch.randn_like(value) / value.detach().norm() for value in values.values()]
    return {
        node: torch.zeros_like(value) if gradient is None else _finite(gradient)
        for (node, value), gradient in zip(values.items(), found)
    }


def _finite(gradient: torch.Tensor) -> torch.Tensor:
    return gradient if gradient.sum().isfinite() else gradient.nan_to_num(0, 0, 0)


def goal_values(
    runner: Runner, wanted: Iterable[Node], observe: Observer = lambda _, value: value
) -> Callable[[Sequence[torch.Tensor]], Values]:
    """A function from a sample to the values of the `wanted` nodes."""
    values: dict[Node, Any] = dict.fromkeys(wanted)

    def keep(node: Node, value: Any) -> Any:
        value = observe(node, value)
        if node in values:
            values[node] = value
        return value

    def run(sample: Sequence[torch.Tensor]) -> Values:
        runner(sample, keep)
        return dict(values)

    return run


def power_of_goals(module: GraphModule, samples: Iterable[Sequence[torch.Tensor]]) -> dict[Node, float]:
    """For one sample, and about the mean, which carries no news. Goals that are always zero are left out."""
    results = list(map(goal_values(Runner(module), goals(module)), islice(samples, affordable(module, 8))))
    powers = {}
    for goal in results[0]:
        joined = torch.cat([each[goal].flatten() for each in results]).nan_to_num(0, 0, 0).double()
        powers[goal] = float((joined - joined.mean()).square().sum() or joined.square().sum()) / len(results)
    return {goal: power for goal, power in powers.items() if power}
