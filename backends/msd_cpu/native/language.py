"""The small language that the hand-written kernels are in: Numba, with vectors, pointers and atomics.

Importing Numba takes longer than running a small model, so nothing here imports it until a kernel must be compiled.
"""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

__all__ = ["UNREGISTERED", "Pointer", "Vector", "inlined", "lists", "machine", "vec"]

Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable[..., Any])
Vector = Any  # see `vec`

UNREGISTERED: list[Callable[..., Any]] = []  # the inlined functions that Numba hasn't been told of yet


class Pointer(Generic[Item]):
    """A kernel's argument: the address of a NamedTuple of integers, which `pointer[0]` reads."""

    def __getitem__(self, index: int) -> Item:
        raise NotImplementedError("only compiled code reads pointers")


def inlined(function: Function) -> Function:
    """A function for kernels to call."""
    UNREGISTERED.append(function)
    return function


def _on_first_use(name: str) -> ModuleType:
    spec = importlib.util.find_spec(f"{__package__}.{name}")
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    return module


if TYPE_CHECKING:
    from msd_cpu.native import lists, machine, vec
else:
    lists, machine, vec = map(_on_first_use, ("lists", "machine", "vec"))
