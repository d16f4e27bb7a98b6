"""Fine-tuning a compiled MSD of any widths, on labels and on the answers of the one that it was cut from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from msd_compile import ir
from msd_compile.data import Dataset
from msd_compile.errors import Error
from msd_compile.ir import Conv, Graph, Neuron, Node
from msd_compile.ir.task import BoxDecoder
from msd_compile.ir.types import along_channels
from msd_compile.linear.convs import bias_of
from msd_compile.models.augmentation import AugmentedSamples
from msd_compile.models.batches import batches_per_epoch, load_batches, workers_for
from msd_compile.models.blocks import concat, each_step
from msd_compile.models.devices import memory_errors, mixed_precision
from msd_compile.models.fused import fused_lif, fused_norm
from msd_compile.models.loss import BOX_WEIGHT, detection_loss
from msd_compile.models.neuron import DECAY, THRESHOLD
from msd_compile.models.optimizers import descend, muon_and_adamw
from msd_compile.models.recipe import Recipe
from msd_compile.models.replay import Replayer
from msd_compile.models.sizes import STRIDES
from msd_compile.models.training import BN_FROZEN, BN_MOMENTUM, weights_of_classes
from msd_compile.models.validation import input_spec
from msd_compile.progress import track
from msd_compile.runtime.program import Program

RECIPE = Recipe(learning_rate=0.005, mosaic=0)
KERNEL_SIZE = 0.08  # the RMS of a trained MSD's kernels, ahead of their batch norms
_MSD_NEURON = Neuron(np.array(DECAY), np.array(THRESHOLD), strict=False)
_CPU = torch.device("cpu")


def check_tunable(graph: Graph, dataset: Dataset) -> None:
    """`graph` is lowered."""
    graph = graph.deployed()
    decodes_as_msd = graph.task.decoder and replace(graph.task.decoder, nms=None) == BoxDecoder(STRIDES)
    if not decodes_as_msd or not all(_is_part_of_msd(graph, node) for node in graph.nodes):
        raise Error("only a spiking MSD can be fine-tuned. Leave out --fine-tune: the repair works on any model.")
    if not any(sample.boxes is not None and len(sample.boxes.trainable()) for sample in dataset.samples):
        raise Error(f"{dataset.name} has no box to fine-tune on.")


def fine_tuned(graph: Graph, original: Graph, dataset: Dataset, epochs: int, device: torch.device = _CPU) -> Graph:
    """`graph` with other weights and biases. `dataset` numbers its classes as the graph does."""
    recipe, source = replace(RECIPE, epochs=epochs), graph[graph.inputs[0].node].signal
    steps = graph.steps or 1
    spec = input_spec(dataset, (source.shape[1], source.shape[2]), steps)
    first_batches = islice(load_batches(AugmentedSamples(dataset, spec, recipe), 0), 2)
    first = torch.cat([x for x, _ in first_batches], -4).to(device)
    network, teacher = GraphNetwork(graph.deployed(), device), _teacher(original, first)
    network.start_norms(first, steps)
    class_weights = weights_of_classes(dataset, recipe.balance).to(device)
    # A class that the data set doesn't label is the teacher's alone, or the network would unlearn it.
    label_weights = class_weights * class_weights.new_tensor([count > 0 for count in dataset.class_counts().values()])
    kernels = [network.kernels[name] for name in network.normed_convs]
    others = [parameter for parameter in network.parameters() if not any(parameter is kernel for kernel in kernels)]
    optimizers = muon_and_adamw(kernels, others, recipe.weight_decay)
    lacks_nms = graph.task.decoder is not None and graph.task.decoder.nms is None

    def learn(norms_learn: bool, x: Tensor, labels: Tensor, learning_rate: Tensor) -> Tensor:
        with mixed_precision(device):
            outputs = network.train(norms_learn)(x, steps)
        wanted = teacher(x)
        # The teacher's scores stand in for the one-to-many head, which only the trainer had.
        of_labels = detection_loss(outputs, wanted[0::2], labels, label_weights, one_to_one=lacks_nms)
        return descend(_distillation_loss(outputs, wanted, class_weights) + of_labels, optimizers, learning_rate)

    samples, replayer = AugmentedSamples(dataset, spec, recipe, workers_for(device)), Replayer(device)
    batches, length = load_batches(samples, 0, for_cuda=device.type == "cuda"), epochs * batches_per_epoch(samples)
    with memory_errors(device, "Fine-tune on another --device."):
        for index, (x, labels) in enumerate(track(batches, "Fine-tuning", length)):
            progress = index / length
            learning_rate = torch.tensor(recipe.learning_rate_at(progress))
            if not replayer.run(learn, progress < BN_FROZEN, x, labels, learning_rate).isfinite():
                raise Error("fine-tuning diverged. Leave out --fine-tune.")
    ops = network.cpu().ops()
    return replace(graph, nodes=tuple(replace(node, op=ops.get(node.name, node.op)) for node in graph.nodes))


def _teacher(graph: Graph, samples: Tensor) -> Callable[[Tensor], Sequence[Tensor]]:
    """The outputs of `graph`, on the device of `samples`. On a CPU the compiled program is faster than PyTorch."""
    if samples.device == _CPU:
        program = Program(graph)
        return lambda x: [torch.tensor(output) for output in program.run_samples(x).outputs]
    network, steps = GraphNetwork(graph.deployed(), samples.device), graph.steps or 1
    network.start_norms(samples, steps)
    return partial(network.requires_grad_(False), steps=steps)


def _distillation_loss(outputs: Sequence[Tensor], wanted: Sequence[Tensor], class_weights: Tensor) -> Tensor:
    """Each cell learns the teacher's scores, and its box as far as the teacher sees an object there."""
    by_class, losses, objects = class_weights[:, None, None], [], []
    for scale in range(0, len(outputs), 2):
        scores = wanted[scale].sigmoid()
        sides, wanted_sides = (functional.softplus(maps[scale + 1].float()) for maps in (outputs, wanted))
        presence = (scores * by_class).amax(1)
        misfit = (sides - wanted_sides).abs().sum(1) / wanted_sides.sum(1).clamp(min=1e-3)
        of_scores = functional.binary_cross_entropy_with_logits(
            outputs[scale].float(), scores, by_class, reduction="sum"
        )
        losses.append(of_scores + BOX_WEIGHT * (misfit * presence).sum())
        objects.append(presence.sum())
    return torch.stack(losses).sum() / torch.stack(objects).sum().clamp(min=1)


