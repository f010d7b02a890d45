"""Programs: stages of native code that one call runs in order, with a barrier after each."""

from __future__ import annotations

import ctypes
import functools
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from solvers.cpu.jit import records, scheduler
from solvers.cpu.jit.kernel import Kernel, Routine

if TYPE_CHECKING:
    from solvers.cpu.runtime import CpuRuntime

# Slots of a call's buffers. The scales and the program's constants are fp32 numbers in the slot itself.
FIRST, SECOND, OUT, WORKSPACE, BIAS, RESIDUAL, CONV_SCALE, RESIDUAL_SCALE, ALPHA, BETA, GAMMA = range(11)
_SLOTS = struct.Struct("6Q" + "f4x" * 5)

Constants = tuple[float, float, float]

_word_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


def address_of(values: np.ndarray) -> int:
    """An array's first byte, read from NumPy's C structure: `ctypes.data` takes ten times as long."""
    return _word_at(id(values) + _DATA_FIELD).value


class Stage(NamedTuple):
    """`routine` is called once for each task, on any thread, with a `Task` and `parameters`."""

    routine: Routine
    parameters: Any
    tasks: int


class Program:
    """Immutable, and safe to call from many threads. Its arguments are those of a solver's `run`.

    `scratch_bytes` is each thread's own memory. A program that is not `parallel` stays on the
    calling thread, which is quicker for a few microseconds of work. Every call gets the `constants`
    in the slots `ALPHA`, `BETA` and `GAMMA`.
    """

    def __init__(
        self,
        runtime: CpuRuntime,
        stages: Sequence[Stage],
        scratch_bytes: int = 0,
        parallel: bool = True,
        constants: Constants = (0.0, 0.0, 0.0),
    ) -> None:
        self.runtime, self.stages = runtime, tuple(stages)
        self.scratch_bytes, self.parallel = scratch_bytes, parallel and runtime.threads > 1
        self._constants = tuple(array("f", constants))  # beyond fp32, they become infinite

    @functools.cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        used = (leaf.kernel for leaf in records.leaves(self.stages) if isinstance(leaf, Routine))
        return tuple(dict.fromkeys([scheduler.LEAD.kernel, *used]))

    def __call__(self, *operands: Any, **keywords: Any) -> None:
        self.run(_buffers(self._constants, *operands, **keywords))

    def run(self, buffers: array[int]) -> None:
        """With any words as the tasks' `buffers`."""
        linked = self.linked
        self.runtime.pool.run(linked.address, buffers.buffer_info()[0], self.scratch_bytes, self.parallel)

    def launches(self, *operands: Any, **keywords: Any) -> list[Launch]:
        """The same call as a record for a `LaunchList`, which runs it later."""
        return [Launch(self, _buffers(self._constants, *operands, **keywords), (operands, keywords))]

    @property
    def linked(self) -> _Linked:
        # Threads that race here all get the first result, whose memory their launches point into.
        return vars(self).get("_linked") or vars(self).setdefault("_linked", _Linked(self))


class _Linked:
    """A program's launch list in native memory, with the records and tables that it points to."""

    def __init__(self, program: Program) -> None:
        program.runtime.compile(program.kernels)
        self._cache = program.runtime.cache
        self._memory: list[array[int]] = []
        self.entries = [
            (self._word(routine), self._store(map(self._word, records.leaves(parameters))), tasks)
            for routine, parameters, tasks in program.stages
        ]
        self.address = self._store(_list_words([(self, 0)]))

    def _word(self, leaf: Routine | records.Table | int) -> int:
        if isinstance(leaf, Routine):
            return self._cache.address(leaf)
        return self._store(iter(leaf.entries)) if isinstance(leaf, records.Table) else leaf

    def _store(self, words: Iterator[int]) -> int:
        stored = array("q", words)
        self._memory.append(stored)
        return stored.buffer_info()[0]


class Launch(NamedTuple):
    program: Program
    buffers: array[int]
    operands: Any  # keeps alive the arrays that `buffers` points into


class LaunchList:
    """Launches of one runtime that run one after another without returning to Python."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = tuple(launches)
        programs = [launch.program for launch in launches]
        self._buffers = array("q", [word for launch in launches for word in launch.buffers])
        slots = _SLOTS.size // self._buffers.itemsize
        self._words = array("q", _list_words([(p.linked, i * slots) for i, p in enumerate(programs)]))
        self._scratch_bytes = max(program.scratch_bytes for program in programs)
        self._parallel = any(program.parallel for program in programs)
        self._pool = programs[0].runtime.pool

    def __call__(self) -> None:
        words, buffers = self._words.buffer_info()[0], self._buffers.buffer_info()[0]
        self._pool.run(words, buffers, self._scratch_bytes, self._parallel)


def _list_words(programs: Sequence[tuple[_Linked, int]]) -> Iterator[int]:
    """A launch list as `scheduler.Entry` describes it, from programs and their first buffers."""
    yield sum(len(linked.entries) for linked, _ in programs)
    for linked, first_buffer in programs:
        for entry in linked.entries:
            yield from (*entry, first_buffer)


def _buffers(
    constants: Sequence[float],
    first: np.ndarray,
    second: np.ndarray,
    out: np.ndarray,
    workspace: np.ndarray,
    bias: np.ndarray | None = None,
    residual: np.ndarray | None = None,
    conv_scale: float = 1.0,
    residual_scale: float = 1.0,
) -> array[int]:
    packed = _SLOTS.pack(
        address_of(first),
        address_of(second),
        address_of(out),
        address_of(workspace),
        0 if bias is None else address_of(bias),
        0 if residual is None else address_of(residual),
        conv_scale,
        residual_scale,
        *constants,
    )
    return array("q", packed)
