"""The conv for a camera's input, and for the quiet steps of narrow layers: add each event to all that it reaches.

It costs next to nothing where no event is, while listing and adding windows costs something for every output.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from msd_cpu.kernels.tiles import WORD, Tensor, Tile, at, first_lanes, locate, steps_of, table
from msd_cpu.native import Pointer, inlined, kernel, lists, machine, vec
from msd_cpu.native.processor import HAS_AVX512

# Where the events lie. PLANES is the caller's array as it is, channels first. The others have one word a pixel.
PLANES, BITS, BYTES, FLOATS = range(4)
SPAN = 2**12  # pixels searched at a time
SURVEYED = 32  # pixels
_QUIET_SPIKES, _QUIET_COUNTS = 0.75, 1.5  # events a pixel; from here on, the other kernels are faster
_WIDE = 2 * WORD if HAS_AVX512 else WORD  # with no mask registers, LLVM takes a longer mask apart bit by bit
_ALL_BUT_SIGN = 2**31 - 1


class EventSearch(NamedTuple):
    source: Tensor
    channels: int
    plane: int  # the distance between channels
    width: int
    found: Tensor  # uint16: the pixels of a span that hold events


class ScatterAxis(NamedTuple):
    size: int  # of the source
    stride: int
    padding: int
    kernel: int
    reach: int  # the most outputs that one position reaches
    firsts: int  # int64 table: the first of them
    tap: int  # the distance between the weights of neighbouring taps


class ScatterArguments(NamedTuple):
    search: EventSearch
    target: Tensor
    rows: ScatterAxis
    columns: ScatterAxis
    weights: int  # the first tap in [input channel, kernel row, kernel column, output], with zeros around each kernel
    kernel_bytes: int
    overwrite: int
    survey: int  # int64 table of distances to pixels
    done: Tensor  # gets a bit for each step that was quiet enough to scatter


class PlaneTallyArguments(NamedTuple):
    search: EventSearch
    activity: Tensor
    rows: int  # int64 tables of the classes
    columns: int
    timed: int


@inlined
def _find(cells: int, count: int, mask: int, first: int, cursor: int) -> int:
    """List which of `count` four-byte cells have a bit of `mask`, numbered from `first`."""
    whole = count - count % _WIDE
    for start in range(0, whole, _WIDE):
        busy = (vec.load(cells + 4 * start, np.int32, _WIDE) & mask) != 0
        cursor = lists.store_positions(cursor, vec.to_word(busy), first + start)
    for start in range(whole, count, WORD):
        busy = (vec.load_where(first_lanes(count - start), cells + 4 * start, np.int32) & mask) != 0
        cursor = lists.store_positions(cursor, vec.to_word(busy), first + start)
    return cursor


@inlined
def _spikes_at(search: EventSearch, pixel: int, form: int) -> int:
    if form == BYTES:
        word = vec.to_word(vec.load(pixel, np.int8, WORD) != 0)
    elif form == FLOATS:
        word = vec.to_word(vec.load(pixel, np.float32, WORD) != 0)
    else:
        word = machine.pointer(pixel, np.uint32)[0]
    return int(word & ((1 << search.channels) - 1))


@inlined
def _row_and_column(pixel: Any, width: int) -> tuple[int, int]:
    row = np.int64(np.uint32(pixel) // np.uint32(width))  # unsigned, since that needs no correction for signs
    return int(row), int(pixel - row * width)


@inlined
def _is_quiet(op: ScatterArguments, frame: int, form: int) -> bool:
    """A survey of fixed pixels. Unlike a count within the tile, it is the same however the layer is cut."""
    events = 0
    for index in range(SURVEYED):
        events += machine.count_bits(_spikes_at(op.search, frame + table(op.survey)[index], form))
    return events < (_QUIET_SPIKES if form == BITS else _QUIET_COUNTS) * SURVEYED


@inlined
def _read_by(axis: ScatterAxis, first: int, end: int) -> tuple[int, int]:
    """The positions under the outputs from `first` to `end`."""
    start, stop = first * axis.stride - axis.padding, (end - 1) * axis.stride - axis.padding + axis.kernel
    return max(start, 0), min(stop, axis.size)


@inlined
def _reached(axis: ScatterAxis, position: int, first: int, end: int) -> tuple[int, int, int]:
    """The first output to add to, how many, and the distance to the first one's weights.

    Their number never varies, so that no branch is mispredicted. At the tile's edges they move inward, onto zeros.
    """
    count = min(axis.reach, end - first)
    output = min(max(table(axis.firsts)[position], first), end - count)
    return output, count, (position + axis.padding - output * axis.stride) * axis.tap


@kernel
def scatter_events(form: int, lanes: int, three_wide: bool) -> Callable[..., None]:
    """Where the planner knows that each event reaches three columns, as is usual, the innermost loop unrolls."""
    planes, graded = form == PLANES, form in (BYTES, FLOATS)
    dtype = np.int8 if form == BYTES else np.float32

    @inlined
    def find(search: EventSearch, pixels: int, rows: int, cursor: int) -> int:
        if planes:
            return _find(pixels, rows * search.width, _ALL_BUT_SIGN, 0, cursor)
        for row in range(rows):
            start, first = pixels + row * search.source.row, row * search.width
            if graded:
                for x in range(search.width):
                    machine.pointer(cursor, np.uint16)[0] = first + x
                    cursor += 2 * (_spikes_at(search, start + x * search.source.pixel, form) != 0)
            else:
                cursor = _find(start, search.width, (1 << search.channels) - 1, first, cursor)
        return cursor

    @inlined
    def spread(op: ScatterArguments, tile: Tile, frame: int, y: int, x: int, channel: int, value: Any) -> None:
        top, height, down = _reached(op.rows, y, tile.top, tile.bottom)
        left, width, across = _reached(op.columns, x, tile.left, tile.right)
        first, end = (tile.first_channel, tile.end_channel) if lanes == WORD else (0, 1)  # half a word needs no loop
        for c in range(4 * first, 4 * end, 4 * lanes):
            outputs = frame + top * op.target.row + left * op.target.pixel + c
            weights = op.weights + channel * op.kernel_bytes + down + across + c
            for _ in range(height):
                for column in range(3 if three_wide else width):
                    synapses = vec.load(weights - column * op.columns.stride * op.columns.tap, np.float32, lanes)
                    output = outputs + column * op.target.pixel
                    vec.store(output, vec.fma(synapses, value, vec.load_like(output, synapses)))
                outputs, weights = outputs + op.target.row, weights - op.rows.stride * op.rows.tap

    @inlined
    def scatter_plane(op: ScatterArguments, tile: Tile, values: int, plane: int, frame: int) -> None:
        search, found, span = op.search, locate(op.search.found, tile).offset, SPAN // op.search.width
        first, end = _read_by(op.rows, tile.top, tile.bottom)
        left, right = _read_by(op.columns, tile.left, tile.right)
        for top in range(first, end, span):
            pixels = values + top * search.source.row
            for entry in range(found, find(search, pixels, min(span, end - top), found), 2):
                row, x = _row_and_column(machine.pointer(entry, np.uint16)[0], search.width)
                pixel = pixels + row * search.source.row + x * search.source.pixel
                spikes = 1 if planes else _spikes_at(search, pixel, form)
                while spikes and left <= x < right:
                    bit = machine.first_bit(spikes)
                    value = np.float32(1 if form == BITS else machine.pointer(pixel, dtype)[bit])
                    spread(op, tile, frame, top + row, x, plane + bit, value)
                    spikes &= spikes - 1

    def run(arguments: Pointer[ScatterArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        source, target, done = locate(op.search.source, tile), locate(op.target, tile), 0
        for step in range(steps_of(target, tile)):
            if planes or _is_quiet(op, at(source, step, 0, 0), form):
                for y in range(tile.top, tile.bottom if op.overwrite else 0):
                    for c in range(tile.first_channel, tile.end_channel, lanes):
                        for x in range(tile.left, tile.right):
                            vec.store(at(target, step, y, x) + 4 * c, vec.zeros(np.float32, lanes))
                for plane in range(op.search.channels if planes else 1):
                    values = at(source, step, 0, 0) + plane * op.search.plane
                    scatter_plane(op, tile, values, plane, at(target, step, 0, 0))
                done |= 1 << (step % 64)
        table(locate(op.done, tile).offset)[0] = done

    return run


@kernel
def tally_planes() -> Callable[..., None]:
    """Sums a word of pixels over a chunk's steps first, which int32 holds, and then visits those that had events."""

    def run(arguments: Pointer[PlaneTallyArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        source, scratch = locate(op.search.source, tile), locate(op.search.found, tile).offset
        activity, rows, columns = locate(op.activity, tile), table(op.rows), table(op.columns)
        sums, width, end = machine.pointer(scratch, np.int32), op.search.width, tile.bottom * op.search.width
        for channel in range(op.search.channels):
            for first in range(tile.top * width, end, WORD):
                inside, pixels = first_lanes(end - first), source.offset + channel * op.search.plane + 4 * first
                total = count = vec.zeros(np.int32, WORD)
                for step in range(tile.steps if op.timed else 1):
                    values = vec.convert(vec.load_where(inside, pixels + step * source.step, np.float32), np.int32)
                    spikes = vec.maximum(values, values * -1)
                    total, count = total + spikes, count + vec.minimum(spikes, 1)
                vec.store(scratch, total)
                vec.store(scratch + 4 * WORD, count)
                busy = int(vec.to_word(count != 0))
                while busy:
                    lane = machine.first_bit(busy)
                    row, x = _row_and_column(first + lane, width)
                    if tile.left <= x < tile.right:
                        cell = at(activity, 0, rows[row], columns[x]) + 8 * channel
                        table(cell)[0] += sums[lane]
                        if activity.step:
                            table(cell + activity.step)[0] += sums[WORD + lane]
                    busy &= busy - 1

    return run
