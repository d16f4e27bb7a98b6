"""Turn a lowered float graph into an integer one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from msd_compile import ir
from msd_compile.errors import UnsupportedError
from msd_compile.ir import Array, Builder, Graph, LayerScale, Node, rewrite
from msd_compile.ir.builder import stem
from msd_compile.ir.cells.editing import without_idle_clips
from msd_compile.ir.events import fires
from msd_compile.ir.types import along_channels
from msd_compile.linear.convs import rows_of
from msd_compile.passes.base import pruned
from msd_compile.passes.flow import before_neurons, is_lif, is_whole, ports_of, reads_counts, some_layers, upstream
from msd_compile.passes.quantization.calibration import Calibration, Statistics, gather_statistics
from msd_compile.passes.quantization.guard import Attempt, Guard
from msd_compile.passes.quantization.measured_ranges import largest_sums, range_check
from msd_compile.passes.quantization.number_format import UNCLIPPED, WEIGHT_BITS, NumberFormat, has_integer_decays
from msd_compile.passes.quantization.refusal import refusal
from msd_compile.passes.quantization.scale_groups import (
    computed_ahead,
    find_scale_groups,
    has_integer_form,
    quantized_convs,
)
from msd_compile.passes.quantization.solve import MEASURED_MARGIN, Solution
from msd_compile.passes.quantization.stimuli import RecordedInputs
from msd_compile.passes.quantization.widths import layer_widths

_PIXEL_LEVELS = 255
_FINEST_INPUT = 2**24  # steps to one; an input that needs more stays real


@dataclass(frozen=True)
class QuantizeGraph:
    target: str  # as messages name it
    numbers: NumberFormat
    weight_bits: int
    layer_bits: Mapping[str, int]
    calibration: Calibration | None
    name: str = "quantize"

    def __call__(self, graph: Graph) -> Graph:
        convs, most = quantized_convs(graph), self.numbers.weight_bits
        widths = layer_widths(graph, [node.name for node in convs], self.weight_bits, self.layer_bits, most)
        if too_wide := [name for name in widths if widths[name] > most]:
            reasons = (f"'{name}' has {widths[name]}-bit weights, and the limit is {most}." for name in too_wide)
            raise UnsupportedError(f"this model can't run on {self.target}:", reasons)
        statistics, recording = _watch(graph, convs, self.calibration) if self.calibration else ({}, None)
        # Where floats may stand in, nothing is refused for its range.
        samples = None if self.numbers.float_neurons else self.calibration
        measure = cache(partial(largest_sums, graph, samples)) if samples else None
        guard = Guard(graph, widths, statistics, recording, self.numbers.suited_to(graph), measure)
        attempts = self._settle(graph, guard)
        solutions = [attempt.solution for attempt in attempts]
        result = pruned(rewrite(graph, _IntegerRewrite(graph, solutions)))
        scales = _layer_scales(graph, solutions, widths)
        return replace(result, scales=scales, notes=(*result.notes, *self._notes(result, attempts, convs, widths)))

    def _settle(self, graph: Graph, guard: Guard) -> list[Attempt]:
        """Solve every scale group, leaving in floats what fails and may. Anything else that fails is refused."""
        numbers = self.numbers
        neurons = {node.name: node.op for node in graph.nodes if isinstance(node.op, ir.Neuron)}
        stay_float = {name for name, op in neurons.items() if not has_integer_decays(op, numbers.fixed_point)}
        known: dict[tuple[str, ...], Attempt] = {}
        while True:
            groups = find_scale_groups(graph, stay_float, scale_by_channel=numbers.scale_by_channel)
            known = {tuple(group.slots): known.get(tuple(group.slots)) or guard(group) for group in groups}
            attempts = list(known.values())
            if refused := [attempt for attempt in attempts if attempt.is_gross and not _float_nodes(attempt, numbers)]:
                raise refusal(refused, self.target, numbers, calibrated=self.calibration is not None)
            if not (failed := {node.name for attempt in attempts for node in _float_nodes(attempt, numbers)}):
                break
            stay_float |= failed
        in_integers = {name for attempt in attempts for name in attempt.solution.neurons}
        wanted = (node for node in graph.nodes if is_lif(node) or (fires(node) and node.place == "device"))
        left = [stem(node.name) for node in wanted if node.name not in in_integers]
        if left and not numbers.float_neurons:
            problem = "reads real values, or has a decay that integers can't hold."
            raise UnsupportedError(f"this model can't run on {self.target}:", (f"'{n}' {problem}" for n in left))
        return attempts

    def _notes(self, result: Graph, attempts: list[Attempt], convs: list[Node], widths: Mapping[str, int]) -> list[str]:
        solutions = [attempt.solution for attempt in attempts]
        rounded = {name for solution in solutions for name in solution.convs}
        unrounded = (node.name for node in convs if node.name not in rounded)
        cut = (name for attempt in attempts if "outliers" in attempt.repairs for name in attempt.solution.convs)
        left = [n for n in result.nodes if fires(n) and isinstance(n.op, ir.Population) and not n.op.is_integer]
        floats = (node.name for node in left if has_integer_form(node) and self.numbers.float_neurons)
        others = (node.name for node in left if not has_integer_form(node))
        unproved = ((s.group.populations or s.group.convs)[0].name for s in solutions if s.unproved)
        narrowed = (node.name for s in solutions if s.share < 1 / 2 for node in s.group.convs)
        clipped = (name for s in solutions for name, p in s.populations.items() if p.host_saturates)
        slow = (name for s in solutions for name, p in s.populations.items() if p.decay_error > 0.05)
        decay_bits = self.numbers.fixed_point.decay_bits
        sentences = {
            f"These neurons leak so slowly that a {decay_bits}-bit decay moves their time constant by over 5%": slow,
            "These neurons stay in floats, as they read real values or have a range that integers can't hold": floats,
            "These neurons stay in floats, as their equations have a function that integers lack, such as exp": others,
            f"The input of these layers is sized for {MEASURED_MARGIN} times the most in the calibration samples. "
            "That isn't proved to be enough, so a run that passes it stops with an error": unproved,
            "These layers stay in floats, as their weights span more than integers can hold": unrounded,
            "These layers had a few outsized weights cut down, so that the rest keep their precision": cut,
            "These layers gave up a bit or more, so that nothing can overflow": narrowed,
            "The real-valued input of these neurons saturates, at 16 thresholds or more": clipped,
        }
        notes = [f"{text}: {listed}." for text, names in sentences.items() if (listed := some_layers(names))]
        if widths and self.weight_bits not in widths.values() and not self.layer_bits:
            kept = f"First layers and readouts stay at {self.numbers.weight_bits} bits"
            notes.append(f"{kept}, and this model has no other: name them to go lower.")
        return notes


def _watch(graph: Graph, convs: list[Node], calibration: Calibration) -> tuple[dict[str, Statistics], RecordedInputs]:
    """Run the float graph on the samples, once, for the rounding and for the guard."""
    host = computed_ahead(graph)
    inputs = (name for node in filter(has_integer_form, graph.nodes) for name in node.inputs)
    drives = [name for name in inputs if name in host or is_whole(graph[name].signal)]
    recording = RecordedInputs(graph, convs, drives, *calibration.extent(graph))

    def batches() -> Iterator[dict[str, Array]]:
        sources = recording.sources
        for values in calibration.run(graph, sources) if sources else ():
            timed = {name: values[name] if graph[name].signal.timed else values[name][None] for name in sources}
            recording.add(timed)
            yield timed

    return gather_statistics(convs, batches()), recording


def _float_nodes(attempt: Attempt, numbers: NumberFormat) -> list[Node]:
    """What is to stay in floats. Weights that the user wants narrow can't."""
    group = attempt.solution.group
    if not numbers.float_neurons and (group.populations or not attempt.solution.holds):
        return []
    if not attempt.solution.holds:
        return group.populations
    half_repaired = attempt.was_gross and attempt.is_suspect
    if attempt.bits == WEIGHT_BITS[-1] and (attempt.is_gross or half_repaired):
        return group.populations or group.convs
    return []


