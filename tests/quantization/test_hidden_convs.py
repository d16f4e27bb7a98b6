"""Convs that read another conv's integer sums get 16-bit weights, and lose next to nothing by it."""

import numpy as np
import pytest

import msd_compile as msd
from msd_compile import compiler, ir
from support.sketch import NORMAL, Sketch, sample


def separable(seed, mean=0.0):
    """A pointwise conv, a depthwise one and another pointwise one, with no neuron between them."""
    s = Sketch(seed, numbers=NORMAL)
    channels, most = int(s.rng.choice([32, 50, 200])), int(s.rng.choice([1, 4]))
    source = s.spikes(channels, 9, 9, most=most)
    if seed % 2:
        gains = s.rng.choice([0, 0.01, 1, 30], (channels, 1, 1))
        source = s.add(ir.Affine(gains, np.full((channels, 1, 1), mean)), s.conv(source, channels, 1))
    spread = s.conv(source, channels, 3, groups=channels, bias=np.full(channels, mean))
    return s.finish(s.conv(spread, 128, 1, name="last"))


def conv_weights(graph):
    return [node.op.weight for node in graph.deployed().nodes if isinstance(node.op, ir.Conv)]


@pytest.mark.parametrize("mean", [0.0, 20.0])
@pytest.mark.parametrize("seed", range(8))
def test_rounding_them_costs_less_than_eight_bits_do_elsewhere(seed, mean):
    graph = separable(seed, mean)
    stages = dict(compiler.stages(graph, weight_bits=8))
    before, after = stages["fuse-host-drive"], stages["round-hidden-convs"]
    assert [conv_weights(each)[-1].dtype.kind for each in (before, after)] == ["f", "i"]
    assert np.abs(conv_weights(after)[-1]).max() < 2**15
    assert {scale.name: scale.bits for scale in after.scales}["last"] == 16
    x = sample(graph)
    exact, unrounded, rounded = (msd.Program(each).run(x).outputs[0] for each in (graph, before, after))
    assert np.linalg.norm(rounded - unrounded) < np.linalg.norm(unrounded - exact)


@pytest.mark.parametrize("seed", [0, 2, 4])
def test_they_are_exact_on_every_back_end(seed):
    graph = compiler.lower(separable(seed), weight_bits=8)
    x = sample(graph)
    x[0] = graph["x"].signal.bounds[1]
    np.testing.assert_equal(msd.Program(graph).run(x).outputs, msd.Program(graph, "reference").run(x).outputs)


def test_values_with_no_proved_range_keep_float_weights():
    s = Sketch(numbers=NORMAL)
    hidden = s.add(ir.Activation("silu"), s.conv(s.spikes(40, 6, 6), 40))
    assert conv_weights(compiler.lower(s.finish(s.conv(hidden, 8, 1)), weight_bits=8))[-1].dtype.kind == "f"
