"""The native half of the thread pool: runs a launch list, stage after stage, on a team.

Each member owns an even share of a stage's tasks, and takes from the others' once its own is
done. The leader works too, and never waits for a worker to wake: a late worker finds nothing left.
A stage's description is read only after claiming one of its tasks, which keeps the stage open.
"""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.jit import records
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Value

# Words of a team's shared state. What different threads write lies in different cache lines.
THREADS, ACQUIRE, RELEASE, YIELD, OPENMP_RANK, LAUNCHES, BUFFERS = range(7)
_STAGE, _STAGE_BUFFERS, _STAGE_NUMBER = 16, 17, 18
_POSTED, FINISHED, _DONE = 32, 33, 48
FIRST_MEMBER, MEMBER_WORDS = 64, 32
# Words of a member.
_TASKS_LEFT, _ASLEEP, LOCK, SCRATCH, RANK, TEAM = 0, 16, 17, 18, 19, 20

_SPINS_BEFORE_SLEEP = 5_000
_SPINS_BEFORE_YIELD = 4_000


class Entry(NamedTuple):
    """One stage of a launch list. The list starts with the number of entries."""

    routine: Pointer
    parameters: Pointer
    tasks: Int
    first_buffer: Int


def _member(team: Pointer, rank: Int | int) -> Pointer:
    return team.cast("word") + (FIRST_MEMBER + rank * MEMBER_WORDS)


def _pause(k: Builder) -> None:
    if k.isa.is_x86:
        k.intrinsic("x86.sse2.pause", "void")
    else:
        k.intrinsic("aarch64.hint", "void", Value(k, "i32", "1"))


def _wait_briefly(k: Builder, team: Pointer, spins: Variable[Int]) -> None:
    """Spin, then give the core away: the thread being waited for may need it."""
    _pause(k)
    spins.value += 1
    with k.when(spins.value > _SPINS_BEFORE_YIELD):
        k.call_c(team.pointer(YIELD).ref, "void")


def _do_tasks(k: Builder, team: Pointer, rank: Int | int) -> None:
    threads = team.word(THREADS)
    previous, previous_stage = Variable(k.int(-1)), Variable(k.int(-1))
    with k.loop(threads) as distance:
        owner = (rank + distance) % threads
        share = _member(team, owner)
        with k.while_(lambda: share.atomic_word(_TASKS_LEFT) > 0):
            left = share.atomic_update("sub", _TASKS_LEFT, 1)
            with k.when(left > 0):
                stage, number = records.read(team.pointer(_STAGE), Entry), team.word(_STAGE_NUMBER)
                task = (owner + 1) * stage.tasks // threads - left
                last = k.select(k.equal(number, previous_stage.value), previous.value, -1)
                scratch = _member(team, rank).pointer(SCRATCH)
                buffers = team.pointer(_STAGE_BUFFERS)
                k.call(stage.routine, records.Task(stage.parameters, buffers, task, last, scratch))
                previous.value, previous_stage.value = task, number
                team.atomic_update("add", _DONE, 1)


def _post(k: Builder, team: Pointer, entry: Pointer, buffers: Pointer, tasks: Int) -> None:
    threads, number = team.word(THREADS), team.word(_STAGE_NUMBER) + 1
    for word, value in ((_STAGE, entry), (_STAGE_BUFFERS, buffers)):
        team.set_word(word, value)
    team.set_word(_STAGE_NUMBER, number)
    team.set_word(_DONE, 0)
    with k.loop(threads) as rank:
        share = (rank + 1) * tasks // threads - rank * tasks // threads
        _member(team, rank).atomic_update("xchg", _TASKS_LEFT, share)
    team.atomic_update("xchg", _POSTED, number)
    with k.loop(k.min(threads, tasks), start=1) as rank:
        worker = _member(team, rank)
        with k.when(worker.atomic_update("xchg", _ASLEEP, 0) > 0):
            k.call_c(team.pointer(RELEASE).ref, "void", worker.pointer(LOCK))


def _run_list(k: Builder, team: Pointer) -> None:
    launches = team.pointer(LAUNCHES, "word")
    with k.loop(launches.word(0)) as index:
        entry = launches + (1 + index * len(Entry._fields))
        stage = records.read(entry, Entry)
        buffers = team.pointer(BUFFERS, "word") + stage.first_buffer
        for alone in k.branch(k.min(stage.tasks, team.word(THREADS)) <= 1):
            if alone:
                scratch = _member(team, 0).pointer(SCRATCH)
                with k.loop(stage.tasks) as task:
                    k.call(stage.routine, records.Task(stage.parameters, buffers, task, task - 1, scratch))
                continue
            _post(k, team, entry, buffers, stage.tasks)
            _do_tasks(k, team, 0)
            spins = Variable(k.int(0))
            with k.while_(lambda: team.atomic_word(_DONE) < stage.tasks):
                _wait_briefly(k, team, spins)


def _lead(k: Builder) -> None:
    """The calling thread's part. Its argument is the team."""
    _run_list(k, k.argument)


def _work(k: Builder) -> None:
    """A worker's whole life: spin for a while after each stage, then sleep on its lock."""
    me = k.argument
    team = me.pointer(TEAM)
    seen, spins = Variable(k.int(0)), Variable(k.int(0))
    with k.while_(lambda: True):
        posted = team.atomic_word(_POSTED)
        with k.when(posted > seen.value):
            seen.value, spins.value = posted, k.int(0)
            _do_tasks(k, team, me.word(RANK))
        _wait_briefly(k, team, spins)
        with k.when(spins.value > _SPINS_BEFORE_SLEEP):
            me.atomic_update("xchg", _ASLEEP, 1)
            # A stage posted just now may have seen this worker awake.
            must_block = Variable(k.truth(True))
            with k.when(team.atomic_word(_POSTED) > seen.value):
                must_block.value = me.atomic_update("xchg", _ASLEEP, 0) < 1
            with k.when(must_block.value):
                k.call_c(team.pointer(ACQUIRE).ref, "void", me.pointer(LOCK), Value(k, "i32", "1"))
            spins.value = k.int(0)


def _join_openmp(k: Builder) -> None:
    """The body of an OpenMP parallel region, whose threads stand in for the team."""
    team = k.argument
    rank32 = k.call_c(team.pointer(OPENMP_RANK).ref, "i32")
    rank = Int(k, "i64", k.emit(f"zext i32 {rank32} to i64"))
    for leads in k.branch(rank < 1):
        if leads:
            _run_list(k, team)
            team.atomic_update("xchg", FINISHED, 1)
            continue
        seen, spins = Variable(k.int(0)), Variable(k.int(0))
        with k.while_(lambda: team.atomic_word(FINISHED) < 1):
            posted = team.atomic_word(_POSTED)
            with k.when(posted > seen.value):
                seen.value, spins.value = posted, k.int(0)
                _do_tasks(k, team, rank)
            _wait_briefly(k, team, spins)


LEAD, WORK, JOIN_OPENMP = routines([_lead, _work, _join_openmp])
