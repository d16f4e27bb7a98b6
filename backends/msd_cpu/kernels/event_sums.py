"""The second half of the event-driven conv: adding one row of weights for each event in the queue."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msd_cpu.kernels.events import GROUP, EventList, end_row
from msd_cpu.kernels.tiles import Tile, at, deposit, locate, prefetch_range, steps_of, table
from msd_cpu.native import Pointer, Vector, inlined, kernel, machine, vec
from msd_cpu.native.processor import LANES

# How a row of weights is stored. BYTES holds two outputs in an int16: the low one plus 128, and the high one.
# GRADED_BYTES has eight low outputs and eight high ones in turn, and its rows are multiplied two at a time.
FLOATS, SHORTS, BYTES, GRADED_BYTES = range(4)
WEIGHT_BYTES = {FLOATS: 4, SHORTS: 2, BYTES: 1, GRADED_BYTES: 1}  # and those of a graded spike's factor

NAMED_ROWS = -1  # with few windows, most rows are never read

Groups = tuple[int, int, int, int]  # the next ones in the queue


class AddArguments(NamedTuple):
    shared: EventList
    weights: int  # for each group of outputs: a row for each column and channel of a window, and a row of zeros
    first_channel: int
    end_channel: int
    overwrite: int  # whether this is the first term of the sum


@kernel
def add_weights(form: int, lanes: int, graded: bool, fetched: int) -> Callable[..., None]:
    """The sums of `lanes` outputs stay in registers for a whole window. Planning proves that int16 holds them.

    Loads are what limits this loop. Those of a row can't start until its event has arrived, so events are read early.
    Each window fetches some of the next outputs' weights: so many bytes, or the NAMED_ROWS.
    """
    paired, dtype = WEIGHT_BYTES[form] == 1, np.float32 if form == FLOATS else np.int16
    pairs = 32 if lanes <= 64 else 64
    width = pairs if paired else lanes
    high_lanes = max(lanes - width, 1)
    row_bytes, factor_bytes = width * np.dtype(dtype).itemsize, WEIGHT_BYTES[form]
    registers = row_bytes / (4 * LANES)  # for one row; a subtotal must fit beside the sums, which pairs double
    most_together = GROUP if registers <= 2 else GROUP // 2
    at_once = 2 if form == GRADED_BYTES else 1
    together = at_once if paired and registers > 2 else most_together

    @inlined
    def row_of(events: int, index: int, rows: int) -> int:
        return rows + ((events >> 16 * index) & 0xFFFF) * row_bytes

    @inlined
    def with_row(low: Vector, high: Vector, events: int, index: int, rows: int, factors: int) -> tuple[Vector, Vector]:
        row = vec.load(row_of(events, index, rows), dtype, width)
        if graded:
            return vec.fma(row, machine.pointer(factors, dtype)[index], low), high
        if paired:
            return low + row, high + (row >> 8)
        return low + row, high

    @inlined
    def with_two_rows(
        low: Vector, high: Vector, events: int, index: int, rows: int, factors: int
    ) -> tuple[Vector, Vector]:
        first = vec.load(row_of(events, index, rows), np.int8, row_bytes)
        second = vec.load(row_of(events, index + 1, rows), np.int8, row_bytes)
        both = machine.pointer(factors + index, np.int16)[0]
        return low + vec.dot_byte_rows(both, first, second, 0), high + vec.dot_byte_rows(both, first, second, 1)

    with_rows = with_two_rows if form == GRADED_BYTES else with_row

    @inlined
    def sum_window(start: int, end: int, ahead: Groups, rows: int, factors: int) -> tuple[Vector, Vector, Groups]:
        """The sums of the rows that the events name: the first `width` outputs, and for pairs the others."""
        low = high = vec.zeros(dtype, width)
        cursor = start
        while cursor != end:
            events, ahead = ahead[0], (ahead[1], ahead[2], ahead[3], table(cursor)[len(ahead)])
            for first in range(0, GROUP, together):
                # These are summed on their own, so that the additions don't all wait for each other.
                part_low = part_high = vec.zeros(dtype, width) * -1  # adding -0.0 compiles to nothing
                for index in range(first, first + together, at_once):
                    part_low, part_high = with_rows(part_low, part_high, events, index, rows, factors)
                low, high = low + vec.subtotal(part_low), high + vec.subtotal(part_high)
            cursor, factors = cursor + 2 * GROUP, factors + factor_bytes * GROUP
        if form == BYTES:
            low -= (high << 8) + 64 * (end - start)  # 128 for each event
        return low, high, ahead

    @inlined
    def fetch_rows(start: int, end: int, rows: int) -> None:
        for cursor in range(start, end, 2):
            prefetch_range(rows + machine.pointer(cursor, np.int16)[0] * row_bytes, row_bytes)

    def run(arguments: Pointer[AddArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        shared, target, scratch = op.shared, locate(op.shared.target, tile), locate(op.shared.scratch, tile).offset
        table_bytes = (shared.width * shared.channels + 1) * row_bytes
        for channel in range(max(op.first_channel, tile.first_channel), min(op.end_channel, tile.end_channel), lanes):
            weights = op.weights + (channel - op.first_channel) // lanes * table_bytes
            upcoming, ends, factors = weights + table_bytes, scratch + shared.ends, scratch + shared.factors
            start, end = scratch + shared.queue, table(ends)[0]
            ahead = table(start)[0], table(start)[1], table(start)[2], table(start)[3]
            for step in range(steps_of(target, tile)):
                for y in range(tile.top, end_row(shared, tile, step)):
                    output = at(target, step, y, tile.left) + 4 * channel
                    for _ in range(tile.left, tile.right):
                        next_end = table(ends)[1]
                        low, high, ahead = sum_window(start, end, ahead, weights, factors)
                        deposit(output, low, op.overwrite)
                        if lanes > width:
                            deposit(output + 4 * width, vec.head(high, high_lanes), op.overwrite)
                        if fetched == NAMED_ROWS:
                            fetch_rows(start, end, weights + table_bytes)
                        elif upcoming < weights + 2 * table_bytes:
                            prefetch_range(upcoming, fetched)
                            upcoming += fetched
                        factors += (factor_bytes * (end - start)) >> 1
                        start, end, ends = end, next_end, ends + 8
                        output += target.pixel

    return run
