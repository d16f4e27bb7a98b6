import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from PIL import Image

from msd_compile import Error, from_torch
from msd_compile.compiler import lower
from msd_compile.data import Dataset, InputSpec, Pixels, Placement, Sample, open_dataset
from msd_compile.data.scenes import write_scenes
from msd_compile.detection import Boxes
from msd_compile.ir import Conv
from msd_compile.ir.task import Preprocessing
from msd_compile.models.augmentation import AugmentedSamples
from msd_compile.models.batches import load_batches
from msd_compile.models.blocks import ConvBN
from msd_compile.models.checkpoint import load_checkpoint, save_checkpoint
from msd_compile.models.firing import QUIET_SHARE, FiringMeter, measure_firing
from msd_compile.models.loss import detection_loss
from msd_compile.models.network import MSD
from msd_compile.models.neuron import LIF
from msd_compile.models.optimizers import Muon, descend
from msd_compile.models.recipe import ASSIGNMENTS, Recipe, preset
from msd_compile.models.resume import restore_progress, save_progress
from msd_compile.models.sizes import Size
from msd_compile.models.training import Trainer, WithDenseHead
from msd_compile.models.validation import validate

SMALL = ["--model", "tiny", "--size", "64x32", "--steps", 2, "--batch", 4]
STILL = Recipe("tiny", steps=2, input_size=(64, 64), mosaic=0, zoom=1, symmetry="none")


def blocks(count):
    """Pictures of one white block on black."""
    samples = []
    for seed in range(count):
        left, top, width, height = np.random.default_rng(seed).integers([4, 4, 18, 18], [30, 30, 30, 30])
        pixels = np.zeros((64, 64, 3), np.uint8)
        pixels[top : top + height, left : left + width] = 255
        boxes = Boxes.labelled([left, top, left + width, top + height], [0])
        samples.append(Sample(str(seed), Pixels(pixels), boxes))
    return Dataset("blocks", ("block",), samples)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "shapes"
    write_scenes(folder, count=4)
    return folder


def test_training_learns_to_find_each_block_once_and_fires_less():
    narrow = Size((8, 16, 16, 16, 16), (0, 0, 0, 0), 16)
    trainer = Trainer(blocks(32), replace(STILL, size=narrow, epochs=20, learning_rate=0.03, firing_rate=0.12))
    first, *_ = trainer.run()
    score, rate = validate(trainer.checkpoint(), blocks(32))
    assert score.map50 > 0.7
    assert rate < 0.17 < first.firing_rate


@pytest.mark.parametrize("mosaic", [0, 1])
def test_boxes_follow_their_objects_through_augmentation(mosaic):
    recipe = replace(STILL, mosaic=mosaic, zoom=1.4, symmetry="all")
    samples, seen = AugmentedSamples(blocks(4), InputSpec((3, 64, 64)), recipe), []
    for epoch in range(30):
        picture, labels = samples[epoch, epoch % 4]
        white = np.pad(picture.mean(0).numpy() > 0.7, 3)
        seen.append(len(labels))
        for left, top, right, bottom in labels[:, :4].round().int().numpy() + 3:
            assert white[top + 1 : bottom - 1, left + 1 : right - 1].all()
            if not mosaic:
                assert white.sum() == white[top - 1 : bottom + 1, left - 1 : right + 1].sum()
    assert max(seen) > 1 if mosaic else set(seen) == {1}


@pytest.mark.parametrize(("allowed", "directions"), [(0.1, [1, 1, -1, -1]), (0.3, [0, 0, 0, 0])])
def test_the_penalty_lowers_busy_channels_and_raises_nearly_silent_ones(allowed, directions):
    rates = torch.tensor([0.7, 2 * QUIET_SHARE * 0.1, QUIET_SHARE * 0.1 / 2, 0], requires_grad=True)
    spikes, conv, firing = rates.view(1, 4, 1, 1).expand(2, 4, 3, 3), torch.nn.Conv2d(4, 2, 1), FiringMeter()
    firing.record(conv, (spikes,), conv(spikes))
    firing.penalty(torch.tensor(allowed)).backward()
    assert firing.rate().item() == pytest.approx(rates.mean().item())
    assert rates.grad.sign().tolist() == directions


def test_only_silent_channels_are_raised_however_far_below_the_threshold():
    levels = torch.tensor([0.7, 0.2, -30.0], requires_grad=True)
    currents, neurons, firing = levels.view(3, 1, 1).expand(2, 2, 3, 4, 4), LIF(), FiringMeter()
    firing.watch(neurons, (currents,), neurons(currents))
    firing.silence().backward()
    assert levels.grad.tolist() == pytest.approx([0, -1, -1])


def test_a_run_with_a_firing_rate_wakes_a_dead_layer():
    trainer = Trainer(blocks(8), replace(STILL, epochs=4, firing_rate=0.1))
    bias = trainer.model.network.head32.box.second.bn.bias
    torch.nn.init.constant_(bias, -30)
    list(trainer.run())
    assert (bias > -30).all()


