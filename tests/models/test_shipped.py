import numpy as np
import pytest
import torch

import msd_compile as msd
from msd_compile.data import InputSpec, open_dataset
from msd_compile.data.digit_scenes import build
from msd_compile.data.scenes import shape_scenes
from msd_compile.detection import decode
from msd_compile.models.checkpoint import load_checkpoint
from msd_compile.models.shipped import SHIPPED
from msd_compile.models.validation import validate


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_checkpoints_are_small_and_can_run_on_a_chip(name):
    assert SHIPPED[name].stat().st_size < 3_000_000
    assert load_checkpoint(name).module.variant == "spiking"


def test_shapes_are_found_in_unseen_scenes():
    score, _ = validate(load_checkpoint("msd-n-shapes"), shape_scenes("test", 24))
    assert score.map50 > 0.9


def silent_layers(name, dataset):
    layers = msd.evaluate(msd.compile(msd.load(name)), dataset).counts.layers
    neurons = {name: counts for name, counts in layers.items() if counts.kind == "neurons" and counts.most_spikes}
    assert neurons
    return [name for name, counts in neurons.items() if not counts.spikes]


def test_no_layer_of_the_shapes_detector_is_dead():
    assert not silent_layers("msd-n-shapes", shape_scenes("test", 6))


def test_no_layer_of_the_blood_cell_detector_is_dead(real_data):
    assert not silent_layers("msd-n-bccd", open_dataset(real_data / "bccd", "val"))


def test_no_shape_is_boxed_twice():
    checkpoint = load_checkpoint("msd-n-shapes")
    x = np.stack([sample.load(InputSpec((3, *checkpoint.input_size)))[0] for sample in shape_scenes("test", 6).samples])
    with torch.no_grad():
        outputs = [output.numpy() for output in checkpoint.module(torch.from_numpy(x))]
    for boxes in decode(outputs, checkpoint.task.decoder, min_score=0.25):
        covered = boxes.intersections(boxes) / boxes.areas > 0.8
        assert (covered & (boxes.classes[:, None] == boxes.classes)).sum() == len(boxes) > 0


def test_blood_cells_are_found_with_few_spikes(real_data):
    score, rate = validate(load_checkpoint("msd-n-bccd"), open_dataset(real_data / "bccd", "test"))
    assert score.map50 >= 0.885
    assert rate < 0.10


def test_digits_are_found_in_unseen_recordings(real_data, tmp_path):
    build(real_data / "nmnist", tmp_path / "digits", {"train": 1, "val": 1, "test": 50})
    checkpoint = load_checkpoint("msd-n-events")
    score, _ = validate(checkpoint, open_dataset(tmp_path / "digits", "test"))
    assert checkpoint.module.steps == 5
    assert score.map50 >= 0.8
