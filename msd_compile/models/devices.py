"""What training needs to know of a PyTorch device."""

import importlib.util
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from msd_compile.errors import Error


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, _has_bfloat16(device))


def has_triton(device: torch.device) -> bool:
    """Triton comes with PyTorch for CUDA on Linux. It needs a recent GPU, and a C compiler for its launchers."""
    if device.type != "cuda" or not _has_bfloat16(device) or importlib.util.find_spec("triton") is None:
        return False
    return bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))


@contextmanager
def memory_errors(device: torch.device, way_out: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise Error(f"{device} ran out of memory. {way_out}") from None


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())
