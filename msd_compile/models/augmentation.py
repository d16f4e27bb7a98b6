"""Training samples: zoomed, shifted, flipped, recoloured, and put together from four."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from msd_compile.data import Dataset, InputSpec
from msd_compile.models.recipe import PLAIN_ENDING, Recipe

CACHE_BYTES = 2 << 30  # of decoded samples, over all the processes that load them
LEAST_VISIBLE = 0.3  # share of an object that must stay in view for it to keep its label
GREY = 114 / 255

Key = tuple[int, int]  # an epoch, and the index of a sample
Example = tuple[Tensor, Tensor]  # an input, and its labels as [objects, corners + class]


class AugmentedSamples:
    """An example depends only on its key and the seed, so a run can resume exactly."""

    def __init__(self, dataset: Dataset, spec: InputSpec, recipe: Recipe, workers: int = 0) -> None:
        self.dataset, self.spec, self.recipe = dataset, spec, recipe
        self.workers = workers  # the processes that load them; with none, the training process does
        decoded = torch.float16.itemsize * len(dataset) * (spec.steps or 1) * np.prod(spec.shape)
        self.cache: dict[int, Example] | None = {} if decoded * max(workers, 1) <= CACHE_BYTES else None

    def __getitem__(self, key: Key) -> Example:
        epoch, index = key
        random = np.random.default_rng([self.recipe.seed, epoch, index, 1])
        _, height, width = self.spec.shape
        if epoch >= (1 - PLAIN_ENDING) * self.recipe.epochs or random.random() >= self.recipe.mosaic:
            canvas, labels = self._view(index, width, height, random)
        else:
            x, y = (int(side * random.uniform(0.3, 0.7)) for side in (width, height))
            tiles, parts = [], []
            for left, top, right, bottom in (0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height):
                tile, part = self._view(index, right - left, bottom - top, random)
                tiles.append(tile)
                parts.append(part + torch.tensor([left, top, left, top, 0]))
                index = int(random.integers(len(self.dataset)))
            canvas = torch.cat([torch.cat(tiles[:2], 2), torch.cat(tiles[2:], 2)], 1)
            labels = torch.cat(parts)
        return canvas.unflatten(0, (-1, 2)) if self.dataset.events else canvas, labels

    def _view(self, index: int, width: int, height: int, random: np.random.Generator) -> Example:
        """A random window of one sample, as [planes, height, width]."""
        planes, labels = self._load(index)
        planes, corners = self._turn(planes.float(), labels[:, :4], random)
        zoom = self.recipe.zoom ** (random.uniform(-1, 1) + random.uniform(-0.3, 0.3, 2))
        source = np.array([planes.shape[2], planes.shape[1]])
        window = np.array([width, height]) / zoom
        origin = (source - window) * random.random(2) + window * random.uniform(-0.05, 0.05, 2)

        xs, ys = (
            (start + (torch.arange(side) + 0.5) / scale) * 2 / extent - 1
            for start, side, scale, extent in zip(origin, (width, height), zoom, source, strict=True)
        )
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)[None]
        if self.dataset.events:
            view = functional.grid_sample(planes[None], grid, "nearest", align_corners=False)[0]
        else:
            view = functional.grid_sample(planes[None] - GREY, grid, align_corners=False)[0] + GREY
            view = _recolour(view, random)

        moved = (corners.numpy() - np.tile(origin, 2)) * np.tile(zoom, 2)
        cut = moved.clip(0, [width, height] * 2)
        whole, visible = ((box[:, 2:] - box[:, :2]).prod(1) for box in (moved, cut))
        kept = np.column_stack([cut, labels[:, 4]])[visible > LEAST_VISIBLE * whole]
        return view, torch.from_numpy(kept).float()

    def _turn(self, planes: Tensor, corners: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        mirror, upside_down, transpose = random.random(3) < 0.5
        symmetry = self.recipe.symmetry
        if mirror and symmetry != "none":
            planes, corners = planes.flip(2), corners[:, [2, 1, 0, 3]]
            corners[:, 0::2] = planes.shape[2] - corners[:, 0::2]
        if upside_down and symmetry == "all":
            planes, corners = planes.flip(1), corners[:, [0, 3, 2, 1]]
            corners[:, 1::2] = planes.shape[1] - corners[:, 1::2]
        if transpose and symmetry == "all":
            planes, corners = planes.transpose(1, 2), corners[:, [1, 0, 3, 2]]
        return planes, corners

    def _load(self, index: int) -> Example:
        if self.cache is not None and index in self.cache:
            return self.cache[index]
        sample = self.dataset.samples[index]
        assert sample.boxes is not None
        x, placement = sample.load(self.spec)
        boxes = placement.to_input(sample.boxes.trainable())
        labels = np.column_stack([boxes.corners, boxes.classes])
        example = torch.tensor(x).flatten(0, -3).half(), torch.from_numpy(labels).float()
        if self.cache is not None:
            self.cache[index] = example
        return example


def _recolour(image: Tensor, random: np.random.Generator) -> Tensor:
    saturation = random.uniform(0.85, 1.15)
    contrast = random.uniform(0.9, 1.1)
    brightness = random.normal(0, 0.02)
    mixing = contrast * (saturation * np.eye(3) + (1 - saturation) / 3) * random.uniform(0.98, 1.02, (3, 1))
    mixed: Tensor = torch.tensordot(torch.from_numpy(mixing).float(), image - 0.5, 1)
    return (mixed + 0.5 + brightness).clamp(0, 1)
