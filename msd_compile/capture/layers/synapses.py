"""ATen's convolutions and matrix products."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from msd_compile import ir
from msd_compile.capture.layers.elementwise import apply, times
from msd_compile.capture.layers.spatial import per_axis, slides_over_steps, spatial_axes
from msd_compile.capture.layers.stacks import MIXES_SAMPLES, Stack, aligned, axis_of
from msd_compile.capture.layers.values import Value
from msd_compile.capture.refusal import Refusal
from msd_compile.capture.trace.calls import Call, Known
from msd_compile.ir import Shape

_ONE_TAP = (1, 1, 0, 1, 0)  # kernel, stride, padding, dilation and output padding
_THREE_AXES = "it has three spatial axes, and the most is two."


def _convolution(
    call: Call, input: Stack, weight: Known, bias: Known | None, transposed: bool, groups: int, **settings: Any
) -> Stack:
    if isinstance(weight, Stack) or isinstance(bias, Stack):
        raise Refusal("its convolution has weights that depend on the input.")
    rank = len(weight.shape) - 2
    geometry = list(
        zip(
            *(per_axis(settings[name], rank) for name in ("stride", "padding", "dilation", "output_padding")),
            strict=True,
        )
    )

    def is_untouched(n: int) -> bool:
        return weight.shape[2 + n] == 1 and geometry[n][:2] == (1, 0)

    # Two neighbouring axes of features that a 3-d conv only passes over are as good as one.
    for n in range(2 * (rank == 3)):
        first, second = input.shape[2 + n : 4 + n]
        are_features = input.features[2 + n : 4 + n] == (first, second)
        if is_untouched(n) and is_untouched(n + 1) and are_features and first > 1:
            merged = input.reshape((*input.shape[: 2 + n], 1, first * second, *input.shape[4 + n :]))
            shape = (*call.shape[: 2 + n], 1, first * second, *call.shape[4 + n :])
            result = _convolution(replace(call, shape=shape), merged, weight, bias, transposed, groups, **settings)
            return result.reshape(call.shape)

    axes = spatial_axes(input, rank, is_untouched)
    time = next((n for n in axes if slides_over_steps(input, 2 + n)), None)
    in_space = [n for n in axes if n != time]
    windows = {n: (weight.shape[2 + n], *geometry[n]) for n in axes}
    # An image's rows or columns would pass for time too, so this is for a conv that has no other use for them.
    is_over_time = time is not None and (rank != 2 or all(windows[n][0] == 1 for n in in_space))
    if time is not None and is_over_time and not transposed and (not input.values.may_mix_steps or len(axes) > 2):
        return _over_delays(call, input, weight, bias, groups, time, windows)

    x = input.features_only(1, *(2 + n for n in axes))
    if len(axes) > 2 or any(x.features[2 + n] > 1 for n in range(rank) if n not in axes):
        raise Refusal(_THREE_AXES)
    shape = (x.shape[1], *(x.shape[2 + n] for n in axes))
    if x.features[0] > 1 and len(axes) == 2 and (x.frames[1:] or x.frames[0].step is not None):
        # Groups of channels or windows of an image, in the batch axis: each is a group with the same weights.
        one = x.values.once(_conv, weight, bias, transposed, groups, *windows.values())
        x = x.shaped((x.features[0] * shape[0], *shape[1:])).through(x.values.once(_tiled, one, x.features[0]))
    else:
        if x.features[0] > 1 and len(axes) == 2:
            x = x.unfolded(0, next(size for role, size in x.axes[0] if role == "feature"))
        rows = [_ONE_TAP] * (x.features[0] > 1)
        x = _through_rows(x, x.values.once(_conv, weight, bias, transposed, groups, *rows, *windows.values()), shape)
    for dim in (1, *(2 + n for n in axes)):
        x = x.with_axis(dim, ("feature", call.shape[dim]))
    if time is None or call.shape[2 + time] == 1 or len(x.frames) > 1:
        return x
    return x.unfolded(2 + time, call.shape[2 + time])


def _tiled(op: ir.Conv, copies: int) -> ir.Conv:
    bias = None if op.bias is None else np.tile(op.bias, copies)
    return replace(op, weight=np.concatenate([op.weight] * copies), bias=bias, groups=op.groups * copies)


def _through_rows(x: Stack, op: ir.Conv, shape: Shape) -> Stack:
    """Features in a conv's batch axis, such as tokens, become its first spatial axis."""
    if x.features[0] == 1:
        return x.shaped(shape).through(op)
    swap = x.values.once(ir.Transpose, (1, 0, *range(2, len(shape) + 1)))
    return x.shaped((x.features[0], *shape)).through(swap).through(op).through(swap)


