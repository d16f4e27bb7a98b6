"""The stages of convs, pointwise ops and populations, each with all that is fused into it."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from msd_compile import ir
from msd_compile.ir import Node, Signal, Term, planar
from msd_compile.ir.cells.editing import without_idle_clips
from msd_compile.ir.events import carries_events
from msd_compile.ir.types import along_channels
from msd_cpu.kernels.driver import KernelCall
from msd_cpu.kernels.tiles import WORD, Tensor
from msd_cpu.plan import matrices
from msd_cpu.plan.builder import PlanBuilder
from msd_cpu.plan.convs.calls import conv_calls, conv_tiling
from msd_cpu.plan.formulas import Formula, sum_calls
from msd_cpu.plan.fusion import sums_inputs
from msd_cpu.plan.memory import Constants
from msd_cpu.plan.pointwise import FORMULAS
from msd_cpu.plan.tallies import tally_calls
from msd_cpu.plan.tiling import Tiling

_MOST_TERMS = 8  # of a sum, in one kernel. A longer one is taken in parts, since it would be slow to generate.


class FusedStage:
    """On each tile, conv kernels first sum their currents. One generated kernel then does all the rest."""

    def __init__(self, builder: PlanBuilder, signal: Signal, names: Sequence[str]) -> None:
        """It is to compute the nodes `names`, which have this `signal`."""
        self._builder, self._signal = builder, signal
        self.tiling = _tiling(builder, signal, names)
        self.formula = Formula(builder.constants, signal.shape)
        self.calls: list[KernelCall] = []
        self.target: Tensor | None = None  # if it holds floats, sums are taken there and not in the thread's own memory

    def value_of(self, node: Node) -> Term:
        if isinstance(node.op, ir.Conv):
            return self._sum_of_convs([node])
        inputs = self.inputs_of(node)
        value: Term = inputs[0] if isinstance(node.op, ir.Repeat) else FORMULAS[node.op](node, node.op, *inputs)
        return value

    def inputs_of(self, node: Node) -> list[Term]:
        """A term for each input, or just one if the node sums them."""
        if not sums_inputs(node.op):
            return [self._term(name) for name in node.inputs]
        graph, fused = self._builder.graph, self._builder.fused
        convs = [graph[name] for name in node.inputs if name in fused and isinstance(graph[name].op, ir.Conv)]
        conv_names = {conv.name for conv in convs}
        others = [name for name in node.inputs if name not in conv_names]
        terms = [self._sum_of_convs(convs)] if convs else []
        total = functools.reduce(operator.add, terms + [self._term(name) for name in others[:_MOST_TERMS]])
        if len(others) <= _MOST_TERMS:
            return [total]
        sums = self._room_for(node.signal)
        self.write(total, sums)
        for first in range(_MOST_TERMS, len(others), _MOST_TERMS):
            stored = map(self._builder.as_stored, others[first : first + _MOST_TERMS])
            self.calls += sum_calls(self._builder.constants, node.signal.shape, [(sums, 4), *stored], sums)
        return [self.formula.read(sums)]

    def floats(self, name: str) -> Tensor:
        """Where a hand-written kernel finds this tile of a node."""
        if name not in self._builder.fused:
            return self._builder.floats(name)
        tile = self._room_for(self._signal)
        self.write(self._term(name), tile)
        return tile

    def write(self, result: Term, target: Tensor, value_bytes: int = 4) -> None:
        self.calls += self.formula.calls(result, target, value_bytes)

    def finish(self, more: Sequence[KernelCall] = ()) -> None:
        self._builder.add_stage(self.tiling, [*self.calls, *more])

    def _term(self, name: str) -> Term:
        if name in self._builder.fused:
            return self.value_of(self._builder.graph[name])
        return self.formula.read(*self._builder.as_stored(name))

    def _room_for(self, signal: Signal) -> Tensor:
        return self.target or self.tiling.currents(signal.timed, signal.substeps)

    def _sum_of_convs(self, nodes: Sequence[Node]) -> Term:
        signal = nodes[0].signal
        currents = self._room_for(signal)
        self.calls += conv_calls(self._builder, [node.name for node in nodes], self.tiling, currents)
        total = self.formula.read(currents)
        if biases := [node.op.bias for node in nodes if isinstance(node.op, ir.Conv) and node.op.bias is not None]:
            total += along_channels(np.sum(biases, axis=0), signal.shape)
        return total


def plan_arithmetic(builder: PlanBuilder, node: Node, op: ir.Op) -> None:
    """A conv, or any op of FORMULAS."""
    if _is_narrow(builder, node):
        _plan_by_rows(builder, node)
        return
    if _scales_product(builder, node):
        _plan_on_matrices(builder, node)
        return
    stage = FusedStage(builder, node.signal, [node.name])
    are_spikes = carries_events(builder.graph, node.name)  # which convs will read, and fastest from bits or bytes
    target, value_bytes = builder.place_smallest(node) if are_spikes else (builder.place(node), 4)
    stage.target = target if value_bytes == 4 else None
    stage.write(stage.value_of(node), target, value_bytes)
    stage.finish()


def plan_population(builder: PlanBuilder, node: Node, op: ir.Population) -> None:
    stage = FusedStage(builder, node.signal, node.inputs)
    signals = [builder.graph[name].signal for name in node.inputs]
    cell = without_idle_clips(op.cell, op.input_ranges(signals)) if op.is_integer else op.cell
    output = stage.formula.step(cell, stage.inputs_of(node), builder.state(node.name))
    stage.write(output, *builder.place_smallest(node))
    builder.labelled(stage.calls, "neurons")
    stage.finish(tally_calls(builder, node, stage.tiling))


def _tiling(builder: PlanBuilder, signal: Signal, names: Sequence[str]) -> Tiling:
    """Tiles that suit the convs among `names`, and among what is fused into them."""
    convs, pending = [], list(names)
    while pending:
        name = pending.pop()
        if name in builder.layout.convs:
            convs.append(builder.layout.convs[name])
        else:
            pending += [source for source in builder.graph[name].inputs if source in builder.fused]
    return conv_tiling(builder, signal, convs) if convs else builder.tiling(signal)


def _is_narrow(builder: PlanBuilder, node: Node) -> bool:
    """Whether it is a pointwise op on a few channels that lie unpadded, as an image's do."""
    if not FORMULAS.find(node.op) or len(node.inputs) > 1 or node.op.varies_across_space:
        return False
    source, channels = builder.floats_of.get(node.inputs[0]), planar(node.signal.shape)[0]
    return source is not None and source.pixel == 4 * channels and channels < WORD


