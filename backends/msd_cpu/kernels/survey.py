"""Looking at a conv's input while it runs, to choose a kernel for each step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from msd_cpu.kernels.tiles import WORD, Tensor, Tile, at, first_lanes, locate, steps_of, table
from msd_cpu.native import Pointer, kernel, machine, vec

SURVEYED_WORDS = 32


class SurveyArguments(NamedTuple):
    source: Tensor  # bytes
    words: int  # int64 table of distances
    channels: int  # of a word, that count
    busy_from: int  # spikes in those words, at each step
    busy: Tensor  # gets a bit for each such step


@kernel
def survey_bytes() -> Callable[..., None]:
    """Fixed words at each step. Unlike a count within the tile, that is the same however a run is cut."""

    def run(arguments: Pointer[SurveyArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        source, busy = locate(op.source, tile), 0
        for step in range(tile.steps):
            spikes = 0
            for index in range(SURVEYED_WORDS):
                values = vec.load(at(source, step, 0, 0) + table(op.words)[index], np.int8, WORD)
                spikes += machine.count_bits(vec.to_word(values != 0) & vec.to_word(first_lanes(op.channels)))
            busy |= (spikes >= op.busy_from) << step
        table(locate(op.busy, tile).offset)[0] = busy

    return run


class NarrowingArguments(NamedTuple):
    source: Tensor  # whole numbers as floats
    target: Tensor  # int16, at half of the source's distances
    pixels: int  # in a row. If they have no gaps between them, the row counts as one.
    values: int  # in each
    most: int  # the size up to which a value fits, and int32 holds every sum
    rows: int  # int64 table of pairs: the first row that an output row reads, and the one after its last
    fitting: Tensor  # two int64: a bit for each step at which all that the tile reads fits, and the other bits


@kernel
def narrow_to_shorts() -> Callable[..., None]:
    """For integer weights on whole numbers of unknown size, as quantized real values are. Nearly always they fit."""

    def run(arguments: Pointer[NarrowingArguments], tiles: Pointer[Tile]) -> None:
        op, tile = arguments[0], tiles[0]
        source, target, fitting = locate(op.source, tile), locate(op.target, tile), 0
        for step in range(steps_of(source, tile)):
            misfits = 0
            for y in range(table(op.rows)[2 * tile.top], table(op.rows)[2 * tile.bottom - 1]):
                for x in range(op.pixels):
                    for first in range(0, op.values, WORD):
                        address = at(source, step, y, x) + 4 * first
                        values = vec.load_where(first_lanes(op.values - first), address, np.float32)
                        nearest = vec.rint(vec.minimum(vec.maximum(values, -op.most), op.most))
                        misfits |= vec.to_word(nearest != values)
                        vec.store(at(target, step, y, x) + 2 * first, vec.convert(nearest, np.int16))
            fitting |= (misfits == 0) << step
        flags = table(locate(op.fitting, tile).offset)
        flags[0], flags[1] = fitting, ~fitting

    return run
