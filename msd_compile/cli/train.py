"""`msd train`"""

import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msd_compile.cli.options import parse_size
from msd_compile.cli.reading import sensor_option, skip_option
from msd_compile.cli.sections import SectionedCommand
from msd_compile.data import Dataset, dataset_splits, open_dataset
from msd_compile.data.layouts.common import split_kind
from msd_compile.errors import Error
from msd_compile.files import refuse_overwriting
from msd_compile.models.recipe import ASSIGNMENTS, OPTIMIZERS, PRESETS, SYMMETRIES, preset
from msd_compile.models.shipped import SHIPPED
from msd_compile.models.sizes import SIZES, VARIANTS
from msd_compile.progress import note

if TYPE_CHECKING:
    from msd_compile.models.training import Trainer

SAVE_EVERY_SECONDS = 20
VALIDATIONS = 5
POSITIVE = click.IntRange(1)


@click.command(cls=SectionedCommand)
@click.argument("data", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The .safetensors to write."
)
@click.option("--split", help="The part of DATA to learn from.  [default: train]")
@click.option(
    "--preset",
    "preset_name",
    type=click.Choice(PRESETS),
    default="quick",
    show_default=True,
    help="Sets each option from --model to --seed that you leave out.",
)
@click.option("--model", "size", type=click.Choice(list(SIZES)), help="MSD's size.")
@click.option("--variant", type=click.Choice(VARIANTS), help="Only `spiking` runs on a chip.")
@click.option("--steps", type=POSITIVE, help="Time steps for a sample.")
@click.option("--size", "input_size", metavar="WxH", callback=parse_size, help="Input size, in multiples of 32.")
@click.option("--epochs", type=POSITIVE, help="Passes over the training split.")
@click.option("--batch", type=POSITIVE, help="Samples in a batch.")
@click.option("--optimizer", type=click.Choice(OPTIMIZERS), help="Muon trains the kernels, and AdamW the rest.")
@click.option("--learning-rate", type=click.FloatRange(0, min_open=True), help="At the top of its cosine.")
@click.option("--single-step", type=click.FloatRange(0, 1), help="Share of the run that shows only one time step.")
@click.option("--mosaic", type=click.FloatRange(0, 1), help="How often a sample is put together from four.")
@click.option("--zoom", type=click.FloatRange(1, 4), help="Scale samples by up to this factor, either way.")
@click.option(
    "--symmetry",
    type=click.Choice(SYMMETRIES),
    help="Flips that keep the labels true: left to right, or quarter turns too.",
)
@click.option(
    "--assignment",
    type=click.Choice(ASSIGNMENTS),
    help="Whether one cell learns to report an object, or several do and NMS keeps the best.",
)
@click.option(
    "--firing-rate",
    type=click.FloatRange(0, 1, min_open=True),
    help="Penalise firing above this rate, weighted by operations.",
)
@click.option(
    "--weight-bits", type=click.IntRange(2, 8), help="Train through the compiler's rounding to this many bits."
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), help="Of the first weights, the order and the augmentation.")
@click.option("--init", metavar="CHECKPOINT", help="Fine-tune this checkpoint or shipped model, on any classes.")
@click.option("--device", default="cpu", show_default=True, help="A PyTorch device, such as cuda.")
@click.option("--resume", is_flag=True, help="Go on from where the same command was stopped.")
@sensor_option
@skip_option
def command(
    data: Path,
    output: Path,
    split: str | None,
    preset_name: str,
    init: str | None,
    device: str,
    resume: bool,
    sensor: tuple[int, int] | None,
    skip_unreadable: bool,
    **settings: Any,
) -> None:
    """Train an MSD on a detection data set of images or events.

    \b
    Examples:
      msd train BCCD/ -o cells.safetensors --epochs 100 --firing-rate 0.1
      msd train mine/ -o mine.safetensors --init msd-n-shapes
      msd train coco/ -o coco.safetensors --preset paper --device cuda
    """
    progress = output.with_name(f"{output.name}.resume")
    if output.suffix.lower() != ".safetensors":
        raise Error(f"a checkpoint is written as safetensors: name it {output.with_suffix('.safetensors')}.")
    if progress.exists() and not resume:
        raise Error(f"{progress} holds an unfinished run. Go on with --resume, or delete it to start again.")
    if init:
        refuse_overwriting(output, [SHIPPED.get(init, init)])
        if settings["size"] or settings["variant"]:
            raise Error("--init sets the network, so leave out --model and --variant.")
    training, validation = _open_splits(data, split, sensor, skip_unreadable)

    from msd_compile.models.checkpoint import load_checkpoint, save_checkpoint
    from msd_compile.models.fine_tuning import describe_classes, has_new_classes
    from msd_compile.models.resume import restore_progress
    from msd_compile.models.training import Trainer

    start = load_checkpoint(init) if init else None
    new_classes = start is not None and has_new_classes(start, training)
    chosen = {name: value for name, value in settings.items() if value is not None}
    recipe = replace(preset(preset_name, training.events, bool(start), new_classes), **chosen)
    trainer = Trainer(training, recipe, device, start)
    if start and new_classes:
        note(describe_classes(start, training.classes))
    note(_summary(trainer))
    if progress.exists():
        restore_progress(trainer, progress)
        note(f"going on after epoch {trainer.epochs_done}.")
    _train(trainer, validation, progress)
    save_checkpoint(trainer.checkpoint(), output)
    progress.unlink(missing_ok=True)
    click.echo(f"wrote {output}")


