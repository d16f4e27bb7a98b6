"""A conv as the kernels see it, and the choice of the kernel that runs it."""

from dataclasses import dataclass
from typing import Literal

from msd_compile import ir
from msd_compile.ir import Array, Graph, Node, Window, planar
from msd_compile.ir.events import carries_events, is_event_input
from msd_compile.ir.types import is_integer
from msd_compile.ir.views import pieces
from msd_cpu.kernels import scatter
from msd_cpu.kernels.tiles import WORD

_WIDEST_LISTED_KERNEL = 256
_FEW_CHANNELS = 4  # up to here, multiplying by zeros is cheaper than listing graded spikes
_MOST_PLANES = 4  # with more channels, turning an input into words first pays

Method = Literal["binary", "graded", "scattered", "dense", "depthwise"]


@dataclass(frozen=True)
class PlanarConv:
    """A conv in two dimensions, on the node that really holds its input."""

    name: str
    source: str
    weight: Array  # [outputs, inputs / groups, rows, columns]
    groups: int
    window: Window
    method: Method
    exact: bool  # integer weights on values of unknown size, whose sums float32 may not hold

    @classmethod
    def of(cls, graph: Graph, node: Node, op: ir.Conv) -> "PlanarConv":
        source, window = graph[node.inputs[0]], op.window.planar()
        if isinstance(source.op, ir.Reshape) and op.groups == 1 and not op.window.kernel:
            source = graph[source.inputs[0]]  # flattening and then connecting all is one window over the whole map
            window = Window(planar(source.signal.shape)[1:])
        channels = planar(source.signal.shape)[0]
        weight = op.weight.reshape(len(op.weight), -1, *window.kernel)
        exact = is_integer(op.weight) and source.signal.bounds is None
        listable = window.kernel[1] <= _WIDEST_LISTED_KERNEL
        method: Method = "dense"
        if op.groups == channels == len(weight) > 1 and not exact:
            method = "depthwise"
        elif op.groups == 1 and is_camera_input(source) and _can_scatter(window):
            method = "scattered"
        elif listable and source.signal.kind == "spikes":
            method = "binary"
        elif listable and carries_events(graph, source.name) and channels > _FEW_CHANNELS:
            method = "graded"
        return cls(node.name, source.name, weight, op.groups, window, method, exact)

    @property
    def is_listed(self) -> bool:
        return self.method in ("binary", "graded")

    def needs(self, graph: Graph) -> list[str]:
        """The nodes whose values it reads. The event kernels see through Concat and Slice."""
        if not self.is_listed:
            return [self.source]
        return [piece.node for piece in pieces(graph, self.source, resampled=False)]

    def scatters_quiet_steps(self, graph: Graph) -> bool:
        """Whether it is so narrow that scattering pays in the steps that have few events."""
        source = graph[self.source]
        channels, height, width = planar(source.signal.shape)
        narrow = channels == self.weight.shape[1] <= WORD and len(self.weight) <= WORD
        searchable = height * width >= scatter.SURVEYED and width <= scatter.SPAN and source.signal.substeps == 1
        is_view = isinstance(source.op, ir.Concat | ir.Slice)
        return narrow and searchable and _can_scatter(self.window) and not is_view


def is_camera_input(node: Node) -> bool:
    """Whether `node` is an input of events with a few channels, as a camera gives: nearly all of it is zero."""
    channels, _, width = planar(node.signal.shape)
    searchable = len(node.signal.shape) > 1 and channels <= _MOST_PLANES and width <= scatter.SPAN
    return is_event_input(node) and searchable


def _can_scatter(window: Window) -> bool:
    """Each event must reach neighbouring outputs, and the zeros around the kernel stay few."""
    has_short_strides = all(stride <= 2 * side for stride, side in zip(window.stride, window.kernel, strict=True))
    return window.is_gapless and has_short_strides
