"""Calibration runs a model's state on. This puts it back when `convert_pt2e` is called."""

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import PlaceholderObserver

from ..fx.constants import attribute
from ..fx.functional import stores
from ..fx.nodes import first_input


class _InitialState(PlaceholderObserver):
    """An observer only in name: `convert_pt2e` calls no other hook than an observer's `convert`."""

    _is_impure = True  # or it would be dropped as dead code

    def __init__(self, name: str, value: torch.Tensor) -> None:
        super().__init__()
        self.buffer_name, self.value = name, value.clone()

    def convert(self, model: GraphModule, node: Node) -> None:
        model.get_buffer(self.buffer_name).detach_().copy_(self.value)
        model.graph.erase_node(node)


def keep_initial_state(module: GraphModule) -> None:
    for index, store in enumerate(stores(module)):
        state = first_input(store)
        if state.op == "get_attr":
            name = f"_initial_state{index}"
            module.add_module(name, _InitialState(str(state.target), attribute(module, state)))
            with module.graph.inserting_after(store):
                module.graph.call_module(name, (store,))
