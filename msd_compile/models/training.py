"""Training an MSD on a detection data set."""

import copy
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from msd_compile.counting.player import usable_device
from msd_compile.data import Dataset
from msd_compile.errors import Error
from msd_compile.ir.task import BoxDecoder, Preprocessing, Task
from msd_compile.models.augmentation import AugmentedSamples
from msd_compile.models.batches import Batch, batches_per_epoch, load_batches, workers_for
from msd_compile.models.blocks import RARE_OBJECT_LOGIT
from msd_compile.models.checkpoint import Checkpoint
from msd_compile.models.devices import memory_errors, mixed_precision
from msd_compile.models.fine_tuning import has_new_classes, network_for
from msd_compile.models.firing import measure_firing
from msd_compile.models.fused import fuse
from msd_compile.models.loss import detection_loss
from msd_compile.models.network import MSD
from msd_compile.models.optimizers import descend, make_optimizers
from msd_compile.models.recipe import Recipe
from msd_compile.models.replay import Replayer
from msd_compile.models.rounding import FakeQuantizer
from msd_compile.models.sizes import STRIDES
from msd_compile.models.validation import input_spec, natural_size
from msd_compile.progress import track

BN_MOMENTUM = 0.03
BN_FROZEN = 0.9  # share of the run after which the network learns with the statistics that it will be run with
CHECK_EVERY = 64  # steps between looks for divergence, each of which makes the host wait for the device
MOST_CLASS_WEIGHT = 5.0
NMS_IOU = 0.6  # two cells can tie for an object, and then both report it
RATE_EVERY = 4  # the penalty acts rarely and harder: added at every step, bfloat16 would round it away
RATE_WEIGHT = 300.0
SILENCE_WEIGHT = 0.01  # of the mean current of each channel that a whole batch left silent
FRESH_RATE = 0.25  # about how often an untrained MSD fires; the allowed rate sinks from here
RATE_REACHED = 0.5  # share of the run after which the allowed rate is the recipe's


@dataclass(frozen=True)
class Epoch:
    number: int  # from 1
    loss: float
    firing_rate: float


@dataclass(frozen=True)
class _Mode:
    """All that decides which operations a step runs."""

    steps: int
    norm_momentum: float
    norms_learn: bool
    measures_firing: bool


