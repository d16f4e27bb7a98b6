"""The search over channels, bits and steps for the program that costs least and keeps the accuracy."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from msd_compile.analysis.pruning.pruner import Pruner
from msd_compile.analysis.pruning.recording import affordable_samples
from msd_compile.analysis.sweep import Point, Sweep
from msd_compile.analysis.sweep_bits import Sensitivity, search_bits, sensitivities
from msd_compile.data.batches import Feed
from msd_compile.errors import Error
from msd_compile.ir import Graph
from msd_compile.progress import note
from msd_compile.runtime.layouts import named_inputs

_STEP = 0.95  # from the cost of one size to that of the next
_FINER_SIZES = 7  # between the last size that passed and the next
_TUNED_STEP = 0.9  # training holds a network at a fraction of the cost that a repair does
_TUNED_SIZES = 15  # so that bisection fine-tunes four times
_WORTH_NARROWING = 0.9  # bits are searched for cores if the fewest would take less than this share of them


@dataclass
class Search:
    """Whatever it chooses was measured. It is a heuristic, so a cheaper program may exist."""

    sweep: Sweep
    max_drop: float
    minimize: str  # one of COSTS
    samples: Callable[[Graph, int], Sequence[Feed]] | None = None  # up to so many, to repair with; None keeps channels
    fine_tune: Callable[[Graph, Graph], Graph] | None = None  # a pruned network, toward the whole one
    smaller: list[Point] = field(default_factory=list, init=False)  # the sizes that were tried
    layers: list[Sensitivity] = field(default_factory=list, init=False)  # if bits were searched

    def __post_init__(self) -> None:
        if self.minimize == "cores" and not self.sweep.for_a_chip:
            raise Error(f"{self.sweep.target} has no cores to minimize. Choose a chip, or another --minimize.")
        self._sweeps: dict[Point, Sweep] = {}

    def grid(self, bits: Sequence[int] = (), steps: Sequence[int | None] = ()) -> list[Point]:
        """The points to start from. By default only those that can lower the cost."""
        own_steps = [] if self.minimize == "energy" else [self.sweep.graph.steps]
        return self.sweep.grid(
            bits or ([] if self.minimize == "memory" else [self.sweep.most_bits]), steps or own_steps
        )

    def run(self, points: Sequence[Point]) -> Point | None:
        """Start from the grid `points`. None if no program is good enough."""
        tried = [point for point in points if point.bits]
        # Rounding moves a score either way, and fewer steps mustn't pass by that luck alone.
        swept = sorted({point.steps for point in tried}, key=lambda steps: steps or math.inf)
        good_steps = [steps for steps in swept if self._passes(self.sweep.point(None, steps))]
        tried = [point for point in tried if point.steps in good_steps]
        for steps in good_steps if self.minimize == "energy" else good_steps[-1:]:
            tried += self._at(steps)
        return min(filter(self._passes, tried), key=self._rank, default=None)

    def program(self, point: Point) -> Graph:
        return self._sweeps.get(point, self.sweep).lower(point.bits, point.steps, point.layer_bits)

    def _rank(self, point: Point) -> tuple[float, ...]:
        return point.costs[self.minimize], point.costs["energy"], point.costs["memory"]

    def _passes(self, point: Point | None, share_of_drop: float = 1) -> bool:
        return point is not None and self.sweep.baseline.score - point.score <= share_of_drop * self.max_drop + 1e-12

    def _at(self, steps: int | None) -> list[Point]:
        """Channels first. Where bits count too, channels get half of the drop."""
        widest = self.sweep.point(self.sweep.most_bits, steps)
        if widest.costs[self.minimize] == math.inf:
            raise Error(f"this model doesn't fit {self.sweep.target}, so it has no cores to count. `msd fit` says why.")
        narrows = self._bits_count(widest)
        passes = partial(self._passes, share_of_drop=0.5 if narrows else 1)
        sizes = self._sizes(widest, passes)
        self.smaller += sizes
        if not narrows:
            return [widest, *sizes]
        sweep = self._sweeps.get(min(filter(passes, sizes), key=self._rank, default=widest), self.sweep)
        self.layers = sensitivities(sweep)
        narrower = list(filter(None, search_bits(sweep, steps, self.layers, self._passes)))
        self._sweeps |= dict.fromkeys(narrower, sweep)
        return [widest, *sizes, *narrower]

    def _bits_count(self, widest: Point) -> bool:
        if self.minimize != "cores":
            return self.minimize == "memory"
        attempts = (self.sweep.attempt(bits, widest.steps) for bits in range(2, self.sweep.most_bits))
        narrowest = next(filter(None, attempts), widest)
        return narrowest.costs["cores"] < _WORTH_NARROWING * widest.costs["cores"]

    def _sizes(self, widest: Point, passes: Callable[[Point | None], bool]) -> list[Point]:
        """Bisect for the most channels that can go with a repair alone, and then for more with fine-tuning."""
        if self.samples is None:
            return []
        network, points = widest.network, []
        count = affordable_samples(network, named_inputs(network, self.samples(network, 1)[0]))
        batches = [named_inputs(network, feed) for feed in self.samples(network, count)]
        pruner = Pruner(network, batches, widest.by_layer(self.minimize), by_spikes=self.minimize == "energy")

        def is_good(removed: int, fine_tune: Callable[[Graph, Graph], Graph] | None = None) -> bool:
            smaller = fine_tune(pruner.without(removed), network) if fine_tune else pruner.without(removed)
            sweep = self.sweep.of_smaller(smaller, "fine-tuned" if fine_tune else "pruned")
            if point := sweep.attempt(widest.bits, widest.steps):
                points.append(point)
                self._sweeps[point] = sweep
            return passes(point)

        if not (sizes := pruner.sizes(_STEP)):
            note(
                "no channel can be removed: inputs, outputs or layers that mix channels without weights need them all."
            )
        most = _last_good(sizes, is_good)
        if self.fine_tune:
            _last_good(pruner.sizes(_TUNED_STEP, most)[:_TUNED_SIZES], partial(is_good, fine_tune=self.fine_tune))
        else:
            _last_good(_sizes_just_past(most, sizes), is_good)
        return points


def _last_good(sizes: Sequence[int], is_good: Callable[[int], bool]) -> int:
    """By bisection, or 0."""
    good = bisect.bisect_left(sizes, True, key=lambda size: not is_good(size))
    return sizes[good - 1] if good else 0


def _sizes_just_past(good: int, sizes: Sequence[int]) -> list[int]:
    """Evenly spaced between `good` and the next of `sizes`."""
    bad = next((size for size in sizes if size > good), good)
    between = {good + (bad - good) * part // (_FINER_SIZES + 1) for part in range(1, _FINER_SIZES + 1)}
    return sorted(between - {good})
