"""Records: how run-time arguments reach native code.

A record is a NamedTuple of integers, tables, routines, pointers and other records. In memory it
is one 64-bit word for each leaf. A kernel reads it back as the same class, whose fields are then
run-time values, so one description serves the planner and the kernel.
"""

from __future__ import annotations

import functools
import itertools
import typing
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from solvers.cpu.jit.kernel import Routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Vec

R = TypeVar("R")


class Table:
    """Integers that the planner lists and a kernel indexes at run time."""

    address: Pointer

    def __init__(self, entries: Iterable[int] = ()) -> None:
        self.entries = tuple(entries)

    @classmethod
    def at(cls, address: Pointer) -> Table:
        table = cls()
        table.address = address.cast("word")
        return table

    def __getitem__(self, index: Int | int) -> Int:
        return self.address.word(index)


class Task(NamedTuple):
    """The arguments of a stage's routine."""

    parameters: Pointer
    buffers: Pointer
    number: Int
    previous: Int  # the task of this stage that last used this scratch, or -1
    scratch: Pointer  # this thread's own memory, aligned to a cache line

    def buffer(self, slot: Int | int, dtype: str = "fp32") -> Pointer:
        return self.buffers.pointer(slot, dtype)

    def scalar(self, slot: Int | int) -> Vec:
        """The number in a slot, in one lane."""
        return (self.buffers.cast("word") + slot).cast("fp32").load(1)


def leaves(record: Any) -> Iterator[Any]:
    for field in record:
        if isinstance(field, tuple):
            yield from leaves(field)
        else:
            yield field


def write(address: Pointer, record: Any) -> None:
    for index, word in enumerate(leaves(record)):
        address.set_word(index, word)


def read(address: Pointer, record: type[R]) -> R:
    """Emit the loads of a record. LLVM drops those of unused fields."""
    positions = itertools.count()

    def read_field(kind: Any) -> Any:
        if kind is Table:
            return Table.at(address.pointer(next(positions)))
        if kind in (Pointer, Pointer | int, Routine):
            return address.pointer(next(positions))
        if isinstance(kind, type) and issubclass(kind, tuple):
            return kind(*map(read_field, _field_types(kind)))
        return address.word(next(positions))

    return typing.cast(R, read_field(record))


@functools.cache
def _field_types(record: type) -> tuple[Any, ...]:
    return tuple(typing.get_type_hints(record).values())
