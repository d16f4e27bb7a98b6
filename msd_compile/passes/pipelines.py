"""Which passes run, in which order."""

from msd_compile.passes.base import Pass
from msd_compile.passes.cut_kernels import CutKernels
from msd_compile.passes.find_leaks import FindLeaks
from msd_compile.passes.find_logic import FindLogic
from msd_compile.passes.fold_batch_norm import FoldBatchNorm
from msd_compile.passes.fold_constants import FoldConstants
from msd_compile.passes.fold_spike_scales import FoldSpikeScales
from msd_compile.passes.form_populations import FormPopulations
from msd_compile.passes.hoist_static import HoistStatic
from msd_compile.passes.join_heads import JoinHeads
from msd_compile.passes.merge_convs import MergeConvs
from msd_compile.passes.merge_duplicates import MergeDuplicates
from msd_compile.passes.merge_layouts import MergeLayouts
from msd_compile.passes.merge_padding import MergePadding
from msd_compile.passes.push_neurons import PushNeurons
from msd_compile.passes.remove_dead_nodes import RemoveDeadNodes
from msd_compile.passes.sink_position_bias import SinkPositionBias
from msd_compile.passes.sink_spike_scales import SinkSpikeScales
from msd_compile.passes.trace_layers import TraceLayers

# These leave each of the user's layers in one piece, and settle which of them read spikes.
PREPARE: tuple[Pass, ...] = (
    RemoveDeadNodes(),
    HoistStatic(),
    FoldConstants(),
    FindLeaks(),
    FindLogic(),
    MergeLayouts(),
    SinkSpikeScales(),
    TraceLayers(),
)

# These give populations and projections.
LOWER: tuple[Pass, ...] = (
    MergeConvs(),
    FoldBatchNorm(),
    FoldSpikeScales(),
    MergePadding(),
    PushNeurons(),
    MergeLayouts("merge-spike-layouts"),
    JoinHeads(),
    SinkPositionBias(),
    MergeDuplicates(),
    CutKernels(),
    FormPopulations(),
)

FLOAT_PASSES = PREPARE + LOWER
