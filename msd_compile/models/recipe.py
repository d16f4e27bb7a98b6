"""The settings of a training run. Importing this doesn't import torch."""

import math
from dataclasses import dataclass

from msd_compile.errors import Error
from msd_compile.models.sizes import STRIDES, Size

PRESETS = ("quick", "paper")
OPTIMIZERS = ("muon", "adamw", "sgd")
SYMMETRIES = ("none", "mirror", "all")
ASSIGNMENTS = ("one-to-one", "one-to-many")
WARM_UP = 0.03  # share of the run over which the learning rate rises
FINAL_SHARE = 0.01  # of the learning rate, at the end of its cosine
PLAIN_ENDING = 0.1  # share of the run, at its end, with no mosaic


@dataclass(frozen=True)
class Recipe:
    size: str | Size = "n"
    variant: str = "spiking"
    steps: int | None = None  # None: 4 for images, 5 for events
    input_size: tuple[int, int] | None = None  # height and width. None: the sensor, or pictures 256 long
    epochs: int = 100
    batch: int = 8
    optimizer: str = "muon"
    learning_rate: float = 0.01
    weight_decay: float = 0.05
    # The neuron forgets so fast that one step teaches most of what T do, so this share of the run shows only one.
    single_step: float = 0.85
    balance: float = 0.5  # a class's loss is weighted by its rarity to this power
    mosaic: float = 0.5  # how often a sample is put together from four
    zoom: float = 1.15  # samples are scaled by up to this factor, either way
    symmetry: str = "mirror"  # "all" adds upside-down and quarter turns
    assignment: str = "one-to-one"  # "one-to-many": several cells report an object, and NMS keeps one
    firing_rate: float | None = None  # the operation-weighted rate above which firing is penalised
    weight_bits: int | None = None  # train through the compiler's rounding to this many bits
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise Error(f"the {name.replace('_', ' ')} must be a finite number, not {value}.")
        if self.input_size and any(side % STRIDES[-1] for side in self.input_size):
            height, width = self.input_size
            raise Error(f"MSD's input sides are multiples of {STRIDES[-1]}, so it can't take {width}x{height}.")

    def learning_rate_at(self, progress: float) -> float:
        """A short warm-up, then a cosine. `progress` runs from 0 to 1."""
        fall = (1 + math.cos(math.pi * progress)) / 2
        return self.learning_rate * (FINAL_SHARE + (1 - FINAL_SHARE) * fall) * min(1, 0.1 + progress / WARM_UP)


def preset(name: str, events: bool, fine_tuning: bool = False, new_classes: bool = False) -> Recipe:
    """`quick` suits a CPU and a small data set. `paper` is what Li et al. used for COCO and Gen1."""
    if name == "quick" and new_classes:
        # Trained kernels are longer than new ones, so it takes a larger step to turn them as far.
        return Recipe(epochs=20, learning_rate=0.02)
    if name == "quick":
        return Recipe(epochs=20, learning_rate=0.002, single_step=0) if fine_tuning else Recipe()
    return Recipe(
        size="s",
        input_size=None if events else (640, 640),
        epochs=50 if events else 300,
        batch=32,
        optimizer="sgd",
        learning_rate=0.01,
        weight_decay=0.0005,
        single_step=0,
        balance=0,
        mosaic=0.5,
    )
