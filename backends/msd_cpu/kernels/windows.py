"""Dense sliding windows: convs on real values or busy layers, dilated depthwise convs, and maxima."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msd_cpu.kernels.tiles import Tensor, Tile, at, deposit, locate, prefetch_range, steps_of, table
from msd_cpu.native import Pointer, Vector, inlined, kernel, machine, vec
from msd_cpu.native.processor import HAS_AVX512

# FULL_EXACT sums in float64. FULL_BYTES and FULL_SHORTS have four or two inputs in each int32, and sum in that.
FULL, FULL_EXACT, FULL_BYTES, FULL_SHORTS, DEPTHWISE, MAXIMUM = range(6)
SUM_TYPES = {FULL_EXACT: np.float64, FULL_BYTES: np.int32, FULL_SHORTS: np.int32}
MOST_LANES = 64 if HAS_AVX512 else 16
PIXELS = tuple(range(6))  # computed side by side: with the widest vectors, their sums fill the registers
_FEW_INPUTS = 16  # up to here, adding padding costs less than looking for it
_BYTES_AHEAD = 4096  # of the weights


class Taps(NamedTuple):
    """int64 tables, [output, tap], of the source's rows and columns; -1 is padding."""

    rows: int
    height: int
    columns: int
    width: int


class WindowArguments(NamedTuple):
    source: Tensor
    target: Tensor
    taps: Taps
    weights: int = 0  # [group of output channels, tap, input channel, lane]
    inputs: int = 1  # channels that each output reads, or int32s of them
    first_channel: int = 0
    end_channel: int = 0
    zeros: int = 0  # the address of a pixel of padding
    overwrite: int = 1
    scratch: Tensor = Tensor(0, 0, 0, 0, 0)  # for the list of PixelSteps
    chosen: Tensor = Tensor(0, 0, 0, 0, 0)  # an int64 with a bit for each step that this kernel is to do


class PixelStep(NamedTuple):
    """An output pixel at one step. With these in a list, a map of any shape fills the groups of PIXELS."""

    source: int
    rows: int  # where its entries in the Taps start
    columns: int
    output: int


SITE_BYTES = 8 * len(PixelStep._fields)


@inlined
def _list_sites(op: WindowArguments, tile: Tile, sites: int) -> int:
    """Returns their number. The last is repeated, for the last group to compute again."""
    source, target, taps = locate(op.source, tile), locate(op.target, tile), op.taps
    entries, count, chosen = machine.pointer(sites, PixelStep), 0, table(locate(op.chosen, tile).offset)[0]
    for y in range(tile.top, tile.bottom if chosen else tile.top):
        for x in range(tile.left, tile.right):
            rows, columns = taps.rows + 8 * y * taps.height, taps.columns + 8 * x * taps.width
            for step in range(steps_of(target, tile)):  # innermost, so that a group often shares its padding
                entries[count] = PixelStep(at(source, step, 0, 0), rows, columns, at(target, step, y, x))
                count += (chosen >> (step % 64)) & 1
    for extra in range(len(PIXELS) if count else 0):
        entries[count + extra] = entries[count - 1]
    return count


@inlined
def same(_: int, value: Vector) -> Vector:
    return value


@inlined
def _row(index: int, group: int, down: int, row_bytes: int, in_pixel: int) -> int:
    """Where a site finds one row of its window, or -1 in the padding."""
    site = machine.pointer(group, PixelStep)[index]
    row = table(site.rows)[down]
    return site.source + row * row_bytes + in_pixel if row >= 0 else -1


@inlined
def _tap(index: int, row: int, group: int, across: int, pixel_bytes: int, zeros: int) -> int:
    column = table(machine.pointer(group, PixelStep)[index].columns)[across]
    return row + column * pixel_bytes if (row | column) >= 0 else zeros


@inlined
def _is_inside(pixel: int, zeros: int) -> bool:
    return pixel != zeros


@inlined
def _deposit(total: Vector, index: int, group: int, channel: int, inside: int, overwrite: int) -> int:
    if index < inside:
        deposit(machine.pointer(group, PixelStep)[index].output + 4 * channel, total, overwrite)
    return 0


@inlined
def _add_bytes(total: Vector, address: int, distance: int, weights: Vector) -> Vector:
    return vec.dot_bytes(machine.pointer(address + distance, np.int32)[0], weights, total)


@inlined
def _add_shorts(total: Vector, address: int, distance: int, weights: Vector) -> Vector:
    return vec.dot_shorts(machine.pointer(address + distance, np.int32)[0], weights, total)


@inlined
def add_scalar(total: Vector, address: int, distance: int, weights: Vector) -> Vector:
    return vec.fma(machine.pointer(address + distance, np.float32)[0], weights, total)


@inlined
def _add_vector(total: Vector, address: int, weights: Vector) -> Vector:
    return vec.fma(vec.load_like(address, total), weights, total)


@inlined
def _keep_larger(total: Vector, address: int) -> Vector:
    return vec.maximum(vec.load_like(address, total), total)


@kernel
def slide(mode: int, lanes: int) -> Callable[..., None]:
    full, depthwise = mode < DEPTHWISE, mode == DEPTHWISE
    add_input = {FULL_BYTES: _add_bytes, FULL_SHORTS: _add_shorts}.get(mode, add_scalar)
    lowest, dtype = -np.inf if mode == MAXIMUM else 0.0, SUM_TYPES.get(mode, np.float32)
    row_bytes = lanes * np.dtype(dtype).itemsize

    def run(arguments: Pointer[WindowArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        first, end = max(op.first_channel, tile.first_channel), min(op.end_channel, tile.end_channel)
        if first >= end:
            return
        sites, taps, tap_bytes = locate(op.scratch, tile).offset, op.taps, row_bytes * op.inputs
        count, blank = _list_sites(op, tile, sites), vec.zeros(dtype, lanes) + lowest
        for channel in range(first, end, lanes):
            weights = op.weights + (channel - op.first_channel) // lanes * taps.height * taps.width * tap_bytes
            for done in range(0, count, len(PIXELS)):
                group, totals, tap = sites + SITE_BYTES * done, machine.each(same, PIXELS, blank), weights
                for down in range(taps.height):
                    rows = machine.each(_row, PIXELS, group, down, op.source.row, 0 if full else 4 * channel)
                    for across in range(taps.width):
                        pixels = machine.each(_tap, PIXELS, rows, group, across, op.source.pixel, op.zeros)
                        if full:
                            is_idle = op.inputs > _FEW_INPUTS and not max(machine.each(_is_inside, pixels, op.zeros))
                            for index in range(0 if is_idle else op.inputs):
                                prefetch_range(tap + row_bytes * index + _BYTES_AHEAD, row_bytes)
                                synapses = vec.load(tap + row_bytes * index, dtype, lanes)
                                totals = machine.each(add_input, totals, pixels, 4 * index, synapses)
                        elif depthwise:
                            totals = machine.each(_add_vector, totals, pixels, vec.load(tap, np.float32, lanes))
                        else:
                            totals = machine.each(_keep_larger, totals, pixels)
                        tap += tap_bytes
                machine.each(_deposit, totals, PIXELS, group, channel, count - done, op.overwrite)

    return run
