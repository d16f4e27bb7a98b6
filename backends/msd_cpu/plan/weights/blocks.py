"""Laying weights out for the event-driven kernels, in blocks that fit the first-level cache."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from msd_compile.ir import Array, Bounds, Node
from msd_compile.ir.types import EXACT_LIMIT, is_integer
from msd_cpu.kernels.event_sums import BYTES, FLOATS, GRADED_BYTES, SHORTS, WEIGHT_BYTES
from msd_cpu.kernels.events import MOST_WORDS
from msd_cpu.kernels.patterns import GROUP_ROWS, PATTERN_BITS
from msd_cpu.kernels.tiles import WORD
from msd_cpu.native.processor import HAS_AVX512
from msd_cpu.plan.memory import INT8_LIMIT, INT16_LIMIT, LINE, Constants, fits_bytes, round_up
from msd_cpu.plan.weights.planar import Method

BLOCK_BYTES = 48 * 1024
MOST_ROWS = BLOCK_BYTES // 64  # in a block, unless it is a single strip
_LANES = {FLOATS: 64, SHORTS: 128, BYTES: 128, GRADED_BYTES: 128}  # for a layer too wide to sum at once
_FEWEST_ROWS = 64  # in a block of graded spikes' weights; with fewer, int16 is no faster than floats
_MOST_FLOAT_LANES = 96 if HAS_AVX512 else 64


class WeightStrip(NamedTuple):
    """The weights on one word of one source, under one row of the kernel."""

    source: str
    channel: int  # of the source, at the word's bit 0
    first_bit: int
    kernel_row: int
    weight: Array  # [outputs, channels, kernel columns], for the outputs from `first_output` on
    first_output: int
    bounds: Bounds  # of the source's spikes


class OutputSpan(NamedTuple):
    """Outputs that are summed `lanes` at a time."""

    first: int
    end: int
    form: int
    lanes: int
    address: int


class WeightBlock(NamedTuple):
    strips: Sequence[WeightStrip]
    spans: Sequence[OutputSpan]
    by_pattern: bool  # whether its rows are sums for patterns of spikes, and not one for each channel


def strips_of(source: Node, start: int, weight: Array, first_output: int, in_words: bool) -> Iterator[WeightStrip]:
    """Cut `weight`, [outputs, channels from `start` on, rows, columns]. Floats needn't be read `in_words`."""
    origin, stop = start // WORD * WORD if in_words else start, start + weight.shape[1]
    bounds = source.signal.bounds or (-EXACT_LIMIT, EXACT_LIMIT)
    for pair in range(origin, stop, 2 * WORD):  # two words can be listed at once
        words = range(pair, min(pair + 2 * WORD, stop), WORD)
        for row, channel in itertools.product(range(weight.shape[2]), words):
            first = max(start, channel)
            part = weight[:, first - start : channel + WORD - start, row]
            yield WeightStrip(source.name, channel, first - channel, row, part, first_output, bounds)


def pack(
    strips: Sequence[WeightStrip], outputs: int, method: Method, rate: float, constants: Constants
) -> list[WeightBlock]:
    """The blocks are the same for any thread count and batch size, and so is the order of every sum."""
    form, peaks = _narrowest_form(strips, method == "graded")
    by_pattern = method == "binary" and _patterns_pay(strips, form, outputs, rate)
    if by_pattern and form == BYTES:
        form = SHORTS
    first_form, lanes = _row_format(form, outputs)
    row_bytes = round_up(lanes * WEIGHT_BYTES[first_form], LINE) * (_pattern_rows_in_use(rate) if by_pattern else 1)
    sizes = [math.ceil(strip.weight[0].size * row_bytes) for strip in strips]
    blocks = list(_blocks(strips, sizes, peaks))
    spans = [list(_spans(block, form, lanes, by_pattern)) for block in blocks]

    # One array, in the order of use, so that a kernel can fetch ahead into the next block.
    address = constants.array(np.concatenate([table for parts in spans for _, table in parts]), np.uint8)
    packed = []
    for block, parts in zip(blocks, spans, strict=True):
        placed = []
        for span, table in parts:
            placed.append(span._replace(address=address))
            address += len(table)
        packed.append(WeightBlock(block, placed, by_pattern))
    return packed


def _narrowest_form(strips: Sequence[WeightStrip], graded: bool) -> tuple[int, list[int]]:
    """If the sums are taken in int16, also how large each strip's can get."""
    if is_integer(*(strip.weight for strip in strips)):
        peaks = list(map(_peak, strips))
        rows = sum(strip.weight[0].size for strip in strips)
        blocks_stay_long = sum(peaks) * min(rows, _FEWEST_ROWS) < rows * INT16_LIMIT
        if max(peaks) < INT16_LIMIT and (not graded or blocks_stay_long):
            spikes_fit = all(0 <= strip.bounds[0] <= strip.bounds[1] < INT8_LIMIT for strip in strips)
            if spikes_fit and all(fits_bytes(strip.weight) for strip in strips):
                return GRADED_BYTES if graded else BYTES, peaks
            return SHORTS, peaks
    return FLOATS, [0] * len(strips)


