"""The firing rate, weighted by the operations that each spike causes, and the penalty that lowers it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from msd_compile.models.blocks import ConvSiLU
from msd_compile.models.network import MSD
from msd_compile.models.neuron import LIF

QUIET_SHARE = 0.125  # of the allowed rate: the penalty pushes no channel below this


class FiringMeter:
    """How often each input channel of each conv fired, and the operations that it would cause at a rate of 1.

    In training it also notes which channels of neurons stayed silent.
    """

    def __init__(self) -> None:
        self._rates: list[Tensor] = []
        self._operations: list[Tensor] = []
        self._currents: list[Tensor] = []
        self._silent: list[Tensor] = []

    def record(self, conv: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> None:
        (spikes,) = inputs
        rates = spikes.sum((0, 2, 3)).float() / spikes[:, 0].numel()
        self._rates.append(rates)
        self._operations.append(torch.full_like(rates, output.numel() * conv.weight[0, 0].numel()))

    def watch(self, neurons: LIF, inputs: tuple[Tensor], spikes: Tensor) -> None:
        (currents,) = inputs
        self._currents.append(currents.sum((0, 1, 3, 4)).float() / currents[:, :, 0].numel())
        self._silent.append(spikes[-1].detach().sum((0, 2, 3)) == 0)

    def rate(self) -> Tensor:
        return self._average(torch.cat(self._rates)).detach()

    def silence(self) -> Tensor:
        """A loss that raises the current of each channel that didn't fire at the last step.

        It doesn't pass through the neuron, whose surrogate gradient is zero that far below the threshold.
        """
        return -(torch.cat(self._currents) * torch.cat(self._silent)).sum()

    def penalty(self, allowed: Tensor) -> Tensor:
        """A loss with the gradient of (rate - allowed)^2 above `allowed`, turned round for the quiet channels.

        Adam and Muon take full steps along any steady gradient, however small. So a penalty on every spike would
        silence each channel that the task has no use for yet, and with no spikes it would never find one.
        """
        excess = (self.rate() - allowed).clamp(min=0)
        from_quiet = (torch.cat(self._rates) - QUIET_SHARE * allowed).abs()
        return 2 * excess * self._average(from_quiet)

    def _average(self, by_channel: Tensor) -> Tensor:
        operations = torch.cat(self._operations)
        return (by_channel * operations).sum() / operations.sum()


@contextmanager
def measure_firing(network: MSD) -> Iterator[FiringMeter]:
    """The firing in all of the block's forward passes."""
    real_valued = {network.encoder.conv} | {m.conv for m in network.modules() if isinstance(m, ConvSiLU)}
    firing = FiringMeter()
    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, nn.Conv2d) and module not in real_valued:
                hooks.enter_context(module.register_forward_hook(firing.record))
            elif isinstance(module, LIF) and module.training:
                hooks.enter_context(module.register_forward_hook(firing.watch))
        yield firing
