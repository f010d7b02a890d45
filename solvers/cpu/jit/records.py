"""Records: how run-time arguments reach native code.

A record is a NamedTuple of integers, tables, routines, pointers and other records. In memory it
is one 64-bit word for each leaf. A kernel reads it back as the same class, whose fields are then
run-time values, so one description serves the planner and the kernel.
"""

from __future__ import annotations

import functools
import itertools
import typing
from collections.abc import Callable, Iterable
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


def leaves(record: Any) -> list[Any]:
    found: list[Any] = []
    _gather(record, found)
    return found


def _gather(record: Any, found: list[Any]) -> None:
    for field in record:
        if type(field) is not int and isinstance(field, tuple):
            _gather(field, found)
        else:
            found.append(field)


class Packed:
    """A record's words. Those of tables and routines stay 0 until `links` is used to fill them in."""

    __slots__ = ("links", "words")

    def __init__(self, record: Any) -> None:
        self.words: list[int] = []
        self.links: list[tuple[int, Table | Routine]] = []
        self._pack(record, self.words.append)

    def _pack(self, record: Any, append: Callable[[int], None]) -> None:
        for field in record:
            if (kind := type(field)) is int:
                append(field)
            elif kind is Routine or kind is Table:
                self.links.append((len(self.words), field))
                append(0)
            elif kind is not bool and isinstance(field, tuple):
                self._pack(field, append)
            else:
                append(field)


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