def _plan_by_rows(builder: PlanBuilder, node: Node) -> None:
    """Each row is taken as one long pixel, to fill the lanes."""
    source = builder.floats(node.inputs[0])
    target = builder.floats_of[node.name] = builder.allocate(node.signal, source.pixel)
    formula = _RowFormula(builder.constants, *planar(node.signal.shape))
    result = FORMULAS[node.op](node, node.op, formula.read(source))
    builder.add_stage(builder.tiling(node.signal.reshaped(formula.shape)), formula.calls(result, target))


def _scales_product(builder: PlanBuilder, node: Node) -> bool:
    """Whether it scales all of a matrix product alike, so that it needs no other order of the values."""
    if not isinstance(node.op, ir.Affine) or node.op.scale.ndim or node.op.shift.ndim:
        return False
    return isinstance(builder.graph[node.inputs[0]].op, ir.MatMul)


def _plan_on_matrices(builder: PlanBuilder, node: Node) -> None:
    source, stored = builder.view(node.inputs[0]), matrices.as_stored(node.signal)
    target = builder.views[node.name] = matrices.room_for(builder, node.signal)
    formula = Formula(builder.constants, stored.shape)
    result = FORMULAS[node.op](node, node.op, formula.read(source.tensor))
    builder.add_stage(builder.tiling(stored), formula.calls(result, target.tensor))


class _RowFormula(Formula):
    def __init__(self, constants: Constants, channels: int, height: int, width: int) -> None:
        super().__init__(constants, (width * channels, height, 1))
        self._channels, self._width = channels, width

    def parameter(self, name: str, values: ArrayLike, by_step: bool = False) -> Term:
        of_pixel = np.broadcast_to(np.ravel(values), self._channels)
        return super().parameter(name, along_channels(np.tile(of_pixel, self._width), self.shape))
