"""Moves the quantization of a program's inputs and outputs out of it, to the caller."""

from torch.fx import GraphModule, Node

from ..errors import OptionError
from ..fx.constants import remove_dead_nodes
from ..fx.nodes import example, first_input, is_float, outputs, placeholders
from ..fx.qdq import is_dequantize, is_quantize, quantization_of
from ..ir import Quantization
from .outline import output_names

Encodings = list[Quantization | None]


def no_encodings(module: GraphModule) -> tuple[Encodings, Encodings]:
    return [None] * len(placeholders(module.graph)), [None] * len(outputs(module.graph))


def strip_boundary_quantization(module: GraphModule) -> tuple[Encodings, Encodings]:
    """Returns the quantization of each input and output, or None for one that holds no real numbers."""
    inputs = [_strip_input(node) if is_float(node) and node.users else None for node in placeholders(module.graph)]
    results: Encodings = []
    for node, name in zip(outputs(module.graph), output_names(module)):
        if isinstance(node, Node) and is_float(node):
            if not is_dequantize(node):
                raise OptionError(f'io="int8" needs every output to come from the NPU, and {name} is made on the CPU.')
            results.append(quantization_of(node))
        else:
            results.append(None)
    for node in module.graph.output_node().all_input_nodes:
        if is_dequantize(node):
            module.graph.output_node().replace_input_with(node, first_input(node))
    remove_dead_nodes(module)
    module.recompile()
    return inputs, results


def _strip_input(node: Node) -> Quantization:
    readers = list(node.users)
    if not all(map(is_quantize, readers)) or len(set(map(quantization_of, readers))) > 1:
        raise OptionError(f'io="int8" needs every input to go straight to the NPU, and the CPU also reads {node.name}.')
    node.meta = node.meta | {"val": example(readers[0])}
    for reader in readers:
        reader.replace_all_uses_with(node)
    return quantization_of(readers[0])
