"""An arena for a file that brings no plan."""

import bisect
from itertools import pairwise

from ..errors import FileFormatError
from ..ir import Accessor, Arena, Graph, Tensor
from ..tflite.reader import MAX_BYTES

_ALIGNMENT = 64
# Looking at only the lowest gaps keeps the time linear, however many tensors are live.
_GAPS_TRIED = 64


def place(graph: Graph) -> Arena:
    """Puts each tensor in the first gap between those that are still needed."""
    last_use = {tensor: node for node in graph.nodes for tensor in (node.output, *node.inputs)}
    lasting = {*graph.inputs, *graph.outputs}
    accessors: dict[Tensor, Accessor] = {}
    live = [(0, 0)]

    def extent(tensor: Tensor) -> tuple[int, int]:
        view = accessors[tensor]
        return view.offset, view.end + -view.end % _ALIGNMENT

    def allocate(tensor: Tensor) -> None:
        gaps = (end for (_, end), (start, _) in pairwise(live[:_GAPS_TRIED]) if start - end >= tensor.nbytes)
        accessors[tensor] = Accessor.dense(next(gaps, live[-1][1]), tensor.shape, tensor.dtype.itemsize)
        bisect.insort(live, extent(tensor))

    for tensor in graph.inputs:
        allocate(tensor)
    for node in graph.nodes:
        allocate(node.output)
        for tensor in dict.fromkeys((*node.activations, node.output)):
            if last_use[tensor] is node and tensor not in lasting:
                del live[bisect.bisect_left(live, extent(tensor))]
    size = max((view.end for view in accessors.values()), default=0)
    if size > MAX_BYTES:
        raise FileFormatError(f"The model is too large: {size} bytes of arena, and the limit is {MAX_BYTES}.")
    return Arena(size, accessors)
