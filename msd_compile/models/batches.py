"""A run's batches, in an order that depends only on its seed."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from msd_compile.errors import Error
from msd_compile.models.augmentation import AugmentedSamples, Key

Batch = tuple[Tensor, Tensor]  # one input in MSD's layout, and its labels as [batch, objects, corners + class]

NO_OBJECT = -1  # the class of a row that only pads a sample's labels
FEWEST_ROWS_ON_A_GPU = 64
MOST_WORKERS = 8


def workers_for(device: torch.device) -> int:
    # On a CPU the cores are better spent on the network than on loading.
    return 0 if device.type == "cpu" else min(MOST_WORKERS, torch.get_num_threads())


def batches_per_epoch(samples: AugmentedSamples) -> int:
    return -(-len(samples.dataset) // samples.recipe.batch)


def load_batches(samples: AugmentedSamples, first_epoch: int, *, for_cuda: bool = False) -> Iterator[Batch]:
    """The batches from `first_epoch` to the end of the run. Those `for_cuda` are pinned, and come in few shapes."""
    # One loader serves all epochs, so that its workers keep the samples that they have decoded.
    keys = (batch for epoch in range(first_epoch, samples.recipe.epochs) for batch in _shuffled(samples, epoch))
    batches = _BatchDataset(samples, few_shapes=for_cuda)
    for loaded in DataLoader(batches, None, sampler=keys, num_workers=samples.workers, pin_memory=for_cuda):
        if isinstance(loaded, Error):
            raise loaded
        x, labels = loaded
        yield x, labels


def padded_labels(labels: Sequence[Tensor], *, few_shapes: bool = False) -> Tensor:
    """Each sample's labels in one tensor. The padding has an area, so that overlaps with it are finite."""
    rows = max(1, *map(len, labels))
    if few_shapes:
        rows = max(1 << (rows - 1).bit_length(), FEWEST_ROWS_ON_A_GPU)
    padded = torch.tensor([0.0, 0, 1, 1, NO_OBJECT]).repeat(len(labels), rows, 1)
    for sample, objects in zip(padded, labels, strict=True):
        sample[: len(objects)] = objects
    return padded


def _shuffled(samples: AugmentedSamples, epoch: int) -> list[list[Key]]:
    """In full batches: a small last one would upset batch norm."""
    order = np.random.default_rng([samples.recipe.seed, epoch]).permutation(len(samples.dataset))
    order = np.resize(order, (batches_per_epoch(samples), samples.recipe.batch))
    return [[(epoch, index) for index in batch] for batch in order.tolist()]


class _BatchDataset(Dataset[Batch | Error]):
    def __init__(self, samples: AugmentedSamples, *, few_shapes: bool) -> None:
        self.samples, self.few_shapes = samples, few_shapes

    def __getitem__(self, keys: Sequence[Key]) -> Batch | Error:
        try:
            inputs, labels = zip(*(self.samples[key] for key in keys), strict=True)
        except Error as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback
        return torch.stack(inputs, -4), padded_labels(labels, few_shapes=self.few_shapes)