class WithDenseHead(nn.Module):
    """An MSD and the one-to-many head that only training needs."""

    def __init__(self, network: MSD) -> None:
        super().__init__()
        self.network = network
        self.dense = nn.ModuleList(nn.Conv2d(c, network.classes, 3, padding=1) for c in network.size.widths[2:])
        for name, parameter in self.dense.named_parameters():
            nn.init.constant_(parameter, RARE_OBJECT_LOGIT if name.endswith("bias") else 0.0)

    def forward(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        outputs, dense_logits = [], []
        for currents, head, dense in zip(self.network.features(x), self.network.heads, self.dense, strict=True):
            spikes = head.lif(currents)
            outputs += [head.classes(spikes), head.box(spikes)]
            dense_logits.append(dense(sum(spikes.unbind(0)) / len(spikes)))
        return outputs, dense_logits


class Trainer:
    """One run. `start` gives the weights to fine-tune; without it the network is new.

    If `start` knows all of the data set's classes, it keeps its own classes and input size. If not, it takes the
    data set's.
    """

    def __init__(self, dataset: Dataset, recipe: Recipe, device: str = "cpu", start: Checkpoint | None = None) -> None:
        _check_trainable(dataset, start)
        self.device = usable_device(device)
        torch.manual_seed(recipe.seed)
        trained_size = None
        if start is None:
            network = MSD(recipe.size, len(dataset.classes), 5 if dataset.events else 4, recipe.variant, dataset.events)
        elif has_new_classes(start, dataset):
            network = network_for(start, dataset.classes)
        else:
            network, trained_size = copy.deepcopy(start.module), start.input_size
            dataset = dataset.with_classes(start.task.classes)
        network.steps = recipe.steps or network.steps
        self.input_size = recipe.input_size or trained_size or natural_size(dataset)
        if recipe.batch == 1 and max(self.input_size) == STRIDES[-1]:
            raise Error("batch norm can't learn from one sample of one cell. Raise --batch or --size.")
        self.recipe, self.epochs_done = recipe, 0
        preprocessing = Preprocessing(dataset.events, dataset.window_us, dataset.sensor)
        self.task = Task(dataset.classes, preprocessing, BoxDecoder(STRIDES, nms=NMS_IOU))
        self._plain, self.steps = network, network.steps
        spec = input_spec(dataset, self.input_size, network.steps)
        self.samples = AugmentedSamples(dataset, spec, recipe, workers_for(self.device))

        self.model = WithDenseHead(copy.deepcopy(network)).train()
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        fuse(self.model)
        self._norms = [module for module in self.model.modules() if isinstance(module, nn.BatchNorm2d)]
        self._new_task = trained_size is None
        self.class_weights = weights_of_classes(dataset, recipe.balance).to(self.device)
        self.rounding = FakeQuantizer(self.model.network, recipe.weight_bits) if recipe.weight_bits else None
        self._replayer = Replayer(self.device)
        self.optimizers = make_optimizers(self.model, recipe)

    def run(self) -> Iterator[Epoch]:
        """Train the epochs that are left, yielding after each."""
        batches = load_batches(self.samples, self.epochs_done, for_cuda=self.device.type == "cuda")
        while self.epochs_done < self.recipe.epochs:
            with memory_errors(self.device, "Lower --batch, --size or --steps."):
                epoch = self._epoch(batches)
            self.epochs_done = epoch.number
            yield epoch

    def checkpoint(self) -> Checkpoint:
        """The network as it is now, in plain PyTorch, on the CPU and in eval mode."""
        network = copy.deepcopy(self._plain)
        network.load_state_dict(self.model.network.state_dict() | self._rounded_kernels())
        return Checkpoint(network.eval(), self.task, self.input_size)

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"epochs_done": self.epochs_done, "model": self.model.state_dict(), "optimizers": optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epochs_done = state["epochs_done"]
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            # The saved settings may be those for another device.
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
        self._replayer.forget()

    def _rounded_kernels(self) -> dict[str, Tensor]:
        return self.rounding.kernels() if self.rounding else {}

    def _epoch(self, batches: Iterator[Batch]) -> Epoch:
        if self.rounding:
            self.rounding.choose_scales()
            self._replayer.forget()  # a recorded step holds the scales that it was recorded with
        number, length = self.epochs_done + 1, batches_per_epoch(self.samples)
        totals = torch.zeros(3, device=self.device)
        for index, (x, labels) in enumerate(track(islice(batches, length), f"epoch {number}", length)):
            totals += self._step(x, labels, index)
            # A neuron turns NaN into silence, so only the gradient's norm may show it.
            if (length - 1 - index) % CHECK_EVERY == 0 and not totals.isfinite().all():
                raise Error(f"training diverged in epoch {number}. Try a lower --learning-rate.")
        losses, rates, _ = totals.tolist()
        return Epoch(number, losses / length, rates / len(range(0, length, RATE_EVERY)))

    def _step(self, x: Tensor, labels: Tensor, index: int) -> Tensor:
        """Learn from the epoch's batch `index`."""
        per_epoch = batches_per_epoch(self.samples)
        progress = (self.epochs_done + index / per_epoch) / self.recipe.epochs
        # On a new task the statistics mean nothing, so the first batches replace them.
        share_of_batch = 1 / (self.epochs_done * per_epoch + index + 1)
        single_step = progress < self.recipe.single_step
        if single_step and self._plain.events:
            x = x[index % len(x), None]
        mode = _Mode(
            steps=1 if single_step else self.steps,
            norm_momentum=max(BN_MOMENTUM, share_of_batch) if self._new_task else BN_MOMENTUM,
            norms_learn=progress < BN_FROZEN,
            measures_firing=index % RATE_EVERY == 0,
        )
        schedule = torch.tensor([self.recipe.learning_rate_at(progress), self._allowed_rate(progress)])
        return self._replayer.run(self._learn, mode, x, labels, schedule)

    def _learn(self, mode: _Mode, x: Tensor, labels: Tensor, schedule: Tensor) -> Tensor:
        """Gives the loss, the firing rate or 0, and the gradient's norm."""
        learning_rate, allowed_rate = schedule
        self.model.network.steps = mode.steps
        for norm in self._norms:
            norm.momentum = mode.norm_momentum
            norm.train(mode.norms_learn)
        with measure_firing(self.model.network) if mode.measures_firing else nullcontext() as firing:
            objective = loss = self._loss(x, labels)
        if firing and self.recipe.firing_rate is not None:
            penalty = RATE_WEIGHT * firing.penalty(allowed_rate) + SILENCE_WEIGHT * firing.silence()
            objective = loss + RATE_EVERY * penalty
        gradient_norm = descend(objective, self.optimizers, learning_rate)
        return torch.stack([loss.detach(), firing.rate() if firing else torch.zeros_like(loss), gradient_norm])

    def _loss(self, x: Tensor, labels: Tensor) -> Tensor:
        x = x.movedim(-3, -1).contiguous().movedim(-1, -3)
        kernels = {f"network.{name}": kernel for name, kernel in self._rounded_kernels().items()}
        with mixed_precision(self.device):
            outputs, dense_logits = torch.func.functional_call(self.model, kernels, x) if kernels else self.model(x)
        one_to_one = self.recipe.assignment == "one-to-one"
        return detection_loss(outputs, dense_logits, labels, self.class_weights, one_to_one=one_to_one)

    def _allowed_rate(self, progress: float) -> float:
        goal = self.recipe.firing_rate or 1.0
        return goal + max(FRESH_RATE - goal, 0) * max(1 - progress / RATE_REACHED, 0)


def _check_trainable(dataset: Dataset, start: Checkpoint | None) -> None:
    if not dataset.has_boxes:
        raise Error(
            f"{dataset.name} labels whole samples, but MSD is a detector and learns from boxes. "
            "Train a classifier with your own code, then compile it with msd.from_torch."
        )
    if not any(sample.boxes is not None and len(sample.boxes.trainable()) for sample in dataset.samples):
        raise Error(f"the {dataset.split} split of {dataset.name} has no box to learn from.")
    if start and start.module.events != dataset.events:
        holds, takes = ("events", "images") if dataset.events else ("images", "events")
        raise Error(f"{dataset.name} holds {holds}, but the network to start from takes {takes}.")


def weights_of_classes(dataset: Dataset, balance: float) -> Tensor:
    """Rarity to the power `balance`, scaled so that the average object weighs one."""
    counts = torch.tensor(list(dataset.class_counts().values())).clamp(min=1)
    rarity = counts.float() ** -balance
    return (rarity * counts.sum() / (rarity * counts).sum()).clamp(max=MOST_CLASS_WEIGHT)
