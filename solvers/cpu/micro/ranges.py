"""The bounds check of indices and offsets, in one pass over each."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.program import Host, Program, Stage, address_of
from solvers.cpu.jit.records import Table, read
from solvers.cpu.jit.values import Bool, Int
from solvers.cpu.micro.walking import share

_WORTH_THREADS = 32_768  # values and offsets
_TASKS_PER_THREAD = 2


class _Ranges(NamedTuple):
    tasks: int
    features: int
    batch: int
    limit_of: Table


class _Call(NamedTuple):
    """The words of one call. One more follows, which counts the faults."""

    indices: Pointer
    index_bytes: Int
    index_count: Int
    offsets: Table


class RangeChecker:
    """As `mi.Runtime.range_checker` describes it."""

    def __init__(self, runtime: Host, limits: Sequence[int], segments: int) -> None:
        def program(tasks: int) -> Program:
            ranges = _Ranges(tasks, len(limits), segments, Table(limits))
            return Program(runtime, [Stage(CHECK, ranges, tasks)], parallel=tasks > 1)

        self._alone, self._together = program(1), program(_TASKS_PER_THREAD * runtime.threads)
        runtime.compile(self._alone.kernels)

    def __call__(self, values: np.ndarray, offsets: np.ndarray) -> bool:
        words = array("q", [address_of(values), values.itemsize, len(values), address_of(offsets), 0])
        (self._together if len(values) + len(offsets) > _WORTH_THREADS else self._alone).run(words)
        return not words[-1]


def _check(k: Builder) -> None:
    task, p = k.task(_Ranges)
    call, bags = read(task.buffers, _Call), p.features * p.batch
    valid = Variable(k.equal(call.offsets[bags], call.index_count))
    first, stop = share(k, bags, p.tasks, task.number)
    with k.loop(stop, start=first) as bag:
        start, end = call.offsets[bag], call.offsets[bag + 1]
        valid.value &= (start >= 0) & (start <= end)

    first, stop = share(k, call.index_count, p.tasks, task.number)
    with k.loop(p.features) as feature:
        # The offsets may be anything, so they only narrow this task's own positions.
        start, end = (k.clamp(call.offsets[f * p.batch], first, stop) for f in (feature, feature + 1))
        for is_wide in k.branch(call.index_bytes > 4):
            values = call.indices.cast("word" if is_wide else "int32")
            valid.value &= _all_within(k, values, start, end, p.limit_of[feature])
    with k.when(~valid.value):
        task.buffers.atomic_update("add", len(_Call._fields), 1)


def _all_within(k: Builder, values: Pointer, start: Int, end: Int, limit: Int) -> Bool:
    """Whether the values lie in [-1, limit). One that does not leaves a sign bit behind."""
    whole = start + (k.max(end - start, 0) & -k.lanes)
    result = Variable(k.int(0))
    for lanes, first, stop in ((k.lanes, start, whole), (1, whole, end)):
        signs, limits = Variable(k.zero("word", lanes)), limit.as_vector().spread(lanes)
        with k.loop(stop, start=first, step=lanes) as position:
            raised = (values + position).load(lanes).convert("sext", "i64") + 1
            signs.value = signs.value.binary("or", raised).binary("or", limits - raised)
        result.value = k.min(result.value, *(signs.value.shuffle([lane]).as_int() for lane in range(lanes)))
    return result.value >= 0


CHECK = routine(_check)
