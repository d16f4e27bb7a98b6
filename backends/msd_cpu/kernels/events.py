"""The first half of the event-driven conv: listing the spikes under each window. `event_sums.py` adds their weights.

A *column* is what one input column gives one output row: a few words of channels, from the kernel's rows. Columns
are listed left to right, so the spikes of a whole window are one run of the list, and neighbouring windows share
it. An event is a uint16: its channel's place in the column, plus a column's channels for each column to its left.

The *queue* then has each window's events in turn, numbered from the window's start and filled up to whole groups.

Graded spikes have a second list and a second queue, with each event's value.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msd_cpu.kernels.tiles import VALUE_TYPES, WORD, Tensor, Tile, at, locate, prefetch_range, steps_of, table
from msd_cpu.native import Pointer, inlined, kernel, lists, machine, vec

GROUP = 4  # events in an int64
MOST_WORDS = 32
CURSOR_BYTES = 32 * MOST_WORDS
_PIXELS_AHEAD = 32
_COPIED_AT_ONCE = 64  # events
_IN_EACH_UINT16 = 0x0001_0001_0001_0001


class ColumnWord(NamedTuple):
    """32 channels of one source, or 64 if it is *wide*, under one row of the kernel."""

    source: Tensor
    rows: int  # int64 table: the source's row for each output row, or -1 in the padding
    mask: int  # the channels that count
    place: int  # of bit 0, in the column


class Cursor(NamedTuple):
    """A ColumnWord, at the row being listed."""

    address: int
    pixel: int
    mask: int
    place: int


class EventList(NamedTuple):
    """What the kernels share."""

    target: Tensor
    scratch: Tensor  # the cursors, then where each column's events start, then the events
    events: int  # the distance from `scratch` to the events
    values: int  # and to their values
    ends: int  # to where each window ends in the queue
    queue: int
    factors: int  # to the values in the queue's order, in the type that multiplies the weights
    width: int  # columns in a window
    advance: int  # columns from one window to the next
    channels: int  # in a column
    done: Tensor  # a bit for each step that is done already


class ListArguments(NamedTuple):
    shared: EventList
    words: int
    word_count: int
    columns: int  # int64 table: the source's column for each listed one, or -1 in the padding


@inlined
def end_row(shared: EventList, tile: Tile, step: int) -> int:
    """The tile's bottom, or its top if another kernel did the step."""
    done = table(locate(shared.done, tile).offset)[0]
    return tile.top if (done >> (step % 64)) & 1 else tile.bottom


@kernel
def list_events(value_bytes: int, wide: bool) -> Callable[..., None]:
    lanes, bits = (2 * WORD, np.uint64) if wide else (WORD, np.uint32)
    dtype = VALUE_TYPES.get(value_bytes)

    def run(arguments: Pointer[ListArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        shared, scratch = op.shared, locate(op.shared.scratch, tile).offset
        words, cursors = machine.pointer(op.words, ColumnWord), machine.pointer(scratch, Cursor)
        columns = table(op.columns + 8 * tile.left * shared.advance)
        column_count = (tile.right - tile.left - 1) * shared.advance + shared.width
        starts, end, values = scratch + CURSOR_BYTES, scratch + shared.events, scratch + shared.values
        for step in range(steps_of(shared.target, tile)):
            for y in range(tile.top, end_row(shared, tile, step)):
                inside = 0
                for index in range(op.word_count):
                    word = words[index]
                    row = table(word.rows)[y]
                    address = at(locate(word.source, tile), step, row, 0)
                    cursors[inside] = Cursor(address, word.source.pixel, word.mask, word.place)
                    inside += row >= 0
                for column in range(column_count):
                    table(starts)[column] = end
                    x = columns[column]
                    for index in range(inside if x >= 0 else 0):
                        cursor = cursors[index]
                        pixel = cursor.address + x * cursor.pixel
                        if value_bytes:
                            amounts = vec.load(pixel, dtype, lanes)
                            # Unlike bits, they leave the cache.
                            prefetch_range(pixel + _PIXELS_AHEAD * cursor.pixel, value_bytes * lanes)
                            spikes = bits(vec.to_word(amounts != 0) & bits(cursor.mask))
                            values = lists.store_chosen(values, spikes, amounts)
                        else:
                            spikes = bits(machine.pointer(pixel, bits)[0] & bits(cursor.mask))
                        end = lists.store_positions(end, spikes, column * shared.channels + cursor.place)
                table(starts)[column_count] = end
                starts += 8 * (column_count + 1)

    return run


@kernel
def queue_windows(value_bytes: int, factor_bytes: int) -> Callable[..., None]:
    """With no gaps in the queue, adding can read events well before it needs them, whichever window they are in."""
    value_type, factor_type = VALUE_TYPES.get(value_bytes), VALUE_TYPES.get(factor_bytes)
    values_at_once = WORD if factor_bytes == 4 else 2 * WORD

    @inlined
    def queue_values(values: int, count: int, factors: int) -> None:
        copied = 0
        while copied == 0 or copied < count:
            listed = vec.load(values + value_bytes * copied, value_type, values_at_once)
            vec.store(factors + factor_bytes * copied, vec.convert(listed, factor_type))
            copied += values_at_once
        vec.store(factors + factor_bytes * count, vec.zeros(factor_type, GROUP))  # even a filler's must be no NaN

    def run(arguments: Pointer[EventList], tiles: Pointer[Tile]) -> None:
        shared, tile = arguments[0], tiles[0]
        scratch = locate(shared.scratch, tile).offset
        starts, ends, queue = scratch + CURSOR_BYTES, scratch + shared.ends, scratch + shared.queue
        fillers = shared.width * shared.channels * _IN_EACH_UINT16  # they name the row of zeros, after the last
        for step in range(steps_of(shared.target, tile)):
            for _ in range(tile.top, end_row(shared, tile, step)):
                for x in range(tile.right - tile.left):
                    start, first_place = table(starts)[0], x * shared.advance * shared.channels
                    size, copied = table(starts)[shared.width] - start, 0
                    while copied == 0 or copied < size:
                        vec.store(queue + copied, vec.load(start + copied, np.int16, _COPIED_AT_ONCE) - first_place)
                        copied += 2 * _COPIED_AT_ONCE
                    table(queue + size)[0] = fillers
                    if value_bytes:
                        listed, queued = (start - scratch - shared.events) >> 1, (queue - scratch - shared.queue) >> 1
                        values = scratch + shared.values + value_bytes * listed
                        queue_values(values, size >> 1, scratch + shared.factors + factor_bytes * queued)
                    queue += (size + 2 * GROUP - 1) & -2 * GROUP
                    table(ends)[0] = queue
                    starts, ends = starts + 8 * shared.advance, ends + 8
                starts += 8 * (shared.width + 1 - shared.advance)

    return run
