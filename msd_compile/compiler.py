"""From a graph to a program: choosing the passes for a target, and running them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msd_compile.errors import Error
from msd_compile.ir import Array, Graph, verify
from msd_compile.ir.types import hull
from msd_compile.passes.base import Pass, run_passes
from msd_compile.passes.binary_spikes import BinarySpikes
from msd_compile.passes.pipelines import FLOAT_PASSES
from msd_compile.passes.quantization.number_format import NumberFormat
from msd_compile.runtime.bounds import whole_bounds, with_input_bounds, with_input_max
from msd_compile.runtime.loaders import batches_of
from msd_compile.runtime.program import Program
from msd_compile.targets.placement import CheckChip, PlaceNodes
from msd_compile.targets.registry import CPU, TargetChoice, compiled_for, target_of
from msd_compile.targets.target import Chip, Target


@dataclass(frozen=True)
class CalibrationSamples:
    """The user's samples, and a way for the quantizer to run a graph on them."""

    batches: tuple[Mapping[str, Array], ...]  # by Input node, time first

    @classmethod
    def of(cls, graph: Graph, samples: Any, batch_first: bool | None = None) -> "CalibrationSamples":
        """`samples` is one batch, or an iterable of them. Labels after the inputs only show which axis is the batch."""
        try:
            return cls(tuple(batch.inputs for batch in batches_of(graph, samples, batch_first)))
        except Error as error:
            raise Error(f"can't read the calibration data: {error}") from error

    def extent(self, graph: Graph) -> tuple[int, int]:
        timed = [port.node for port in graph.inputs if graph[port.node].signal.timed]
        first = graph.inputs[0].node
        samples = sum(batch[first].shape[first in timed] for batch in self.batches)
        return samples, max((len(batch[name]) for batch in self.batches for name in timed), default=graph.steps or 1)

    def run(self, graph: Graph, fetch: Sequence[str]) -> Iterator[Mapping[str, Array]]:
        program = Program(graph)
        return (program.run_nodes(batch, fetch) for batch in self.batches)


@dataclass(frozen=True)
class FitInputBounds:
    """Widen each input's bounds to hold the calibration samples, since an integer program can't widen later."""

    calibration: CalibrationSamples
    name: str = "fit-input-bounds"

    def __call__(self, graph: Graph) -> Graph:
        bounds = {}
        for port in graph.inputs:
            seen = [whole_bounds(batch[port.node]) for batch in self.calibration.batches]
            bounds[port.node] = hull(graph[port.node].signal.bounds, *seen)
        return with_input_bounds(graph, bounds)


def passes_for(
    graph: Graph,
    *,
    target: TargetChoice | None = None,
    weight_bits: int | None = None,
    layer_bits: Mapping[str, int] | None = None,
    calibration: Any = None,
    batch_first: bool | None = None,
    binary_spikes: bool = False,
) -> list[Pass]:
    """The passes that `graph` still needs. The options are those of `compile`."""
    target = target_of(graph, target)
    numbers = target.number_format
    wants_bits = weight_bits is not None or bool(layer_bits)
    _check_options(graph, target, wants_bits, calibration is not None, binary_spikes)
    passes: list[Pass] = [] if graph.target else [*FLOAT_PASSES]
    if numbers and not graph.is_integer and (wants_bits or isinstance(target, Chip)):
        samples = None if calibration is None else CalibrationSamples.of(graph, calibration, batch_first)
        bits = numbers.weight_bits if weight_bits is None else weight_bits
        passes += _integer_passes(target, numbers, bits, layer_bits or {}, samples)
    elif (graph.target, graph.chip_file) != (target.name, target.chip_file):
        passes += _checks(target) if graph.is_integer else [*target.passes(), *_checks(target)]
    if binary_spikes:
        passes.append(BinarySpikes())
    if isinstance(target, Chip) and passes and not isinstance(passes[-1], CheckChip):
        passes.append(PlaceNodes(target, name="place-again"))
    return passes


