"""Builds one native function as LLVM assembly text, so that describing kernels needs no LLVM."""

from __future__ import annotations

import builtins
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar, cast

from solvers.cpu.jit import records
from solvers.cpu.jit.elements import STORED_AS
from solvers.cpu.jit.isa import Isa
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Bool, Int, Value, Vec

V = TypeVar("V", bound=Value)
R = TypeVar("R")
Index = Int | int
Condition = Bool | bool


class Variable(Generic[V]):
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, initial: V) -> None:
        self._initial = initial
        self._slot = initial.k.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> V:
        initial = self._initial
        return cast(V, initial.like(initial.k.emit(f"load {initial.type}, ptr {self._slot}")))

    @value.setter
    def value(self, value: V) -> None:
        value.k.do(f"store {value}, ptr {self._slot}")


class Builder:
    """Emits `void name(ptr argument)`. By convention, an emitter calls its builder `k`."""

    def __init__(self, isa: Isa) -> None:
        self.isa, self.lanes = isa, isa.lanes
        self.argument = Pointer(self, "%argument")
        self.declarations: set[str] = set()
        self.features: set[str] = set()  # that this function uses, beyond the instruction set's
        self._allocations: list[str] = []
        self._body: list[str] = []
        self._serial = itertools.count()
        self._arguments = 1

    def finish(self, name: str) -> str:
        lines = "\n".join([*self._allocations, *self._body])
        further = "".join(f", ptr %argument{number}" for number in range(1, self._arguments))
        return f"define void @{name}(ptr %argument{further}) #0 {{\n{lines}\nret void\n}}"

    # Raw instructions

    def emit(self, instruction: str) -> str:
        """Append an instruction that has a result, and return the result's name."""
        name = f"%v{next(self._serial)}"
        self._body.append(f"{name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def allocate(self, type: str) -> str:
        name = f"%v{next(self._serial)}"
        self._allocations.append(f"{name} = alloca {type}, align 64")
        return name

    def intrinsic(self, name: str, result: str, *arguments: Value) -> str:
        types = ", ".join(argument.type for argument in arguments)
        self.declarations.add(f"declare {result} @llvm.{name}({types})")
        return self.call_c(f"@llvm.{name}", result, *arguments)

    def call_c(self, function: str, result: str, *arguments: Value) -> str:
        """Call a function of any signature, and return its result's name."""
        instruction = f"call {result} {function}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.emit(instruction)
        self.do(instruction)
        return ""

    # Arguments and calls

    def arguments(self, record: type[R]) -> R:
        """The record that this function was called with."""
        return records.read(self.argument, record)

    def further_argument(self, number: builtins.int) -> Pointer:
        """For a function that a library calls with several pointers."""
        self._arguments = max(self._arguments, number + 1)
        return Pointer(self, f"%argument{number}")

    def task(self, parameters: type[R]) -> tuple[records.Task, R]:
        """The arguments of a stage: the task to do, and the stage's own record."""
        task = self.arguments(records.Task)
        return task, records.read(task.parameters, parameters)

    def call(self, routine: Any, arguments: Any) -> None:
        """Call the routine that a record's field holds, with a record of arguments."""
        frame = self.stack(len(records.leaves(arguments)), "word")
        records.write(frame, arguments)
        self.call_c(routine.ref, "void", frame)

    # Values

    def int(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, "i64", str(builtins.int(value)))

    def truth(self, value: Condition) -> Bool:
        return value if isinstance(value, Bool) else Bool(self, "i1", str(value).lower())

    def zero(self, dtype: str = "fp32", lanes: builtins.int | None = None) -> Vec:
        return Vec(self, f"<{lanes or self.lanes} x {STORED_AS[dtype]}>", "zeroinitializer")

    def stack(self, elements: builtins.int, dtype: str = "fp32") -> Pointer:
        return Pointer(self, self.allocate(f"[{elements} x {STORED_AS[dtype]}]"), dtype)

    def first_lanes(self, count: Index, lanes: builtins.int | None = None) -> Bool:
        """True in the first `count` lanes."""
        limit = self.int(count).as_vector().convert("trunc", "i32").spread(lanes or self.lanes)
        return self.lane_numbers(limit.lanes) < limit

    def lane_numbers(self, lanes: builtins.int) -> Vec:
        numbers = ", ".join(f"i32 {lane}" for lane in range(lanes))
        return Vec(self, f"<{lanes} x i32>", f"<{numbers}>")

    def equal(self, left: Index, right: Index) -> Bool:
        return Bool(self, "i1", self.emit(f"icmp eq {self.int(left)}, {self.int(right).ref}"))

    def select(self, condition: Condition, chosen: V, otherwise: V | builtins.int) -> V:
        other = self.int(otherwise) if isinstance(otherwise, builtins.int) else otherwise
        ref = self.emit(f"select {self.truth(condition)}, {chosen}, {other}")
        return cast(V, chosen.like(ref))

    def min(self, *values: Index) -> Int:
        return self._fold("smin.i64", values)

    def max(self, *values: Index) -> Int:
        return self._fold("smax.i64", values)

    def clamp(self, value: Index, low: Index, high: Index) -> Int:
        return self.min(self.max(value, low), high)

    def ceil_div(self, value: Index, divisor: Index) -> Int:
        return (self.int(value) + divisor - 1) // divisor

    def _fold(self, name: str, values: tuple[Index, ...]) -> Int:
        def combine(left: Int, right: Int) -> Int:
            return Int(self, "i64", self.intrinsic(name, "i64", left, right))

        return functools.reduce(combine, map(self.int, values))

    # Control flow

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        body, end = self._labels(2)
        self.do(f"br {self.truth(condition)}, label %{body}, label %{end}\n{body}:")
        yield
        self.do(f"br label %{end}\n{end}:")

    def branch(self, condition: Condition) -> Iterator[bool]:
        """Emit the body of a `for` twice: with True where `condition` holds, else with False."""
        holds, fails, end = self._labels(3)
        self.do(f"br {self.truth(condition)}, label %{holds}, label %{fails}\n{holds}:")
        yield True
        self.do(f"br label %{end}\n{fails}:")
        yield False
        self.do(f"br label %{end}\n{end}:")

    @contextmanager
    def while_(self, condition: Callable[[], Condition]) -> Iterator[None]:
        head, body, end = self._labels(3)
        self.do(f"br label %{head}\n{head}:")
        self.do(f"br {self.truth(condition())}, label %{body}, label %{end}\n{body}:")
        yield
        self.do(f"br label %{head}\n{end}:")

    @contextmanager
    def loop(self, stop: Index, *, start: Index = 0, step: Index = 1) -> Iterator[Int]:
        counter = Variable(self.int(start))
        with self.while_(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def first_where(self, holds: Callable[[Int], Condition], stop: Index) -> Int:
        """By bisection, the first index below `stop` from which on `holds` is true, else `stop`."""
        low, high = Variable(self.int(0)), Variable(self.int(stop))
        with self.while_(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            found = holds(middle)
            low.value = self.select(found, low.value, middle + 1)
            high.value = self.select(found, middle, high.value)
        return low.value

    def _labels(self, count: builtins.int) -> list[str]:
        return [f"block{next(self._serial)}" for _ in range(count)]
