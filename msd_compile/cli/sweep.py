"""`msd sweep`."""

import itertools
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from msd_compile import storage
from msd_compile.analysis.classes import numbered_as_outputs
from msd_compile.analysis.energy import Energy, counting_for
from msd_compile.analysis.sweep import COSTS, DEFAULT_BITS, Point, Sweep
from msd_compile.analysis.sweep_bits import sensitivities
from msd_compile.analysis.sweep_search import Search
from msd_compile.cli.options import CALIBRATION_SAMPLES, ModelChoice, model_options_but
from msd_compile.cli.pricing import convention_option, prices_option
from msd_compile.cli.reading import calibration_inputs, cluster_option, reading_options
from msd_compile.cli.reporting import FILE, check_outputs, emit_with_files, ending_in, json_option
from msd_compile.cli.sections import SectionedCommand
from msd_compile.data import Dataset, ReadOptions, dataset_splits, open_dataset
from msd_compile.data.batches import Feed
from msd_compile.data.inputs import spread_inputs
from msd_compile.data.layouts.common import split_kind
from msd_compile.errors import Error, UnsupportedError
from msd_compile.ir import Graph
from msd_compile.progress import note
from msd_compile.report import Report
from msd_compile.report.plots import PLOT_SUFFIXES, is_plot
from msd_compile.report.sweep import plot_pareto, sweep_report
from msd_compile.report.writers import WRITERS
from msd_compile.runtime.program import Program
from msd_compile.runtime.user_code import PythonName
from msd_compile.targets.price_list import load_prices
from msd_compile.units import format_energy

PROGRAM = ".msd"
LAYERS_ON_SCREEN = 10