def _check_options(graph: Graph, target: Target, bits: bool, calibration: bool, binary_spikes: bool) -> None:
    if target.number_format is None:
        given = {"weight bits and layer bits": bits, "calibration": calibration, "binary spikes": binary_spikes}
        if extra := " and ".join(name for name in given if given[name]):
            raise Error(f"{target.name} takes a model as it is, with no quantizing. Leave out {extra}.")
    elif graph.is_integer:
        if bits or calibration:
            raise Error("this model is already quantized. Start from the float model to quantize it another way.")
        if graph.target == CPU.name != target.name:
            raise Error(f"this model was quantized for cpu, not {target.name}. Start from the float model.")
    elif calibration and not bits and not isinstance(target, Chip):
        raise Error("calibration serves quantization, but this program stays float. Give weight bits or a chip target.")


def _checks(target: Target) -> list[Pass]:
    return [PlaceNodes(target), CheckChip(target)] if isinstance(target, Chip) else []


def _integer_passes(
    target: Target, numbers: NumberFormat, bits: int, layer_bits: Mapping[str, int], samples: CalibrationSamples | None
) -> list[Pass]:
    # Imported here, so that a compiled model starts without them.
    from msd_compile.passes.quantization.drop_idle_weights import DropIdleWeights
    from msd_compile.passes.quantization.fuse_host_drive import FuseHostDrive
    from msd_compile.passes.quantization.hidden_convs import RoundHiddenConvs
    from msd_compile.passes.quantization.quantize import QuantizeGraph
    from msd_compile.passes.quantization.widths import check_bits
    from msd_compile.passes.weigh_shortcuts import WeighShortcuts

    check_bits(bits, layer_bits)
    fitting: list[Pass] = [FitInputBounds(samples)] if samples else []
    quantize = QuantizeGraph(target.name, numbers, bits, layer_bits, samples)
    shaping = [WeighShortcuts(), *target.passes_before_quantizing(samples), *_checks(target)]
    on_host: list[Pass] = [] if isinstance(target, Chip) else [RoundHiddenConvs()]
    return [*fitting, *shaping, DropIdleWeights(), quantize, FuseHostDrive(), *on_host]


def stages(graph: Graph, *, input_max: int | None = None, **options: Any) -> Iterator[tuple[str, Graph]]:
    """Each pass's name and the graph that it leaves."""
    if not isinstance(graph, Graph):
        raise Error(f"this takes a graph, not a {type(graph).__name__}. Make one with msd.from_torch or msd.load.")
    graph = with_input_max(verify(graph), input_max)
    return run_passes(graph, passes_for(graph, **options))


def lower(graph: Graph, *, target: TargetChoice | None = None, **options: Any) -> Graph:
    """The graph after all passes."""
    lowered = graph
    for _, lowered in stages(graph, target=target, **options):  # noqa: B007
        pass
    return compiled_for(lowered, target_of(graph, target))


def compile(
    graph: Graph,
    *,
    target: TargetChoice | None = None,
    backend: str = "cpu",
    weight_bits: int | None = None,
    layer_bits: Mapping[str, int] | None = None,
    calibration: Any = None,
    batch_first: bool | None = None,
    input_max: int | None = None,
    binary_spikes: bool = False,
    **backend_options: Any,
) -> Program:
    """Lower `graph` and make it ready to run.

    Args:
        target: the arithmetic and limits: "cpu", "loihi", "loihi2", "speck", a plug-in's name, a chip file or a
            `Target`. By default "cpu", or the target that a compiled graph already has. Loihi uses integers, at 8 bits
            unless told otherwise.
        backend: what executes it: "cpu", "reference", "lava" or "c".
        weight_bits: 2 to 8, for an integer program.
        layer_bits: other widths for single layers, by name.
        calibration: a batch of inputs, or an iterable of batches, to quantize more closely.
        batch_first: whether their sequences are [batch, time, ...]. It is needed only where nothing shows that.
        input_max: the most spikes or events that an input holds in one step, which integers leave room for.
        binary_spikes: send a spike of value k as k binary spikes.
        backend_options: `threads` for "cpu", `lava_python` for "lava".
    """
    lowered = lower(
        graph,
        target=target,
        weight_bits=weight_bits,
        layer_bits=layer_bits,
        calibration=calibration,
        batch_first=batch_first,
        input_max=input_max,
        binary_spikes=binary_spikes,
    )
    return Program(lowered, backend, **backend_options)
