"""Matrix products and norms, and the reshapes and transposes around them, which are read in place."""

import math

import numpy as np
import pytest

import msd_compile as msd
from msd_compile import ir
from msd_cpu.plan.cheaper_products import with_cheaper_products
from support.sketch import EIGHTHS, Sketch, sample


def assert_exact(graph, threads=3):
    x = sample(graph)
    expected, found = msd.Program(graph, "reference").run(x), msd.Program(graph, threads=threads).run(x)
    np.testing.assert_equal(found.outputs, expected.outputs)
    assert found.counts == expected.counts
    assert found.outputs[0].any()


def attention(s, heads, width, tokens, scale):
    x = s.spikes(heads * width, tokens)
    q, k, v = (s.add(ir.Reshape((heads, width, tokens)), s.lif(s.conv(x, heads * width, 1))) for _ in range(3))
    q, v = (s.add(ir.Transpose((0, 2, 1)), each) for each in (q, v))
    scores = s.add(ir.Affine(np.array(scale), np.zeros(())), s.add(ir.MatMul(width), q, k))
    return scores, s.add(ir.MatMul(tokens), scores, v)


@pytest.mark.parametrize(("heads", "width", "tokens"), [(1, 64, 5), (2, 32, 70), (8, 8, 49), (64, 1, 33)])
@pytest.mark.parametrize("shows_scores", [False, True])
def test_attention_equals_the_reference(heads, width, tokens, shows_scores):
    s = Sketch()
    scores, mixed = attention(s, heads, width, tokens, 0.125)
    merged = s.add(ir.Reshape((heads * width, tokens)), s.add(ir.Transpose((0, 2, 1)), s.lif(mixed)))
    assert_exact(s.finish(mixed, s.conv(merged, 64, 1), *[scores] * shows_scores))


def stored_in_any_order(s, shape):
    """Spikes of `shape`, as a view of a layer whose axes are in a random order."""
    order = tuple(map(int, s.rng.permutation(len(shape))))
    layer = s.spikes(*(shape[axis] for axis in np.argsort(order)))
    return s.add(ir.Transpose(order), layer)


@pytest.mark.parametrize("seed", range(30))
def test_a_product_of_binary_spikes_counts_their_coincidences(seed):
    s = Sketch(seed)
    heads = tuple(s.rng.choice([1, 3, 12], s.rng.integers(0, 2)).tolist())
    rows, terms, columns = s.rng.choice([1, 5, 32, 33, 70, 600], 3, replace=False).tolist()
    operands = stored_in_any_order(s, (*heads, rows, terms)), stored_in_any_order(s, (*heads, terms, columns))
    graph = s.finish(*operands, s.add(ir.MatMul(terms), *operands))
    x = tuple(np.float32(s.rng.random((4, 2, *graph[port.node].signal.shape)) < 0.5) for port in graph.inputs)
    program = msd.Program(graph, threads=int(s.rng.choice([1, 3])))
    left, right, product = program.run(x).outputs
    np.testing.assert_equal(product, left @ right)
    assert "coincidences" in {work.method for work in program.time_layers(x)}


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(("heads", "width"), [(4, 32), (3, 24), (2, 6)])
def test_the_neurons_of_attention_come_after_its_heads_are_joined(heads, width, bits):
    s = Sketch(numbers=EIGHTHS)
    _, mixed = attention(s, heads, width, 21, 2.0 ** -int(np.log2(width)))
    spikes = s.lif(s.add(ir.Affine(np.array(0.5), np.zeros(())), mixed), name="attended")
    merged = s.add(ir.Reshape((heads * width, 21)), s.add(ir.Transpose((0, 2, 1)), spikes))
    graph = s.finish(spikes, s.conv(merged, 8, 1))
    program, x = msd.compile(graph, weight_bits=bits), sample(graph)
    layers = (node for node in program.graph.nodes if isinstance(node.op, ir.Population))
    assert {node.signal.shape for node in layers} == {(heads * width, 21)}
    expected, found = msd.Program(graph, "reference").run(x, record="attended"), program.run(x, record="attended")
    assert 0 < expected.spikes["attended"].mean() < 1
    np.testing.assert_equal(found.spikes, expected.spikes)
    np.testing.assert_equal(found.outputs, expected.outputs)
    assert found.counts.synops == expected.counts.synops