def _over_delays(
    call: Call, x: Stack, weight: Known, bias: Known | None, groups: int, time: int, windows: dict[int, Shape]
) -> Stack:
    """A conv over time, as one over the channels of several steps. If those are all past, it can stream."""
    (_, stride, padding, dilation, _), values = windows[time], x.values
    space = [n for n in windows if n != time]
    if x.dim_of("batch") in (1, *(2 + n for n in space)):
        raise Refusal(MIXES_SAMPLES)
    rows, channels, sides = x.features[0], x.shape[1], tuple(x.shape[2 + n] for n in space)
    has_more_axes = math.prod(x.natural) != rows * channels * math.prod(sides) or len(space) + (rows > 1) > 2
    if stride > 1 or has_more_axes:
        values.require_mixing()
    if has_more_axes:
        raise Refusal(_THREE_AXES)
    by_tap = rows == groups == 1  # then each delay is a source of its own, which the passes make a projection
    geometry = (*[_ONE_TAP] * (rows > 1), *(windows[n] for n in space))
    taps, op = values.once(_conv_of_taps, weight, bias, groups, time, by_tap, *geometry)
    frames = x.shaped((channels, *sides) if by_tap else (rows * channels, 1, math.prod(sides))).frames
    silence, joined = values.constant(0, frames[0].shape), []
    for step in range(call.shape[2 + time]):
        read = (step * stride + tap * dilation - padding for tap in taps)
        joined.append(values.joined(int(not by_tap), *(frames[n] if 0 <= n < len(frames) else silence for n in read)))
    x = replace(x, frames=tuple(joined)).with_axis(2 + time, ("frame", len(joined)))
    x = _through_rows(x, op, (channels * len(taps), *sides))
    for dim in (1, *(2 + n for n in space)):
        x = x.with_axis(dim, ("feature", call.shape[dim]))
    return x


def _conv_of_taps(
    weight: Known, bias: Known | None, groups: int, time: int, by_tap: bool, *geometry: Shape
) -> tuple[list[int], ir.Conv]:
    """The taps in time that have any weight, and the conv that takes them as channels."""
    weights = np.moveaxis(weight.full(), 2 + time, 1)
    taps = [tap for tap in range(weights.shape[1]) if weights[:, tap].any()] or [0]
    weights = weights[:, taps] if by_tap else weights[:, taps].swapaxes(1, 2)
    merged = weights.reshape(len(weights), -1, *weights.shape[3:])
    return taps, _conv(Known(merged, merged.shape), bias, False, groups, *geometry)


def _conv(weight: Known, bias: Known | None, transposed: bool, groups: int, *geometry: Shape) -> ir.Conv:
    kernel, stride, padding, dilation, extra = (tuple(axis[n] for axis in geometry) for n in range(5))
    weights = weight.full().reshape(*weight.shape[:2], *kernel).astype(np.float32, copy=False)
    shift = None if bias is None else bias.full().astype(np.float32)
    if not transposed:
        return ir.Conv(weights, shift, stride, tuple((p, p) for p in padding), dilation, groups)
    inputs, outputs = weights.shape[:2]
    weights = weights.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    weights = np.flip(weights.reshape(groups * outputs, -1, *kernel), tuple(range(2, 2 + len(kernel))))
    margins = [d * (k - 1) - p for k, d, p in zip(kernel, dilation, padding, strict=True)]
    around = tuple((margin, margin + more) for margin, more in zip(margins, extra, strict=True))
    return ir.Conv(weights, shift, (), around, dilation, groups, spread=stride)


