"""LIF and batch norm for training on a CPU, each in one or two passes over channels-last memory.

In plain PyTorch these two take three quarters of a training step.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy.typing import NDArray
from torch import Tensor, nn

from msd_compile.models.devices import has_triton
from msd_compile.models.neuron import DECAY, LIF, SURROGATE_WIDTH, THRESHOLD

Array = NDArray[Any]
kernel: Callable[[Callable[..., None]], Callable[..., None]] = numba.njit(cache=True, fastmath=True)

BLOCK = 1024  # neurons whose potentials stay in L1 over all steps
ROWS_IN_FLOAT32 = 1024  # a longer float32 sum would round away what each row adds
FIRED, NEAR_THRESHOLD = 1, 2


def fuse(network: nn.Module) -> None:
    """Replace the layers inside `network` by their fastest forms on its device. Its parameters stay as they are."""
    device = next(network.parameters(), torch.empty(0)).device
    for parent in list(network.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) is LIF:
                setattr(parent, name, fused_lif(device).train(layer.training))
            elif type(layer) is nn.BatchNorm2d:
                setattr(parent, name, fused_norm(layer))


def fused_lif(device: torch.device) -> LIF:
    if has_triton(device):
        from msd_compile.models.fused_cuda import TritonLIF

        return TritonLIF()
    return FusedLIF() if device.type == "cpu" else LIF()


def fused_norm(plain: nn.BatchNorm2d) -> nn.BatchNorm2d:
    return FusedBatchNorm(plain) if plain.weight.is_cpu else plain


class FusedLIF(LIF):
    def forward(self, currents: Tensor) -> Tensor:
        spikes: Tensor = _Fire.apply(currents)  # type: ignore[no-untyped-call]
        return spikes


class FusedBatchNorm(nn.BatchNorm2d):
    """It shares the parameters and the statistics of `plain`."""

    def __init__(self, plain: nn.BatchNorm2d) -> None:
        super().__init__(plain.num_features, plain.eps, plain.momentum)
        self.load_state_dict(plain.state_dict(keep_vars=True), assign=True)
        self.train(plain.training)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        y: Tensor = _Normalise.apply(x, self.weight, self.bias, self)  # type: ignore[no-untyped-call]
        return y


class _Fire(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, currents: Tensor) -> Tensor:
        rows = _rows(currents, len(currents))
        ctx.flags, spikes = np.empty(rows.shape, np.uint8), _empty_like(currents)
        _fire(rows, _rows(spikes, len(rows)), ctx.flags)
        return spikes

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        steps, result = len(ctx.flags), _empty_like(gradients[0])
        _fire_backward(_rows(gradients[0], steps), ctx.flags, _rows(result, steps))
        return result


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor, bn: Any) -> Tensor:
        count = x.numel() // len(gain)
        # Several pixels make one row, so that narrow layers fill a vector register too.
        rows = _rows(x, count // np.gcd(count, 16))
        y = _empty_like(x)
        moments = np.empty((2, len(gain)))
        _moments(rows, rows, moments)
        mean = moments[0]
        variance = np.maximum(moments[1] - mean**2, 0)
        inverse = (variance + bn.eps) ** -0.5
        scale = gain.detach().numpy() * inverse
        _combine(rows, rows, np.stack([scale, 0 * scale, bias.detach().numpy() - mean * scale]), _rows(y, len(rows)))
        for running, value in (bn.running_mean, mean), (bn.running_var, variance * count / max(count - 1, 1)):
            running.numpy()[:] += bn.momentum * (value - running.numpy())
        ctx.kept = rows, count, mean, inverse, scale
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        rows, count, mean, inverse, scale = ctx.kept
        incoming, result = _rows(gradients[0], len(rows)), _empty_like(gradients[0])
        moments = np.empty((2, len(mean)))
        _moments(incoming, rows, moments)
        of_bias, of_gain = moments[0], (moments[1] - mean * moments[0]) * inverse
        slope = -scale * of_gain * inverse
        _combine(incoming, rows, np.stack([scale, slope, -scale * of_bias - slope * mean]), _rows(result, len(rows)))
        return result, torch.from_numpy(of_gain * count).float(), torch.from_numpy(of_bias * count).float(), None


def _rows(x: Tensor, count: int) -> Array:
    """`x`, channels last, as a NumPy matrix. That is a view where `x` already lies that way."""
    flat = x.detach().movedim(-3, -1).contiguous().view(count, -1)
    return (flat.view(torch.uint16) if x.dtype == torch.bfloat16 else flat).numpy()


def _empty_like(x: Tensor) -> Tensor:
    order = (*range(x.ndim - 3), x.ndim - 2, x.ndim - 1, x.ndim - 3)
    return torch.empty_permuted(x.shape, order, dtype=x.dtype)


# NumPy has no bfloat16, so the kernels get it as uint16: the upper half of a float32.
def _load(stored: Any) -> Any: ...
def _store(value: Any, like: Any) -> Any: ...


@overload(_load, strict=False)  # type: ignore[untyped-decorator]
def _choose_load(stored: Any) -> Callable[..., Any]:
    if stored == numba.uint16:
        return lambda stored: np.uint32(np.uint32(stored) << 16).view(np.float32)
    return lambda stored: stored


@overload(_store, strict=False)  # type: ignore[untyped-decorator]
def _choose_store(value: Any, like: Any) -> Callable[..., Any]:
    if like.dtype == numba.uint16:
        return lambda value, like: np.uint16(np.uint32(np.float32(value).view(np.uint32) + 0x8000) >> 16)
    return lambda value, like: value


@kernel
def _fire(currents: Array, spikes: Array, flags: Array) -> None:
    decay, threshold, reach = np.float32(DECAY), np.float32(THRESHOLD), np.float32(SURROGATE_WIDTH / 2)
    potentials = np.empty(BLOCK, np.float32)
    for start in range(0, currents.shape[1], BLOCK):
        potentials[:] = 0
        block = slice(start, start + BLOCK)
        for step in range(len(currents)):
            current, spike, flag = currents[step][block], spikes[step][block], flags[step][block]
            for i in range(len(current)):
                potential = decay * potentials[i] + _load(current[i])
                fired = potential >= threshold
                spike[i] = _store(np.float32(fired), spikes)
                flag[i] = FIRED * fired + NEAR_THRESHOLD * (abs(potential - threshold) <= reach)
                potentials[i] = np.float32(0) if fired else potential


@kernel
def _fire_backward(incoming: Array, flags: Array, result: Array) -> None:
    decay, height, zero = np.float32(DECAY), np.float32(1 / SURROGATE_WIDTH), np.float32(0)
    later = np.empty(BLOCK, np.float32)
    for start in range(0, incoming.shape[1], BLOCK):
        later[:] = 0
        block = slice(start, start + BLOCK)
        for step in range(len(incoming) - 1, -1, -1):
            of_spike, flag, of_current = incoming[step][block], flags[step][block], result[step][block]
            for i in range(len(flag)):
                through_spike = _load(of_spike[i]) * (height if flag[i] & NEAR_THRESHOLD else zero)
                later[i] = through_spike + later[i] * (zero if flag[i] & FIRED else decay)
                of_current[i] = _store(later[i], result)


@kernel
def _moments(a: Array, b: Array, result: Array) -> None:
    """Each channel's means of a and of a * b."""
    width, channels = a.shape[1], result.shape[1]
    result[:] = 0
    for start in range(0, len(a), ROWS_IN_FLOAT32):
        sums, products = np.zeros(width, np.float32), np.zeros(width, np.float32)
        for row in range(start, min(start + ROWS_IN_FLOAT32, len(a))):
            for i in range(width):
                sums[i] += _load(a[row, i])
                products[i] += _load(a[row, i]) * _load(b[row, i])
        for i in range(width):
            result[0, i % channels] += sums[i] * channels / a.size
            result[1, i % channels] += products[i] * channels / a.size


@kernel
def _combine(a: Array, b: Array, factors: Array, result: Array) -> None:
    """factors[0] * a + factors[1] * b + factors[2], with a factor for each channel."""
    width, channels = a.shape[1], factors.shape[1]
    tiled = np.empty((3, width), np.float32)
    for i in range(width):
        for k in range(3):
            tiled[k, i] = factors[k, i % channels]
    for row in range(len(a)):
        for i in range(width):
            value = tiled[0, i] * _load(a[row, i]) + tiled[1, i] * _load(b[row, i]) + tiled[2, i]
            result[row, i] = _store(value, result)
