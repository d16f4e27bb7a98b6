"""The depthwise conv with no gaps in its window.

What a tile reads of one vector of channels is first copied into a *band*, with its padding. Each row of the band is
sorted by column modulo the stride, so whatever the window, a tap reads adjacent vectors at a fixed distance.

For 8-bit weights on spikes, a lane of the band is *stacked*: it holds the bytes of its own row and of the three above,
so that one instruction takes four rows of taps.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msd_cpu.kernels.tiles import VALUE_TYPES, Tensor, Tile, at, deposit_pixel, locate, steps_of
from msd_cpu.kernels.windows import same
from msd_cpu.native import Pointer, Vector, inlined, kernel, machine, vec
from msd_cpu.native.processor import LANES

VECTOR_BYTES = 4 * LANES
STACKED_ROWS = 4
_PIXELS = tuple(range(8))


class BandAxis(NamedTuple):
    size: int  # of the source
    stride: int
    padding: int
    kernel: int
    pitch: int  # the stride in the band, which leaves out what lies between windows


class DepthwiseArguments(NamedTuple):
    source: Tensor
    target: Tensor
    band: Tensor  # a `pixel` is the distance between columns that lie side by side in the source
    rows: BandAxis
    columns: BandAxis
    weights: int  # [group of channels, tap, lane]
    zeros: int  # the address of a pixel of padding
    overwrite: int


@inlined
def _is_inside(index: int, axis: BandAxis) -> bool:
    return bool(np.uint64(index) < np.uint64(axis.size))  # as unsigned, a negative index is far too large


@inlined
def _add_floats(total: Vector, pixel: int, cell: int, weight: Vector) -> Vector:
    return vec.fma(vec.load_like(cell + pixel * VECTOR_BYTES, total), weight, total)


@inlined
def _add_stacks(total: Vector, pixel: int, cell: int, weights: Vector) -> Vector:
    return vec.dot_bytes(vec.load_like(cell + pixel * VECTOR_BYTES, total), weights, total)


@kernel
def filter_channels(value_bytes: int, stacked: bool, known_width: int, known_stride: int) -> Callable[..., None]:
    """If the window's width and stride aren't zero, a row of taps is unrolled, and neighbours share their loads."""
    dtype, bits = VALUE_TYPES.get(value_bytes), np.uint16 if LANES == 16 else np.uint8
    band_type, add, rows_at_once = (np.int32, _add_stacks, STACKED_ROWS) if stacked else (np.float32, _add_floats, 1)

    @inlined
    def channels_at(address: int) -> Vector:
        if value_bytes:
            return vec.convert(vec.load(address, dtype, LANES), band_type)
        return vec.convert(vec.head(vec.from_word(np.uint32(machine.pointer(address, bits)[0])), LANES), band_type)

    @inlined
    def fill_band(op: DepthwiseArguments, tile: Tile, band: Tensor, source: Tensor, step: int, channel: int) -> None:
        rows, columns, in_pixel = op.rows, op.columns, value_bytes * channel if value_bytes else channel // 8
        for down in range((tile.bottom - tile.top - 1) * rows.pitch + rows.kernel):
            y = (tile.top + down // rows.pitch) * rows.stride + down % rows.pitch - rows.padding
            for phase in range(columns.pitch):
                x, first = tile.left * columns.stride + phase - columns.padding, at(band, 0, down, phase)
                for cell in range(first, first + band.pixel, VECTOR_BYTES):
                    inside = _is_inside(y, rows) & _is_inside(x, columns)
                    values = channels_at(at(source, step, y, x) + in_pixel if inside else op.zeros)
                    if stacked:  # what lies above the band meets weights of zero
                        values += vec.load_like(cell - band.row, values) << 8
                    vec.store(cell, values)
                    x += columns.stride

    def run(arguments: Pointer[DepthwiseArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        source, target, band = locate(op.source, tile), locate(op.target, tile), locate(op.band, tile)
        width, stride = (known_width, known_stride) if known_width else (op.columns.kernel, op.columns.stride)
        first_row = (op.rows.kernel - 1) % rows_at_once
        taps, nothing = (op.rows.kernel + rows_at_once - 1) // rows_at_once * width, vec.zeros(band_type, LANES)
        for step in range(steps_of(target, tile)):
            for channel in range(tile.first_channel, tile.end_channel, LANES):
                fill_band(op, tile, band, source, step, channel)
                for y in range(tile.top, tile.bottom):
                    for x in range(tile.left, tile.right, len(_PIXELS)):
                        corner = at(band, 0, (y - tile.top) * op.rows.pitch, 0) + (x - tile.left) * VECTOR_BYTES
                        totals, weights = machine.each(same, _PIXELS, nothing), op.weights + 4 * channel * taps
                        for down in range(first_row, op.rows.kernel, rows_at_once):
                            for tap in range(width):
                                cell = (
                                    corner + down * band.row + tap % stride * band.pixel + tap // stride * VECTOR_BYTES
                                )
                                totals = machine.each(add, totals, _PIXELS, cell, vec.load(weights, band_type, LANES))
                                weights += VECTOR_BYTES
                        output = at(target, step, y, x) + 4 * channel
                        machine.each(deposit_pixel, totals, _PIXELS, output, target.pixel, tile.right - x, op.overwrite)

    return run
