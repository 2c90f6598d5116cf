"""Writing one thread's program in PTX, NVIDIA's assembly language, with Python's operators.

Pallas cannot loop over layers whose weights are separate arrays, and takes seconds to trace what this writes in
milliseconds. The same instructions run on any device in `emulator`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

WARP = 32
_MOST_TRIES = 1 << 24  # If some blocks could not start, the rest would wait for ever. After seconds they fail instead.
_REGISTERS = {"s32": "b32", "f32": "b32", "s64": "b64", "pred": "pred"}


class Address(NamedTuple):
    value: "Value"


class Instruction(NamedTuple):
    """An operand is a value, a number, an address or a list of values. The first `results` of them are written."""

    name: str
    operands: tuple[Any, ...]
    results: int
    guard: "Value | None"


class Scope(NamedTuple):
    """Instructions that run "when" the `condition` holds, "while" it holds after them, or "until" it stops holding.

    All threads take a "while" equally often. An "until" waits for other threads.
    """

    kind: str
    condition: "Value"
    body: list[Any]


def _operator(integer: str, real: str | None = None, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        if self.kind == "s64" and isinstance(other, Value) and other.kind == "s32":
            other = self.code.new("s64", "cvt.s64.s32", other)
        name = f"{real}.f32" if real and self.kind == "f32" else integer.format(self.kind, _REGISTERS[self.kind])
        operands = self, float(other) if self.kind == "f32" and not isinstance(other, Value) else other
        return self.code.new("pred" if "setp" in name else self.kind, name, *operands[:: -1 if swapped else 1])

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A register. Division and right shifts are unsigned."""

    code: "Code"
    name: str
    kind: str

    __add__ = __radd__ = _operator("add.{}", "add")
    __sub__, __rsub__ = _operator("sub.{}", "sub"), _operator("sub.{}", "sub", swapped=True)
    __mul__ = __rmul__ = _operator("mul.lo.{}", "mul")
    __and__, __or__, __xor__ = _operator("and.{1}"), _operator("or.{1}"), _operator("xor.{1}")
    __lshift__, __rshift__ = _operator("shl.b32"), _operator("shr.u32")
    __lt__, __ge__, equals = _operator("setp.lt.{}"), _operator("setp.ge.{}"), _operator("setp.eq.{}")
    __gt__ = _operator("setp.gt.{}")
    min, max = _operator("min.{}", "min"), _operator("max.{}", "max")

    def __floordiv__(self, divisor: int) -> "Value":
        """Exact while their product fits in 32 bits. The assembler's own division takes twenty instructions."""
        if divisor.bit_count() == 1:
            return self >> divisor.bit_length() - 1
        return self.code.new("s32", "mul.hi.u32", self, 2**32 // divisor + 1)

    def __mod__(self, divisor: int) -> "Value":
        return self & divisor - 1 if divisor.bit_count() == 1 else self - self // divisor * divisor

    def __invert__(self) -> "Value":
        return self.code.new("pred", "not.pred", self)

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the kernel runs")

    def viewed(self, kind: str) -> "Value":
        return Value(self.code, self.name, kind)

    def set(self, value: Any) -> None:
        self.code.emit(f"mov.{_REGISTERS[self.kind]}", self, value, results=1)

    def where(self, chosen: Any, otherwise: Any) -> "Value":
        kind = chosen.kind if isinstance(chosen, Value) else "f32" if isinstance(chosen, float) else "s32"
        return self.code.new(kind, f"selp.{kind}", chosen, otherwise, self)

    def approximate(self, function: str) -> "Value":
        """One of ex2, lg2, rcp, rsqrt, sin and cos."""
        return self.code.new("f32", f"{function}.approx.ftz.f32", self)

    def of_lane(self, mask: int) -> "Value":
        """Its value in the lane whose number differs from this one's in the bits of `mask`."""
        return self.code.new(self.kind, "shfl.sync.bfly.b32", self, mask, WARP - 1, -1)

    def across(self, combine: Callable[["Value", "Value"], "Value"], lanes: int = WARP, apart: int = 1) -> "Value":
        """Combined over each run of `lanes` lanes, or over every `apart`-th of them."""
        return self if apart >= lanes else combine(self, self.of_lane(apart)).across(combine, lanes, 2 * apart)


def summed(values: Sequence[Value], combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """In pairs, so that few steps wait for each other."""
    half = len(values) // 2
    return combine(summed(values[:half], combine), summed(values[half:], combine)) if half else values[0]


class Code:
    def __init__(self) -> None:
        self.body: list[Instruction | Scope] = []
        self._counts = dict.fromkeys(_REGISTERS.values(), 0)

    def _register(self, kind: str) -> Value:
        self._counts[size := _REGISTERS[kind]] += 1
        return Value(self, f"{size}_{self._counts[size] - 1}", kind)

    def emit(self, name: str, *operands: Any, results: int = 0, guard: Value | None = None) -> None:
        self.body.append(Instruction(name, operands, results, guard))

    def new(self, kind: str, name: str, *operands: Any) -> Value:
        self.emit(name, result := self._register(kind), *operands, results=1)
        return result

    def variable(self, kind: str, value: Any) -> Value:
        """`value` may also name a special register, or one of the kernel's operands."""
        (result := self._register(kind)).set(value)
        return result

    def load(self, space: str, address: Value, count: int = 1, kind: str = "f32", guard: Any = None) -> list[Value]:
        """`count` words, which are zero where the `guard` fails."""
        values = [self._register(kind) if guard is None else self.variable(kind, 0) for _ in range(count)]
        self.reload(space, address, values, guard)
        return values

    def reload(self, space: str, address: Value, values: list[Value], guard: Value | None) -> None:
        name = f"ld.{space}{_vector(values)}.{_REGISTERS[values[0].kind]}"
        self.emit(name, values, Address(address), results=1, guard=guard)

    def store(self, space: str, address: Value, values: list[Value], guard: Any = None, bits: int = 32) -> None:
        self.emit(f"st.{space}{_vector(values)}.b{bits}", Address(address), values, guard=guard)

    @contextmanager
    def _scope(self, kind: str, condition: Value) -> Iterator[Value]:
        outer, self.body = self.body, []
        yield condition
        outer.append(Scope(kind, condition, self.body))
        self.body = outer

    def when(self, condition: Value) -> Any:
        return self._scope("when", condition)

    @contextmanager
    def repeat(self, count: Value | int) -> Iterator[Value]:
        """At least once. It gives the turn's number."""
        turn = self.variable("s32", 0)
        with self._scope("while", self._register("pred")) as goes_on:
            yield turn
            turn.set(turn + 1)
            goes_on.set(turn < count)

    @contextmanager
    def waiting(self) -> Iterator[Value]:
        """The body runs again for as long as it sets the condition."""
        tries = self.variable("s32", 0)
        with self._scope("until", self._register("pred")) as again:
            yield again
            tries.set(tries + 1)
            self.emit("trap", guard=tries >= _MOST_TRIES)

    def text(self) -> str:
        declared = [f".reg .{size} {size}_<{count}>;" for size, count in self._counts.items()]
        return "\n".join(["{", *declared, *_lines(self.body, "L"), "}"])


def _vector(values: Sequence[Value]) -> str:
    return f".v{len(values)}" if len(values) > 1 else ""


def _written(operand: Any) -> str:
    if isinstance(operand, Value):
        return operand.name
    if isinstance(operand, Address):
        return f"[{operand.value.name}]"
    if isinstance(operand, list):
        return "{" + ", ".join(map(_written, operand)) + "}"
    return f"0f{np.float32(operand).view(np.uint32):08X}" if isinstance(operand, float) else str(operand)


def _lines(body: list[Instruction | Scope], prefix: str) -> Iterator[str]:
    for index, item in enumerate(body):
        if isinstance(item, Instruction):
            guard = "" if item.guard is None else f"@{item.guard.name} "
            yield f"{guard}{item.name} {', '.join(map(_written, item.operands))};"
            continue
        label, is_branch = f"{prefix}_{index}", item.kind == "when"
        yield f"@!{item.condition.name} bra {label};" if is_branch else f"{label}:"
        yield from _lines(item.body, label)
        yield f"{label}:" if is_branch else f"@{item.condition.name} bra {label};"
