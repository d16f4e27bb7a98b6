"""From kernels to machine code: the language that they are written in, its compilers, and the cache."""

from msd_cpu.native.language import Pointer, Vector, inlined, lists, machine, vec
from msd_cpu.native.library import kernel

__all__ = ["Pointer", "Vector", "inlined", "kernel", "lists", "machine", "vec"]
