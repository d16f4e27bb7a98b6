"""All that the quantizer asks of a target."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from msd_compile.ir import Array, FixedPoint, Graph, Neuron, Population

WEIGHT_BITS = range(2, 9)
UNCLIPPED = (-(2**39), 2**39)  # bounds for a real value that is rounded, and keeps its range


@dataclass(frozen=True)
class NumberFormat:
    """The defaults are the CPU's. Limits are in units, of which an integer weight of 1 is one."""

    fixed_point: FixedPoint = field(default_factory=FixedPoint)
    weight_bits: int = WEIGHT_BITS[-1]  # the most; first layers, readouts and shortcuts get all of them
    scale_by_channel: bool = True  # or else a population has one scale, across its whole fan-in
    float_neurons: bool = True  # neurons that integers don't suit may stay in floats, and are not refused
    whole_threshold: bool = False  # scales are chosen to make each threshold a whole number of units
    input_limit: int | None = None  # on what all of a neuron's synapses deliver in one step
    static_drive_limit: int = 2**15 - 1  # on a current from the host that is the same at every step
    lone_drive_range: int = 512  # in thresholds: the least room for a varying current from the host, with no synapses
    bias_takes_synapses: bool = False  # ahead of a synaptic current; so none is made where the neuron has none
    whole_bias: bool = False  # `encode` rounds it to whole units; the guard turns this off where it does harm
    exact_ties: bool = True  # or else `encode` only comes near to `>=`, and the guard also tries `>`
    weight_exponents: bool = False  # a kernel on small inputs may count in steps of a power of two
    sends_its_sums: bool = False  # neurons that send a real value count it in the very units of their input

    @property
    def potential_range(self) -> int:
        return self.fixed_point.state_limit // self.fixed_point.input_gain

    @property
    def leak_limit(self) -> int:
        """On what a neuron adds to its potential at each step."""
        return self.potential_range // 4

    def suited_to(self, graph: Graph) -> Self:
        """The format for this one float graph."""
        return self

    def choices(self, populations: Sequence[Population], reads_graded: bool) -> Sequence["NumberFormat"]:
        """The formats for `populations` that share a scale, or for a readout if there are none.

        The first that serves well is taken. `reads_graded` says that other neurons send them more than binary spikes.
        """
        return [self]

    def encode(self, op: Neuron, static_drive: bool) -> Neuron:
        """The nearest to the integer neuron `op` that the target's own fields can hold."""
        return op


def weight_range(bits: int) -> tuple[int, int]:
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def integer_decay(decay: Array, fixed_point: FixedPoint) -> Array:
    return np.asarray(np.rint(decay.astype(np.float64) * fixed_point.decay_unit))


def has_integer_decays(op: Neuron, fixed_point: FixedPoint) -> bool:
    decay, current_decay = (integer_decay(each, fixed_point) for each in (op.decay, op.current_decay))
    in_range = decay.min() >= 0 and decay.max() <= fixed_point.decay_unit
    return bool(in_range and current_decay.min() >= 0 and current_decay.max() < fixed_point.decay_unit)
