"""The quantizer for `prepare_pt2e`."""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import (
    FixedQParamsQuantizationSpec,
    QuantizationAnnotation,
    QuantizationSpec,
    QuantizationSpecBase,
    Quantizer,
    SharedQuantizationSpec,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from ..fx.constants import Constants
from ..fx.functional import with_own_tensors
from ..partitioner.options import KeepOnCpu
from ..targets import DEFAULT_TARGET, get_target
from .encodings import SMALLEST_SCALE
from .initial_state import keep_initial_state
from .normalize import normalize
from .scheme import Scale, plan
from .stock_folding import guard_stock_folding


class NxpQuantizer(Quantizer):
    """Annotates what `target` can run, after cleaning the graph up and decomposing composite operators."""

    def __init__(self, target: str = DEFAULT_TARGET, *, keep_on_cpu: Any = ()) -> None:
        super().__init__()
        self._target, self._keep = get_target(target), KeepOnCpu(keep_on_cpu)
        guard_stock_folding()

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        return normalize(with_own_tensors(model), self._target, self._keep)

    def annotate(self, model: GraphModule) -> GraphModule:
        scheme = plan(model, self._target, Constants(model))
        first_use: dict[Scale, Any] = {}

        def spec(tensor: Node, use: Node | tuple[Node, Node]) -> QuantizationSpecBase:
            scale = scheme.scale_of[tensor]
            if scale in first_use and not scale.fixed:
                return SharedQuantizationSpec(first_use[scale])
            first_use[scale] = use
            return _activation_spec(scale)

        for node in scheme.operators:
            inputs = {operand: spec(operand, (operand, node)) for operand in scheme.operands[node]}
            inputs |= {n: _weight_spec(scheme.weights[n]) for n in node.all_input_nodes if n in scheme.weights}
            output = spec(node, node) if node in scheme.scale_of else None
            node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(inputs, output, _annotated=True)
        keep_initial_state(model)
        model.recompile()
        return model

    def validate(self, model: GraphModule) -> None:
        """The converters were asked about each operator before it was annotated, so nothing is left to check."""


def _activation_spec(scale: Scale) -> QuantizationSpecBase:
    if scale.fixed:
        return FixedQParamsQuantizationSpec(
            torch.int8, scale.fixed.scale, scale.fixed.zero_point, -128, 127, torch.per_tensor_affine
        )
    scheme = torch.per_tensor_symmetric if scale.symmetric else torch.per_tensor_affine
    return QuantizationSpec(torch.int8, MinMaxObserver.with_args(eps=SMALLEST_SCALE), -128, 127, scheme)


def _weight_spec(axis: int | None) -> QuantizationSpec:
    observer = MinMaxObserver if axis is None else PerChannelMinMaxObserver
    scheme = torch.per_tensor_symmetric if axis is None else torch.per_channel_symmetric
    return QuantizationSpec(torch.int8, observer.with_args(eps=SMALLEST_SCALE), -127, 127, scheme, axis)
