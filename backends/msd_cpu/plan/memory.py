"""The memory of a plan: constants, and buffers that share an arena when their lifetimes allow."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from msd_compile.ir import Array, Shape, planar
from msd_cpu.kernels.driver import KernelCall
from msd_cpu.kernels.tiles import WORD, Tensor

LINE, PAGE = 64, 4096
INT8_LIMIT, INT16_LIMIT = 2**7, 2**15
SLACK = 1024  # kernels read whole vectors, so a little past a tensor's last value
ABSOLUTE, CURRENTS, SCRATCH, ACTIVITY, FLAG, STATE, FIXED_BUFFERS = range(7)  # the buffers that every plan has
NOTHING = Tensor(ABSOLUTE, 0, 0, 0, 0)
STOP = Tensor(FLAG, 0, 0, 0, 0)  # an int64 that all threads of a run share. Setting it ends the run.
STEPS_DONE = Tensor(ACTIVITY, 0, 0, 0, 0)  # the activity's first line says which steps of a conv need no listing

Distances = Sequence[Array]  # in bytes, for each row, column and channel


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def fits_bytes(values: Array) -> bool:
    return bool(values.min() >= -INT8_LIMIT and values.max() < INT8_LIMIT)


def aligned(size: int) -> Array:
    """Zeroed bytes that start on a cache line, or on a page if they fill one. Untouched pages cost nothing."""
    alignment = PAGE if size >= PAGE else LINE
    raw = np.zeros(size + alignment + SLACK, np.uint8)
    return raw[-raw.ctypes.data % alignment :][:size]


def packed(buffer: int, offset: int, shape: Shape, pixel: int, substeps: int = 1) -> Tensor:
    """A tensor with no gaps between its pixels, rows and steps."""
    _, height, width = planar(shape)
    return Tensor(buffer, offset, height * width * pixel, width * pixel, pixel, substeps)


def float_pixel(shape: Shape) -> int:
    return 4 * round_up(planar(shape)[0], WORD)


def lanes_for(shape: Shape) -> int:
    """A narrow layer needs only the first half of each pixel."""
    return WORD // 2 if planar(shape)[0] <= WORD // 2 else WORD


def state_variable_bytes(shape: Shape) -> int:
    """For one pixel of a population."""
    return 4 * round_up(planar(shape)[0], lanes_for(shape))


def distances(tensor: Tensor, shape: Shape) -> list[Array]:
    """Where the rows, columns and channels of `tensor` lie."""
    channels, height, width = planar(shape)
    return [np.arange(height) * tensor.row, np.arange(width) * tensor.pixel, np.arange(channels) * 4]


class View(NamedTuple):
    """Floats in any order: the distance to one is a sum of entries, one from the table of each axis."""

    tensor: Tensor
    axes: tuple[Array, ...]

    @classmethod
    def of(cls, tensor: Tensor, shape: Shape) -> "View":
        """Of a tensor that has its channels last."""
        _, columns, channels = distances(tensor, shape)
        rows = row_major(shape[1:-1], tensor.row)
        return cls(tensor, (channels, *rows, columns) if len(shape) > 1 else (channels,)[: len(shape)])

    @classmethod
    def plain(cls, tensor: Tensor, shape: Shape) -> "View":
        """Of an array in NumPy's order, which has its channels first."""
        return cls(tensor, tuple(row_major(shape, 4)))

    @property
    def distances(self) -> Distances:
        return [merged(self.axes[1:-1]), merged(self.axes[1:][-1:]), merged(self.axes[:1])]


def has_no_gaps(axis: Array) -> bool:
    """Whether its floats lie side by side."""
    return bool((np.diff(axis) == 4).all())


def row_major(shape: Shape, item_bytes: int) -> list[Array]:
    return [np.arange(side) * item_bytes * math.prod(shape[axis + 1 :]) for axis, side in enumerate(shape)]


def merged(axes: Sequence[Array]) -> Array:
    """The table of one axis that stands for these."""
    table = np.zeros(1, np.int64)
    for axis in axes:
        table = np.add.outer(table, axis).ravel()
    return table


def _parameter_table(steps: Any, shape: Shape) -> Array:
    """[step, row, column, channel], with whole words of channels, and one row or column unless they differ."""
    steps, channels = np.asarray(steps, np.float32), planar(shape)[0]
    if steps.ndim > 4:  # the middle axes merge into rows
        steps = np.broadcast_to(steps, (len(steps), *shape))
    steps = steps.reshape(len(steps), *planar(steps.shape[1:])).transpose(0, 2, 3, 1)
    table = np.ones((*steps.shape[:3], round_up(channels, WORD)), np.float32)
    table[..., :channels] = steps
    return table


def _flatten(record: Any) -> Iterator[int]:
    for item in record:
        if isinstance(item, tuple):
            yield from _flatten(item)
        else:
            yield item


@dataclass
class Constants:
    """Keeps alive what kernels know by address alone."""

    _kept: list[object] = field(default_factory=list)
    _uniform: dict[bytes, Tensor] = field(default_factory=dict)

    def keep(self, owner: object) -> None:
        self._kept.append(owner)

    def array(self, values: Any, dtype: DTypeLike = np.int64) -> int:
        values = np.asarray(values)
        memory = aligned(values.size * np.dtype(dtype).itemsize)
        memory.view(dtype).reshape(values.shape)[...] = values
        self.keep(memory)
        return memory.ctypes.data

    def records(self, records: Sequence[tuple[Any, ...]]) -> int:
        return self.array(list(_flatten(records)))

    def call(self, kernel: int, arguments: tuple[Any, ...]) -> KernelCall:
        return KernelCall(kernel, self.records([arguments]))

    def zeros(self, channels: int) -> int:
        """The address of a pixel of padding."""
        return self.parameter(0, (channels,)).offset

    def parameter(self, values: Any, shape: Shape, by_step: bool = False) -> Tensor:
        """`values` broadcast over `shape`. If `by_step`, they have a first axis of steps."""
        table = _parameter_table(values if by_step else [values], shape)
        # An axis of length 1 reads the same everywhere.
        strides = [stride if side > 1 else 0 for stride, side in zip(table.strides[:3], table.shape[:3], strict=True)]
        if any(strides):
            return Tensor(ABSOLUTE, self.array(table, np.float32), *strides)
        if (key := table.tobytes()) not in self._uniform:
            self._uniform[key] = Tensor(ABSOLUTE, self.array(table, np.float32), 0, 0, 0)
        return self._uniform[key]


@dataclass
class Buffer:
    size: int
    first: int  # the first and last moment at which it is used
    last: int


def place_in_arena(buffers: dict[int, Buffer]) -> tuple[dict[int, int], int]:
    """An offset for each buffer, the lowest that is free for its lifetime, and the size of the arena."""
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last moment
    size = 0
    for index, buffer in sorted(buffers.items(), key=lambda item: item[1].first):
        live = sorted(block for block in live if block[2] >= buffer.first)
        needed, offset = round_up(buffer.size, LINE), 0
        for start, end, _ in live:
            if start - offset >= needed:
                break
            offset = end
        offsets[index] = offset
        live.append((offset, offset + needed, buffer.last))
        size = max(size, offset + needed)
    return offsets, size
