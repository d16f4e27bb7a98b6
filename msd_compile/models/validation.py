"""Feeding a data set to the PyTorch network, and scoring it there, before any compilation."""

import copy
import math
from dataclasses import replace

import numpy as np
import torch

from msd_compile.data import Dataset, InputSpec
from msd_compile.detection import MeanAP, decode, match, mean_average_precision
from msd_compile.errors import Error
from msd_compile.ir.task import BoxDecoder
from msd_compile.models.checkpoint import Checkpoint
from msd_compile.models.firing import measure_firing
from msd_compile.models.sizes import STRIDES
from msd_compile.progress import track

LONG_SIDE = 256


def validate(checkpoint: Checkpoint, dataset: Dataset, device: torch.device | str = "cpu") -> tuple[MeanAP, float]:
    """The network's mAP, and its firing rate."""
    network = copy.deepcopy(checkpoint.module).to(device)
    spec, matches = input_spec(dataset, checkpoint.input_size, network.steps), []
    decoder = checkpoint.task.decoder or BoxDecoder(STRIDES)
    with torch.no_grad(), measure_firing(network) as firing:
        for sample in track(dataset.with_classes(checkpoint.task.classes).samples, "validating"):
            assert sample.boxes is not None
            x, placement = sample.load(spec)
            outputs = network(torch.tensor(x, device=device).unsqueeze(-4))
            (found,) = decode([output.cpu().numpy() for output in outputs], decoder)
            found = placement.to_source(found).at_least(*dataset.smallest_box)
            matches.append(match(found, sample.boxes.at_least(*dataset.smallest_box)))
        return mean_average_precision(matches), firing.rate().item()


def input_spec(dataset: Dataset, input_size: tuple[int, int], steps: int) -> InputSpec:
    if not dataset.events:
        return InputSpec((3, *input_size))
    spec = InputSpec((2, *input_size), sequence=True, steps=steps)
    return replace(spec, window_us=dataset.window_us, sensor=dataset.sensor)


def natural_size(dataset: Dataset) -> tuple[int, int]:
    """Height and width, padded to whole cells: the sensor's, or the least that holds the first pictures."""
    if not dataset.events:
        spec = InputSpec((3, LONG_SIDE, LONG_SIDE))
        sizes = [sample.load(spec)[1].size for sample in dataset.samples[:16]]
        width, height = np.max(sizes, axis=0).tolist()
    elif dataset.sensor:
        width, height = dataset.sensor
    else:
        raise Error(f"{dataset.name} doesn't state its sensor's size. Give --sensor WIDTHxHEIGHT.")
    cell = STRIDES[-1]
    return math.ceil(height / cell) * cell, math.ceil(width / cell) * cell