def _patterns_pay(strips: Sequence[WeightStrip], form: int, outputs: int, rate: float) -> bool:
    """Compares the cycles that each way takes for one pixel, as measured on Zen 5."""
    if any(len(strip.weight) < outputs for strip in strips):  # groups: most of a row would be zeros
        return False
    inputs = sum(strip.weight[0].size for strip in strips)
    bits = sum(places(strip, by_pattern=True) * strip.weight.shape[2] for strip in strips)
    vectors = math.ceil(outputs * (4 if form == FLOATS else 2) / 64)
    for_each_event = 0.3 + vectors * (0.21 if form == BYTES and outputs > WORD else 0.35)
    listing, end_of_run, adding = 5 * len(strips), 28, rate * inputs * for_each_event
    # Each tile reads the whole table anew, and the wider a layer, the fewer pixels a tile has.
    for_each_pattern = vectors * max(0.6 + outputs / 500, 0.72)
    gathering, looking_up = 2 * len(strips), round_up(bits, WORD) / PATTERN_BITS * for_each_pattern
    return gathering + looking_up < listing + end_of_run + adding


def _pattern_rows_in_use(rate: float) -> float:
    """For each channel. In a quiet layer, patterns of three or four spikes are rare."""
    return 1.5 if rate < 0.25 else GROUP_ROWS / PATTERN_BITS


def places(strip: WeightStrip, by_pattern: bool) -> int:
    """How many of a column's places a strip takes."""
    return round_up(strip.weight.shape[1], 8 if by_pattern else 1)


def _peak(strip: WeightStrip) -> int:
    """The size of the largest sum that its source's spikes can make of its weights, or of the largest spike."""
    below, above = max(-strip.bounds[0], 0), max(strip.bounds[1], 0)
    positive, negative = np.maximum(strip.weight, 0).sum((1, 2)), -np.minimum(strip.weight, 0).sum((1, 2))
    highest, lowest = above * positive + below * negative, above * negative + below * positive
    return int(max(highest.max(), lowest.max(), below, above))


def _row_format(form: int, outputs: int) -> tuple[int, int]:
    """The form and lanes of a row for so many outputs: whole cache lines, and no more than the registers hold."""
    if form == FLOATS:
        return form, round_up(outputs, 16) if outputs <= _MOST_FLOAT_LANES else _LANES[form]
    lanes = min(round_up(outputs, WORD), _LANES[form])
    return SHORTS if lanes == WORD and form == BYTES else form, lanes


def _blocks(strips: Sequence[WeightStrip], sizes: Sequence[int], peaks: Sequence[int]) -> Iterator[list[WeightStrip]]:
    even_share = sum(sizes) / math.ceil(sum(sizes) / BLOCK_BYTES)
    block: list[WeightStrip] = []
    size = peak = 0
    for strip, strip_size, strip_peak in zip(strips, sizes, peaks, strict=True):
        full = size >= even_share or size + strip_size > BLOCK_BYTES or len(block) == MOST_WORDS
        if block and (full or peak + strip_peak >= INT16_LIMIT):
            yield block
            block, size, peak = [], 0, 0
        block.append(strip)
        size, peak = size + strip_size, peak + strip_peak
    yield block


def _spans(
    strips: Sequence[WeightStrip], form: int, lanes: int, by_pattern: bool
) -> Iterator[tuple[OutputSpan, Array]]:
    """The whole groups of the outputs that `strips` reach, then a narrower one for the rest, each with its bytes."""
    first = min(strip.first_output for strip in strips) // lanes * lanes
    end = max(strip.first_output + len(strip.weight) for strip in strips)
    channels, columns = sum(places(strip, by_pattern) for strip in strips), strips[0].weight.shape[2]
    table = np.zeros((round_up(end - first, lanes), columns, channels), strips[0].weight.dtype)
    done = 0
    for strip in strips:
        outputs, width, _ = strip.weight.shape
        table[strip.first_output - first :][:outputs, :, done : done + width] = strip.weight.transpose(0, 2, 1)
        done += places(strip, by_pattern)
    cut = first + (end - first) // lanes * lanes
    for start, stop in ((first, cut), (cut, end)):
        if start < stop:
            span = OutputSpan(start, stop, *_row_format(form, min(lanes, stop - start)), 0)
            part = table[start - first :][: round_up(stop - start, span.lanes)]
            rows = part.reshape(-1, span.lanes, columns * channels).transpose(0, 2, 1)
            rows = _pattern_sums(rows) if by_pattern else np.pad(rows, ((0, 0), (0, 1), (0, 0)))
            yield span, _encode(rows, span.form).ravel().view(np.uint8)


def _pattern_sums(rows: Array) -> Array:
    groups, count, lanes = rows.shape
    rows = np.pad(rows, ((0, 0), (0, round_up(count, WORD) - count), (0, 0)))
    patterns = (np.arange(GROUP_ROWS)[:, None] >> np.arange(PATTERN_BITS)) & 1
    sums: Array = patterns.astype(np.float64) @ rows.reshape(groups, -1, PATTERN_BITS, lanes)
    return sums


def _encode(rows: Array, form: int) -> Array:
    if WEIGHT_BYTES[form] == 1:
        low, high = np.split(np.pad(rows, ((0, 0), (0, 0), (0, -rows.shape[2] % 64))), 2, axis=-1)
        if form == GRADED_BYTES:
            return np.stack([low.reshape(-1, 8), high.reshape(-1, 8)], axis=1).astype(np.int8)
        rows = high * 256 + (low + 128)
    with np.errstate(over="ignore"):  # a pattern's sum overflows as adding its weights one by one would
        return rows.astype(np.float32 if form == FLOATS else np.int16)
