"""A plan in the making: its buffers, its stages, and where each node's value lies."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from msd_compile.ir import Array, Node, Shape, Signal, planar
from msd_compile.runtime.backend import Work
from msd_cpu.kernels.driver import KernelCall, TiledStage
from msd_cpu.kernels.moves import CopyArguments, copy
from msd_cpu.kernels.tiles import WORD, Tensor
from msd_cpu.plan.batch_lanes import widened
from msd_cpu.plan.formulas import Formula
from msd_cpu.plan.layout import GraphLayout
from msd_cpu.plan.memory import (
    FIXED_BUFFERS,
    INT8_LIMIT,
    SCRATCH,
    Buffer,
    Constants,
    Distances,
    View,
    distances,
    place_in_arena,
    round_up,
)
from msd_cpu.plan.tiling import OPERATIONS_PER_VALUE, Tiling, cut
from msd_cpu.plan.weights.planar import is_camera_input

_FOREVER = 2**62


class ArrayStrides(NamedTuple):
    """One of the caller's arrays, and the distances in it."""

    node: str
    sample: int  # zero unless there are batch lanes
    step: int


class PlanSettings(NamedTuple):
    """All that differs between the plans of one graph."""

    chunk: int  # steps that each stage does at once
    threads: int
    batch_lanes: int  # samples that lie side by side, as columns
    inputs: frozenset[ArrayStrides]
    outputs: frozenset[ArrayStrides]


class WorkspaceBytes(NamedTuple):
    arena: int
    state: int
    currents: int
    scratch: int
    activity: int


@dataclass(frozen=True)
class Plan:
    settings: PlanSettings
    stages: Sequence[TiledStage]
    calls: Sequence[Sequence[KernelCall]]  # of each stage
    work: Mapping[KernelCall, Work]
    timed_stages: range  # those that run for every chunk
    inputs: dict[str, Tensor]  # the caller's arrays, bound anew for each run
    outputs: dict[str, Tensor]
    buffer_count: int
    arena_offsets: dict[int, int]  # by buffer
    workspace_bytes: WorkspaceBytes
    constants: Constants