def _open_splits(
    data: Path, split: str | None, sensor: tuple[int, int] | None, skip_unreadable: bool
) -> tuple[Dataset, Dataset | None]:
    """What to learn from and, if the data set holds samples apart from those, what to validate on."""

    def open_split(name: str | None) -> Dataset:
        dataset = open_dataset(data, name, skip_unreadable=skip_unreadable)
        dataset = replace(dataset, sensor=dataset.sensor or sensor) if dataset.events else dataset
        return _readable(dataset) if skip_unreadable else dataset

    splits = dataset_splits(data)
    training = open_split(split or ("train" if len(splits) > 1 else None))
    held_out = [name for name in splits if split_kind(name) == "val"]
    if held_out and split_kind(training.split) == "train":
        return training, open_split(held_out[0])
    return training, None


def _readable(dataset: Dataset) -> Dataset:
    from msd_compile.models.validation import input_spec, natural_size

    reasons, samples = list(dataset.skipped), []
    spec = input_spec(dataset, natural_size(dataset) if dataset.events else (32, 32), steps=1)
    for sample in dataset.samples:
        try:
            sample.load(spec)
            samples.append(sample)
        except Error as error:
            reasons.append(str(error))
    for reason in reasons:
        note(f"skipped: {reason}")
    if not samples:
        raise Error(f"the split {dataset.split!r} of {dataset.name} has no readable samples.")
    return replace(dataset, samples=samples)


def _summary(trainer: "Trainer") -> str:
    """What the preset and the data settled, so that a wrong guess shows before the run is spent."""
    dataset, recipe = trainer.samples.dataset, trainer.recipe
    height, width = trainer.input_size
    return (
        f"training on {trainer.device}, from {len(dataset):,} samples of the {dataset.split} split, with --size "
        f"{width}x{height} --steps {trainer.steps} --batch {recipe.batch} --symmetry {recipe.symmetry}."
    )


def _train(trainer: "Trainer", validation: Dataset | None, progress: Path) -> None:
    from msd_compile.models.resume import save_progress
    from msd_compile.models.validation import validate

    epochs, saved_at = trainer.recipe.epochs, -float("inf")
    for epoch in trainer.run():
        if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
            save_progress(trainer, progress)
            saved_at = time.monotonic()
        line = f"epoch {epoch.number}/{epochs}  loss {epoch.loss:.3f}  firing rate {epoch.firing_rate:.3f}"
        click.echo(line, err=True)
        if validation and (epochs - epoch.number) % max(epochs // VALIDATIONS, 1) == 0:
            score, rate = validate(trainer.checkpoint(), validation, trainer.device)
            click.echo(
                f"{validation.split} after epoch {epoch.number}: mAP@0.5 {score.map50:.3f}  "
                f"mAP@0.5:0.95 {score.map50_95:.3f}  firing rate {rate:.3f}"
            )
