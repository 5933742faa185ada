"""Respells CPU operators that ExecuTorch has no kernel for."""

from torch.fx import GraphModule

from ..fx.nodes import arguments, aten, example, first_input, is_getitem, retarget


def use_available_kernels(module: GraphModule) -> None:
    """A sort is a top-k of everything, unless the indices of equal values must keep their order."""
    for overload in (aten.sort.default, aten.sort.stable):
        for node in module.graph.find_nodes(op="call_function", target=overload):
            given, x = arguments(node), first_input(node)
            gives_indices = any(not is_getitem(user) or user.args[1] == 1 for user in node.users)
            if example(x).dim() and not (given.get("stable") and gives_indices):
                node.args = x, example(x).shape[given["dim"]], given["dim"], given["descending"]
                node.kwargs = {}
                retarget(node, aten.topk.default)
    module.recompile()