def _product(left: Stack | Known, right: Stack | Known, bias: Stack | Known | None = None) -> Stack:
    """A matrix product in which one side is a weight."""
    x, weight = (left, right) if isinstance(left, Stack) else (right, left)
    if isinstance(x, Known) and isinstance(weight, Known):
        assert bias  # the one operand that is traced
        product = weight.full() @ x.full()
        return apply("add", bias, Known(product, product.shape))
    assert isinstance(x, Stack)
    if isinstance(weight, Stack) or math.prod(weight.array.shape[:-2]) > 1:
        signals = _matrix_product(left, right)
        return signals if bias is None else apply("add", signals, bias)
    is_left, dim = x is left, len(x.axes) - (1 if x is left else 2)
    steps = len(x.frames) if x.axes[dim] == (("frame", len(x.frames)),) else None
    x = x.features_only(dim)
    outer, inputs, inner = math.prod(x.features[:dim]), x.shape[dim], math.prod(x.features[dim + 1 :])
    fused = bias if is_left and isinstance(bias, Known) and math.prod(bias.array.shape[:-1]) == 1 else None
    # Tokens lie in a row, which back ends go through faster than a column.
    sides = (outer, inner) if inner > 1 else (outer,) if outer > 1 else ()
    op = x.values.once(_linear, weight, fused, is_left, len(sides))
    if sides:
        swap = x.values.once(ir.Transpose, (1, 0, 2)[: 1 + len(sides)])
        x = x.shaped((outer, inputs, *sides[1:])).through(swap).through(op).through(swap)
    else:
        x = x.shaped((inputs,)).through(op)
    x = x.with_axis(dim, ("feature", len(op.weight)))
    if steps == len(op.weight) and x.values.may_mix_steps:  # a map from all steps to all steps
        x = x.unfolded(dim, steps)
    return x if bias is None or fused else apply("add", x, bias)


def _matrix_product(left: Stack | Known, right: Stack | Known) -> Stack:
    """Of two signals, as in attention, or of one with a matrix for each head."""
    rank = len(left.shape)
    matrix = (rank - 2, rank - 1)
    traced = aligned([each.features_only(*matrix) for each in (left, right) if isinstance(each, Stack)], but=matrix)
    first, values = traced[0], traced[0].values
    heads = (math.prod(first.features[:-2]),)

    def operand(given: Stack | Known) -> tuple[Value, ...]:
        shape = (*heads, *given.shape[-2:])
        if isinstance(given, Stack):
            return traced.pop(0).shaped(shape).frames
        like = first.map(lambda _: values.constant(0, shape))
        return _with_matrix(like, *given.shape[-2:]).constant_like(given).frames

    op = values.once(ir.MatMul, left.shape[-1])
    frames = tuple(values.layer(op, *pair) for pair in zip(operand(left), operand(right), strict=True))
    return _with_matrix(replace(first, frames=frames), left.shape[-2], right.shape[-1])


def _with_matrix(x: Stack, rows: int, columns: int) -> Stack:
    return replace(x, axes=(*x.axes[:-2], axis_of(("feature", rows)), axis_of(("feature", columns))))


def _as_column(vector: Stack | Known) -> Any:
    if isinstance(vector, Stack):
        return vector.reshape((*vector.shape, 1))
    return Known(vector.array[:, None], (*vector.shape, 1))


def _linear(weight: Known, bias: Known | None, on_the_right: bool, rank: int) -> ir.Conv:
    matrix = weight.full()[(0,) * (len(weight.shape) - 2)].astype(np.float32, copy=False)
    matrix = matrix.T if on_the_right else matrix
    shift = None if bias is None else np.broadcast_to(bias.array.ravel(), len(matrix)).astype(np.float32)
    return ir.Conv(matrix.reshape(*matrix.shape, *(1,) * rank), shift)


def _add_product(bias: Any, left: Any, right: Any, beta: float, alpha: float) -> Stack:
    if (alpha, beta) == (1, 1):
        return _product(left, right, bias)
    if isinstance(left, Known) and isinstance(right, Known):
        raise Refusal("it uses addmm with alpha or beta.")
    product = apply("mul", _product(left, right), alpha)
    return apply("add", product, times(bias, beta)) if beta else product


SYNAPSES: dict[str, Callable[..., Stack]] = {
    "convolution": _convolution,
    "addmm": lambda _, self, mat1, mat2, beta, alpha, **__: _add_product(self, mat1, mat2, beta, alpha),
    "baddbmm": lambda _, self, batch1, batch2, beta, alpha, **__: _add_product(self, batch1, batch2, beta, alpha),
    **dict.fromkeys(("mm", "bmm"), lambda _, self, mat2, **__: _product(self, mat2)),
    "mv": lambda call, self, vec: _product(self, _as_column(vec)).reshape(call.shape),
}
