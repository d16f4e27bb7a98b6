"""A vector type for Numba, over LLVM's generic vectors, so that kernels read like NumPy and suit any processor.

Operators work lane by lane and broadcast scalars. Comparisons give vectors of booleans. Nothing is reordered or
fused unless a kernel says `fma`, so results are exactly those of the arithmetic as written.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from msd_cpu.native import emitter
from msd_cpu.native.emitter import BOOLEAN, F32, F64, I16, I32, Register, call_llvm, lanes_of, spread
from msd_cpu.native.machine import Emitter
from msd_cpu.native.machine import primitive as machine_primitive
from msd_cpu.native.processor import BYTE_DOT, HAS_INTEGER_DOTS

_SCALARS = {types.float32: F32, types.float64: F64, types.boolean: BOOLEAN}


class VectorType(types.Type):  # type: ignore[misc]
    """LLVM keeps only powers of two in registers, so any other vector is kept in parts.

    Operations see it whole, with spare lanes up to a power of two. No part takes those, so they are never computed.
    """

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        scalar = _SCALARS.get(dtype) or ir.IntType(dtype.bitwidth)
        self.in_memory = ir.VectorType(scalar, lanes)
        self.in_registers = ir.VectorType(scalar, 1 << (lanes - 1).bit_length())
        self.part_lanes = lanes & -lanes
        self.parts = ir.ArrayType(ir.VectorType(scalar, self.part_lanes), lanes // self.part_lanes)
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"vector({dtype} x {lanes})")

    def whole(self, builder: Any, kept: Any) -> Any:
        if self.parts.count == 1:
            return kept
        return _concatenated(builder, [builder.extract_value(kept, index) for index in range(self.parts.count)])

    def kept(self, builder: Any, whole: Any) -> Any:
        if self.parts.count == 1:
            return whole
        parts = self.parts(ir.Undefined)
        for index in range(self.parts.count):
            parts = builder.insert_value(
                parts, lanes_of(builder, whole, index * self.part_lanes, self.part_lanes), index
            )
        return parts


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.parts if vector.parts.count > 1 else vector.in_registers)


def _on_whole_vectors(argument_types: Sequence[Any], result: Any, emit: Emitter) -> tuple[Any, Emitter]:
    def emit_on_parts(context: Any, builder: Any, *values: Any) -> Any:
        pairs = zip(argument_types, values, strict=True)
        wholes = (given.whole(builder, value) if isinstance(given, VectorType) else value for given, value in pairs)
        value = emit(context, builder, *wholes)
        return result.kept(builder, value) if isinstance(result, VectorType) else value

    return result, emit_on_parts


def primitive(typer: Callable[..., tuple[Any, Emitter]]) -> Any:
    """As `machine.primitive`, for code that takes and gives whole vectors."""
    return machine_primitive(functools.wraps(typer)(lambda *given: _on_whole_vectors(given, *typer(*given))))


def _concatenated(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        part = parts[0].type
        both = ir.VectorType(I32, 2 * part.count)(list(range(2 * part.count)))
        pairs = itertools.zip_longest(parts[::2], parts[1::2], fillvalue=part(ir.Undefined))
        parts = [builder.shuffle_vector(low, high, both) for low, high in pairs]
    return parts[0]


def _lanewise(operands: tuple[Any, ...], operation: Callable[..., Register], dtype: Any = None) -> tuple[Any, Emitter]:
    """`operation` on registers, with scalars spread over the type of the last vector."""
    vector = [operand for operand in operands if isinstance(operand, VectorType)][-1]

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        def register(value: Any, given: Any) -> Register:
            if not isinstance(given, VectorType):
                value = spread(builder, context.cast(builder, value, given, vector.dtype), vector.in_registers)
            return Register(builder, value)

        return operation(*map(register, values, operands)).value

    return VectorType(dtype or vector.dtype, vector.lanes), emit


def _define_operator(function: Callable[..., Any], dtype: Any = None) -> None:
    def typer(left: Any, right: Any) -> Any:
        any_vector = isinstance(left, VectorType) or isinstance(right, VectorType)
        return _lanewise((left, right), function, dtype)[0] if any_vector else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, emit = _on_whole_vectors(signature.args, *_lanewise(signature.args, function, dtype))
        return emit(context, builder, *values)

    type_callable(function)(lambda _: typer)
    for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *pair)(lower)


for _name in ("add", "iadd", "sub", "isub", "mul", "truediv", "and_", "lshift", "rshift"):
    _define_operator(getattr(operator, _name))
for _name in ("gt", "lt", "ne"):
    _define_operator(getattr(operator, _name), types.boolean)


@primitive
def rint(x: Any) -> tuple[Any, Emitter]:
    return _lanewise((x,), lambda x: x.intrinsic("rint"))


@primitive
def count_bits(words: Any) -> tuple[Any, Emitter]:
    return _lanewise((words,), lambda words: words.intrinsic("ctpop"))


@primitive
def fma(a: Any, b: Any, c: Any) -> tuple[Any, Emitter]:
    return _lanewise((a, b, c), emitter.fma)


@primitive
def dot_bytes(values: Any, weights: Any, total: Any) -> tuple[Any, Emitter]:
    """`total` plus, in each lane, four unsigned bytes of `values` times four signed ones. It needs AVX-512 VNNI."""
    return _lanewise((values, weights, total), functools.partial(_dot, "vpdpbusd"))


@primitive
def dot_shorts(values: Any, weights: Any, total: Any) -> tuple[Any, Emitter]:
    """The same for two int16 in each lane, on any processor."""
    return _lanewise((values, weights, total), functools.partial(_dot, "vpdpwssd") if HAS_INTEGER_DOTS else _dot_halves)


@primitive
def dot_byte_rows(values: Any, first: Any, second: Any, half: Any) -> tuple[Any, Emitter]:
    """As int16: the low byte of `values` times the bytes `first`, plus its high byte times `second`.

    It takes one `half`, 0 or 1, of every 16 lanes, since that is what one instruction can pair. `values` are 0 to 127.
    """
    result = VectorType(types.int16, first.lanes // 2)
    lanes = [lane for lane in range(first.lanes) if lane // 8 % 2 == half.literal_value]
    picks = ir.VectorType(I32, first.lanes)([lane + row * first.lanes for lane in lanes for row in range(2)])

    def emit(_: Any, builder: Any, values: Any, first: Any, second: Any, __: Any) -> Any:
        weights = builder.shuffle_vector(first, second, picks)
        factors = builder.bitcast(spread(builder, values, result.in_registers), weights.type)
        if not BYTE_DOT:
            return _sums_of_pairs(builder, factors, weights, I16)
        name, size = BYTE_DOT
        sums = []
        for start in range(0, weights.type.count, size):
            operands = (lanes_of(builder, each, start, size) for each in (factors, weights))
            sums.append(call_llvm(builder, name, ir.VectorType(I16, size // 2), *operands))
        return _concatenated(builder, sums)

    return result, emit


def _sums_of_pairs(builder: Any, a: Any, b: Any, item: Any) -> Any:
    """Of neighbouring products. Written so that LLVM finds the one instruction for it, such as pmaddwd."""
    count = a.type.count
    products = builder.mul(*(builder.sext(each, ir.VectorType(item, count)) for each in (a, b)))
    picks = (ir.VectorType(I32, count // 2)(list(range(first, count, 2))) for first in (0, 1))
    return builder.add(*(builder.shuffle_vector(products, products, each) for each in picks))


def _dot_halves(values: Register, weights: Register, total: Register) -> Register:
    builder, shorts = total.builder, ir.VectorType(I16, 2 * total.value.type.count)
    pairs = _sums_of_pairs(builder, builder.bitcast(values.value, shorts), builder.bitcast(weights.value, shorts), I32)
    return Register(builder, builder.add(total.value, pairs))


def _dot(instruction: str, values: Register, weights: Register, total: Register) -> Register:
    builder, sums = total.builder, []
    for first in range(0, total.value.type.count, 16):
        operands = [lanes_of(builder, operand.value, first, 16) for operand in (total, values, weights)]
        sums.append(call_llvm(builder, f"llvm.x86.avx512.{instruction}.512", operands[0].type, *operands))
    return Register(builder, _concatenated(builder, sums))


@primitive
def where(mask: Any, chosen: Any, otherwise: Any) -> tuple[Any, Emitter]:
    return _lanewise((mask, chosen, otherwise), emitter.where)


@primitive
def maximum(a: Any, b: Any) -> tuple[Any, Emitter]:
    """`b`, if either is NaN."""
    return _lanewise((a, b), lambda a, b: emitter.at_least(b, a))


@primitive
def minimum(a: Any, b: Any) -> tuple[Any, Emitter]:
    return _lanewise((a, b), lambda a, b: emitter.at_most(b, a))


@primitive
def total(values: Any) -> tuple[Any, Emitter]:
    """The sum of all lanes, which must be a power of two."""
    return _reduced(values, operator.add)


@primitive
def largest(values: Any) -> tuple[Any, Emitter]:
    return _reduced(values, emitter.at_least)


def _reduced(vector: VectorType, combine: Callable[[Register, Register], Register]) -> tuple[Any, Emitter]:
    def emit(_: Any, builder: Any, values: Any) -> Any:
        while half := values.type.count // 2:
            values = combine(*(Register(builder, lanes_of(builder, values, first, half)) for first in (0, half))).value
        return builder.extract_element(values, I32(0))

    return vector.dtype, emit


@primitive
def convert(values: Any, dtype: Any) -> tuple[Any, Emitter]:
    """`values` as another type: booleans become 0 and 1, and floats lose their fraction."""
    result = VectorType(dtype.instance_type, values.lanes)
    if values.dtype == types.boolean:
        name = "uitofp" if result.is_float else "zext"
    elif values.is_float != result.is_float:
        name = "fptosi" if values.is_float else "sitofp"
    elif result.dtype.bitwidth >= values.dtype.bitwidth:
        name = "fpext" if values.is_float else "sext"
    else:
        name = "fptrunc" if values.is_float else "trunc"
    return result, lambda _, builder, values, __: getattr(builder, name)(values, result.in_registers)


@primitive
def subtotal(values: Any) -> tuple[Any, Emitter]:
    """`values`, computed on their own. LLVM would else merge integer sums into one chain, where each add must wait."""
    floats = ir.VectorType(F32, values.in_registers.count * values.dtype.bitwidth // 32)

    def emit(_: Any, builder: Any, values: Any) -> Any:
        name = f"llvm.arithmetic.fence.v{floats.count}f32"
        return builder.bitcast(call_llvm(builder, name, floats, builder.bitcast(values, floats)), values.type)

    return values, emit


@primitive
def head(values: Any, lanes: Any) -> tuple[Any, Emitter]:
    """The first `lanes` of `values`."""
    result = VectorType(values.dtype, lanes.literal_value)
    return result, lambda _, builder, values, __: lanes_of(builder, values, 0, result.in_registers.count)


@primitive
def zeros(dtype: Any, lanes: Any) -> tuple[Any, Emitter]:
    vector = VectorType(dtype.instance_type, lanes.literal_value)
    return vector, lambda *_: vector.in_registers(None)


@primitive
def lane_numbers() -> tuple[Any, Emitter]:
    vector = VectorType(types.int32, 32)
    return vector, lambda *_: vector.in_registers(list(range(32)))


def _load(vector: VectorType) -> tuple[Any, Emitter]:
    def emit(_: Any, builder: Any, address: Any, *__: Any) -> Any:
        values = builder.load(builder.inttoptr(address, vector.in_memory.as_pointer()), align=1)
        return lanes_of(builder, values, 0, vector.in_registers.count)

    return vector, emit


@primitive
def load(address: Any, dtype: Any, lanes: Any) -> tuple[Any, Emitter]:
    return _load(VectorType(dtype.instance_type, lanes.literal_value))


@primitive
def load_like(address: Any, other: Any) -> tuple[Any, Emitter]:
    return _load(other)


@primitive
def load_where(mask: Any, address: Any, dtype: Any) -> tuple[Any, Emitter]:
    """32 values of four bytes, with zeros where `mask` is off. Those lanes touch no memory."""
    result, cells = VectorType(dtype.instance_type, 32), ir.VectorType(I32, 32)

    def emit(_: Any, builder: Any, mask: Any, address: Any, __: Any) -> Any:
        arguments = builder.inttoptr(address, cells.as_pointer()), I32(4), mask, cells(None)
        return builder.bitcast(call_llvm(builder, "llvm.masked.load.v32i32.p0", cells, *arguments), result.in_memory)

    return result, emit


@primitive
def store(address: Any, values: Any) -> tuple[Any, Emitter]:
    return types.void, lambda _, builder, address, value: builder.store(
        lanes_of(builder, value, 0, values.lanes), builder.inttoptr(address, values.in_memory.as_pointer()), align=1
    )


@primitive
def store_where(mask: Any, address: Any, values: Any) -> tuple[Any, Emitter]:
    """The counterpart of `load_where`."""

    def emit(_: Any, builder: Any, mask: Any, address: Any, values: Any) -> None:
        pointer = builder.inttoptr(address, values.type.as_pointer())
        call_llvm(builder, "llvm.masked.store.v32f32.p0", ir.VoidType(), values, pointer, I32(4), mask)

    return types.void, emit


@primitive
def to_word(mask: Any) -> tuple[Any, Emitter]:
    """Booleans as the bits of an integer, of 32 bits if that holds them."""
    bits, word = ir.IntType(mask.lanes), types.uint32 if mask.lanes <= 32 else types.uint64
    return word, lambda _, builder, mask: builder.zext(builder.bitcast(mask, bits), ir.IntType(word.bitwidth))


@primitive
def from_word(word: Any) -> tuple[Any, Emitter]:
    mask = VectorType(types.boolean, 32)
    return mask, lambda _, builder, word: builder.bitcast(word, mask.in_registers)
