"""Give 16-bit weights to the convs that read another conv's integer sums, as after a depthwise one.

Processors multiply those twice as fast as floats. Eight bits won't do: such inputs can have a large mean.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from msd_compile import ir
from msd_compile.ir import Array, Builder, Graph, LayerScale, Node, rewrite
from msd_compile.ir.builder import stem
from msd_compile.ir.types import along_channels, is_integer
from msd_compile.linear.convs import rows_of
from msd_compile.passes.quantization.number_format import UNCLIPPED

_BITS = 16
_MOST_INPUT, _MOST_WEIGHT = 2**14, 2**15 - 1
_MOST_GAIN = 2**17 - 2**13  # the sizes of one output's weights together, so that int32 holds any sum
_FAN_IN = range(32, 2049)  # fewer don't repay the rounding, and more would share that gain too thinly
_WIDEST_RANGE = 64  # of the sums, in lengths of a row of weights; past it, their usual values would get too few steps


class _Levels(NamedTuple):
    """Of each channel."""

    peak: Array  # the largest size that it can reach
    rest: Array  # its value when no spike arrives


@dataclass(frozen=True)
class RoundHiddenConvs:
    name: str = "round-hidden-convs"

    def __call__(self, graph: Graph) -> Graph:
        scales = {scale.name: scale for scale in graph.scales}

        def rule(builder: Builder, node: Node) -> str | None:
            op = node.op
            if not isinstance(op, ir.Conv) or is_integer(op.weight) or op.groups > 1 or op.fan_in not in _FAN_IN:
                return None
            source = builder[node.inputs[0]]
            if source.signal.bounds or not (levels := _levels(builder, source)):
                return None
            name, scale = _rounded(builder, node, op, levels)
            scales.setdefault(scale.name, scale)
            return name

        result = rewrite(graph, rule)
        return replace(result, scales=tuple(scales.values()))


def _levels(builder: Builder, node: Node) -> _Levels | None:
    """Through scales and depthwise convs, from an integer conv. None for any other node."""
    op, shape = node.op, node.signal.shape
    if isinstance(op, ir.Conv) and node.signal.bounds:
        peak = max(map(abs, node.signal.bounds))
        rest = np.zeros(shape[0]) if op.bias is None else op.bias
        length = np.median(np.linalg.norm(rows_of(op), axis=1))
        return _Levels(np.full(shape[0], float(peak)), rest) if peak <= _WIDEST_RANGE * length else None
    is_depthwise = isinstance(op, ir.Conv) and op.groups == shape[0] and op.weight.shape[1] == 1
    if not (is_depthwise or isinstance(op, ir.Affine)) or not (before := _levels(builder, builder[node.inputs[0]])):
        return None
    if isinstance(op, ir.Conv):
        rows, bias = rows_of(op), 0 if op.bias is None else op.bias
        return _Levels(np.abs(rows).sum(1) * before.peak + np.abs(bias), rows.sum(1) * before.rest + bias)
    assert isinstance(op, ir.Affine)
    scale, shift = (np.broadcast_to(array, shape).reshape(shape[0], -1) for array in (op.scale, op.shift))
    peak = np.abs(scale).max(1) * before.peak + np.abs(shift).max(1)
    return _Levels(peak, scale.mean(1) * before.rest + shift.mean(1))


def _rounded(builder: Builder, node: Node, op: ir.Conv, levels: _Levels) -> tuple[str, LayerScale]:
    (source,), shape = node.inputs, node.signal.shape
    input_scales = _power_of_two_within(_MOST_INPUT, levels.peak)
    weight = op.weight.reshape(*op.weight.shape[:2], -1) / input_scales[:, None]
    weight[:, levels.peak == 0] = 0  # or their arbitrary scale could set that of the others
    sizes = np.abs(weight)
    scales = np.minimum(
        _power_of_two_within(_MOST_WEIGHT, sizes.max((1, 2))), _power_of_two_within(_MOST_GAIN, sizes.sum((1, 2)))
    )
    whole = np.rint(weight * scales[:, None, None])
    lost = weight - whole / scales[:, None, None]
    # What the rounding takes from the input's resting value goes back into the bias.
    bias = lost.sum(2) @ (levels.rest * input_scales) + (0 if op.bias is None else op.bias)

    fixed = ir.Quantize(along_channels(input_scales, builder[source].signal.shape), UNCLIPPED)
    conv = replace(op, weight=whole.astype(np.int32).reshape(op.weight.shape), bias=None)
    sums = builder.add(node.name, conv, builder.add(source, fixed, source))
    name = builder.add(node.name, ir.Affine(along_channels(1 / scales, shape), along_channels(bias, shape)), sums)
    error = np.linalg.norm(lost) / (np.linalg.norm(weight) or 1)
    return name, LayerScale(stem(node.name), _BITS, float(np.median(scales)), float(error))


def _power_of_two_within(limit: float, sizes: Array) -> Array:
    """The largest scale that keeps each of `sizes` within `limit`, and that float32 holds."""
    scales: Array = 2 ** np.floor(np.log2(limit / np.maximum(sizes, 2.0**-80)))
    return scales
