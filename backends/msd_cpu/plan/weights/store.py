"""The weights of a graph's convs, laid out for their kernels on first use."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from msd_compile.ir import Array, Conv, Graph, Node
from msd_compile.ir.views import pieces
from msd_cpu.kernels.windows import FULL_BYTES, FULL_EXACT, FULL_SHORTS, MOST_LANES, SUM_TYPES
from msd_cpu.native.processor import LANES
from msd_cpu.plan.memory import Constants, round_up
from msd_cpu.plan.weights.blocks import WeightBlock, WeightStrip, pack, strips_of
from msd_cpu.plan.weights.planar import PlanarConv

_USUAL_RATE = 0.12  # to choose kernels by, before any input is seen
_CACHED_WEIGHTS = 2**18
_PACKED_TYPES = {FULL_BYTES: np.int8, FULL_SHORTS: np.int16}


class DensePart(NamedTuple):
    """One vector of output channels, the input channels of its groups, and its weights on those."""

    lanes: int
    outputs: range
    inputs: range
    address: int


class WeightStore:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._constants = graph, Constants()
        weights = sum(node.op.weight.size for node in graph.nodes if isinstance(node.op, Conv))
        self.fit_cache = weights <= _CACHED_WEIGHTS
        self._blocks: dict[tuple[str, ...], list[WeightBlock]] = {}
        self._dense_parts: dict[tuple[str, int], list[DensePart]] = {}

    def blocks(self, group: Sequence[PlanarConv]) -> list[WeightBlock]:
        """For convs whose spikes are listed together."""
        key = tuple(conv.name for conv in group)
        if key not in self._blocks:
            strips = [strip for conv in group for strip in self._strips(conv)]
            rate = fmean(_expected_rate(self._graph[strip.source]) for strip in strips)
            self._blocks[key] = pack(strips, len(group[0].weight), group[0].method, rate, self._constants)
        return self._blocks[key]

    def dense_parts(self, conv: PlanarConv, mode: int) -> list[DensePart]:
        if (conv.name, mode) not in self._dense_parts:
            self._dense_parts[conv.name, mode] = list(self._lay_out_dense(conv, mode))
        return self._dense_parts[conv.name, mode]

    def _strips(self, conv: PlanarConv) -> Iterator[WeightStrip]:
        """Its weights, cut wherever the node that it reads or the group changes."""
        group_outputs, group_inputs = len(conv.weight) // conv.groups, conv.weight.shape[1]
        first = 0  # the conv's input channel at which a piece starts
        for piece in pieces(self._graph, conv.source, resampled=False):
            source, end = self._graph[piece.node], first + piece.stop - piece.start
            for group in range(first // group_inputs, math.ceil(end / group_inputs)):
                first_input, first_output = group * group_inputs, group * group_outputs
                low, high = max(first, first_input), min(end, first_input + group_inputs)
                part = conv.weight[first_output : first_output + group_outputs, low - first_input : high - first_input]
                yield from strips_of(source, piece.start + low - first, part, first_output, conv.method == "binary")
            first = end

    def _lay_out_dense(self, conv: PlanarConv, mode: int) -> Iterator[DensePart]:
        weight = _in_int32(conv.weight, _PACKED_TYPES[mode]) if mode in _PACKED_TYPES else conv.weight
        group_outputs, group_inputs = len(weight) // conv.groups, weight.shape[1]
        dtype, most_lanes = SUM_TYPES.get(mode, np.float32), MOST_LANES // 2 if mode == FULL_EXACT else MOST_LANES
        for start in range(0, len(weight), most_lanes):
            outputs = range(start, min(start + most_lanes, len(weight)))
            groups = np.array(outputs) // group_outputs
            first_group, end_group = int(groups[0]), int(groups[-1]) + 1
            lanes = round_up(len(outputs), LANES)
            table = np.zeros((lanes, end_group - first_group, *weight.shape[1:]), weight.dtype)
            table[np.arange(len(outputs)), groups - first_group] = weight[outputs.start : outputs.stop]
            address = self._constants.array(table.transpose(3, 4, 1, 2, 0), dtype)
            yield DensePart(lanes, outputs, range(first_group * group_inputs, end_group * group_inputs), address)


def _in_int32(weight: Array, dtype: DTypeLike) -> Array:
    """With the weights on neighbouring input channels as the parts of one int32."""
    outputs, inputs, rows, columns = weight.shape
    table = np.zeros((outputs, rows, columns, round_up(inputs, 4 // np.dtype(dtype).itemsize)), dtype)
    table[..., :inputs] = weight.transpose(0, 2, 3, 1)
    return table.view(np.int32).transpose(0, 3, 1, 2)


def _expected_rate(source: Node) -> float:
    """A pool fires wherever any neuron of its window does."""
    window = source.op.fan_in if source.op.channelwise else 1
    return float(1 - (1 - _USUAL_RATE) ** window)
