"""Training, capture and running with a GPU. These skip where there is none."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import msd_compile as msd
from msd_compile import compiler
from msd_compile.data import InputSpec, open_dataset
from msd_compile.data.scenes import write_scenes
from msd_compile.models.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from msd_compile.models.fused import FusedLIF, fused_lif
from msd_compile.models.graph_tuning import fine_tuned
from msd_compile.models.recipe import OPTIMIZERS, Recipe
from msd_compile.models.replay import Replayer
from msd_compile.models.resume import restore_progress, save_progress
from msd_compile.models.seeded import seeded_msd
from msd_compile.models.training import Trainer
from msd_compile.passes.remove_channels import RemoveChannels
from support.msd_on_grid import grid_msd

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SMALL = ["--model", "tiny", "--size", "64x64", "--epochs", 2, "--device", "cuda"]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "shapes"
    write_scenes(folder, count=8)
    return folder


@pytest.mark.parametrize("options", [[], ["--weight-bits", 4], ["--preset", "paper", "--variant", "printed"]])
def test_the_command_writes_a_checkpoint_for_the_cpu(cli, scenes, tmp_path, options):
    result = cli("train", scenes, "-o", tmp_path / "net.safetensors", *SMALL, *options)
    assert "val after epoch 2: mAP@0.5" in result.stdout
    assert {p.device.type for p in load_checkpoint(tmp_path / "net.safetensors").module.parameters()} == {"cpu"}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("before", "after"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_any_device(scenes, tmp_path, optimizer, before, after):
    recipe = Recipe("tiny", input_size=(64, 64), epochs=3, optimizer=optimizer)
    stopped, resumed = (Trainer(open_dataset(scenes, "train"), recipe, device) for device in (before, after))
    next(stopped.run())
    save_progress(stopped, tmp_path / "run")
    restore_progress(resumed, tmp_path / "run")
    torch.testing.assert_close(resumed.model.state_dict(), stopped.model.state_dict(), check_device=False)
    assert [epoch.number for epoch in resumed.run()] == [2, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1, 1), (4, 2, 8, 9, 11), (5, 3, 33, 4, 4)])
def test_the_gpus_neuron_is_the_cpus(shape, dtype):
    pytest.importorskip("triton")
    # On a grid, so that potentials land right on the threshold and on the edges of the surrogate gradient.
    currents, incoming = torch.randint(-8, 9, (2, *shape), generator=torch.Generator().manual_seed(0)) / 8
    results = []
    for device, neuron in ("cpu", FusedLIF()), ("cuda", fused_lif(torch.device("cuda"))):
        leaf = currents.to(device, dtype, copy=True).requires_grad_()
        spikes = neuron(leaf)
        spikes.backward(incoming.to(device, dtype))
        results.append((spikes.cpu(), leaf.grad.cpu()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "options", [*({"optimizer": optimizer} for optimizer in OPTIMIZERS), {"weight_bits": 4, "firing_rate": None}]
)
def test_replayed_steps_give_the_weights_that_plain_ones_do(scenes, monkeypatch, options):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr("msd_compile.models.training.BN_MOMENTUM", 0.5)  # so that steps are alike from the start
    recipe = Recipe("tiny", input_size=(64, 64), epochs=8, batch=2, single_step=0.4, firing_rate=0.1)

    def trained():
        trainer = Trainer(open_dataset(scenes, "train"), replace(recipe, **options), "cuda")
        return list(trainer.run()), trainer.model.state_dict()

    epochs, weights = trained()
    monkeypatch.setattr(Replayer, "run", lambda _, step, mode, *tensors: step(mode, *(t.cuda() for t in tensors)))
    plain_epochs, plain_weights = trained()
    assert epochs == plain_epochs
    torch.testing.assert_close(weights, plain_weights, rtol=0, atol=0)


def test_a_run_needs_no_triton(cli, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("msd_compile.models.fused.has_triton", lambda device: False)
    assert cli("train", scenes, "-o", tmp_path / "net.safetensors", *SMALL, "--epochs", 40).exit_code == 0


def test_fine_tuning_starts_new_classes(cli, scenes, tmp_path):
    tuned = tmp_path / "net.safetensors"
    result = cli("train", scenes, "-o", tuned, "--init", "msd-n-bccd", *SMALL[2:])
    assert "new classes: circle" in result.stderr
    assert load_checkpoint(tuned).task.classes == open_dataset(scenes, "train").classes


def test_a_pruned_network_comes_back_toward_its_teacher(scenes):
    dataset, whole = open_dataset(scenes, "train"), compiler.lower(msd.load("msd-n-shapes"))
    pruned = RemoveChannels({"stage1.down.lif": range(8)})(whole)
    tuned = fine_tuned(pruned, whole, dataset, epochs=60, device=torch.device("cuda"))
    x = np.stack([sample.load(InputSpec((3, 128, 160)))[0] for sample in dataset.samples])
    wanted, before, after = (
        torch.cat([torch.tensor(logits).sigmoid().flatten() for logits in msd.compile(graph).run(x).outputs[0::2]])
        for graph in (whole, pruned, tuned)
    )
    assert (after - wanted).norm() < (before - wanted).norm()


def test_a_full_gpu_is_a_plain_error(cli, scenes, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.mem_get_info()[1])
    try:
        result = cli("train", scenes, "-o", tmp_path / "net.safetensors", "--size", 1024, "--device", "cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert result.exit_code == 2
    assert "Lower --batch" in result.stderr


def test_a_module_and_tensors_on_the_gpu_give_what_they_do_on_the_cpu():
    x = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    network = load_checkpoint("msd-n-bccd").module
    expected = msd.compile(msd.from_torch(network, x), backend="reference").run(x)
    found = msd.compile(msd.from_torch(network.cuda(), x.cuda()), backend="reference").run(x.cuda())
    np.testing.assert_equal(found.outputs, expected.outputs)
    assert all(parameter.is_cuda for parameter in network.parameters())


def test_a_seeded_network_leaves_the_gpus_random_state_alone():
    x = torch.rand(2, 3, 64, 64, device="cuda")
    before = torch.cuda.get_rng_state()
    seeded_msd("tiny", x)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("events", [False, True])
def test_counts_on_the_gpu_are_those_on_the_cpu(events):
    network, x = grid_msd(events=events, batch=2)
    counts = []
    for device in "cpu", "cuda":
        with torch.no_grad(), msd.count(module := copy.deepcopy(network).to(device)) as counted:
            module(x.to(device))
        counts.append(counted.counts)
    assert counts[0].synops > 0
    assert counts[1].layers == counts[0].layers


def test_the_commands_count_and_score_a_module_on_the_gpu(cli, scenes, tmp_path):
    network, x = grid_msd(classes=5, batch=3)
    model, inputs = tmp_path / "net.safetensors", tmp_path / "x.npy"
    save_checkpoint(Checkpoint(network, load_checkpoint("msd-n-shapes").task, (64, 64)), model)
    np.save(inputs, x.numpy())

    def on_both(*arguments):
        results = (cli(*arguments, "--pytorch", "--json", "--device", device) for device in ("cpu", "cuda"))
        return [json.loads(result.stdout) for result in results]

    here, there = on_both("energy", model, inputs)
    assert there["synops"] == here["synops"] > 0
    assert there["energy_mj"] == here["energy_mj"]
    # Trained weights are off the grid, where one rounding can flip a spike.
    here, there = on_both("eval", "msd-n-shapes", scenes)
    assert min(here["map50"], there["map50"]) > 0.9


def test_a_loader_may_give_tensors_on_the_gpu(scenes):
    program, samples = msd.compile(msd.load("msd-n-shapes")), []
    for sample in open_dataset(scenes, "val").samples:
        x, placement = sample.load(InputSpec((3, 128, 160)))
        boxes = placement.to_input(sample.boxes[:1])
        samples.append([torch.tensor(values) for values in (x, boxes.corners, boxes.classes)])

    def loader(device):
        moved = ([tensor.to(device) for tensor in sample] for sample in samples)
        return DataLoader([(x, {"boxes": boxes, "labels": labels}) for x, boxes, labels in moved], batch_size=2)

    here, there = (msd.evaluate(program, loader(device)).metrics for device in ("cpu", "cuda"))
    assert there == here
    assert here["map50"] > 0
    assert msd.energy(program, loader("cuda")).synops == msd.energy(program, loader("cpu")).synops
