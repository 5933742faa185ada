"""Respells the CPU operators that ExecuTorch's kernels lack or reject."""

from torch.fx import GraphModule, Node

from ..fx.nodes import arguments, aten, derive, example, first_input, is_getitem, operator_of, retarget


def use_available_kernels(module: GraphModule) -> None:
    for node in list(module.graph.nodes):
        if operator_of(node) in (aten.sort.default, aten.sort.stable):
            _sort_as_top_k(node)
        elif operator_of(node) in (aten.pad.default, aten.constant_pad_nd.default):
            _crop_before_padding(node)
    module.recompile()


def _sort_as_top_k(node: Node) -> None:
    """Unless the indices of equal values must keep their order."""
    given, x = arguments(node), first_input(node)
    gives_indices = any(not is_getitem(user) or user.args[1] == 1 for user in node.users)
    if example(x).dim() and not (given.get("stable") and gives_indices):
        node.args = x, example(x).shape[given["dim"]], given["dim"], given["descending"]
        node.kwargs = {}
        retarget(node, aten.topk.default)


def _crop_before_padding(node: Node) -> None:
    given, x = arguments(node), first_input(node)
    amounts = given["pad"]
    if given.get("mode", "constant") != "constant" or not all(isinstance(amount, int) for amount in amounts):
        return
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2]), start=1):
        if min(before, after) < 0:
            crop = -back, max(-before, 0), example(x).shape[-back] + min(after, 0)
            with node.graph.inserting_before(node):
                x = derive(node, aten.slice.Tensor, x, *crop, like=aten.slice(example(x), *crop))
    node.args = x, [max(amount, 0) for amount in amounts], *node.args[2:]
