"""Where values lie in memory, and the part of them that one call of a kernel works on."""

from typing import Any, NamedTuple

import numpy as np

from msd_cpu.native import Vector, inlined, machine, vec

WORD = 32  # channels in a word of spikes, and lanes in most kernels' vectors
VALUE_TYPES = {1: np.int8, 2: np.int16, 4: np.float32}  # by `value_bytes`, the size of a value; 0 stands for bits


class Tensor(NamedTuple):
    """Channels last: float32 values, int8 spikes, or binary spikes in 32-bit words. Distances are in bytes."""

    buffer: int  # its index among the tile's bases; the first base is zero, for absolute addresses
    offset: int
    step: int  # zero if all steps are the same
    row: int
    pixel: int
    substeps: int = 1

    def moved(self, distance: int) -> "Tensor":
        """For planning. Kernels can't call a method."""
        return self._replace(offset=self.offset + distance)


class Tile(NamedTuple):
    """A box of a layer's output, over all steps of the current chunk of time."""

    top: int
    bottom: int
    left: int
    right: int
    first_channel: int
    end_channel: int
    steps: int
    elapsed: int  # steps before this chunk; if none, neurons start from their initial state
    keep_state: int
    bases: int  # the address of this thread's table of buffer addresses


@inlined
def table(address: int) -> Any:
    return machine.pointer(address, np.int64)


@inlined
def locate(tensor: Tensor, tile: Tile) -> Tensor:
    """`tensor` with an absolute address as its offset."""
    address = table(tile.bases)[tensor.buffer] + tensor.offset
    return Tensor(0, address, tensor.step, tensor.row, tensor.pixel, tensor.substeps)


@inlined
def at(tensor: Tensor, step: int, y: int, x: int) -> int:
    """The address of a pixel of a located tensor."""
    return tensor.offset + step * tensor.step + y * tensor.row + x * tensor.pixel


@inlined
def values_at(tensor: Tensor, step: int, y: int, x: int, channel: int) -> Vector:
    return vec.load(at(tensor, step, y, x) + 4 * channel, np.float32, WORD)


@inlined
def word_at(tensor: Tensor, step: int, y: int, x: int, channel: int) -> Any:
    """A pointer to the word of spikes that holds `channel`."""
    return machine.pointer(at(tensor, step, y, x) + channel // 8, np.uint32)


@inlined
def first_lanes(count: int) -> Vector:
    """A mask for the end of the caller's arrays, which have no slack after them."""
    return vec.lane_numbers() < min(count, WORD)


@inlined
def steps_of(tensor: Tensor, tile: Tile) -> int:
    return tile.steps * tensor.substeps if tensor.step else 1


@inlined
def prefetch_range(address: int, size: int) -> None:
    for line in range(0, size, 64):
        machine.prefetch(address + line)


@inlined
def deposit(address: int, sums: Vector, overwrite: int) -> None:
    """Set the floats at `address` to `sums`, or add `sums` to them."""
    values = vec.convert(sums, np.float32)
    vec.store(address, values if overwrite else values + vec.load_like(address, values))


@inlined
def deposit_pixel(total: Vector, pixel: int, output: int, pixel_bytes: int, inside: int, overwrite: int) -> int:
    """For pixels that are computed side by side: the first `inside` are kept."""
    if pixel < inside:
        deposit(output + pixel * pixel_bytes, total, overwrite)
    return 0