@pytest.mark.parametrize("seed", range(3))
def test_new_classes_leave_the_boxes_and_the_known_classes_as_they_were(seed):
    start = load_checkpoint("msd-n-shapes")
    classes = tuple(map(str, np.random.default_rng(seed).permutation(["Star", "block", "circle"])))
    dataset = replace(blocks(2), classes=("block",)).with_classes(classes)
    tuned = Trainer(dataset, STILL, start=start).checkpoint()
    assert tuned.task.classes == classes

    start.module.steps = tuned.module.steps
    x = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(seed))
    before, after = start.module(x), tuned.module(x)
    torch.testing.assert_close(after[1::2], before[1::2])
    for old, new in zip(before[0::2], after[0::2], strict=True):
        for name in "Star", "circle":
            torch.testing.assert_close(new[:, classes.index(name)], old[:, start.task.classes.index(name.lower())])
        assert new[:, classes.index("block")].sigmoid().max() < 0.1


def test_a_checkpoint_that_knows_every_labelled_class_keeps_its_classes_and_size():
    start = load_checkpoint("msd-n-shapes")
    tuned = Trainer(replace(blocks(2), classes=("Square", "unused")), Recipe(), start=start).checkpoint()
    assert (tuned.task.classes, tuned.input_size) == (start.task.classes, start.input_size)


def test_the_command_fine_tunes_on_new_classes(cli, scenes, tmp_path):
    start, tuned = tmp_path / "start.safetensors", tmp_path / "tuned.safetensors"
    save_checkpoint(Trainer(replace(blocks(2), classes=("block", "star")), STILL).checkpoint(), start)
    result = cli("train", scenes, "-o", tuned, "--init", start, "--epochs", 1)
    assert "kept classes: star; dropped classes: block." in result.stderr
    checkpoint = load_checkpoint(tuned)
    assert checkpoint.task.classes == open_dataset(scenes, "train").classes
    assert max(checkpoint.input_size) == 256


def test_the_paper_preset():
    images, events = preset("paper", events=False), preset("paper", events=True)
    assert (images.optimizer, images.batch, images.mosaic, images.input_size) == ("sgd", 32, 0.5, (640, 640))
    assert (images.epochs, events.epochs) == (300, 50)
    rates = [images.learning_rate_at(progress) for progress in (0.03, 0.5, 1)]
    assert rates == pytest.approx([0.01, 0.00505, 0.0001], rel=0.01)


@pytest.mark.parametrize(
    "options", [["--preset", "paper"], ["--optimizer", "adamw", "--variant", "printed", "--assignment", "one-to-many"]]
)
def test_the_command_writes_a_checkpoint(cli, scenes, tmp_path, options):
    result = cli("train", scenes, "-o", tmp_path / "net.safetensors", *SMALL, "--epochs", 1, *options)
    assert "val after epoch 1: mAP@0.5" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["net.safetensors"]
    checkpoint = load_checkpoint(tmp_path / "net.safetensors")
    assert (checkpoint.input_size, checkpoint.module.steps, checkpoint.task.classes[0]) == ((32, 64), 2, "circle")
    assert checkpoint.task.decoder.nms == 0.6


def test_a_killed_run_resumes_to_the_same_weights(cli, scenes, tmp_path):
    def arguments(name):
        return ["train", scenes, "-o", tmp_path / f"{name}.safetensors", *SMALL, "--epochs", 8, "--split", "val"]

    code = f"import torch; torch.set_num_threads({torch.get_num_threads()}); from msd_compile.cli import main; main()"
    command = [sys.executable, "-c", code, *map(str, arguments("killed"))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("epoch 1/8") for line in process.stderr)
        process.kill()
    assert not (tmp_path / "killed.safetensors").exists()
    assert "--resume" in cli(*arguments("killed")).stderr
    assert "seed was 0 and is now 1" in cli(*arguments("killed"), "--resume", "--seed", 1).stderr
    assert "going on after epoch 1" in cli(*arguments("killed"), "--resume").stderr
    cli(*arguments("whole"))
    assert (tmp_path / "killed.safetensors").read_bytes() == (tmp_path / "whole.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "abacus"], "can't use the device 'abacus'"),
        (["--device", "meta"], "can't use the device 'meta'"),
        (["--size", "100"], "multiples of 32"),
        (["--size", "32x32", "--batch", 1], "one sample of one cell"),
        (["--split", "spare"], "no split 'spare'"),
        (["--init", "other.safetensors"], "leave out --model"),
        (["--learning-rate", "nan"], "learning rate"),
        (["--learning-rate", "1e30", "--batch", 1], "diverged"),
    ],
)
def test_bad_options_are_refused(cli, scenes, tmp_path, options, message):
    result = cli("train", scenes, "-o", tmp_path / "net.safetensors", *SMALL, *options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_classification_set_is_refused(cli, tmp_path):
    for name in "cat", "dog":
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("RGB", (32, 32)).save(tmp_path / "pets" / name / "1.png")
    result = cli("train", tmp_path / "pets", "-o", tmp_path / "net.safetensors")
    assert result.exit_code == 2
    assert "MSD is a detector" in result.stderr


def test_an_unreadable_picture_stops_the_run_unless_skipped(cli, tmp_path):
    write_scenes(tmp_path / "shapes", count=2)
    damaged = next((tmp_path / "shapes/images/train").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:3000])
    arguments = "train", tmp_path / "shapes", "-o", tmp_path / "net.safetensors", *SMALL, "--epochs", 1
    for options, code in ([], 2), (["--skip-unreadable"], 0):
        result = cli(*arguments, *options)
        assert result.exit_code == code
        assert damaged.name in result.stderr


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_gpus_workers_give_the_same_batches_and_errors(tmp_path):
    spec, recipe = InputSpec((3, 64, 64)), replace(STILL, epochs=3, batch=2, mosaic=0.5)
    here, there = (list(load_batches(AugmentedSamples(blocks(3), spec, recipe, workers), 1)) for workers in (0, 2))
    assert len(here) == 4
    torch.testing.assert_close(there, here)

    write_scenes(tmp_path / "shapes", count=1)
    dataset = open_dataset(tmp_path / "shapes", "train")
    damaged = next((tmp_path / "shapes/images/train").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:3000])
    with pytest.raises(Error, match=damaged.name) as caught:
        list(load_batches(AugmentedSamples(dataset, spec, STILL, workers=1), 0))
    assert "Traceback" not in str(caught.value)