class GraphNetwork(nn.Module):
    """A lowered MSD in PyTorch, with a batch norm ahead of each population again. Values are [time, batch, ...]."""

    def __init__(self, graph: Graph, device: torch.device = _CPU) -> None:
        super().__init__()
        self.graph, self.lif = graph, fused_lif(device)
        convs = {node.name: node.op for node in graph.nodes if isinstance(node.op, Conv)}
        self.convs_of = {node.name: _convs_into(graph, node) for node in graph.nodes if isinstance(node.op, Neuron)}
        self.normed_convs = [name for names in self.convs_of.values() for name in names]
        self.kernels = {name: _parameter(conv.weight, device) for name, conv in convs.items()}
        self.biases = {
            name: _parameter(bias_of(conv), device) for name, conv in convs.items() if name not in self.normed_convs
        }
        self.norms = {
            name: fused_norm(nn.BatchNorm2d(graph[name].signal.shape[0], 1e-4, BN_MOMENTUM, device=device))
            for name in self.convs_of
        }
        # Layers' names have dots, which a ModuleDict refuses.
        self._registered = nn.ParameterList([*self.kernels.values(), *self.biases.values(), *self.norms.values()])
        self._starting = False

    @torch.no_grad()
    def start_norms(self, x: Tensor, steps: int) -> None:
        """Set each norm to the statistics of the samples `x`, so that the network computes what the graph does."""
        self._starting = True
        self.eval()(x, steps)
        self._starting = False

    def forward(self, x: Tensor, steps: int) -> list[Tensor]:
        x = x.movedim(-3, -1).contiguous().movedim(-1, -3)
        values: dict[str, Tensor] = {}
        for node in self.graph.nodes:
            inputs = [values[name] for name in node.inputs] or [x if node.signal.timed else x[None]]
            values[node.name] = self._compute(node, inputs, steps)
        return [values[port.node][0] for port in self.graph.outputs]

    @torch.no_grad()
    def ops(self) -> dict[str, ir.Op]:
        """Its convs and neurons as they are now, with the norms folded in."""
        ops: dict[str, ir.Op] = {}
        for name, bias in self.biases.items():
            ops[name] = self._conv_with(name, self.kernels[name], bias.numpy())
        for name, norm in self.norms.items():
            assert norm.running_mean is not None
            assert norm.running_var is not None
            gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            shift = (norm.bias - gain * norm.running_mean).numpy()
            ops[name] = replace(_MSD_NEURON, bias=along_channels(shift, self.graph[name].signal.shape))
            for conv in self.convs_of[name]:
                ops[conv] = self._conv_with(conv, self.kernels[conv] * gain[:, None, None, None], None)
        return ops

    def _conv_with(self, name: str, kernel: Tensor, bias: ir.Array | None) -> Conv:
        conv = self.graph[name].op
        assert isinstance(conv, Conv)
        return replace(conv, weight=kernel.detach().numpy(), bias=bias)

    def _compute(self, node: Node, inputs: list[Tensor], steps: int) -> Tensor:
        x = inputs[0]
        match op := node.op:
            case Conv():
                kernel, bias, padding = self.kernels[node.name], self.biases.get(node.name), _padding(op.window)
                return each_step(lambda frames: functional.conv2d(frames, kernel, bias, op.stride, padding), x)
            case Neuron():
                current = reduce(torch.add, inputs)
                current = self._start_norm(node, current) if self._starting else current
                spikes: Tensor = self.lif(each_step(self.norms[node.name], current).expand(steps, -1, -1, -1, -1))
                return spikes
            case ir.Pool(window=window):
                return each_step(lambda f: functional.max_pool2d(f, window.kernel, window.stride, _padding(window)), x)
            case ir.Slice():
                return x[:, :, op.start : op.stop]
            case ir.Concat():
                return concat(inputs)
            case ir.Resample():
                return each_step(lambda frames: functional.interpolate(frames, node.signal.shape[1:]), x)
            case ir.Readout():
                return x.mean(0, keepdim=True)
        return x  # the input, or a Repeat: a static current is normalised once, and repeated by its neurons

    def _start_norm(self, node: Node, current: Tensor) -> Tensor:
        """Bring the kernels to the size that the learning rate is meant for. Returns the current that they now give."""
        assert isinstance(node.op, Neuron)
        names, norm = self.convs_of[node.name], self.norms[node.name]
        sizes = torch.cat([self.kernels[name].flatten(1) for name in names], 1).square().mean(1).sqrt()
        scale = torch.where(sizes > 0, KERNEL_SIZE / sizes, 1)
        for name in names:
            self.kernels[name].mul_(scale[:, None, None, None])
        current = current * scale[:, None, None]
        variance, mean = torch.var_mean(current, (0, 1, 3, 4))
        convs = (op for name in names if isinstance(op := self.graph[name].op, Conv))
        bias = node.op.bias.ravel() + sum(map(bias_of, convs))
        norm.running_mean, norm.running_var = mean, variance
        norm.weight.copy_((variance + norm.eps).sqrt() / scale)
        norm.bias.copy_(mean / scale + mean.new_tensor(bias))
        return current


