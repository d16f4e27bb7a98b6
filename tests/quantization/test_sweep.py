import json

import numpy as np
import pytest

import msd_compile as msd
from msd_compile import ir
from msd_compile.analysis.sweep_search import _sizes_just_past
from msd_compile.cli.sweep import _tuning_split
from msd_compile.data.scenes import write_scenes
from msd_compile.runtime.backend import find_backend
from support.sketch import EIGHTHS, NORMAL, Sketch

FRAGILE, UNUSED = "conv4", "conv6"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A classifier with one layer that hardly matters, and samples that it labelled itself."""
    folder = tmp_path_factory.mktemp("sweep")
    net = Sketch(numbers=NORMAL)
    source = net.input((12,), None, timed=False)
    spikes = net.lif(net.add(ir.Repeat(), net.conv(source, 40)))
    hidden, side = (net.lif(net.conv(spikes, 40)) for _ in range(2))
    faint = net.add(ir.Affine(np.array(1e-3), np.array(0.0)), net.conv(side, 3, bias=None))
    graph = net.finish(net.add(ir.Readout("mean"), net.add(ir.Add(), net.conv(hidden, 3, bias=None), faint)))
    x = net.rng.normal(size=(40, 12)).astype(np.float32)
    msd.save(graph, folder / "net.msd")
    np.savez(folder / "data.npz", x=x, labels=msd.compile(graph).run(x).outputs[0].argmax(1))
    return folder / "net.msd", folder / "data.npz"


def reported(cli, *arguments, exit_code=0):
    result = cli(*arguments, "--json")
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def test_points_agree_with_eval_and_fit(cli, files, tmp_path):
    report = reported(cli, "sweep", *files, "--bits", "8,2", "-o", tmp_path / "p.svg", "-o", tmp_path / "t.csv")
    points = {(point["weight_bits"], point["steps"]): point for point in report["points"]}
    assert points.keys() == {(bits, steps) for bits in (None, 8, 2) for steps in (1, 2, 4)}
    assert points[None, 4]["accuracy"] == report["baseline"] == 1
    options = ("--target", "loihi2", "--weight-bits", 2, "--steps", 2)
    alone, point = reported(cli, "eval", *files, *options), points[2, 2]
    assert (point["accuracy"], point["energy_mj"]) == (alone["accuracy"], alone["energy_mj"])
    assert point["cores"] == reported(cli, "fit", files[0], *options)["cores"]
    assert point["low"] < point["accuracy"] < point["high"]
    for point in points.values():
        for cost, key in (("energy", "energy_mj"), ("memory", "weight_bytes")):
            rivals = [other for other in points.values() if other[key] <= point[key]]
            if cost in point["pareto"]:
                assert point["accuracy"] == max(other["accuracy"] for other in rivals)
            else:
                assert any(other["accuracy"] >= point["accuracy"] for other in rivals if other is not point)
    change = {layer["name"]: layer["sensitivity"] for layer in report["layers"]}
    assert change[FRAGILE] > 100 * change[UNUSED] > 0
    assert "Pareto front" in (tmp_path / "p.svg").read_text()
    assert len((tmp_path / "t.csv").read_text().splitlines()) == 1 + len(points)


def test_the_search_saves_a_program_within_the_drop(cli, files, tmp_path):
    saved = tmp_path / "small.msd"
    report = reported(cli, "sweep", *files, "--bits", 8, "--max-drop", 0.08, "--keep-channels", "-o", saved)
    chosen, widths = report["chosen"], {scale.name: scale.bits for scale in msd.load(saved).scales}
    assert reported(cli, "eval", saved, files[1])["accuracy"] == chosen["accuracy"] >= 0.92
    assert widths == chosen["layer_bits"]
    assert widths[UNUSED] == 2 < widths[FRAGILE]


@pytest.mark.parametrize(("cost", "key"), [("energy", "energy_mj"), ("cores", "cores"), ("memory", "weight_bytes")])
def test_the_search_cuts_what_it_is_asked_to(cli, tmp_path, cost, key):
    """Each channel of the wide layer stands there four times."""
    net = Sketch(numbers=NORMAL)
    filters = np.tile(net.rng.normal(0, 1, (4, 2, 1, 1)), (4, 1, 1, 1))
    wide = net.lif(net.add(ir.Conv(filters), net.spikes(2, 24, 24)), name="wide")
    pooled = net.add(ir.Pool("sum", ir.Window((12, 12), (12, 12))), wide)
    graph = net.finish(net.add(ir.Readout("mean"), net.conv(net.add(ir.Reshape((64,)), pooled), 3)))
    x = net.rng.random((4, 24, 2, 24, 24)) < net.rng.random((24, 2, 2, 2)).repeat(12, 2).repeat(12, 3)
    files = tmp_path / "net.msd", tmp_path / "data.npz"
    msd.save(graph, files[0])
    np.savez(files[1], x=x, labels=msd.compile(graph).run(x).outputs[0].argmax(1))
    program, floats = tmp_path / "small.msd", tmp_path / "float.msd"
    options = ("--bits", 8, "--max-drop", 0.05, "--minimize", cost, "-o", program, "--save-float", floats)
    report = reported(cli, "sweep", *files, *options)
    chosen, whole = report["chosen"], report["points"][1]
    assert (report["minimize"], whole["weight_bits"], whole["channels"]) == (cost, 8, 16)
    assert chosen[key] <= 0.6 * whole[key]
    alone = reported(cli, "eval", program, files[1]) | reported(cli, "fit", program)
    assert all(alone[name] == chosen[name] for name in ("accuracy", "energy_mj", "cores"))
    assert chosen["accuracy"] >= 0.95
    assert report["channels"] == [{"name": "wide", "channels": 16, "kept": chosen["channels"]}]
    assert not msd.load(floats).is_integer
    assert msd.load(floats)["wide"].signal == msd.load(program)["wide"].signal


@pytest.mark.parametrize(("good", "finer"), [(0, [1, 2]), (3, [7, 11, 15, 19, 23, 27, 31]), (35, []), (36, [])])
def test_the_search_goes_on_between_the_last_size_that_passed_and_the_next(good, finer):
    assert _sizes_just_past(good, [3, 35, 36]) == finer


def test_a_search_that_finds_nothing_fails_and_saves_nothing(cli, tmp_path, monkeypatch):
    # The two classes differ by a weight that is zero at any width.
    net = Sketch(numbers=EIGHTHS)
    source = net.input((3,), None, timed=False)
    spikes = net.lif(net.add(ir.Repeat(), source))
    scores = net.add(ir.Conv(np.array([[1, 0.3, 0], [1, 0.3, 1e-5]])), spikes)
    msd.save(net.finish(net.add(ir.Readout("mean"), scores)), tmp_path / "net.msd")
    np.savez(tmp_path / "data.npz", x=np.ones((3, 3)), labels=[1, 1, 1])
    monkeypatch.chdir(tmp_path)
    assert reported(cli, "sweep", "net.msd", "data.npz", "--max-drop", 0.5, exit_code=1)["chosen"] is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "net.msd"]


def test_a_model_that_no_chip_holds_is_swept_on_the_cpu(cli, files, tmp_path):
    net = Sketch(numbers=EIGHTHS)
    source = net.input((12,), None, timed=False)
    spikes = net.lif(net.add(ir.Repeat(), net.conv(source, 8)), max_spikes=4)
    spikes = net.lif(net.add(ir.Activation("silu"), net.conv(spikes, 8)))
    msd.save(net.finish(net.add(ir.Readout("mean"), net.conv(spikes, 3))), tmp_path / "graded.msd")
    arguments = ("sweep", tmp_path / "graded.msd", files[1], "--bits", 8, "--steps", 4, "--no-sensitivity")
    report = reported(cli, *arguments)
    assert (report["target"], [point["cores"] for point in report["points"]]) == ("cpu", [None, None])
    assert "applies silu" in cli(*arguments, "--target", "loihi2").stderr


def test_floats_run_on_the_cpu_beside_a_back_end_for_integers(cli, files, monkeypatch):
    reference = type(find_backend("reference"))
    monkeypatch.setattr(reference, "refusals", lambda _, graph: [] if graph.is_integer else ["it is float"])
    report = reported(cli, "sweep", *files, "--bits", 8, "--steps", 4, "--no-sensitivity", "--backend", "reference")
    assert [point["weights"] for point in report["points"]] == ["float", "8 bits"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--bits", "8,9"), "2<=x<=8"),
        (("--steps", "two"), "not a valid integer"),
        (("--max-drop", 5), "one point"),
        (("--max-drop", "nan"), "one point"),
        (("-o", "best.msd"), "--max-drop"),
        (("--minimize", "cores"), "--max-drop"),
        (("--save-float", "net.msd"), "--max-drop"),
        (("--max-drop", 0.01, "--save-float", "net.pt"), ".msd"),
        (("--max-drop", 0.01, "--minimize", "cores", "--target", "cpu"), "no cores"),
        (("--max-drop", 0.01, "--fine-tune", 1), "only a spiking MSD"),
        (("--max-drop", 0.01, "--fine-tune", 1, "--keep-channels"), "Leave out --keep-channels"),
        (("--max-drop", 0.01, "--device", "cuda"), "needs --fine-tune"),
        (("-o", "plot.gif"), ".svg"),
        (("--max-drop", 0.01, "--layer-bits", "conv=4"), "--layer-bits"),
    ],
)
def test_bad_options_are_refused_before_the_work(cli, files, options, message):
    result = cli("sweep", *files, *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_the_search_never_overwrites_its_model(cli, files):
    assert "also an input" in cli("sweep", *files, "--max-drop", 0.01, "-o", files[0]).stderr


def test_a_convention_that_goes_by_each_call(cli, files):
    options = ("--bits", 8, "--steps", 4, "--no-sensitivity")
    exact, theirs = (reported(cli, "sweep", *files, *options, "--convention", c) for c in ("exact", "neurobench"))
    assert theirs["points"][0]["energy_mj"] == exact["points"][0]["energy_mj"] > 0  # no weight or input is zero


def test_a_width_that_is_refused_is_left_out(cli, tmp_path):
    """At 2 bits the middle layer has no weight above its threshold, so it never fires."""
    net = Sketch(numbers=EIGHTHS)
    source = net.input((4,))
    first = net.lif(net.add(ir.Conv(np.eye(4)), source))
    middle = net.lif(net.add(ir.Conv(3 * np.eye(4)), first), decay=0, bias=-0.25)
    votes = net.add(ir.Add(), net.conv(middle, 3), net.conv(first, 3))
    graph, x = net.finish(net.add(ir.Readout("sum"), votes)), net.next_batch(20)
    msd.save(graph, tmp_path / "net.msd")
    np.savez(tmp_path / "data.npz", x=x, labels=msd.compile(graph).run(x).outputs[0].argmax(1))
    files = tmp_path / "net.msd", tmp_path / "data.npz"
    refused = cli("compile", files[0], "--target", "loihi2", "--weight-bits", 2)
    assert refused.exit_code == 2
    assert "Give 'conv3' more bits with --layer-bits" in refused.stderr
    options = ("--bits", "8,2", "--max-drop", 0.01, "--keep-channels")
    report = reported(cli, "sweep", *files, *options, "-o", tmp_path / "small.msd")
    assert {point["weight_bits"] for point in report["points"]} == {None, 8}
    assert {scale.name: scale.bits for scale in msd.load(tmp_path / "small.msd").scales}["conv3"] == 3


@pytest.mark.parametrize(("searched", "tuned"), [("val", "train"), ("test", "train"), ("trainval", "trainval")])
def test_fine_tuning_never_learns_from_a_held_out_split(tmp_path, searched, tuned):
    write_scenes(tmp_path / "set", count=2)
    assert _tuning_split(tmp_path / "set", searched) == tuned
