"""Writes a recipe out as the graph that PT2E's `convert_pt2e` would give, without observers or another trace."""

import copy

import torch
from torch.fx import Graph, GraphModule, Node

from ..fx.constants import Constants, remove_dead_nodes, remove_unused_constants
from ..fx.nodes import derive, example
from ..fx.qdq import DEQUANTIZE, DEQUANTIZE_CHANNELS, as_arguments, round_trip
from .encodings import Rounded
from .recipe import Recipe


def emit(recipe: Recipe) -> GraphModule:
    module, twins = _copy(recipe.module)
    scheme, constants = recipe.scheme, Constants(module)
    for node, axis in scheme.weights.items():
        _store_weights(twins[node], recipe.weights[node], axis, constants)
    for tensor in scheme.scale_of:
        node, encoding = twins[tensor], recipe.encoding(tensor)
        if tensor in recipe.constants:
            with module.graph.inserting_before(node):
                stored = constants.add(torch.from_numpy(encoding.quantize(recipe.constants[tensor].numpy())))
                decoded = derive(node, DEQUANTIZE, stored, *as_arguments(encoding), like=example(node))
        else:
            decoded = round_trip(node, encoding)
        for reader in tensor.users:
            if tensor in scheme.operands or tensor in scheme.operands.get(reader, ()):
                twins[reader].replace_input_with(node, decoded)
    remove_dead_nodes(module)
    remove_unused_constants(module)
    module.recompile()
    return module


def _copy(module: GraphModule) -> tuple[GraphModule, dict[Node, Node]]:
    """A module with a graph of its own and the same tensors, and the twin of each node."""
    graph, twins = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        twins[node] = graph.node_copy(node, twins.__getitem__)
    graph.set_codegen(copy.copy(module.graph._codegen))
    twin = GraphModule(module, graph)
    twin.meta = dict(module.meta)
    return twin, twins


def _store_weights(node: Node, weights: Rounded, axis: int | None, constants: Constants) -> None:
    with node.graph.inserting_before(node):
        stored, limits = constants.add(weights.integers), (-127, 127, torch.int8)
        if axis is None:
            decoded = derive(node, DEQUANTIZE, stored, float(weights.scales), 0, *limits, like=example(node))
        else:
            scales = weights.scales.flatten()
            grid = constants.add(scales), constants.add(torch.zeros_like(scales, dtype=torch.int64))
            decoded = derive(node, DEQUANTIZE_CHANNELS, stored, *grid, axis, *limits, like=example(node))
    node.replace_all_uses_with(decoded)