def _parameter(values: ir.Array, device: torch.device) -> nn.Parameter:
    tensor = torch.tensor(values, dtype=torch.float32, device=device)
    return nn.Parameter(tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor)


def _padding(window: ir.Window) -> list[int]:
    return [before for before, _ in window.padding]


def _convs_into(graph: Graph, neurons: Node) -> list[str]:
    return [graph[name].inputs[0] if isinstance(graph[name].op, ir.Repeat) else name for name in neurons.inputs]


def _is_part_of_msd(graph: Graph, node: Node) -> bool:
    match op := node.op:
        case Neuron():
            convs = _convs_into(graph, node)
            has_own_convs = all(isinstance(graph[name].op, Conv) and graph.is_private(name) for name in convs)
            return has_own_convs and not op.varies_across_space and replace(op, bias=np.zeros(())).equals(_MSD_NEURON)
        case Conv(groups=1, window=window) | ir.Pool(reduce="max", window=window):
            return window.is_gapless and all(before == after >= 0 for before, after in window.padding)
        case ir.Resample():
            return all(axis == tuple(index // 2 for index in range(len(axis))) for axis in op.indices)
        case ir.Concat(axis=0) | ir.Readout(reduce="mean") | ir.Input() | ir.Repeat() | ir.Slice():
            return True
    return False
