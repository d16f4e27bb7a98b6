"""Values as a stack of matrices whose rows each lie side by side, which products and norms work on."""

import math

from msd_compile.ir import Array, Signal
from msd_cpu.kernels.products import Matrices
from msd_cpu.plan.builder import PlanBuilder
from msd_cpu.plan.memory import View, distances, float_pixel, has_no_gaps, merged, row_major


def as_stored(signal: Signal) -> Signal:
    """Each matrix is a row of pixels, one for each of its own rows. Its columns are the channels."""
    *matrices, rows, columns = signal.shape
    return signal.reshaped((columns, math.prod(matrices), rows))


def room_for(builder: PlanBuilder, signal: Signal) -> View:
    stored = as_stored(signal)
    tensor = builder.allocate(stored, float_pixel(stored.shape))
    _, rows, columns = distances(tensor, stored.shape)
    return View(tensor, (*row_major(signal.shape[:-2], tensor.row), rows, columns))


def with_whole_rows(builder: PlanBuilder, view: View, signal: Signal) -> View:
    """`view`, or a copy of it if its last axis has gaps."""
    if has_no_gaps(view.axes[-1]):
        return view
    packed = room_for(builder, signal)
    builder.copy(signal, view.tensor, _tables(view), packed.tensor, _tables(packed))
    return packed


def for_kernel(builder: PlanBuilder, view: View) -> Matrices:
    matrices, rows, _ = _tables(view)
    return Matrices(view.tensor, builder.constants.array(matrices), builder.constants.array(rows))


def _tables(view: View) -> list[Array]:
    return [merged(view.axes[:-2]), *view.axes[-2:]]