@pytest.mark.parametrize(("tokens", "largest"), [(100, 100 * 8), (4, 4 * 8)])
def test_attention_takes_the_cheaper_order(tokens, largest):
    s = Sketch()
    graph, _ = with_cheaper_products(s.finish(attention(s, 1, 8, tokens, 0.3)[1]), {})
    sizes = sorted(node.signal.size for node in graph.deployed().nodes if isinstance(node.op, ir.MatMul))
    assert sizes == [min(tokens, 8) ** 2, largest]


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("shape", [(1, 64, 384), (3, 7, 5), (1, 1, 40)])
def test_a_sum_over_tokens_equals_the_reference(shape, timed):
    s = Sketch()
    tokens = s.lif(s.spikes(*shape))
    tokens = tokens if timed else s.add(ir.Readout("sum"), tokens)
    assert_exact(s.finish(s.add(ir.Pool("sum", ir.Window((shape[1], 1), (shape[1], 1))), tokens)))


def regrouped(rng, size):
    sides = []
    for _ in range(rng.integers(0, 4)):
        sides.append(int(rng.choice([side for side in range(1, size + 1) if size % side == 0])))
        size //= sides[-1]
    return (*sides, size)


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_reshapes_and_transposes_equals_the_reference(seed):
    s = Sketch(seed)
    rng, most = s.rng, int(s.rng.choice([1, 3, 300]))
    x = s.lif(s.spikes(*regrouped(rng, 720), most=most), decay=0.0, threshold=1.0, max_spikes=most)
    for _ in range(rng.integers(1, 5)):
        shape, kind = s.signal(x).shape, rng.integers(3)
        if kind == 0:
            x = s.add(ir.Transpose(tuple(map(int, rng.permutation(len(shape))))), x)
        else:
            kept = shape[:1] if kind == 1 else ()
            x = s.add(ir.Reshape((*kept, *regrouped(rng, 720 // math.prod(kept)))), x)
    assert_exact(s.finish(x, s.lif(x)))


@pytest.mark.parametrize("seed", range(30))
def test_norms_along_any_axis_are_the_references_to_a_few_roundings(seed):
    s = Sketch(seed)
    shape, kind = regrouped(s.rng, 4 * 75), ("standard", "rms", "softmax")[seed % 3]
    x = s.input(shape, None)
    if seed % 2:
        x = s.add(ir.Transpose(tuple(map(int, s.rng.permutation(len(shape))))), x)
    norm = s.add(ir.Normalize(kind, int(s.rng.integers(len(shape))), 1e-3), x)
    graph = s.finish(norm, s.add(ir.Activation("relu"), norm))
    x = np.float32(s.rng.normal(100, 3, (4, 5, *shape)))
    expected, found = msd.Program(graph, "reference").run(x), msd.Program(graph, threads=3).run(x)
    np.testing.assert_allclose(found.outputs, expected.outputs, rtol=2e-6 if kind == "softmax" else 2e-7)


def test_a_quiet_conv_finds_its_spikes_in_a_reshaped_slice():
    s = Sketch()
    part = s.add(ir.Slice(32, 48), s.lif(s.spikes(96, 200), threshold=1.0))
    graph = s.finish(s.conv(s.add(ir.Reshape((16, 1, 200)), part), 16))
    x = sample(graph, rate=0.01)
    np.testing.assert_equal(msd.Program(graph).run(x).outputs, msd.Program(graph, "reference").run(x).outputs)
