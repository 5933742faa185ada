"""Rewrites a float graph into operators that the target runs, before any of it is calibrated."""

from contextlib import suppress

import torch
from torch.fx import GraphModule, Node

from ..converters.complex import make_real
from ..converters.decomposing import Decomposer
from ..converters.driver import refusal
from ..errors import UnsupportedError
from ..fx.constants import Constants, remove_unused_constants
from ..fx.copies import is_cast
from ..fx.functional import functionalized
from ..fx.nodes import aten, dtype_of, family, float_reason, is_float, is_getitem, leave_in_float
from ..partitioner.cleanup import clean_up
from ..partitioner.options import KeepOnCpu
from ..refusals import Code, Refusal
from ..targets import Target
from . import booleans, rewrites
from .batch_norm import fold_batch_norm
from .byte_inputs import take_bytes_to_npu
from .driver import apply
from .joins import slice_parts_instead
from .limits import require_short_recurrences
from .masks import bound_mask

# These match composite operators, so they come before the decompositions.
_BEFORE = (
    fold_batch_norm,
    rewrites.broadcast_instead_of_expanding,
    booleans.assignment_as_fill,
    booleans.choice_as_activation,
    booleans.keep_mask_boolean,
    bound_mask,
    rewrites.refine_long_attention,
    rewrites.fold_norm_into_layers_after,
)
_AFTER = (
    slice_parts_instead,
    rewrites.merge_reciprocal_root,
    rewrites.split_hardsigmoid,
    rewrites.fold_into_layer_before,
)
_INTEGER_INPUT = Refusal(Code.INTEGER_INPUT, "it turns an integer input into floats")


def normalize(module: GraphModule, target: Target, keep: KeepOnCpu, fixed_batch: bool = True) -> GraphModule:
    """Afterwards every operator either converts, or has a note that says why it stays in float."""
    return settled(simplified(functionalized(module), keep), target, keep, fixed_batch)


def simplified(module: GraphModule, keep: KeepOnCpu) -> GraphModule:
    """The first half, for a functionalized module. It leaves composite operators such as a layer norm whole."""
    require_short_recurrences(module)
    keep.require_matches(module.graph)
    module = booleans.with_constant_masks_applied(module)
    with suppress(UnsupportedError):  # ExecuTorch may have kernels for what is then left
        make_real(module)
    clean_up(module)
    constants = Constants(module)
    constants.fold()
    apply(_BEFORE, constants, keep)
    return module


def settled(module: GraphModule, target: Target, keep: KeepOnCpu, fixed_batch: bool = True) -> GraphModule:
    constants = Constants(module)
    _decompose(list(module.graph.nodes), target, constants, keep)
    if fixed_batch:
        done = set(module.graph.nodes)
        take_bytes_to_npu(module, constants, keep)
        _decompose([node for node in module.graph.nodes if node not in done], target, constants, keep)
    apply(_AFTER, constants, keep)
    booleans.merge_equal_masks(module, constants, keep)
    booleans.join_piecewise_functions(module, constants, keep)
    remove_unused_constants(module)
    module.recompile()
    return module


def _decompose(nodes: list[Node], target: Target, constants: Constants, keep: KeepOnCpu) -> None:
    decomposer = Decomposer(lambda node: None if float_reason(node) else refusal(node, target, constants), constants)
    for node in nodes:
        if node.op != "call_function" or constants.admit(node) or is_getitem(node) or node.target is aten.copy_.default:
            continue
        if reason := keep.reason(node) or float_reason(node) or decomposer.settle(node):
            leave_in_float(node, _INTEGER_INPUT if _converts_an_input(node) and not keep.reason(node) else reason)
    if nodes:
        constants.fold()
        clean_up(constants.module)


def _converts_an_input(node: Node) -> bool:
    if not is_float(node) or not (is_cast(node) or family(node) in (aten.div, aten.mul)):
        return False
    return any(n.op == "placeholder" and dtype_of(n) in (torch.int16, torch.int32) for n in node.all_input_nodes)