class PlanBuilder:
    def __init__(self, layout: GraphLayout, settings: PlanSettings) -> None:
        self.layout, self.settings, self.batch_lanes = layout, settings, settings.batch_lanes
        self.graph = widened(layout.graph, settings.batch_lanes)
        self.constants = Constants()
        self.fused: set[str] = set()  # the nodes that are computed in their readers' stages
        self.moment = 0  # counts the nodes planned, to tell which buffers can share memory
        self.node = ""  # the one that is being planned
        self.floats_of: dict[str, Tensor] = {}
        self.bytes_of: dict[str, Tensor] = {}
        self.bits_of: dict[str, Tensor] = {}
        self.views: dict[str, View] = {}  # floats in another order, which are copied only if someone needs that

        self._stages: list[TiledStage] = []
        self._calls: list[Sequence[KernelCall]] = []
        self._work: dict[KernelCall, Work] = {}
        self._timed_stages = range(0)
        self._in_loop = False
        self._buffers: dict[int, Buffer] = {}
        self._buffer_count = FIXED_BUFFERS
        self._current_bytes = self._scratch_bytes = 0
        self.inputs = {array.node: self._callers_array(array) for array in settings.inputs}
        self.outputs = {array.node: self._callers_array(array) for array in settings.outputs}

    # Stages

    @contextmanager
    def for_each_chunk(self) -> Iterator[None]:
        """The stages that are added in the block run for every chunk of steps."""
        first, self._in_loop = len(self._stages), True
        yield
        self._timed_stages, self._in_loop = range(first, len(self._stages)), False

    def tiling(self, signal: Signal, work: int = OPERATIONS_PER_VALUE, **limits: int) -> Tiling:
        sharing = self.settings.threads if self.batch_lanes == 1 else 1  # else each thread has samples of its own
        return cut(signal.shape, self._steps(signal), sharing, work, **limits)

    def call(self, kernel: int, arguments: tuple[Any, ...]) -> KernelCall:
        return self.constants.call(kernel, arguments)

    def labelled(self, calls: Iterable[KernelCall], method: str, *nodes: str) -> list[KernelCall]:
        """Note for a profile what `calls` do, and for which nodes. A call keeps its first label."""
        calls = list(calls)
        for call in calls:
            self._work.setdefault(call, Work(nodes or (self.node,), method))
        return calls

    def add_stage(self, tiling: Tiling, calls: Sequence[KernelCall], method: str = "elementwise") -> None:
        self._calls.append(self.labelled(calls, method))
        boxes, records = self.constants.records(tiling.boxes), self.constants.records(calls)
        currents = tiling.currents(timed=True, substeps=1)
        self._stages.append(TiledStage(boxes, len(tiling.boxes), records, len(calls), currents))
        self._current_bytes = max(self._current_bytes, tiling.current_bytes)

    def copy(self, signal: Signal, source: Tensor, reads: Distances, target: Tensor, writes: Distances) -> None:
        """Add a stage that copies a value for each row, column and channel in the tables."""
        rows, columns, channels = map(len, reads)
        run = min(_longest_run(of_channels) for _, _, of_channels in (reads, writes))
        down, across, deep = (self.constants.array(np.stack(pair, axis=1)) for pair in zip(reads, writes, strict=True))
        call = self.call(copy(), CopyArguments(source, target, down, across, deep, run))
        self.add_stage(self.tiling(signal.reshaped((channels, rows, columns))), [call], "copy")

    def finish(self) -> Plan:
        offsets, arena_bytes = place_in_arena(self._buffers)
        state_bytes = self.layout.state_bytes * self.batch_lanes
        return Plan(
            self.settings,
            self._stages,
            self._calls,
            self._work,
            self._timed_stages,
            self.inputs,
            self.outputs,
            self._buffer_count,
            offsets,
            WorkspaceBytes(
                arena_bytes, state_bytes, self._current_bytes, self._scratch_bytes, self.layout.activity_bytes
            ),
            self.constants,
        )

    # Room for values

    def allocate(self, signal: Signal, pixel: int) -> Tensor:
        """Room for `signal`, with so many bytes a pixel."""
        _, height, width = planar(signal.shape)
        row = round_up(width * pixel, 4 * WORD)
        if height > 1:  # an odd number of vectors, or the rows under a window would compete for the same cache sets
            row |= 4 * WORD
        tensor = Tensor(self._new_buffer(), 0, height * row, row, pixel, signal.substeps)
        self._buffers[tensor.buffer] = Buffer(self._steps(signal) * tensor.step, self.moment, self.moment)
        return tensor if signal.timed else tensor._replace(step=0)

    def place(self, node: Node, value_bytes: int = 4) -> Tensor:
        """Room for the value of `node`, where its readers will look for it."""
        channels = round_up(planar(node.signal.shape)[0], WORD)
        tensor = self.allocate(node.signal, channels * value_bytes if value_bytes else channels // 8)
        self.tensors(value_bytes)[node.name] = tensor
        return tensor

    def place_smallest(self, node: Node) -> tuple[Tensor, int]:
        """The same in bits or bytes if they hold it, and the size of a value."""
        bounds = node.signal.bounds
        fits_byte = bounds is not None and max(map(abs, bounds)) < INT8_LIMIT
        graded_bytes = 1 if fits_byte else 4
        value_bytes = 0 if node.signal.kind == "spikes" else graded_bytes
        return self.place(node, value_bytes), value_bytes

    def scratch(self, size: int) -> Tensor:
        """A thread's own memory, for the calls that follow."""
        self._scratch_bytes = max(self._scratch_bytes, size)
        return Tensor(SCRATCH, 0, 0, 0, 0)

    def state(self, name: str) -> Tensor:
        tensor = self.layout.state[name]
        return tensor._replace(pixel=self.layout.state_bytes) if self.batch_lanes > 1 else tensor

    # Finding values

    def values(self, name: str, value_bytes: int) -> Tensor:
        """The value of a node as bits, bytes or floats. If it isn't stored so, a stage is added that converts it."""
        tensors = self.tensors(value_bytes)
        if name not in tensors:
            self._convert(self.graph[name], value_bytes)
        return self._in_use(tensors[name])

    def view(self, name: str) -> View:
        """For a kernel that reads floats in any order."""
        view = self.views.get(name) or View.of(self.floats(name), self.graph[name].signal.shape)
        self._in_use(view.tensor)
        return view

    def _in_use(self, tensor: Tensor) -> Tensor:
        if buffer := self._buffers.get(tensor.buffer):
            is_read_again = self._in_loop and not tensor.step  # a static value, by every chunk
            buffer.last = _FOREVER if is_read_again else max(buffer.last, self.moment)
        return tensor

    def floats(self, name: str) -> Tensor:
        return self.values(name, 4)

    def bits(self, name: str) -> Tensor:
        return self.values(name, 0)

    def as_stored(self, name: str) -> tuple[Tensor, int]:
        """For a kernel that reads any form: the value of a node, and the size of one value."""
        value_bytes = next((size for size in (4, 1, 0) if name in self.tensors(size)), 4)
        return self.values(name, value_bytes), value_bytes

    def value_bytes(self, *names: str) -> int:
        """For a kernel that reads these nodes as bytes if it can, and else as floats."""
        return 1 if all(name in self.bytes_of for name in names) else 4

    def sides(self, name: str) -> tuple[int, int]:
        return planar(self.graph[name].signal.shape)[1:]

    def is_read_in_planes(self, node: Node) -> bool:
        """Whether kernels read it in the caller's array, channels first."""
        return self.batch_lanes == 1 and is_camera_input(node)

    def in_callers_array(self, tensor: Tensor, shape: Shape) -> Distances:
        return distances(tensor, shape) if self.batch_lanes > 1 else View.plain(tensor, shape).distances

    def _convert(self, node: Node, value_bytes: int) -> None:
        signal, shape = node.signal, node.signal.shape
        if node.name in self.inputs and value_bytes == 4:
            source = self.inputs[node.name]
            target = self.floats_of[node.name] = self.allocate(signal, pixel=4 * planar(shape)[0])
            self.copy(signal, source, self.in_callers_array(source, shape), target, distances(target, shape))
        elif node.name in self.views and value_bytes == 4:
            view = self.view(node.name)
            if all(map(np.array_equal, view.distances, distances(view.tensor, shape))):
                self.floats_of[node.name] = view.tensor
            else:
                target = self.place(node)
                self.copy(signal, view.tensor, view.distances, target, distances(target, shape))
        else:
            formula = Formula(self.constants, shape)
            stored = formula.read(*self.as_stored(node.name))
            calls = formula.calls(stored, self.place(node, value_bytes), value_bytes)
            self.add_stage(self.tiling(signal), calls, "copy")

    def tensors(self, value_bytes: int) -> dict[str, Tensor]:
        return {0: self.bits_of, 1: self.bytes_of, 4: self.floats_of}[value_bytes]

    def _steps(self, signal: Signal) -> int:
        return self.settings.chunk * signal.substeps if signal.timed else 1

    def _new_buffer(self) -> int:
        self._buffer_count += 1
        return self._buffer_count - 1

    def _callers_array(self, array: ArrayStrides) -> Tensor:
        return Tensor(self._new_buffer(), 0, array.step, 0, array.sample, self.graph[array.node].signal.substeps)


def _longest_run(channels: Array) -> int:
    """The largest part of a word such that the channels of every such part lie side by side."""
    return int(np.gcd.reduce(1 + np.flatnonzero(np.diff(channels) != 4), initial=WORD))