def test_a_run_resumes_in_a_release_whose_tasks_have_more_fields(tmp_path):
    trainer = Trainer(blocks(2), STILL)
    trainer.epochs_done = 7
    save_progress(trainer, tmp_path / "run")
    state = torch.load(tmp_path / "run")
    del state["settings"]["task"]["preprocessing"]["sensor"]
    del state["settings"]["task"]["decoder"]["nms"]
    del state["settings"]["assignment"]
    torch.save(state, tmp_path / "run")
    restore_progress(resumed := Trainer(blocks(2), STILL), tmp_path / "run")
    assert resumed.epochs_done == 7


def test_events_train_with_the_sensor_and_window_of_their_data():
    @dataclass
    class Counts:
        def load(self, spec):
            counts = np.random.default_rng(0).poisson(0.2, (spec.steps, *spec.shape))
            return counts.astype(np.float32), Placement.centred(spec.sensor, spec.shape[:0:-1], enlarge=False)

    samples = [Sample("clip", Counts(), Boxes.labelled([5, 5, 25, 20], [0]))]
    dataset = Dataset("clips", ("car",), samples, events=True, sensor=(60, 30), window_us=50_000)
    trainer = Trainer(dataset, Recipe("tiny", epochs=2, batch=2, single_step=0.5))
    assert all(np.isfinite(epoch.loss) for epoch in trainer.run())
    checkpoint = trainer.checkpoint()
    assert checkpoint.example().shape == (5, 1, 2, 32, 64)
    assert checkpoint.task.preprocessing == Preprocessing(events=True, window_us=50_000, sensor=(60, 30))


@pytest.mark.parametrize("target", ["loihi2", "cpu"])
def test_the_compiler_keeps_the_kernels_that_were_trained_for_its_rounding(target):
    trainer = Trainer(blocks(4), replace(STILL, epochs=2, weight_bits=4))
    list(trainer.run())
    checkpoint = trainer.checkpoint()
    graph = lower(from_torch(checkpoint.module, checkpoint.example()), target=target, weight_bits=4)
    compiled = {node.name: node.op.weight for node in graph.nodes if isinstance(node.op, Conv)}
    for name in "stage2.down.first", "stage2.down.second", "stage3.onnb.sn.0.shortcut", "head8.box.second":
        layer = checkpoint.module.get_submodule(name)
        gain = layer.bn.weight / (layer.bn.running_var + layer.bn.eps).sqrt()
        trained = (layer.conv.weight.flatten(1) * gain[:, None]).numpy(force=True)
        whole = compiled[f"{name}.conv"].reshape(trained.shape)
        step = np.abs(trained).max(1, keepdims=True) / np.abs(whole).max(1, keepdims=True).clip(1)
        assert len(np.unique(whole)) > 4
        np.testing.assert_allclose(whole * step, trained, rtol=1e-4)


@pytest.mark.parametrize("assignment", ASSIGNMENTS)
def test_a_step_reads_no_value_so_a_gpu_never_waits_for_the_host(assignment):
    """Tensors on the meta device have shapes and no values, so reading one raises."""
    model, labels = WithDenseHead(MSD("tiny", 2, steps=2)).to("meta"), torch.empty(2, 3, 5, device="meta")
    with measure_firing(model.network) as firing:
        outputs, dense_logits = model(torch.empty(2, 3, 32, 32, device="meta"))
    weights, (learning_rate, allowed) = torch.empty(2, 2, device="meta")
    loss = detection_loss(outputs, dense_logits, labels, weights, one_to_one=assignment == "one-to-one")
    muon = Muon([module.conv.weight for module in model.modules() if isinstance(module, ConvBN)], 0.05)
    assert descend(loss + firing.penalty(allowed) + firing.silence(), [muon], learning_rate).is_meta
