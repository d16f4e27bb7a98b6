"""Generated scenes of labelled shapes, for the demo and for tests.

`python -m msd_compile.data.scenes FOLDER` writes them as a YOLO data set.
"""

import colorsys
from pathlib import Path

import click
import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from msd_compile.data.dataset import Dataset, Sample
from msd_compile.data.images import Pixels
from msd_compile.detection import Boxes
from msd_compile.errors import Error
from msd_compile.files import atomic_path
from msd_compile.progress import track

SHAPES = ("circle", "square", "triangle", "star", "cross")
# Each split draws from its own range of seeds.
SPLITS = {"test": range(300), "val": range(1_000_000, 1_000_200), "train": range(2_000_000, 2_004_000)}
MOST_HIDDEN = 0.25  # share of a shape's box that another's may cover
SMOOTHING = 3  # shapes are drawn this many times larger, then reduced

Colour = tuple[int, ...]


def draw_scene(seed: int, height: int = 384, width: int = 480) -> tuple[NDArray[np.uint8], Boxes]:
    """A cluttered picture [height, width, 3] with up to six shapes, and their boxes."""
    random = np.random.default_rng(seed)
    dark = random.random() < 0.5
    picture = _background(random, width, height, dark)
    corners, classes = np.empty((0, 4)), list[int]()
    for _ in range(random.integers(3, 9)):
        kind = int(random.integers(len(SHAPES)))
        outline = _outline(SHAPES[kind], random) * min(height, width) * random.uniform(0.085, 0.21)
        outline -= outline.min(0)
        origin = random.uniform(0, (width, height) - outline.max(0)).astype(int)
        box = np.concatenate([origin, origin + outline.max(0)])
        if len(classes) == 6 or _hides(Boxes.labelled(box, [kind]), Boxes.labelled(corners, classes)):
            continue
        mask = Image.new("L", tuple(SMOOTHING * (outline.max(0).astype(int) + 1)))
        ImageDraw.Draw(mask).polygon((outline * SMOOTHING).ravel().tolist(), fill=255)
        colour = _colour(random, (0.45, 1), (0.7, 1) if dark else (0.35, 0.9))
        picture.paste(colour, tuple(origin.tolist()), mask.reduce(SMOOTHING))
        corners, classes = np.vstack([corners, box]), [*classes, kind]
    return np.array(picture), Boxes.labelled(corners, classes)


def shape_scenes(split: str = "test", count: int | None = None) -> Dataset:
    """The first `count` scenes of a split, in memory."""
    scenes = {seed: draw_scene(seed) for seed in SPLITS[split][:count]}
    samples = [Sample(f"scene{seed}", Pixels(pixels), boxes) for seed, (pixels, boxes) in scenes.items()]
    return Dataset("shapes", SHAPES, samples, split)


def write_scenes(folder: Path, count: int | None = None) -> None:
    """Write the first `count` scenes of each split in YOLO's layout."""
    if folder.exists():
        raise Error(f"{folder} exists already. Name a new folder.")
    with atomic_path(folder) as draft:
        for split, seeds in SPLITS.items():
            images, labels = draft / "images" / split, draft / "labels" / split
            images.mkdir(parents=True)
            labels.mkdir(parents=True)
            for seed in track(seeds[:count], split):
                pixels, boxes = draw_scene(seed)
                Image.fromarray(pixels).save(images / f"scene{seed}.jpg", quality=92)
                extent = pixels.shape[1::-1]
                centres = boxes.corners[:, :2] + boxes.sizes / 2
                rows = np.column_stack([boxes.classes, centres / extent, boxes.sizes / extent])
                np.savetxt(labels / f"scene{seed}.txt", rows, "%d %.5f %.5f %.5f %.5f")
        index = {split: f"images/{split}" for split in SPLITS} | {"names": list(SHAPES)}
        (draft / "data.yaml").write_text(yaml.safe_dump(index), encoding="utf-8")


def _outline(shape: str, random: np.random.Generator) -> NDArray[np.float64]:
    """A shape's corners, about 1 from its middle, turned and a little squashed."""
    if shape == "cross":
        arm = np.array([0.3 - 0.3j, 1 - 0.3j, 1 + 0.3j])
        points = np.concatenate([arm * 1j**quarter for quarter in range(4)])
    else:
        radii = {"circle": [0.9] * 48, "square": [1.1] * 4, "triangle": [1.15] * 3, "star": [1.1, 0.48] * 5}[shape]
        points = np.array(radii) * np.exp(2j * np.pi * np.arange(len(radii)) / len(radii))
    points = (points.real + 1j * points.imag * random.uniform(0.88, 1)) * np.exp(2j * np.pi * random.random())
    return np.column_stack([points.real, points.imag])


def _hides(box: Boxes, others: Boxes) -> bool:
    return bool((box.intersections(others) > MOST_HIDDEN * np.minimum(box.areas, others.areas)).any())


def _background(random: np.random.Generator, width: int, height: int, dark: bool) -> Image.Image:
    """Soft patches of colour under stray lines and specks."""
    patches = [_colour(random, (0, 0.35), (0.08, 0.4) if dark else (0.78, 1)) for _ in range(20)]
    picture = Image.fromarray(np.array(patches, np.uint8).reshape(4, 5, 3))
    picture = picture.resize((width, height), Image.Resampling.BICUBIC)
    pen, unit = ImageDraw.Draw(picture), min(height, width) / 128
    for _ in range(random.integers(4, 14)):
        ends = random.uniform(0, (width, height)) + random.normal(0, 25 * unit, (2, 2))
        pen.line(ends.ravel().tolist(), _colour(random, (0, 0.7), (0.3, 0.9)), round(unit * random.uniform(0.6, 1.6)))
    for _ in range(random.integers(10, 40)):
        x, y = random.uniform(0, (width, height))
        side = unit * random.uniform(1, 3.5)
        pen.ellipse((x, y, x + side, y + side), _colour(random, (0, 0.9), (0.3, 1)))
    return picture


def _colour(random: np.random.Generator, saturation: tuple[float, float], value: tuple[float, float]) -> Colour:
    channels = colorsys.hsv_to_rgb(random.random(), random.uniform(*saturation), random.uniform(*value))
    return tuple(round(255 * channel) for channel in channels)


@click.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--count", type=click.IntRange(min=1), help="At most this many scenes a split.")
def main(folder: Path, count: int | None) -> None:
    """Write generated scenes of shapes to FOLDER, as a YOLO data set."""
    try:
        write_scenes(folder, count)
    except Error as error:
        raise click.UsageError(str(error)) from error


if __name__ == "__main__":
    main()
