"""Turns the caller's model and data into a graph and samples of our own."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from .errors import DataError, ModelError
from .fx.copies import is_active_dropout
from .fx.functional import require_static_shapes, with_own_tensors
from .fx.nodes import arguments, aten, example, operator_of, origin, placeholders
from .inputs import Signature, TensorSpec, as_tensor, is_channels_last
from .samples import Samples, as_arguments, is_batched, peek

_CALL_EVAL = "Call `model.eval()` first, so that dropout and batch norm behave as they will on the board."


def capture(
    model: torch.nn.Module | ExportedProgram, calibration: Iterable[Any], example_inputs: Any = None
) -> tuple[GraphModule, Samples]:
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise ModelError(f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}.")
    # An exported module's flag means nothing; its operators say what mode they are in.
    if isinstance(model, torch.nn.Module) and not isinstance(model, GraphModule) and model.training:
        raise ModelError(f"The model is in training mode. {_CALL_EVAL}")
    first, items = peek(calibration, "calibration")
    if isinstance(model, ExportedProgram):
        program = model
    elif example_inputs is not None:
        program = _export(model, _example(as_arguments(example_inputs), batched=False))
    else:
        batched = is_batched(calibration)
        program = _export(model, _example(as_arguments(first)[: _argument_count(model, batched)], batched))
    module = program.module(check_guards=False)
    require_static_shapes(module)
    _require_eval(module)
    return with_own_tensors(module), Samples(items, signature_of(module))


def signature_of(module: GraphModule) -> Signature:
    nodes = placeholders(module.graph)
    for node in nodes:
        if not isinstance(example(node), torch.Tensor):
            raise ModelError(
                f"Input {node.name} is {example(node)!r}, not a tensor. Make it an attribute of the model."
            )
    structure: Any = module._in_spec
    return Signature(tuple(TensorSpec.of(node.name, example(node)) for node in nodes), structure)


def _argument_count(model: torch.nn.Module, may_have_labels: bool) -> int | None:
    """A loader's labels must not land in an optional argument, so there only the required ones count."""
    parameters = inspect.signature(model.forward).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = [p for p in positional if p.default is p.empty]
    return max(len(required), 1) if may_have_labels else len(positional)


def _example(args: tuple[Any, ...], batched: bool) -> tuple[Any, ...]:
    def one(path: Any, value: Any) -> torch.Tensor:
        tensor = as_tensor(value, pytree.keystr(path))
        if batched and (not tensor.dim() or not len(tensor)):
            raise DataError("The calibration data is empty. Give at least one batch with a sample in it.")
        shape = (1, *tensor.shape[1:]) if batched else tuple(tensor.shape)
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        spec = TensorSpec("", shape, dtype, is_channels_last(tensor))
        return spec.conform(tensor[:1] if batched else tensor)

    return pytree.tree_map_with_path(one, args)


def _export(model: torch.nn.Module, args: tuple[Any, ...]) -> ExportedProgram:
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.export.export(model, args, strict=False)
    except Exception as error:
        shapes = pytree.tree_map(lambda tensor: list(tensor.shape), args)
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise ModelError(f"torch.export could not trace the model with inputs of shape {shapes}: {cause}") from error


def _require_eval(module: GraphModule) -> None:
    for node in module.graph.nodes:
        norm = arguments(node) if operator_of(node) is aten.batch_norm.default else {}
        if is_active_dropout(node) or (norm.get("training") and norm["running_mean"] is not None):
            raise ModelError(f"{origin(node)} is in training mode. {_CALL_EVAL}")
