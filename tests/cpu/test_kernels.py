"""Shapes and values at the edges of the kernels' blocks, tiles and number formats. The fuzzer covers the small ones."""

import os
import platform
import subprocess
import sys
import typing

import numpy as np
import pytest
import torch

import msd_compile as msd
from msd_compile import ir
from msd_cpu.plan.weights import blocks
from support.sketch import Sketch, sample


def assert_equals_reference(graph, x, threads=3):
    expected, found = msd.Program(graph, "reference").run(x), msd.Program(graph, threads=threads).run(x)
    np.testing.assert_equal(found.outputs, expected.outputs)
    assert found.counts == expected.counts
    assert found.outputs[0].any()


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("shape", "outputs", "options"),
    [
        ((100, 9, 11), 556, {}),  # several blocks of inputs, tiles of outputs, and a narrow last group
        ((40, 70, 50), 80, {"stride": (2, 3)}),
        ((70, 3, 900), 64, {"dilation": (1, 2)}),  # too wide for one list of 16-bit events
        ((8, 40000), 3, {"kernel": (5,)}),
        ((96, 6, 5), 264, {"groups": 3}),
        ((3000,), 130, {"kernel": ()}),
        ((2, 37, 70), 40, {"kernel": (5, 4), "stride": (2, 1)}),  # an event camera
        ((2, 9, 1500), 8, {}),
        ((33, 7, 9), 33, {"groups": 33, "kernel": (7, 7)}),
        ((50, 21, 19), 50, {"groups": 50, "kernel": (3, 5), "stride": (2, 2)}),
        ((20, 9, 43), 20, {"groups": 20, "kernel": (2, 2), "stride": (1, 3)}),
        ((20, 9, 14), 20, {"groups": 20, "dilation": (2, 3)}),
        ((3, 30, 41), 16, {"kernel": (7, 7), "stride": (3, 3), "padding": ((-1, 4), (9, -2))}),
        ((12, 5, 6), 20, {"spread": (2, 3), "kernel": (4, 4)}),
    ],
)
@pytest.mark.parametrize("most", [1, 3])
def test_convs_equal_the_reference(shape, outputs, options, most, whole):
    s = Sketch()
    graph = s.finish(s.conv(s.spikes(*shape, most=most), outputs, whole=whole, **options), steps=2)
    assert_equals_reference(graph, sample(graph, batch=1))


@pytest.mark.parametrize(("shape", "kernel"), [((50,), ()), ((5, 7, 3), (3, 3))])
def test_a_layer_one_pixel_wide_takes_real_values_over_many_steps(shape, kernel):
    s = Sketch()
    x = s.add(ir.Input(ir.Signal(shape)))
    graph = s.finish(s.conv(x, 70, kernel, padding=((0, 0),) * len(kernel)), steps=47)
    assert_equals_reference(graph, sample(graph))


@pytest.fixture(params=["events", "patterns"])
def either_way(request, monkeypatch):
    """Binary spikes go the way that costs less. Here they go each way, whatever it costs."""
    monkeypatch.setattr(blocks, "_patterns_pay", lambda *_: request.param == "patterns")


@pytest.mark.parametrize("rate", [0.3, 0.9])
@pytest.mark.parametrize("whole", [False, True])
def test_slices_and_concats_start_at_any_bit(either_way, whole, rate):
    s = Sketch()
    x = s.spikes(170, 4, 9)
    cuts = [(0, 128), (5, 29), (27, 101), (64, 65), (96, 170), (40, 56)]
    joined = s.add(ir.Concat(), *(s.add(ir.Slice(*cut), x, name="part") for cut in cuts), name="joined")
    graph = s.finish(s.conv(joined, 200, whole=whole, stride=(1, 2)), steps=2)
    assert_equals_reference(graph, sample(graph, rate=rate))


