"""Spikes that pass only scales and shifts on their way to a layer stay spikes, in the counts and in the run."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import msd_compile as msd
from msd_compile import ir
from msd_compile.analysis.verification import verify
from msd_cpu.plan.layout import GraphLayout
from support.modules import Net, each, lif, linear, run, same, spikes
from support.sketch import Sketch, sample

pytestmark = pytest.mark.usefixtures("seeded")


def norm(channels, gains=(1, 2, 0.5)):
    """On a binary grid."""
    layer = nn.BatchNorm2d(channels, eps=0.25).eval()
    layer.running_var.fill_(3.75)
    layer.running_mean, layer.bias.data = torch.randint(-8, 8, (2, channels)) / 16
    layer.weight.data = torch.tensor(np.resize(gains, channels), dtype=torch.float32)
    return layer


def conv(inputs, outputs, kernel=3, kind=nn.Conv2d, **geometry):
    layer = kind(inputs, outputs, kernel, **geometry)
    for parameter in layer.parameters():
        parameter.data = torch.randint(-24, 32, parameter.shape) / 64
    return layer


def reached(layer, x):
    """The SOPs of `layer` on the spikes `x`: what it gives with a weight of 1 on every synapse."""
    ones = {"weight": torch.ones_like(layer.weight), "bias": torch.zeros_like(layer.bias)}
    return int(torch.func.functional_call(layer, ones, x.abs()).sum(dtype=torch.float64))


def cpu_paths(program):
    return {conv.method for conv in GraphLayout(program.graph.deployed(), {}).convs.values()}


def neurons_of(program):
    return [node.op for node in program.graph.nodes if isinstance(node.op, ir.Neuron)]


def sum_pool(kernel, **geometry):
    return lambda x: functional.avg_pool2d(x, kernel, divisor_override=1, **geometry)


def unchanged(x):
    return x


def random_link(rng, channels):
    """One step of a chain, and what it does to the spikes themselves."""
    scale, shift = rng.choice([0.25, 0.5, 2, 3]), rng.choice([0, 0.25, -1])
    moves = [
        nn.MaxPool2d(2, 1),
        nn.ZeroPad2d((1, 0, 2, 1)),
        nn.Upsample(scale_factor=(1, 2)),
        sum_pool(2, stride=1, padding=1),
        lambda x: x.flip(1),
        lambda x: functional.channel_shuffle(x, 2),
        lambda x: x.transpose(2, 3),
    ]
    links = [
        *((move, move) for move in moves),
        *[(norm(channels), unchanged)] * 3,
        (lambda x: x * scale + shift, unchanged),
        (nn.AvgPool2d(2, 1, 1), sum_pool(2, stride=1, padding=1)),
        (lambda x: torch.cat([x[:, :2] * scale, x[:, 2:] - shift], 1), unchanged),
    ]
    return links[rng.integers(len(links))]


@pytest.mark.parametrize("seed", range(24))
def test_any_chain_of_scales_and_shifts_costs_sops_and_runs_on_spikes(seed):
    rng = np.random.default_rng(seed)
    links = [random_link(rng, 6) for _ in range(rng.integers(1, 5))]
    # The maximum of spikes under shifts that differ from place to place is no count of spikes.
    links.sort(key=lambda link: not isinstance(link[0], nn.MaxPool2d))
    links.insert(rng.integers(2), (norm(6), unchanged))
    x = spikes(3, 2, 6, 5, 6, rate=0.2)
    values = events = x.flatten(0, 1)
    for link, on_spikes in links:
        values, events = link(values), on_spikes(events)
    last = [
        conv(6, 4, padding=1),
        conv(6, 4),
        conv(6, 4, stride=2, padding=2, dilation=2, groups=2),
        conv(6, 4, kind=nn.ConvTranspose2d, stride=2, padding=1),
        linear(values[0].numel(), 5),
    ][seed % 5]
    flat = nn.Flatten() if isinstance(last, nn.Linear) else nn.Identity()

    def forward(net, x):
        y = x.flatten(0, 1)
        for link, _ in links:
            y = link(y)
        return lif(net.last(flat(y)).unflatten(0, x.shape[:2]))

    net = Net(forward, last=last, links=nn.ModuleList(link for link, _ in links if isinstance(link, nn.Module)))
    graph = msd.from_torch(net, x)
    floats, integers = msd.compile(graph), msd.compile(graph, weight_bits=8, input_max=1)
    same(floats.run(x).outputs[0], net(x))
    for program in (floats, integers):
        counts = program.run(x).counts
        assert (counts.synops, counts.macs) == (reached(last, flat(events)), 0)
        read = [node.inputs[0] for node in program.graph.nodes if isinstance(node.op, ir.Conv)]
        assert all(program.graph[name].signal.is_events for name in read)
    assert all(neuron.integer for neuron in neurons_of(integers))
    assert (integers.run(x).outputs[0] != net(x).numpy()).mean() < 0.05


def test_batch_norm_between_spikes_and_a_conv_costs_no_macs():
    net = Net(
        lambda s, x: lif(each(s.conv, each(s.norm, x))), norm=nn.BatchNorm2d(4), conv=nn.Conv2d(4, 8, 3, padding=1)
    )
    net.norm.bias.data += 0.3
    x = spikes(4, 1, 4, 8, 8, rate=0.2)
    counts = run(net.eval(), x).counts
    assert (counts.synops, counts.macs) == (torch.conv2d(x[:, 0], torch.ones(8, 4, 3, 3), padding=1).sum(), 0)


def test_padding_before_batch_norm_leaves_one_conv_and_one_bias_a_channel():
    block = nn.Sequential(nn.ZeroPad2d(1), norm(2, gains=(1, -2)), conv(2, 8))
    x = spikes(4, 1, 2, 8, 8)
    program = msd.compile(msd.from_torch(net := Net(lambda s, x: lif(each(s.block, x)), block=block), x))
    assert [type(node.op) for node in program.graph.deployed().nodes] == [ir.Input, ir.Conv, ir.Neuron]
    assert not neurons_of(program)[0].varies_across_space
    assert cpu_paths(program) == {"scattered"}
    same(program.run(x).outputs[0], net(x))


@pytest.mark.parametrize("gains", [(1, 0, 2), (1, -2, 0.5)], ids=["no negative gain", "a negative gain"])
def test_a_max_pool_after_batch_norm(gains):
    """Under a negative gain the maximum is the minimum of the spikes."""
    layers = nn.Sequential(norm(6, gains), nn.MaxPool2d(2), conv(6, 4, padding=1))
    x, signs = spikes(3, 2, 6, 8, 8, rate=0.7), torch.where(layers[0].weight < 0, -1, 1)[:, None, None]
    result = run(net := Net(lambda s, x: lif(each(s.layers, x)), layers=layers), x)
    same(result.outputs[0], net(x))
    assert (result.counts.synops, result.counts.macs) == (reached(layers[2], layers[1](x.flatten(0, 1) * signs)), 0)


@pytest.mark.parametrize(
    "geometry",
    [dict(kernel_size=3, stride=1, padding=1, count_include_pad=False), dict(kernel_size=2, ceil_mode=True)],
    ids=["padding left out", "a last window cut short"],
)
def test_an_average_pool_whose_windows_differ_in_size(geometry):
    layers = nn.Sequential(nn.AvgPool2d(**geometry), norm(6), conv(6, 4, padding=1))
    x = spikes(3, 2, 6, 7, 7)
    graph = msd.from_torch(net := Net(lambda s, x: lif(each(s.layers, x)), layers=layers), x)
    sums = functional.avg_pool2d(x.flatten(0, 1), divisor_override=1, **geometry)
    for program in (msd.compile(graph), integers := msd.compile(graph, weight_bits=8, input_max=1)):
        result = program.run(x)
        assert (result.counts.synops, result.counts.macs) == (reached(layers[2], sums), 0)
        assert cpu_paths(program) == {"graded"}
        assert (result.outputs[0] != net(x).numpy()).mean() < 0.02
    assert neurons_of(integers)[0].integer
    assert verify(graph, [x.numpy()], backends={"cpu": {}}).total.ok


def test_a_scale_that_no_kernel_can_hold_still_costs_sops():
    gains, x = torch.rand(6, 5, 5), spikes(3, 2, 6, 5, 5)
    net = Net(lambda s, x: each(s.conv, x * gains), conv=conv(6, 4, padding=1))
    program = msd.compile(msd.from_torch(net, x))
    result = program.run(x)
    assert (result.counts.synops, result.counts.macs) == (reached(net.conv, x.flatten(0, 1)), 0)
    np.testing.assert_allclose(result.outputs[0], net(x), atol=1e-5)
    assert "'conv' runs densely" in program.graph.notes[-1]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sum_of_spikes_that_share_a_scale(sign):
    def forward(net, x):
        return net.second(x / 4 + sign * (lif(net.first(x)) / 4))

    net, x = Net(forward, first=linear(), second=linear()), spikes(4, 2, 6)
    result = run(net, x)
    same(result.outputs[0], net(x))
    second = result.counts.layers["second"]
    assert (second.synops, second.macs) == (reached(net.second, x + sign * lif(net.first(x))), 0)


def test_masked_spikes_reach_no_synapse():
    mask, x = torch.tensor([1.0, 0, 1, 1, 0, 0]), spikes(4, 2, 6)
    result = run(net := Net(lambda s, x: s.a((x / 2 + 0.25) * mask), a=linear()), x)
    same(result.outputs[0], net(x))
    assert (result.counts.synops, result.counts.macs) == (reached(net.a, x * mask), 0)


def test_scaled_spikes_that_come_back_through_a_loop():
    s = Sketch()
    previous = s.add(ir.Delay(ir.Signal((5,))), name="previous")
    neurons = s.lif(s.conv(s.spikes(3), 5, (), name="forward"), s.conv(previous, 5, (), name="back"), threshold=0.25)
    s.builder.close_loop(previous, s.add(ir.Affine(0.25, 0.0), neurons, name="quarter"))
    graph = s.finish(neurons, steps=8)
    result = msd.compile(graph).run(x := sample(graph))
    same(result.outputs[0], msd.Program(graph, "reference").run(x).outputs[0])
    back = result.counts.layers["back"]
    assert (back.synops, back.macs, back.sources) == (5 * result.outputs[0][:-1].sum(), 0, ("lif",))
    assert back.synops > 0


@pytest.mark.parametrize("options", [dict(weight_bits=8), dict(target="loihi2")], ids=["cpu", "loihi2"])
def test_membrane_shortcuts_around_padded_convs_after_batch_norm_stay_in_integers(options):
    def forward(net, x):
        total = each(net.stem, x)
        for block in net.blocks:
            total = total + each(block, lif(total))
        return lif(total[:, :, :3])

    blocks = nn.ModuleList(nn.Sequential(norm(6), conv(6, 6, padding=1)) for _ in range(2))
    net, x = Net(forward, stem=conv(2, 6, padding=1), blocks=blocks), spikes(4, 2, 2, 6, 6)
    graph = msd.from_torch(net, x)
    same(msd.compile(graph).run(x).outputs[0], net(x))
    program = msd.compile(graph, **options)
    assert [neuron.integer for neuron in neurons_of(program)] == [True] * 3
    assert (program.run(x).outputs[0] != net(x).numpy()).mean() < 0.05


def test_real_values_among_the_spikes_cost_macs():
    net = Net(lambda s, x: s.b(torch.cat([x / 2, s.a(x)], 2)), a=linear(), b=linear(12))
    result = run(net, x := spikes(4, 2, 6))
    same(result.outputs[0], net(x))
    assert result.counts.layers["b"].macs == 4 * 2 * 12 * 6
