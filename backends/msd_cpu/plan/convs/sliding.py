"""The arguments of the dense kernels that slide a window. Pools use them too."""

import numpy as np

from msd_compile.ir import Array, Window
from msd_compile.ir.types import is_integer
from msd_cpu.kernels.depthwise import STACKED_ROWS, VECTOR_BYTES, BandAxis, DepthwiseArguments, filter_channels
from msd_cpu.kernels.driver import KernelCall
from msd_cpu.kernels.tiles import WORD, Tensor
from msd_cpu.kernels.windows import DEPTHWISE, MOST_LANES, PIXELS, SITE_BYTES, Taps, WindowArguments, slide
from msd_cpu.native.processor import HAS_INTEGER_DOTS, LANES
from msd_cpu.plan.builder import PlanBuilder
from msd_cpu.plan.memory import ABSOLUTE, LINE, fits_bytes, round_up
from msd_cpu.plan.tiling import Tiling

CHANNELWISE_LANES = min(WORD, MOST_LANES)
_UNROLLED_WIDTHS = (3, 5, 7)


def window_arguments(
    builder: PlanBuilder,
    source: Tensor,
    window: Window,
    sides: tuple[int, ...],
    tiling: Tiling,
    target: Tensor,
    padded: bool = True,
) -> WindowArguments:
    """Unless `padded`, a tap in the padding reads another of its window again, which changes no maximum."""
    rows, columns = window.taps(sides)
    if not padded:
        rows, columns = (np.where(axis < 0, axis.max(1, keepdims=True), axis) for axis in (rows, columns))
    constants = builder.constants
    taps = Taps(constants.array(rows), rows.shape[1], constants.array(columns), columns.shape[1])
    sites = builder.scratch(sites_bytes(tiling))
    every_step = Tensor(ABSOLUTE, constants.array([-1]), 0, 0, 0)
    return WindowArguments(source, target, taps, zeros=constants.zeros(WORD), scratch=sites, chosen=every_step)


def sites_bytes(tiling: Tiling) -> int:
    return round_up(SITE_BYTES * (tiling.steps * tiling.rows * tiling.columns + len(PIXELS)), LINE)


def depthwise_call(
    builder: PlanBuilder, name: str, weight: Array, window: Window, tiling: Tiling, target: Tensor, overwrite: bool
) -> KernelCall:
    """`weight` is [channels, rows, columns]."""
    sides = builder.sides(name)
    if not window.is_gapless:
        sliding = window_arguments(builder, builder.floats(name), window, sides, tiling, target)
        weights = _by_lanes(builder, weight.astype(np.float32), CHANNELWISE_LANES)
        sliding = sliding._replace(weights=weights, end_channel=len(weight), overwrite=overwrite)
        return builder.call(slide(DEPTHWISE, CHANNELWISE_LANES), sliding)

    rows, columns = (_band_axis(window, axis, sides[axis]) for axis in range(2))
    (source, value_bytes), zeros = builder.as_stored(name), builder.constants.zeros(WORD)
    are_bytes = value_bytes < 4 and builder.graph[name].signal.is_events and is_integer(weight) and fits_bytes(weight)
    stacked = HAS_INTEGER_DOTS and are_bytes and rows.kernel > 1
    weights = _by_lanes(builder, _stacked(weight) if stacked else weight.astype(np.float32), LANES)
    band = _band(builder, rows, columns, tiling)
    arguments = DepthwiseArguments(source, target, band, rows, columns, weights, zeros, overwrite)
    is_usual = columns.kernel in _UNROLLED_WIDTHS and columns.stride <= 2
    unrolled = (columns.kernel, columns.stride) if is_usual else (0, 0)
    return builder.call(filter_channels(value_bytes, stacked, *unrolled), arguments)


def _by_lanes(builder: PlanBuilder, weight: Array, lanes: int) -> int:
    """The address of `weight` as [group of channels, tap, lane]."""
    table = np.pad(weight.reshape(len(weight), -1), ((0, -len(weight) % lanes), (0, 0)))
    return builder.constants.array(table.reshape(-1, lanes, table.shape[1]).transpose(0, 2, 1), weight.dtype)


def _stacked(weight: Array) -> Array:
    """Four rows in each int32, with the lowest in its low byte."""
    channels, rows, columns = weight.shape
    stacks = np.pad(weight, ((0, 0), (-rows % STACKED_ROWS, 0), (0, 0))).reshape(channels, -1, STACKED_ROWS, columns)
    return np.ascontiguousarray(stacks[:, :, ::-1].swapaxes(2, 3), np.int8).view(np.int32)


def _band_axis(window: Window, axis: int, size: int) -> BandAxis:
    stride, kernel = window.stride[axis], window.kernel[axis]
    return BandAxis(size, stride, window.padding[axis][0], kernel, pitch=min(stride, kernel))


def _band(builder: PlanBuilder, rows: BandAxis, columns: BandAxis, tiling: Tiling) -> Tensor:
    """Room for what one tile reads, below a spare row."""
    phase_bytes = VECTOR_BYTES * (tiling.columns + (columns.kernel - 1) // columns.stride)
    row_bytes = phase_bytes * columns.pitch
    height = (tiling.rows - 1) * rows.pitch + rows.kernel
    return builder.scratch(row_bytes * (1 + height))._replace(offset=row_bytes, row=row_bytes, pixel=phase_bytes)
