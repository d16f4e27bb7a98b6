"""Kernels that move values through space or time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msd_cpu.kernels.tiles import WORD, Tensor, Tile, at, first_lanes, locate, steps_of, table, values_at, word_at
from msd_cpu.native import Pointer, kernel, machine, vec

NOWHERE = -(2**60)  # in a table of distances: read zero


class CopyArguments(NamedTuple):
    """For each axis, an int64 table of pairs: the distance into the source, and into the target."""

    source: Tensor
    target: Tensor
    rows: int
    columns: int
    channels: int
    run: int  # channels that lie side by side at both ends; it divides a word


@kernel
def copy() -> Callable[..., None]:
    """Four bytes at a time, be they a float or a word of spikes, between any two layouts."""

    def run(arguments: Pointer[CopyArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        source, target, rows = locate(op.source, tile), locate(op.target, tile), table(op.rows)
        outer, inner = (op.columns, tile.left, tile.right), (op.channels, tile.first_channel, tile.end_channel)
        depth = tile.end_channel - tile.first_channel
        in_vectors = min(op.run, depth) > 2
        if not in_vectors and tile.right - tile.left > min(depth, 8):
            outer, inner = inner, outer
        outers, inners = table(outer[0]), table(inner[0])
        for step in range(steps_of(target, tile)):
            for y in range(tile.top, tile.bottom):
                for i in range(outer[1], outer[2]):
                    start = rows[2 * y] + outers[2 * i]
                    read = at(source, step, 0, 0)
                    write = at(target, step, 0, 0) + rows[2 * y + 1] + outers[2 * i + 1]
                    if in_vectors:
                        for j in range(inner[1], inner[2], op.run):
                            count, address = min(inner[2] - j, op.run), read + start + inners[2 * j]
                            values = vec.load_where(first_lanes(count if start >= 0 else 0), address, np.float32)
                            vec.store_where(first_lanes(count), write + inners[2 * j + 1], values)
                    else:
                        for j in range(inner[1], inner[2]):
                            distance = start + inners[2 * j]
                            value = machine.pointer(read + distance, np.int32)[0] if distance >= 0 else 0
                            machine.pointer(write + inners[2 * j + 1], np.int32)[0] = value

    return run


class DelayArguments(NamedTuple):
    source: Tensor
    target: Tensor
    ring: Tensor  # the last `length` steps
    length: int
    reads: int  # a Delay that closes a loop is read early in a step, and written at its end
    writes: int


@kernel
def delay(binary: bool) -> Callable[..., None]:
    """The ring holds floats even if `binary`: a sequence may go on with inputs that are no longer binary."""

    def run(arguments: Pointer[DelayArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        source, target, ring = locate(op.source, tile), locate(op.target, tile), locate(op.ring, tile)
        for step in range(tile.steps):
            slot, filled = (tile.elapsed + step) % op.length, tile.elapsed + step >= op.length
            for y in range(tile.top, tile.bottom):
                for x in range(tile.left, tile.right):
                    for c in range(tile.first_channel, tile.end_channel, WORD):
                        if op.reads:
                            old = values_at(ring, slot, y, x, c) if filled else vec.zeros(np.float32, WORD)
                            if binary:
                                word_at(target, step, y, x, c)[0] = vec.to_word(old != 0)
                            else:
                                vec.store(at(target, step, y, x) + 4 * c, old)
                        if op.writes and binary:
                            spikes = vec.from_word(word_at(source, step, y, x, c)[0])
                            vec.store(at(ring, slot, y, x) + 4 * c, vec.convert(spikes, np.float32))
                        elif op.writes:
                            vec.store(at(ring, slot, y, x) + 4 * c, values_at(source, step, y, x, c))

    return run


MEAN, SUM, MAX, LAST = range(4)


class ReadoutArguments(NamedTuple):
    source: Tensor
    target: Tensor
    state: Tensor  # float64
    reduce: int


@kernel
def read_out() -> Callable[..., None]:
    def run(arguments: Pointer[ReadoutArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        source, target, state = locate(op.source, tile), locate(op.target, tile), locate(op.state, tile)
        for y in range(tile.top, tile.bottom):
            for x in range(tile.left, tile.right):
                for c in range(tile.first_channel, tile.end_channel, WORD):
                    kept = at(state, 0, y, x) + 8 * c
                    total = vec.load(kept, np.float64, WORD) if tile.elapsed else vec.zeros(np.float64, WORD)
                    for step in range(tile.steps):
                        value = vec.convert(values_at(source, step, y, x, c), np.float64)
                        if op.reduce == LAST or tile.elapsed + step == 0:
                            total = value
                        else:
                            total = vec.maximum(total, value) if op.reduce == MAX else total + value
                    if tile.keep_state:
                        vec.store(kept, total)
                    if op.reduce == MEAN:
                        total = total / (tile.elapsed + tile.steps)
                    vec.store(at(target, 0, y, x) + 4 * c, vec.convert(total, np.float32))

    return run
