"""Planning the calls that collect a block's columns of spikes, and add its weights for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from msd_cpu.kernels import events
from msd_cpu.kernels.driver import KernelCall
from msd_cpu.kernels.event_sums import NAMED_ROWS, WEIGHT_BYTES, AddArguments, add_weights
from msd_cpu.kernels.events import ColumnWord
from msd_cpu.kernels.patterns import add_patterns, gather_columns
from msd_cpu.kernels.tiles import WORD, Tensor
from msd_cpu.plan.builder import PlanBuilder
from msd_cpu.plan.memory import LINE, PAGE, round_up
from msd_cpu.plan.tiling import Tiling
from msd_cpu.plan.weights.blocks import BLOCK_BYTES, WeightBlock, places
from msd_cpu.plan.weights.planar import Method, PlanarConv

_FETCHED_BYTES = (256, 1024, 4096)


@dataclass(frozen=True)
class WindowColumns:
    """The geometry that all blocks of one window share. Tables are given by address."""

    builder: PlanBuilder
    method: Method
    row_tables: Sequence[int]  # one for each row of the kernel
    column_table: int
    width: int
    advance: int
    count: int  # in one tile, with one more at the end of each row
    windows: int  # in one tile

    @classmethod
    def of(cls, builder: PlanBuilder, conv: PlanarConv, tiling: Tiling) -> "WindowColumns":
        window = conv.window
        rows, columns = window.taps(builder.sides(conv.source))
        width, advance = window.kernel[1], window.stride[1]
        if window.dilation[1] == 1 and advance <= width:  # neighbouring windows share columns
            columns = np.append(columns[:-1, :advance], columns[-1])
        else:
            advance = width
        row_tables, column_table = [builder.constants.array(row) for row in rows.T], builder.constants.array(columns)
        count = tiling.steps * tiling.rows * ((tiling.columns - 1) * advance + width + 1)
        windows = tiling.steps * tiling.rows * tiling.columns
        return cls(builder, conv.method, row_tables, column_table, width, advance, count, windows)

    def calls(self, block: WeightBlock, target: Tensor, overwrite: bool, done: Tensor) -> Iterator[KernelCall]:
        builder, graded = self.builder, self.method == "graded"
        sources = (strip.source for strip in block.strips)
        value_bytes = builder.value_bytes(*sources) if graded else 0
        factor_bytes = WEIGHT_BYTES[block.spans[0].form] if graded else 0
        words = list(self._words(block, value_bytes))
        channels = sum(places(strip, block.by_pattern) for strip in block.strips)
        shared = self._event_list(target, channels, value_bytes, factor_bytes, done)

        if block.by_pattern:
            collect = gather_columns()
        else:
            words = _joined(words, WORD * value_bytes if value_bytes else WORD // 8)
            collect = events.list_events(value_bytes, len(words) < len(block.strips))
        listing = events.ListArguments(shared, builder.constants.records(words), len(words), self.column_table)
        yield builder.call(collect, listing)
        if not block.by_pattern:
            yield builder.call(events.queue_windows(value_bytes, factor_bytes), shared)
        for first, end, form, lanes, address in block.spans:
            add = add_patterns(form, lanes) if block.by_pattern else add_weights(form, lanes, graded, self._fetched())
            yield builder.call(add, AddArguments(shared, address, first, end, overwrite))

    def _fetched(self) -> int:
        """The fewer windows share a block of weights that isn't in the cache, the more of the next each must fetch."""
        if self.builder.layout.weights.fit_cache:
            return _FETCHED_BYTES[0]
        return next((size for size in _FETCHED_BYTES if size * self.windows >= BLOCK_BYTES), NAMED_ROWS)

    def _event_list(
        self, target: Tensor, channels: int, value_bytes: int, factor_bytes: int, done: Tensor
    ) -> events.EventList:
        """Room for the worst case, in which every input spikes. The pages that are never reached cost nothing."""
        slack = 4 * LINE  # kernels write whole vectors
        # A load waits for any earlier store to the same place in a page, so short lists keep off the cursors'.
        events_at = events.CURSOR_BYTES + round_up(8 * self.count, PAGE)
        listed, queued = self.count * channels, self.windows * (self.width * channels + events.GROUP)
        values_at = events_at + round_up(2 * listed + slack, LINE)
        ends_at = values_at + round_up(value_bytes * listed + slack, LINE)
        queue_at = ends_at + round_up(8 * self.windows + slack, LINE)
        factors_at = queue_at + round_up(2 * queued + slack, LINE)
        scratch = self.builder.scratch(factors_at + factor_bytes * queued + slack)
        places = events_at, values_at, ends_at, queue_at, factors_at
        return events.EventList(target, scratch, *places, self.width, self.advance, channels, done)

    def _words(self, block: WeightBlock, value_bytes: int) -> Iterator[ColumnWord]:
        place = 0
        for strip in block.strips:
            in_pixel = value_bytes * strip.channel if value_bytes else strip.channel // 8
            source = self.builder.values(strip.source, value_bytes).moved(in_pixel)
            mask = ((1 << strip.weight.shape[1]) - 1) << strip.first_bit
            yield ColumnWord(source, self.row_tables[strip.kernel_row], mask, place - strip.first_bit)
            place += places(strip, block.by_pattern)


def _joined(words: Sequence[ColumnWord], word_bytes: int) -> list[ColumnWord]:
    """Two words that are neighbours both in memory and in the column become one wide word."""
    joined: list[ColumnWord] = []
    for word in words:
        low = ColumnWord(word.source.moved(-word_bytes), word.rows, 0, word.place - WORD)
        if joined and joined[-1]._replace(mask=0) == low:
            mask = np.uint64(joined[-1].mask | (word.mask << WORD)).astype(np.int64)
            joined[-1] = joined[-1]._replace(mask=int(mask))
        else:
            joined.append(word)
    return joined