@pytest.mark.parametrize("outputs", range(16, 129, 16))
def test_every_vector_width_both_sets_and_adds(outputs, either_way):
    """Each width is compiled on its own, so each gets a check of its own."""
    s = Sketch()
    x = s.spikes(9, 5, 13)
    counts, real = s.add(ir.Add(), x, x, name="counts"), s.add(ir.Affine(0.5, 0.25), x, name="real")
    sums = []
    for source, whole, gain in ((x, False, 1), (x, True, 1), (x, True, 2), (counts, False, 1), (real, False, 1)):
        kernels = [s.rng.integers(-128, 128, (outputs, 9, side, side)) * gain for side in (1, 3)]
        convs = [ir.Conv(w if whole else w / 256, padding=((w.shape[2] // 2,) * 2,) * 2) for w in kernels]
        sums.append(s.add(ir.Add(), *(s.add(conv, source, name="conv") for conv in convs), name="sum"))
    graph = s.finish(*sums)
    assert_equals_reference(graph, sample(graph))


@pytest.mark.parametrize("most", [2, 127, 128])
@pytest.mark.parametrize("shape", [(13, 6, 40), (40, 2, 300)])
def test_graded_spikes_reach_every_reader_in_bytes_and_past_them(shape, most):
    s = Sketch()
    x = s.spikes(*shape, most=most)
    spikes = s.lif(x, decay=0.0, threshold=1.0, max_spikes=most)
    mixed = s.add(ir.Concat(), s.add(ir.Slice(3, 11), spikes, name="part"), x, spikes, name="mixed")
    graph = s.finish(
        s.conv(spikes, 20, whole=True),
        s.conv(spikes, shape[0], name="depthwise", groups=shape[0], whole=True),
        s.conv(mixed, 20, (1, 1), name="of both", whole=True),
        s.add(ir.Pool("max", ir.Window((2, 2))), spikes),
        spikes,
    )
    for values in (sample(graph, rate=0.02), sample(graph), np.full((4, 1, *shape), most, np.float32)):
        assert_equals_reference(graph, values)


@pytest.mark.parametrize("width", [127, 128])
def test_a_sum_of_spikes_never_wraps(width):
    s = Sketch()
    pool = s.add(ir.Pool("sum", ir.Window((width,))), s.spikes(9, 130))
    graph = s.finish(pool, s.conv(pool, 5, (1,)))
    assert_equals_reference(graph, sample(graph, rate=1))


def test_a_depthwise_conv_needs_no_memory_for_what_its_stride_skips():
    s = Sketch()
    far = {"stride": (10**9,) * 2, "padding": ((10**9,) * 2,) * 2}
    graph = s.finish(s.conv(s.spikes(8, 5, 5), 8, groups=8, **far))
    assert_equals_reference(graph, sample(graph))


@pytest.mark.parametrize("weight", [-128, 127, 300, -20000])
def test_sixteen_bit_sums_never_wrap(weight, either_way):
    s = Sketch()
    graph = s.finish(s.add(ir.Conv(np.full((64, 80, 3, 3), weight)), s.spikes(80, 4, 5)), steps=1)
    assert (msd.Program(graph).run(sample(graph, rate=1)).outputs[0] == weight * 80 * 9).all()


@pytest.mark.parametrize("groups", [1, 40])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_integer_weights_on_unbounded_input_round_only_once(backend, groups):
    s = Sketch()
    graph = s.finish(s.conv(s.image(40, 5, 9), 40, groups=groups, whole=True), steps=1)
    x = np.float32(s.rng.integers(-(2**22), 2**22, (1, 40, 5, 9)))
    exact = torch.conv2d(
        torch.tensor(x).double(), torch.tensor(graph["conv"].op.weight).double(), None, 1, 1, 1, groups
    )
    np.testing.assert_array_equal(msd.Program(graph, backend).run(x).outputs[0][0], exact.float())


@pytest.mark.parametrize("decay", [1, 1024, 3277, 4095, 4096])
@pytest.mark.parametrize("emits", ["spikes", "potential"])
def test_integer_neurons_are_exact_up_to_saturation(decay, emits):
    s = Sketch()
    x = s.add(ir.Input(ir.Signal((500,), (-131071, 131071))))
    graph = s.finish(s.add(ir.Neuron(decay, 3_000_001, leak=-77, integer=True, emits=emits), x))
    assert_equals_reference(graph, np.float32(s.rng.integers(-131071, 131072, (70, 2, 500))))


@pytest.mark.parametrize("decay", [1, 1024, 2048])
def test_a_negative_integer_potential_decays_toward_zero(decay):
    """With inputs this small, one unit of potential often decides a spike."""
    s = Sketch()
    x = s.add(ir.Input(ir.Signal((500,), (-2, 2))))
    neuron = ir.Neuron(decay, np.arange(500) % 70, leak=np.arange(500) % 7 - 3, integer=True)
    assert_equals_reference(s.finish(s.add(neuron, x, name="lif")), np.float32(s.rng.integers(-2, 3, (70, 2, 500))))


@pytest.mark.parametrize("function", typing.get_args(ir.Activation.__annotations__["function"]))
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_activations_are_pytorchs_to_a_few_roundings(function, backend):
    arguments = {"leaky_relu": (0.125,), "elu": (1.5,), "clip": (-1.0, 6.0)}.get(function, ())
    special = {"clip": torch.clip, "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh")}
    x = np.float32([[*np.linspace(-20, 20, 4001), -1e4, -100, 100, 1e4]])
    expected = (special.get(function) or getattr(torch.nn.functional, function))(torch.tensor(x).double(), *arguments)
    s = Sketch()
    graph = s.finish(s.add(ir.Activation(function, arguments), s.image(x.size), name="f"), steps=1)
    np.testing.assert_allclose(msd.Program(graph, backend).run(x).outputs[0][0], expected, rtol=4e-7, atol=1e-14)


def test_rounding_doesnt_depend_on_threads_or_batch():
    s = Sketch()
    spikes = s.image(3, 40, 36)
    for index, width in enumerate((24, 100, 280, 40)):
        weight = s.rng.normal(0, 1 / s.channels(spikes) ** 0.5 / 2, (width, s.channels(spikes), 3, 3))
        currents = s.add(ir.Conv(weight, stride=(1 + index % 2,) * 2), spikes, name=f"conv{index}")
        spikes = s.lif(currents, name=f"lif{index}")
    graph = s.finish(currents)
    x = np.float32(s.rng.random((5, 3, 40, 36)))
    expected = msd.compile(graph, threads=1).run(x)
    for threads in (2, 3, 16):
        program = msd.compile(graph, threads=threads)
        np.testing.assert_equal(program.run(x).outputs, expected.outputs)
        np.testing.assert_equal(program.run(x[3:4]).outputs[0], expected.outputs[0][:, 3:4])
        assert program.run(x).counts == expected.counts


def check_every_kind_of_conv():
    s = Sketch()
    x = s.spikes(27, 9, 35, most=3)
    in_bytes = s.lif(x, name="lif", max_spikes=4)
    depthwise = [s.conv(source, 27, (5, 5), name="depthwise", groups=27, stride=(1, 2)) for source in (x, in_bytes)]
    graph = s.finish(*depthwise, s.conv(in_bytes, 16, name="conv"), s.conv(in_bytes, 64, whole=True))
    assert_equals_reference(graph, sample(graph))
    s = Sketch()
    x = s.spikes(3, 40, 37)
    graph = s.finish(s.add(ir.MatMul(37), x, s.add(ir.Transpose((0, 2, 1)), x)))
    assert_equals_reference(graph, sample(graph))
    for channels, outputs, most, whole, rate in (
        (2, 128, 3, False, 0.3),
        (70, 128, 1, False, 0.3),
        (70, 128, 1, True, 0.3),
        (70, 128, 3, False, 0.3),
        (70, 160, 3, True, 0.3),
        (12, 16, 1, True, 0.04),  # some steps are scattered, and the others go by patterns
    ):
        s = Sketch()
        currents = s.conv(s.spikes(channels, 9, 35, most=most), outputs, name="conv", whole=whole)
        graph = s.finish(
            s.conv(currents, 16, (1, 1), name="dense") if channels == 2 else currents, s.lif(currents, name="lif")
        )
        assert_equals_reference(graph, sample(graph, rate=rate))


AVX2 = "+avx,+avx2,+bmi,+bmi2,+fma,+popcnt,-avx512f"


# The last lays tiles and weights out as for AVX-512, and runs on any x86: LLVM obeys the later of two flags.
@pytest.mark.parametrize(("cpu", "features"), [("generic", ""), ("haswell", AVX2), ("haswell", f"+avx512f,{AVX2}")])
def test_the_kernels_are_exact_on_other_processors(cpu, features):
    if features and platform.machine() != "x86_64":
        pytest.skip("AVX2 needs an x86 processor")
    paths = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "PYTHONPATH": paths}
    script = "import test_kernels as k, test_generated as g; k.check_every_kind_of_conv(); g.check_some_of_everything()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)


def off_grid_layer(s, name, source, outputs, kernel, **options):
    weight = s.rng.normal(0.05, 0.3, (outputs, s.channels(source), *kernel))
    return s.add(ir.Conv(weight, **options), source, name=name)


@pytest.mark.parametrize("most", [1, 3])
@pytest.mark.parametrize(
    ("shape", "outputs", "options"),
    [((16, 16, 16), 16, {}), ((32, 90, 151), 29, {"stride": (2, 3)}), ((9, 5, 700), 8, {"stride": (1, 5)})],
)
def test_narrow_layers_scatter_their_quiet_steps_and_list_the_others(shape, outputs, options, most):
    s = Sketch()
    x = s.spikes(*shape, most=most)
    graph = s.finish(s.conv(x, outputs, **options), steps=6)
    rates = np.array([0.005, 0.3, 0, 0.02, 0.9, 0.01]).reshape(-1, 1, 1, 1, 1)
    size = (6, 2, *shape)
    values = np.float32((s.rng.random(size) < rates) * s.rng.integers(1, most + 1, size))
    assert_equals_reference(graph, values)

    rounding = s.finish(off_grid_layer(s, "rough", x, outputs, (3, 3), **options), steps=6)
    whole = msd.Program(rounding, threads=1).run(values).outputs[0]
    np.testing.assert_equal(msd.Program(rounding, threads=5).run(values[3:, 1:]).outputs[0], whole[3:, 1:])


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_samples_in_batch_lanes_get_what_they_get_alone(recurrent, threads):
    s = Sketch()
    flat = s.add(ir.Reshape((50,)), s.spikes(2, 5, 5, most=2), name="flat")
    currents = [off_grid_layer(s, "fc1", flat, 300, ())]
    if recurrent:
        previous = s.add(ir.Delay(ir.Signal((300,), ir.SPIKES), steps=2), name="previous")
        currents.append(off_grid_layer(s, "back", previous, 300, ()))
    neuron = ir.Neuron(0.9, s.rng.uniform(2, 9, 300), current_decay=0.3, initial_potential=s.rng.random(300))
    hidden = s.add(neuron, *currents, name="hidden")
    if recurrent:
        s.builder.close_loop(previous, hidden)
    graph = s.finish(s.add(ir.Readout("mean"), off_grid_layer(s, "fc2", hidden, 7, ()), name="mean"), hidden, steps=11)
    program, x = msd.Program(graph, threads=threads), sample(graph, batch=101)

    together, alone = program.run(x), [program.run(x[:, n : n + 1]) for n in range(101)]
    np.testing.assert_equal(together.outputs[0], np.concatenate([result.outputs[0] for result in alone]))
    np.testing.assert_equal(together.outputs[1], np.concatenate([result.outputs[1] for result in alone], 1))
    assert together.counts == sum((result.counts for result in alone[1:]), alone[0].counts)
    assert 0.02 < together.outputs[1].mean() < 0.98
    np.testing.assert_equal(program.run(x[4:], state=program.run(x[:4]).state).outputs[0], together.outputs[0])


@pytest.mark.parametrize(("shape", "batch"), [((45,), 1), ((45,), 70), ((2, 50, 67), 3), ((9, 3, 3), 2)])
@pytest.mark.parametrize("outlier", [np.nan, np.inf, 0.5, -1, 4])
def test_one_value_out_of_bounds_is_found_wherever_it_lies(shape, batch, outlier):
    s = Sketch()
    graph = s.finish(s.add(ir.Neuron(2048, 64, integer=True), s.spikes(*shape, most=3)), steps=11)
    x = sample(graph, batch=batch)
    msd.Program(graph).run(x)
    for position in (0, s.rng.integers(x.size), x.size - 1):
        damaged = x.copy()
        damaged.flat[position] = outlier
        with pytest.raises(msd.Error, match=r"NaN or infinity|quantized for whole numbers"):
            msd.Program(graph).run(damaged)
