"""The state of an unfinished run, kept so that a killed one can go on."""

import hashlib
import io
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from msd_compile.errors import Error
from msd_compile.files import atomic_path
from msd_compile.ir.task import Task
from msd_compile.models.recipe import Recipe
from msd_compile.models.training import Trainer

FORMAT_VERSION = 1


def save_progress(trainer: Trainer, path: Path) -> None:
    content = io.BytesIO()  # PyTorch's own writer reports a full disk as a failed assertion
    torch.save({"version": FORMAT_VERSION, "settings": _settings(trainer), **trainer.state_dict()}, content)
    with atomic_path(path) as draft:
        draft.write_bytes(content.getbuffer())


def restore_progress(trainer: Trainer, path: Path) -> None:
    """Bring a new trainer to where the run saved at `path` stood. Its settings must be the same."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        version, saved = state["version"], asdict(Recipe()) | state["settings"]  # a newer option had its default
        if version <= FORMAT_VERSION:  # the fields that a task has gained since then take their defaults
            task = msgspec.convert(saved["task"], Task)
            saved["task"] = asdict(replace(task, decoder=trainer.task.decoder))  # decoding has no part in training
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise Error(f"{path} is damaged, or is not a run's state. Delete it to start again.") from error
    if version > FORMAT_VERSION:
        raise Error(f"{path} has format {version} and this release reads up to {FORMAT_VERSION}. Upgrade.")
    changes = [
        f"{name.replace('_', ' ')} was {saved.get(name)} and is now {value}"
        for name, value in _settings(trainer).items()
        if saved.get(name) != value
    ]
    if changes:
        raise Error(
            f"{path} belongs to another run: {'; '.join(changes)}. "
            "Repeat that run's options, or delete the file to start again."
        )
    trainer.load_state_dict(state)


def _settings(trainer: Trainer) -> dict[str, Any]:
    dataset, network = trainer.samples.dataset, trainer.model.network
    names = "\n".join(Path(sample.name).name for sample in dataset.samples)
    digest = hashlib.sha256(names.encode(errors="replace")).hexdigest()[:8]
    return {
        **asdict(trainer.recipe),
        "network": f"{network.variant} {network.size}",
        "task": asdict(trainer.task),
        "data": f"{len(dataset)} samples ({digest})",
    }