def _numbers(each: Any, context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    return [each.convert(word, option, context) for text in texts for word in re.split(r"[,\s]+", text.strip(", "))]


def _fraction(_: click.Context, __: click.Parameter, drop: float | None) -> float | None:
    if drop is not None and not 0 <= drop < 1:
        raise click.BadParameter("give it in the metric's own units, from 0 to below 1: 0.01 is one point.")
    return drop


@click.command(cls=SectionedCommand)
@model_options_but(
    target=click.option(
        "--target", metavar="NAME|FILE.toml", help="Arithmetic and limits.  [default: loihi2, or cpu if it must be]"
    ),
    weight_bits=click.option(
        "--weight-bits",
        "--bits",
        metavar="N,N,...",
        multiple=True,
        callback=partial(_numbers, click.IntRange(2, 8)),
        help=f"Widths to try, beside floats.  [default: {','.join(map(str, DEFAULT_BITS))}]",
    ),
    steps=click.option(
        "--steps",
        metavar="N,N,...",
        multiple=True,
        callback=partial(_numbers, click.IntRange(1)),
        help="Time steps to try.  [default: the model's, and the powers of two below]",
    ),
)
@click.argument("data", type=click.Path(path_type=Path))
@click.option(
    "--max-drop",
    type=float,
    callback=_fraction,
    help="Search over channels, bits and steps for a program that loses at most this.",
)
@click.option("--minimize", type=click.Choice(COSTS), help="What the search is to cut.  [default: memory]")
@click.option("--keep-channels", is_flag=True, help="Search over bits and steps alone.")
@click.option(
    "--fine-tune",
    "epochs",
    type=click.IntRange(1),
    metavar="EPOCHS",
    help="For an MSD: also try four smaller sizes, each trained for so long on DATA's training split.",
)
@click.option("--device", help="Where --fine-tune trains, such as cuda.  [default: cpu]")
@click.option(
    "--save-float",
    type=FILE,
    callback=ending_in((PROGRAM,)),
    help="Also write the network that the search finds, before quantizing (.msd).",
)
@click.option(
    "--sensitivity/--no-sensitivity",
    default=None,
    help="Measure how much each layer minds rounding.  [default: yes, but a search does so only if it needs to]",
)
@prices_option
@convention_option
@click.option(
    "-o",
    "--output",
    "outputs",
    type=FILE,
    multiple=True,
    callback=ending_in((*WRITERS, *PLOT_SUFFIXES, PROGRAM)),
    help="Also write the table (.json .csv .md .tex .html .txt), the plot (.svg .pdf .png) or the program that "
    "--max-drop finds (.msd). Repeatable.",
)
@json_option
@reading_options
@cluster_option
def command(
    model: ModelChoice,
    data: Path,
    max_drop: float | None,
    minimize: str | None,
    keep_channels: bool,
    epochs: int | None,
    device: str | None,
    save_float: Path | None,
    sensitivity: bool | None,
    prices: str,
    convention: str,
    outputs: tuple[Path, ...],
    as_json: bool,
    reading: ReadOptions,
    cluster: str | None,
) -> None:
    """Measure MODEL's accuracy, energy and cores on DATA, over weight bits and time steps, or search for a smaller one.

    \b
    Examples:
      msd sweep msd-n-bccd BCCD/ -o pareto.svg
      msd sweep msd-n-bccd BCCD/ --weight-bits 8,4 --steps 2,4 --calibrate BCCD/
      msd sweep msd-n-bccd BCCD/ --max-drop 0.01 --minimize cores -o small.msd
    """
    options = dict(model.lowering)
    bits = options.pop("weight_bits")
    target = options.pop("target")
    steps = model.loading["steps"]
    searching = max_drop is not None
    if searching and options["layer_bits"]:
        raise Error("--max-drop chooses each layer's bits, so it can't take --layer-bits.")
    if not searching and any(map(_is_program, outputs)):
        raise Error("a .msd file would hold the program that --max-drop finds. Give that too, as in --max-drop 0.01.")
    of_search = {"minimize": minimize, "keep-channels": keep_channels, "fine-tune": epochs, "save-float": save_float}
    if not searching and (given := [name for name in of_search if of_search[name]]):
        raise Error(f"--{given[0]} belongs to a search. Give --max-drop too, as in --max-drop 0.01.")
    if epochs and keep_channels:
        raise Error("--fine-tune trains the network that is left without some channels. Leave out --keep-channels.")
    if device and not epochs:
        raise Error("--device is where the search fine-tunes, so it needs --fine-tune.")
    minimize = minimize or "memory"
    if searching and not any(map(_is_program, outputs)):
        outputs += (_free_name(model.path),)
    outputs += (save_float,) if save_float else ()
    dataset = _open(data, reading, searching=searching)
    model = _loaded(model, steps)
    check_outputs(outputs, [*model.files, data, *dataset.files()])

    sweep = Sweep(
        model.load(),
        dataset,
        replace(reading, split=dataset.split or None),
        target,
        calibration=partial(_samples, count=CALIBRATION_SAMPLES, data=model.calibrate) if model.calibrate else None,
        options=options,
        price=partial(Energy.of, prices=load_prices(prices), convention=convention),
        make_program=lambda graph: counting_for(convention, _program(model, graph)),
        cluster=cluster,
        on_point=_tell,
    )
    search, chosen = None, None
    if max_drop is None:
        points = sweep.grid(bits, steps)
        layers = [] if sensitivity is False else sensitivities(sweep)
    else:
        samples = None if keep_channels else partial(_samples, data=model.calibrate or str(data))
        fine_tune = _fine_tuner(sweep, data, epochs, device or "cpu") if epochs else None
        search = Search(sweep, max_drop, minimize, samples, fine_tune)
        points = search.grid(bits, steps)
        chosen = search.run(points)
        points += search.smaller
        layers = search.layers or (sensitivities(sweep) if sensitivity else [])
    title = f"{model.name} on {dataset.name}"

    def report(most_layers: int | None = None) -> Report:
        found = sweep_report(title, sweep, points, layers, search, chosen, most_layers=most_layers)
        return found.with_caveats(sweep.graph.task.caveats)

    def save(path: Path) -> None:
        if search and chosen and _is_program(path):
            storage.save(chosen.network if path == save_float else search.program(chosen), path)
        elif is_plot(path):
            plot_pareto(points, chosen, path, cores=minimize == "cores")
        else:
            report().save(path)

    files = {path: save for path in outputs if chosen or not _is_program(path)}
    emit_with_files(report(most_layers=None if as_json else LAYERS_ON_SCREEN), as_json, files)
    if searching and chosen is None:
        way_out = "Allow more" if model.calibrate else "Allow more, or try --calibrate"
        note(f"every program, even the widest, lost more than {max_drop:g}, so none was saved. {way_out}.")
        sys.exit(1)


def _loaded(model: ModelChoice, steps: list[int]) -> ModelChoice:
    """At the steps that it was made for or, if it doesn't say and must, at the most that are swept."""
    own = replace(model, loading=model.loading | {"steps": None})
    try:
        own.load()
    except Error:
        if not steps:
            raise
        return replace(model, loading=model.loading | {"steps": max(steps)})
    return own


def _open(data: Path, reading: ReadOptions, *, searching: bool) -> Dataset:
    """A search tunes on what it reads, so it takes the training split before the test split."""
    split = reading.split
    if searching and split is None:
        split = _split_of_kind(data, "val") or _split_of_kind(data, "train")
    dataset = open_dataset(data, split, skip_unreadable=reading.skip_unreadable)
    if searching and split_kind(dataset.split or "") != "val":
        note(f"searching on {repr(dataset.split) if dataset.split else 'all samples'}, which is no validation split.")
    return dataset


def _split_of_kind(data: Path, kind: str) -> str | None:
    return {split_kind(name): name for name in dataset_splits(data)}.get(kind)


def _program(model: ModelChoice, graph: Graph) -> Program:
    """The float points fall to the cpu where the back end runs only integers, as Lava does."""
    try:
        return model.program(graph)
    except UnsupportedError:
        if graph.is_integer:
            raise
        return Program(graph)


def _samples(graph: Graph, count: int, data: str) -> list[Feed]:
    return spread_inputs(graph, calibration_inputs(graph, data), count)


def _fine_tuner(sweep: Sweep, data: Path, epochs: int, device: str) -> Callable[[Graph, Graph], Graph]:
    from msd_compile.counting.player import usable_device
    from msd_compile.models.graph_tuning import check_tunable, fine_tuned  # imports torch

    split = _tuning_split(data, sweep.dataset.split)
    dataset = open_dataset(data, split, skip_unreadable=sweep.reading.skip_unreadable)
    check_tunable(sweep.lower(None, sweep.graph.steps), dataset)
    dataset = numbered_as_outputs(dataset, sweep.graph)
    return partial(fine_tuned, dataset=dataset, epochs=epochs, device=usable_device(device))


def _tuning_split(data: Path, searched: str) -> str | None:
    """The training split, or all of `trainval` for a user who named it: that split is for learning from."""
    if split_kind(searched) == "trainval":
        return searched
    return _split_of_kind(data, "train") or searched or None


def _tell(point: Point) -> None:
    cores = f", {point.cores:,} cores" if point.cores else ""
    energy = f", {format_energy(point.energy.energy_mj)}" if point.energy.energy_mj else ""
    note(f"{point}{energy}{cores}: {point.metric} {point.score:.3f}")


def _is_program(path: Path) -> bool:
    return path.suffix.lower() == PROGRAM


def _free_name(model: str) -> Path:
    """For what a search finds: MODEL-cheapest.msd, or MODEL-cheapest-2.msd if that exists, and so on."""
    python = PythonName.parse(model)
    stem = (python.file if python else Path(model)).stem
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    candidates = (Path(f"{stem}-cheapest{ending}{PROGRAM}") for ending in endings)
    return next(path for path in candidates if not path.exists())
