"""Convs that choose a kernel by what they meet give the same results whichever they choose."""

import numpy as np
import pytest

import msd_compile as msd
from msd_compile import ir
from support.sketch import NORMAL, Sketch


def spikes_at_rates(rng, shape, rates, most):
    rates = np.reshape(rates, (-1,) + (1,) * (len(shape) - 1))
    return np.float32((rng.random(shape) < rates) * rng.integers(1, most + 1, shape))


def assert_exact(graph, x, threads):
    expected, found = msd.Program(graph, "reference").run(x), msd.Program(graph, threads=threads).run(x)
    np.testing.assert_equal(found.outputs, expected.outputs)
    assert found.counts == expected.counts


@pytest.mark.parametrize("seed", range(24))
def test_sums_of_spikes_are_exact_in_quiet_and_busy_steps(seed):
    s = Sketch(seed)
    rng, most = s.rng, int(s.rng.choice([1, 4, 8, 60]))
    shape = (int(rng.choice([5, 33, 70])), *rng.integers(1, 12, rng.choice([0, 2, 2])))
    x = s.spikes(*shape, most=most)
    summed = s.add(ir.Add(), x, s.add(ir.Delay(s.signal(x)), x))
    stride = tuple(rng.integers(1, 3, len(shape) - 1))
    conv = s.conv(summed, int(rng.choice([48, 64, 176])), int(rng.choice([1, 3])), whole=seed % 3 > 0, stride=stride)
    x = spikes_at_rates(rng, (6, 5, *shape), [0.01, 0.02, 0.9, 1, 0, 0], most)
    assert_exact(s.finish(conv), x, threads=int(rng.choice([1, 3])))


def test_the_choice_of_a_float_kernel_depends_on_no_other_sample_or_step():
    s = Sketch(numbers=NORMAL)
    pooled = s.add(ir.Pool("sum", ir.Window((2, 2), (2, 2))), s.spikes(70, 24, 24))
    graph = s.finish(s.conv(pooled, 64))
    x = np.float32(s.rng.random((4, 3, 70, 24, 24)) < s.rng.choice([0.02, 0.6], (4, 3, 1, 1, 1)))
    together, alone = msd.Program(graph, threads=3).run(x).outputs[0], msd.Program(graph, threads=1)
    for step, sample in np.ndindex(4, 3):
        np.testing.assert_equal(alone.run(x[step, sample][None, None]).outputs[0][0, 0], together[step, sample])


@pytest.mark.parametrize("weight", [127, -128])
@pytest.mark.parametrize("bounds", [(0, 3), (-2, 2)])
def test_sixteen_bit_sums_of_graded_spikes_never_wrap(weight, bounds):
    s = Sketch()
    graph = s.finish(s.add(ir.Conv(np.full((64, 700), weight)), s.input((700,), bounds)))
    assert_exact(graph, np.stack([np.full((4, 700), end, np.float32) for end in bounds], axis=1), threads=1)


@pytest.mark.parametrize("seed", range(12))
def test_integer_weights_on_unbounded_values_are_exact_within_sixteen_bits_and_past_them(seed):
    s = Sketch(seed)
    rng, shape = s.rng, (int(s.rng.choice([1, 2, 3, 4, 37, 96])), *s.rng.integers(12, 60, 2))
    geometry = {
        "stride": tuple(rng.integers(1, 4, 2)),
        "padding": tuple(map(tuple, rng.choice([-1, 0, 3, 9], (2, 2)))),
        "dilation": tuple(rng.integers(1, 3, 2)),
    }
    source = s.input(shape, None)
    source = s.add(ir.Activation("relu"), source) if seed % 2 else source  # which pads its pixels
    graph = s.finish(s.conv(source, 64, int(rng.choice([1, 3, 5])), whole=True, **geometry))
    x = np.float32(rng.integers(-32767, 32768, (4, 1, *shape)))
    x[(1, 0, *rng.integers(shape))], x[(3, 0, *rng.integers(shape))] = 32768, -(2.0**30)
    assert_exact(graph, x, threads=int(rng.choice([1, 3])))


def test_sums_of_sixteen_bit_values_never_wrap_thirty_two_bits():
    s = Sketch()
    graph = s.finish(s.add(ir.Conv(np.full((8, 700), 127)), s.input((700,), None)))
    assert_exact(graph, np.stack([np.full((4, 700), size, np.float32) for size in (24_000, 25_000)], axis=1), threads=1)


@pytest.mark.parametrize("seed", range(16))
def test_graded_spikes_are_exact_when_listed_with_their_values(seed):
    s = Sketch(seed)
    channels, outputs = int(s.rng.choice([24, 64, 150])), int(s.rng.choice([20, 64, 96, 160, 256]))
    most = int(s.rng.choice([2, 5, 16, 127]))
    source = s.spikes(channels, 6, 9, most=most)
    if seed % 2:  # they lie in bytes after a neuron
        source = s.lif(source, decay=0.0, threshold=1.0, max_spikes=most)
    graph = s.finish(s.conv(source, outputs, int(s.rng.choice([1, 3])), whole=seed % 4 > 0))
    x = spikes_at_rates(s.rng, (4, 2, channels, 6, 9), [0, 0.002, 0.02, 0.04], most)
    x[0, 0, :, 2, 3] = most
    assert_exact(graph, x, threads=2)


@pytest.mark.parametrize("sides", [(), (2, 2), (4, 4)])
@pytest.mark.parametrize("most", [1, 4])
def test_many_weights_on_few_pixels_are_exact(sides, most):
    s = Sketch()
    source = s.lif(s.spikes(600, *sides, most=most), decay=0.0, threshold=1.0, max_spikes=most)
    graph = s.finish(s.conv(source, 470, whole=most > 1))
    assert_exact(graph, spikes_at_rates(s.rng, (4, 1, 600, *sides), [0, 0.05, 0.3, 1], most), threads=2)


@pytest.mark.parametrize("seed", range(16))
def test_a_depthwise_conv_on_spikes_is_exact_with_eight_bit_weights(seed):
    s = Sketch(seed)
    rng, most, channels = s.rng, int(s.rng.choice([1, 4, 127])), int(s.rng.choice([5, 16, 40]))
    shape, kernel = (channels, *rng.integers(12, 45, 2)), tuple(rng.choice([2, 3, 4, 5, 7, 9], 2))
    source = s.lif(s.spikes(*shape, most=most), decay=0.0, threshold=1.0, max_spikes=most)
    geometry = {"stride": tuple(rng.choice([1, 2, 6], 2)), "padding": tuple(map(tuple, rng.integers(0, 5, (2, 2))))}
    graph = s.finish(s.conv(source, channels, kernel, groups=channels, whole=True, **geometry))
    assert_exact(graph, spikes_at_rates(rng, (4, 2, *shape), [0, 0.05, 0.5, 1], most), threads=int(rng.choice([1, 3])))
