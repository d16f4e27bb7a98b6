"""The calls that add convs to a tile."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from msd_compile.ir import Signal
from msd_compile.runtime.backend import DENSE
from msd_cpu.kernels.driver import KernelCall
from msd_cpu.kernels.tiles import WORD, Tensor
from msd_cpu.plan.builder import PlanBuilder
from msd_cpu.plan.convs.columns import WindowColumns
from msd_cpu.plan.convs.dense import DenseConv
from msd_cpu.plan.convs.scattering import scatter_call
from msd_cpu.plan.convs.sliding import depthwise_call
from msd_cpu.plan.formulas import Formula
from msd_cpu.plan.memory import STEPS_DONE
from msd_cpu.plan.tiling import OPERATIONS_PER_VALUE, TILE_COLUMNS, Tiling
from msd_cpu.plan.weights.blocks import MOST_ROWS
from msd_cpu.plan.weights.planar import PlanarConv

_CHANNEL_GRAIN = 128  # every kernel's groups of output channels start on a multiple of this
_BAND_COLUMNS = 32
_LAST_EVENT = 2**16 - 1
_LABELS = {
    **dict.fromkeys(("binary", "scattered"), "events"),
    "graded": "graded events",
    **dict.fromkeys(("depthwise", "dense"), DENSE),
}


def conv_tiling(builder: PlanBuilder, signal: Signal, convs: Sequence[PlanarConv]) -> Tiling:
    work = sum(conv.weight[0].size for conv in convs) + OPERATIONS_PER_VALUE
    return builder.tiling(signal, work, grain=_CHANNEL_GRAIN, most_columns=min(map(_most_columns, convs)))


def conv_calls(builder: PlanBuilder, names: Sequence[str], tiling: Tiling, target: Tensor) -> list[KernelCall]:
    """Calls that set `target` to the sum of the convs `names`, without their biases."""
    groups: defaultdict[Hashable, list[PlanarConv]] = defaultdict(list)
    for conv in (builder.layout.convs[name] for name in names):
        # Convs with the same window are listed together, which makes for longer runs.
        kind = conv.weight.dtype, conv.method, conv.window, builder.sides(conv.source)
        groups[kind if conv.is_listed else conv.name].append(conv)
    calls: list[KernelCall] = []
    for group in groups.values():
        own = _group_calls(builder, group, tiling, target, overwrite=not calls)
        calls += builder.labelled(own, _LABELS[group[0].method], *(conv.name for conv in group))
    return calls


def _group_calls(
    builder: PlanBuilder, group: list[PlanarConv], tiling: Tiling, target: Tensor, overwrite: bool
) -> Iterable[KernelCall]:
    conv = group[0]
    match conv.method:
        case "binary" | "graded":
            return _event_driven(builder, group, tiling, target, overwrite)
        case "scattered":
            return [scatter_call(builder, conv, tiling, target, overwrite)]
        case "depthwise":
            return [depthwise_call(builder, conv.source, conv.weight[:, 0], conv.window, tiling, target, overwrite)]
        case "dense":
            return DenseConv(builder, conv, tiling, target, overwrite).calls()


def _most_columns(conv: PlanarConv) -> int:
    """The widest tile whose band fits the first-level cache, or whose events can be numbered in 16 bits."""
    if conv.method == "depthwise":
        return _BAND_COLUMNS
    if not conv.is_listed:
        return TILE_COLUMNS
    width = conv.window.kernel[1]
    most_channels = max(WORD, MOST_ROWS // width)
    return _LAST_EVENT // (width * most_channels)


def _event_driven(
    builder: PlanBuilder, group: list[PlanarConv], tiling: Tiling, target: Tensor, overwrite: bool
) -> Iterator[KernelCall]:
    lead, blocks = group[0], builder.layout.weights.blocks(group)
    outputs, first_spans = len(lead.weight), blocks[0].spans
    reaches_all_outputs = first_spans[0].first == 0 and first_spans[-1].end == outputs
    if overwrite and not reaches_all_outputs:
        yield from Formula(builder.constants, (outputs,)).calls(0, target)
        overwrite = False
    done = builder.constants.parameter(0, (WORD,))
    if len(group) == 1 and lead.scatters_quiet_steps(builder.layout.graph):
        yield scatter_call(builder, lead, tiling, target, overwrite)
        done = STEPS_DONE
    elif len(group) == 1 and (busy := DenseConv(builder, lead, tiling, target, overwrite).calls_for_busy_steps()):
        yield from builder.labelled(busy, "dense when busy", lead.name)
        done = STEPS_DONE
    columns = WindowColumns.of(builder, lead, tiling)
    for block in blocks:
        yield from columns.calls(block, target, overwrite and block is blocks[0], done)
