"""Rewrites that make a graph smaller and faster, and leave every output bit as it was."""

from collections.abc import Callable, Collection, Iterable

from ..ir import Graph, verify
from ..targets import Target
from . import channels, convolutions, fusion, imported, layout, slices, transfers, weights
from .dead_channels import with_constants_in_biases
from .editor import Editor, Rewrite, Stage
from .forms import safe_forms

# Of the rules for one operator, the earlier is tried first.
_TIDY = (
    layout.merge_reshapes,
    slices.merge_slices,
    slices.slice_of_concatenation,
    slices.slice_of_pad,
    slices.slice_through_reshape,
    slices.join_neighbouring_slices,
    slices.flatten_concatenations,
    slices.merge_pads,
    fusion.fuse_activation,
    fusion.fuse_pad,
    weights.fold_strided_slices,
)
_MOVE_LAYOUTS = (
    layout.merge_transposes,
    weights.fold_transpose_before,
    weights.fold_transpose_after,
    layout.sink_layout_move,
    layout.reduce_before_transposing,
)
# Last, because other rules would undo these or see less after them.
_LEGALIZE = Stage([slices.split_wide_concatenation, convolutions.hide_pad_from_vela])
STAGES = (
    # Channels first, while each shuffle is still a reshape, a transpose and a reshape in a row. The next stage
    # undoes what the two extra rules did to no purpose.
    Stage(
        (*_TIDY, slices.slice_of_split_channels, slices.slice_before_transposing), wide=[channels.fold_channel_moves]
    ),
    Stage(_TIDY + _MOVE_LAYOUTS, wide=[layout.relayout_region, channels.fold_channel_moves]),
    # What no layer before could take in, the layer after may.
    Stage([weights.fold_slice_before]),
    _LEGALIZE,
)
_RESPELL = (
    Stage([imported.moves_as_channel_picks]),
    Stage([imported.gather_as_slice, layout.merge_reshapes, layout.sink_layout_move, imported.pool_along_the_row]),
)


TUNING = (
    Stage(
        [
            convolutions.fold_dilation,
            convolutions.fold_wide_stride,
            convolutions.fold_tall_stride,
            convolutions.carry_through_depthwise,
            convolutions.pool_before_joining,
            convolutions.separate_max_pool,
            layout.merge_reshapes,
            layout.sink_layout_move,
        ]
    ),
    Stage([transfers.shift_bytes_in_bursts, transfers.read_in_bursts, transfers.write_in_bursts]),
    _LEGALIZE,
)


def optimize(graph: Graph, target: Target) -> Graph:
    """A graph with the same inputs and outputs. Every node that is new in it runs on `target`, in a safe form."""
    return safe_forms(apply(STAGES, graph, target), target)


def optimize_imported(graph: Graph, target: Target) -> Graph:
    """As `optimize`, for a graph from another converter, which may hold operators that the target lacks."""
    graph = with_constants_in_biases(apply([*_RESPELL, *STAGES[:-1]], graph, target))
    return optimize(apply([Stage([imported.lower_gather], [channels.drop_unread_channels])], graph, target), target)


def lower_imported(graph: Graph, target: Target) -> Graph:
    """Only what `optimize_imported` does for the operators that the target lacks. It leaves the layers as they are."""
    return safe_forms(apply([*_RESPELL, Stage([imported.lower_gather]), _LEGALIZE], graph, target), target)


def tune(graph: Graph, target: Target, estimate: Callable[[Graph], float] | None = None) -> Graph:
    """Spends operators and multiply-adds to save NPU time. For an optimized graph that will not be tiled.

    With an `estimate` of that time, each rule that applies has to lower it. None is asked for if no rule applies.
    """

    def without(rules: Collection[Rewrite]) -> Graph:
        stages = (Stage([rule for rule in stage.local if rule not in rules]) for stage in TUNING)
        return safe_forms(apply(stages, graph, target), target)

    best, dropped = without(()), list[Rewrite]()
    optional = [rule for stage in TUNING for rule in stage.local if rule.is_tuned]
    if not estimate or str(plain := without(optional)) == str(best):
        return best
    least = estimate(best)
    for rule in optional:
        if str(other := without([*dropped, rule])) != str(best) and (time := estimate(other)) <= least:
            best, least, dropped = other, time, [*dropped, rule]
    return plain if estimate(plain) <= least else best


def apply(stages: Iterable[Stage], graph: Graph, target: Target) -> Graph:
    editor = Editor(graph, target)
    for stage in stages:
        editor.run(stage)
    rewritten = editor.graph()
    verify(rewritten)
    return rewritten
