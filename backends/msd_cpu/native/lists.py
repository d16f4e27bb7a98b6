"""Listing the lanes that a word of bits chooses, with no branch for each."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from msd_cpu.native.emitter import BOOLEAN, I8, I16, I32, I64, call_llvm, lanes_of, spread
from msd_cpu.native.machine import Emitter
from msd_cpu.native.processor import HAS_COMPRESS
from msd_cpu.native.vec import primitive

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_SET_BITS = np.argsort(~_BITS, kind="stable")  # for each byte, the positions of its set bits


@primitive
def store_positions(address: Any, word: Any, first: Any) -> tuple[Any, Emitter]:
    """Store the position of each set bit of `word`, counting from `first`, as uint16. Returns the address after them.

    `word` has 32 or 64 bits. It may write up to 64 bytes too many.
    """
    return types.int64, _compress_positions if HAS_COMPRESS else _look_up_positions


@primitive
def store_chosen(address: Any, word: Any, values: Any) -> tuple[Any, Emitter]:
    """The same for the lanes of `values` at those positions."""
    item_bytes = values.dtype.bitwidth // 8
    lanes = min(64 // item_bytes, values.lanes) if HAS_COMPRESS else 8

    def emit(context: Any, builder: Any, address: Any, word: Any, values: Any) -> Any:
        for first in range(0, values.type.count, lanes):
            part, bits = lanes_of(builder, values, first, lanes), _bits_of(builder, word, first, lanes)
            chosen = _compressed(builder, part, bits) if HAS_COMPRESS else _permuted(context, builder, part, bits)
            address = _append(builder, address, chosen, bits, item_bytes)
        return address

    return types.int64, emit


def _bits_of(builder: Any, word: Any, first: int, count: int) -> Any:
    return builder.trunc(builder.lshr(word, word.type(first)), ir.IntType(count))


def _append(builder: Any, address: Any, values: Any, bits: Any, item_bytes: int) -> Any:
    """Store `values`, and return the address after as many as `bits` has set."""
    builder.store(values, builder.inttoptr(address, values.type.as_pointer()), align=1)
    return builder.add(address, builder.mul(builder.ctpop(builder.zext(bits, I64)), I64(item_bytes)))


def _append_places(builder: Any, address: Any, places: Any, first: Any, bits: Any) -> Any:
    start = spread(builder, builder.trunc(first, I16), places.type)
    return _append(builder, address, builder.add(places, start), bits, item_bytes=2)


def _set_bits(context: Any, builder: Any, byte: Any, item: Any) -> Any:
    """Their positions, as eight integers of the type `item`."""
    rows = _SET_BITS.astype(f"u{item.width // 8}").tobytes()
    table = context.insert_const_bytes(builder.module, rows, f"set_bits_{item}")
    row = builder.gep(builder.bitcast(table, ir.VectorType(item, 8).as_pointer()), [builder.zext(byte, I64)])
    return builder.load(row, align=1)


def _look_up_positions(context: Any, builder: Any, address: Any, word: Any, first: Any) -> Any:
    for bit in range(0, word.type.width, 8):
        byte = _bits_of(builder, word, bit, 8)
        places = _set_bits(context, builder, byte, I16)
        address = _append_places(builder, address, builder.add(places, places.type([bit] * 8)), first, byte)
    return address


def _permuted(context: Any, builder: Any, values: Any, byte: Any) -> Any:
    """Lane by lane, which LLVM turns into one instruction if a whole register is permuted."""
    is_bytes = values.type.element == I8
    positions = _set_bits(context, builder, byte, I8 if is_bytes else I32)
    if is_bytes:
        twice = ir.VectorType(I32, 16)(list(range(8)) * 2)
        values, positions = (builder.shuffle_vector(each, each, twice) for each in (values, positions))
    result = values
    for lane in map(I32, range(values.type.count)):
        value = builder.extract_element(values, builder.extract_element(positions, lane))
        result = builder.insert_element(result, value, lane)
    return result


def _compressed(builder: Any, values: Any, bits: Any) -> Any:
    vector = values.type
    mask = builder.bitcast(bits, ir.VectorType(BOOLEAN, vector.count))
    name = f"llvm.x86.avx512.mask.compress.v{vector.count}{vector.element.intrinsic_name}"
    return call_llvm(builder, name, vector, values, values, mask)


def _compress_positions(_: Any, builder: Any, address: Any, word: Any, first: Any) -> Any:
    width = word.type.width
    found = _compressed(builder, ir.VectorType(ir.IntType(512 // width), width)(list(range(width))), word)

    def store_from(lane: int) -> Any:
        places = builder.zext(lanes_of(builder, found, lane, 32), ir.VectorType(I16, 32))
        return _append_places(builder, builder.add(address, I64(2 * lane)), places, first, word)

    if width > 32:
        with builder.if_then(builder.icmp_unsigned(">", builder.ctpop(word), word.type(32)), likely=False):
            store_from(32)
    return store_from(0)