class _IntegerRewrite:
    """Each node is replaced by its value in the model's units. Its integer twin is kept for those that can read it."""

    def __init__(self, graph: Graph, solutions: list[Solution]) -> None:
        self.graph = graph
        self.solutions = {name: solution for solution in solutions for name in solution.group.slots}
        self.integer: dict[str, str] = {}
        firing = {node.name: node.op for node in graph.nodes if is_lif(node) and isinstance(node.op, ir.Neuron)}
        cells = {name: p for s in solutions for name, p in s.populations.items() if name not in firing}
        # No threshold says how finely their input must be rounded, so it isn't.
        self.beside_neurons = before_neurons(graph) - upstream(graph, [*firing, *cells])
        thresholds = [np.abs(neuron.threshold).max() for neuron in firing.values()]
        thresholds += [cell.thresholds().max() for cell in cells.values() if cell.from_host]
        self.threshold = float(min(filter(None, thresholds), default=1))

    def __call__(self, builder: Builder, node: Node) -> str | None:
        if (solution := self.solutions.get(node.name)) is None:
            return None
        if node.name in solution.neurons:
            return self._population(builder, node, solution)
        scales = solution.scales_of(node.name)
        if node.name not in solution.convs:
            twin = builder.add(node.name, node.op, *(self.integer[name] for name in self.graph[node.name].inputs))
        elif input_scale := self._input_scale(builder[node.inputs[0]], node):
            fixed = ir.Quantize(np.array(input_scale), UNCLIPPED)
            twin = builder.add(node.name, solution.convs[node.name], builder.add(node.inputs[0], fixed, *node.inputs))
            scales = scales * input_scale
        else:
            twin = builder.add(node.name, solution.convs[node.name], *node.inputs)
        if not solution.group.populations and (limit := solution.unproved.get((node.name,))):
            twin = builder.add(node.name, range_check(node.name, limit), twin)
        self.integer[node.name] = twin
        scale = along_channels(1 / scales, node.signal.shape)
        shift = along_channels(solution.offsets[node.name], node.signal.shape)
        return builder.add(node.name, ir.Affine(scale, shift), twin)

    def _input_scale(self, source: Node, reader: Node) -> float | None:
        """Pixels get their own levels back. Other values get steps so fine that no neuron notices them.

        The sums are then whole, so every back end gets the same ones in any order.
        """
        if source.signal.bounds is not None or reader.name in self.beside_neurons:
            return None
        preprocessing = self.graph.task.preprocessing
        if isinstance(source.op, ir.Input) and preprocessing and preprocessing.unit_pixels:
            return _PIXEL_LEVELS
        assert isinstance(reader.op, ir.Conv)
        gain = np.linalg.norm(rows_of(reader.op).astype(np.float64), axis=1).max()
        scale = float(2 ** np.ceil(np.log2(max(256 * gain / self.threshold, 16))))
        return scale if scale <= _FINEST_INPUT else None

    def _population(self, builder: Builder, node: Node, solution: Solution) -> str:
        original, inputs = self.graph[node.name], list[str]()
        for port, renamed in zip(ports_of(original), ports_of(node), strict=True):
            if reads_counts(self.graph, original, port):
                inputs += renamed
                continue
            currents = tuple(name for name in port if name in solution.offsets)
            twins = [self.integer[name] for name in currents]
            if limit := solution.unproved.get(currents):
                twins = [builder.add(twins[0], range_check(node.name, limit), *twins)]
            from_host = [new for name, new in zip(port, renamed, strict=True) if name not in currents]
            inputs += [*twins, self._host_drive(builder, node, solution, from_host)] if from_host else twins
        op = solution.neurons[node.name]
        if isinstance(op, ir.CellNeuron):
            signals = [builder[name].signal for name in inputs]
            op = ir.CellNeuron(without_idle_clips(op.cell, op.input_ranges(signals)))
        return builder.add(node.name, op, *inputs)

    def _host_drive(self, builder: Builder, node: Node, solution: Solution, parts: list[str]) -> str:
        population = solution.populations[node.name]
        if population.static:
            parts = [builder[name].inputs[0] for name in parts]
        label = parts[0]
        drive = builder.add(label, ir.Add(), *parts) if len(parts) > 1 else label
        if population.host_bias.any():
            drive = builder.add(label, ir.Affine(np.ones(()), population.host_bias), drive)
        scale = along_channels(solution.scales_of(node.name), node.signal.shape)
        drive = builder.add(label, ir.Quantize(scale, (-population.host_limit, population.host_limit)), drive)
        return builder.add(label, ir.Repeat(node.signal.steps), drive) if population.static else drive


def _layer_scales(graph: Graph, solutions: list[Solution], widths: Mapping[str, int]) -> tuple[LayerScale, ...]:
    scales: dict[str, list[Array]] = {name: [] for name in widths}
    squares = {name: np.zeros(2) for name in widths}
    for solution in solutions:
        for name, conv in solution.convs.items():
            original, scale = graph[name].op, solution.scales_of(name)
            assert isinstance(original, ir.Conv)
            error = conv.weight.astype(np.float32) / along_channels(scale.astype(np.float32), conv.weight.shape)
            error -= original.weight
            squares[stem(name)] += [np.square(values, dtype=np.float64).sum() for values in (error, original.weight)]
            scales[stem(name)].append(scale)
    return tuple(
        LayerScale(name, bits, float(np.median(np.concatenate(scales[name]))), float(np.sqrt(lost / (total or 1))))
        for (name, bits), (lost, total) in zip(widths.items(), squares.values(), strict=True)
        if scales[name]
    )
