"""Planning the convs that multiply every input: those on real values, and busy ones on graded spikes."""

from dataclasses import dataclass

import numpy as np

from msd_compile.ir import Population, planar
from msd_compile.ir.types import is_integer
from msd_cpu.kernels.driver import KernelCall
from msd_cpu.kernels.survey import SURVEYED_WORDS, NarrowingArguments, SurveyArguments, narrow_to_shorts, survey_bytes
from msd_cpu.kernels.tiles import WORD, Tensor
from msd_cpu.kernels.windows import FULL, FULL_BYTES, FULL_EXACT, FULL_SHORTS, slide
from msd_cpu.native.processor import HAS_INTEGER_DOTS
from msd_cpu.plan.builder import PlanBuilder
from msd_cpu.plan.convs.sliding import sites_bytes, window_arguments
from msd_cpu.plan.memory import INT16_LIMIT, LINE, STEPS_DONE, fits_bytes, round_up
from msd_cpu.plan.tiling import Tiling
from msd_cpu.plan.weights.planar import PlanarConv

# The events for each input from which multiplying all inputs beats listing them, on Zen 5.
_BUSY_FOR_FLOATS, _BUSY_FOR_BYTES, _LEAST_BUSY = 0.5, 0.45, 0.05
_LISTING_COST = 29  # in the same unit, for one output: the more outputs share a list, the less it weighs
_MOST_INT32 = 2**31 - 1
_STEPS_LEFT = STEPS_DONE.moved(8)


@dataclass(frozen=True)
class DenseConv:
    builder: PlanBuilder
    conv: PlanarConv
    tiling: Tiling
    target: Tensor
    overwrite: bool

    def calls(self) -> list[KernelCall]:
        source = self.builder.floats(self.conv.source)
        if not self.conv.exact:
            return self._slide(FULL, source)
        if self.conv.groups > 1 or self._has_substeps:
            return self._slide(FULL_EXACT, source)
        narrowing, shorts = self._narrowed(source)
        return [narrowing, *self._slide(FULL_SHORTS, shorts, STEPS_DONE), *self._slide(FULL_EXACT, source, _STEPS_LEFT)]

    def calls_for_busy_steps(self) -> list[KernelCall]:
        """For a conv on graded spikes. They mark the steps that they do. There are none if listing always wins."""
        builder, conv, node = self.builder, self.conv, self.builder.graph[self.conv.source]
        if conv.method != "graded" or conv.source not in builder.bytes_of or conv.groups > 1 or self._has_substeps:
            return []
        source = builder.values(conv.source, 1)
        if HAS_INTEGER_DOTS and node.signal.is_events and is_integer(conv.weight) and fits_bytes(conv.weight):
            share = max(_BUSY_FOR_BYTES - _LISTING_COST / len(conv.weight), _LEAST_BUSY)
            return [self._survey(source, share), *self._slide(FULL_BYTES, source, STEPS_DONE)]
        # Floats round by the kernel, so in a layer that could have batch lanes, one sample mustn't choose for others.
        is_map = len(builder.layout.graph[conv.source].signal.shape) > 1
        # Only sums and pools of spikes get so busy, and 8-bit rows beat floats even then.
        if is_map and not isinstance(node.op, Population):
            return [self._survey(source, _BUSY_FOR_FLOATS), *self._slide(FULL, builder.floats(conv.source), STEPS_DONE)]
        return []

    @property
    def _has_substeps(self) -> bool:
        """Then a chunk may have more steps than an int64 has bits."""
        return self.builder.graph[self.conv.source].signal.substeps > 1

    def _survey(self, source: Tensor, share: float) -> KernelCall:
        channels, height, width = planar(self.builder.layout.graph[self.conv.source].signal.shape)
        counted = min(channels, WORD)
        places = np.random.default_rng(0).integers((height, width, channels - counted + 1), size=(SURVEYED_WORDS, 3))
        words = self.builder.constants.array(places @ (source.row, source.pixel, 1))
        arguments = SurveyArguments(source, words, counted, round(share * counted * SURVEYED_WORDS), STEPS_DONE)
        return self.builder.call(survey_bytes(), arguments)

    def _narrowed(self, source: Tensor) -> tuple[KernelCall, Tensor]:
        """Each tile fills in the rows that it reads, in its thread's own copy of the source."""
        builder, (height, width) = self.builder, self.builder.sides(self.conv.source)
        row = round_up(width * source.pixel // 2, 2 * WORD) + LINE
        sites = sites_bytes(self.tiling)
        scratch = builder.scratch(sites + self.tiling.steps * height * row)
        shorts = scratch._replace(offset=sites, step=source.step and height * row, row=row, pixel=source.pixel // 2)
        taps, _ = self.conv.window.taps((height, width))
        firsts = np.minimum.accumulate(np.where(taps < 0, height, taps).min(1)[::-1])[::-1]
        spans = np.stack([firsts, np.maximum.accumulate(taps.max(1) + 1)], axis=1)
        channels = self.conv.weight.shape[1]
        runs = (1, width * channels) if source.pixel == 4 * channels else (width, channels)
        sizes = np.abs(self.conv.weight)
        gain = int(sizes.sum((1, 2, 3), dtype=np.int64).max())
        fits_weights = sizes.max() < INT16_LIMIT
        most = min(INT16_LIMIT - 1, _MOST_INT32 // max(gain, 1)) if fits_weights else 0
        arguments = NarrowingArguments(source, shorts, *runs, most, builder.constants.array(spans), STEPS_DONE)
        return builder.call(narrow_to_shorts(), arguments), shorts

    def _slide(self, mode: int, source: Tensor, chosen: Tensor | None = None) -> list[KernelCall]:
        builder, conv, calls = self.builder, self.conv, []
        shared = window_arguments(builder, source, conv.window, builder.sides(conv.source), self.tiling, self.target)
        for part in builder.layout.weights.dense_parts(conv, mode):
            arguments = shared._replace(
                source=source.moved(4 * part.inputs.start),
                weights=part.address,
                inputs=len(part.inputs),
                first_channel=part.outputs.start,
                end_channel=part.outputs.stop,
                zeros=builder.constants.zeros(len(part.inputs)),
                overwrite=self.overwrite,
                chosen=chosen or shared.chosen,
            )
            calls.append(builder.call(slide(mode, part.lanes), arguments))
        return calls
