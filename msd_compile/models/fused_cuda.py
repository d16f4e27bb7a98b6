"""LIF for training on an NVIDIA GPU: all steps in one Triton kernel, where plain PyTorch runs a dozen for each."""

from typing import Any

import torch
import triton
from torch import Tensor
from triton import language as tl

from msd_compile.models.neuron import DECAY, LIF, SURROGATE_WIDTH, THRESHOLD

BLOCK = tl.constexpr(1024)
FIRED, NEAR_THRESHOLD = tl.constexpr(1), tl.constexpr(2)


class TritonLIF(LIF):
    def forward(self, currents: Tensor) -> Tensor:
        spikes: Tensor = _Fire.apply(currents.movedim(-3, -1))  # type: ignore[no-untyped-call]
        return spikes.movedim(-1, -3)


class _Fire(torch.autograd.Function):
    """Channels come last here, which is how the trainer's tensors lie in memory."""

    @staticmethod
    def forward(ctx: Any, currents: Tensor) -> Tensor:
        currents = currents.contiguous()
        spikes, flags = torch.empty_like(currents), torch.empty_like(currents, dtype=torch.uint8)
        _launch(_fire, currents, flags, spikes, THRESHOLD)
        ctx.save_for_backward(flags)
        return spikes

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        incoming = gradients[0].contiguous()
        result = torch.empty_like(incoming)
        _launch(_fire_backward, incoming, ctx.saved_tensors[0], result)
        return result


def _launch(kernel: Any, source: Tensor, flags: Tensor, result: Tensor, *more: float) -> None:
    steps, neurons = len(source), source[0].numel()
    blocks = triton.cdiv(neurons, BLOCK.value)
    kernel[blocks,](source, flags, result, neurons, steps, DECAY, SURROGATE_WIDTH, *more)


@triton.jit  # type: ignore[untyped-decorator]
def _fire(
    currents: tl.tensor,
    flags: tl.tensor,
    spikes: tl.tensor,
    neurons: tl.tensor,
    steps: tl.constexpr,
    decay: tl.constexpr,
    width: tl.constexpr,
    threshold: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < neurons
    potential = tl.zeros([BLOCK], tl.float32)
    for _ in tl.static_range(steps):
        potential = decay * potential + tl.load(currents + at, inside).to(tl.float32)
        fired = potential >= threshold
        near = tl.abs(potential - threshold) <= width / 2
        tl.store(spikes + at, tl.where(fired, 1.0, 0.0), inside)
        tl.store(flags + at, tl.where(fired, FIRED, 0) + tl.where(near, NEAR_THRESHOLD, 0), inside)
        potential = tl.where(fired, 0.0, potential)
        at += neurons


@triton.jit  # type: ignore[untyped-decorator]
def _fire_backward(
    incoming: tl.tensor,
    flags: tl.tensor,
    result: tl.tensor,
    neurons: tl.tensor,
    steps: tl.constexpr,
    decay: tl.constexpr,
    width: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < neurons
    at += steps * tl.cast(neurons, tl.int64)
    later = tl.zeros([BLOCK], tl.float32)
    for _ in tl.static_range(steps):
        at -= neurons
        flag = tl.load(flags + at, inside)
        of_spike = tl.load(incoming + at, inside).to(tl.float32)
        through_spike = tl.where((flag & NEAR_THRESHOLD) != 0, of_spike / width, 0.0)
        later = through_spike + tl.where((flag & FIRED) != 0, 0.0, decay * later)
        tl.store(result + at, later, inside)
