"""Writing LLVM IR as Python arithmetic. It needs no Numba."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

BOOLEAN, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

_Operator = Callable[["Register", Any], "Register"]


def call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    module, declared = builder.module, ir.FunctionType(result, [value.type for value in values])
    return builder.call(module.globals.get(name) or ir.Function(module, declared, name), values)


def lanes_of(builder: Any, value: Any, first: int, count: int) -> Any:
    """Those past its end are undefined."""
    picks = [min(lane, value.type.count) for lane in range(first, first + count)]
    return builder.shuffle_vector(value, value.type(ir.Undefined), ir.VectorType(I32, count)(picks))


def spread(builder: Any, scalar: Any, vector: Any) -> Any:
    """`scalar` in each lane of the type `vector`."""
    first = builder.insert_element(vector(None), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, vector.count)(None))


def prefetch_line(builder: Any, pointer: Any) -> None:
    """Start bringing a line into the second-level cache."""
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def _operator(on_floats: str | None, on_integers: str | None, reflected: bool = False) -> _Operator:
    def method(self: "Register", other: Any) -> "Register":
        operands = [self.value, self.like(other).value]
        instruction = getattr(self.builder, str(on_floats if self.is_float else on_integers))
        return Register(self.builder, instruction(*(operands[::-1] if reflected else operands)))

    return method


def _comparison(sign: str) -> _Operator:
    def method(self: "Register", other: Any) -> "Register":
        builder = self.builder
        on_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered  # NaN differs from everything
        compare = on_floats if self.is_float else builder.icmp_signed
        return Register(builder, compare(sign, self.value, self.like(other).value))

    return method


@dataclass(frozen=True, eq=False)
class Register:
    """An integer or a vector. Each operator emits one instruction, and a comparison gives booleans."""

    builder: Any
    value: Any

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", reflected=True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", None), _operator("fdiv", None, reflected=True)
    __and__, __or__ = _operator(None, "and_"), _operator(None, "or_")
    __lshift__, __rshift__ = _operator(None, "shl"), _operator(None, "ashr")
    __gt__, __ge__, __lt__, __le__ = map(_comparison, (">", ">=", "<", "<="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the kernel runs. Use `where`.")

    def __neg__(self) -> "Register":
        return Register(self.builder, self.builder.fneg(self.value))

    @property
    def item(self) -> Any:
        """The type of one lane."""
        return getattr(self.value.type, "element", self.value.type)

    @property
    def is_float(self) -> bool:
        return self.item in (F32, F64)

    def like(self, other: Any) -> "Register":
        """`other`, which if it is a number takes this register's type."""
        if isinstance(other, Register):
            return other
        constant = self.item(float(other) if self.is_float else other)
        is_vector = isinstance(self.value.type, ir.VectorType)
        return Register(self.builder, spread(self.builder, constant, self.value.type) if is_vector else constant)

    def cast(self, instruction: str, item: Any) -> "Register":
        """Each lane as `item`, by one of LLVM's conversions."""
        result = ir.VectorType(item, self.value.type.count)
        return Register(self.builder, getattr(self.builder, instruction)(self.value, result))

    def intrinsic(self, name: str, *others: Any) -> "Register":
        """One of LLVM's functions, such as "floor"."""
        vector, operands = self.value.type, [self.like(other).value for other in others]
        full_name = f"llvm.{name}.v{vector.count}{self.item.intrinsic_name}"
        return Register(self.builder, call_llvm(self.builder, full_name, vector, self.value, *operands))


def where(test: Register, chosen: Any, otherwise: Any) -> Register:
    """One of the two may be a number."""
    model = chosen if isinstance(chosen, Register) else otherwise
    return Register(
        test.builder, test.builder.select(test.value, model.like(chosen).value, model.like(otherwise).value)
    )


def at_least(x: Register, low: Any) -> Register:
    """One instruction, which passes on a NaN in `x`, but not one in `low`."""
    return where(x.like(low) > x, low, x)


def at_most(x: Register, high: Any) -> Register:
    return where(x.like(high) < x, high, x)


def fma(a: Register, b: Any, c: Any) -> Register:
    """a * b + c, in one instruction where the processor has it."""
    return a.intrinsic("fmuladd", b, c) if a.is_float else a * b + c


def loop(first: Register | int, end: Register, stride: int = 1) -> Iterator[Register]:
    """`for index in loop(...)` emits its body once, as a loop that goes round at least once."""
    builder = end.builder
    start, before = end.like(first).value, builder.block
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = Register(builder, builder.phi(I64))
    index.value.add_incoming(start, before)
    yield index
    following = index + stride
    index.value.add_incoming(following.value, builder.block)
    builder.cbranch((following < end).value, body, after)
    builder.position_at_end(after)
