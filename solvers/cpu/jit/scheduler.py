"""The native half of the thread pool: runs a launch list, stage after stage, on a team.

A member's share of a stage is always the same fraction of its tasks, so it tends to read what it wrote
itself in the stage before. Only when a stage lingers do idle members take tasks, from the far end of the
others' shares. Whoever ends a stage opens the next, so nobody is waited for who does not hold a task.

Tasks are numbered on through all the stages that a team ever runs. A counter that is below a stage's
first number is thereby reset, so opening a stage writes one cache line, and a late member can claim
nothing. A stage's description is read only after claiming one of its tasks, which keeps it open.
"""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.jit import records, system
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Bool, Int, Value

# Words of a team's shared state. What different threads write lies in different pairs of cache lines.
THREADS, ACQUIRE, RELEASE, YIELD, OPENMP_RANK = range(5)
SPINS_BEFORE_YIELD, SPINS_BEFORE_SLEEP = 5, 6
CALLERS = 7  # how many members return when a list ends
OPENMP_PARALLEL, OPENMP_BODY, CLOCK = 8, 9, 10
OPENMP_LOCATION = 11  # LLVM's and Intel's runtimes are told where a region is in the source; GNU's is not
LAUNCHES, BUFFERS, _CONTROL, _LEFT_AT = range(16, 20)
LOST_NS = 20  # lately, in waiting for OpenMP's threads to leave, beyond the time spent working
_FIRST, _END, _STAGE, FINISHED = 32, 33, 34, 35
_DONE = 48
_SLEEPERS = 64
FIRST_MEMBER, MEMBER_WORDS = 80, 32
# Words of a member.
_CLAIMED, _STOLEN = 0, 1
_ASLEEP, LOCK, SCRATCH, RANK, TEAM = range(16, 21)

# Looking at the others' shares slows their next claim, and their owners are seldom this late.
_SPINS_BEFORE_STEALING = 24
_X86_EXCEPTION_FLAGS = 0x3F
_MOST_LOST_NS = 5_000_000  # in one call, so that a stopped process does not count as a crowded one


class ListedStage(NamedTuple):
    """One stage of a launch list. The list starts with the number of stages."""

    routine: Pointer
    parameters: Pointer
    tasks: Int
    first_buffer: Int


def _member(team: Pointer, rank: Int | int) -> Pointer:
    return team.cast("word") + (FIRST_MEMBER + rank * MEMBER_WORDS)


def _listed(team: Pointer, index: Int) -> ListedStage:
    return records.read(team.pointer(LAUNCHES, "word") + (1 + index * len(ListedStage._fields)), ListedStage)


def _share(k: Builder, team: Pointer, rank: Int, tasks: Int) -> tuple[Int, Int]:
    """Its first task and its size."""
    start, stop = (k.ceil_div(edge * tasks, team.word(THREADS)) for edge in (rank, rank + 1))
    return start, stop - start


def _float_control(k: Builder) -> Int:
    """This thread's rounding and flush-to-zero modes."""
    if not k.isa.is_x86:
        return Int(k, "i64", k.intrinsic("aarch64.get.fpcr", "i64"))
    slot = k.stack(1, "word")
    slot.set_word(0, 0)
    k.intrinsic("x86.sse.stmxcsr", "void", slot)
    return Int(k, "i64", k.emit(f"and {slot.word(0)}, {~_X86_EXCEPTION_FLAGS}"))


def _set_float_control(k: Builder, control: Int) -> None:
    with k.when(~k.equal(_float_control(k), control)):
        if k.isa.is_x86:
            slot = k.stack(1, "word")
            slot.set_word(0, control)
            k.intrinsic("x86.sse.ldmxcsr", "void", slot)
        else:
            k.intrinsic("aarch64.set.fpcr", "void", control)


def _pause(k: Builder) -> None:
    if k.isa.is_x86:
        k.intrinsic("x86.sse2.pause", "void")
    else:  # Arm's own hint takes no time on most cores
        k.intrinsic("aarch64.isb", "void", Value(k, "i32", "15"))


def _run_task(k: Builder, team: Pointer, rank: Int, stage: ListedStage, task: Int, previous: Int) -> None:
    buffers, scratch = (
        team.pointer(BUFFERS, "word") + stage.first_buffer,
        _member(team, rank).pointer(SCRATCH),
    )
    k.call(stage.routine, records.Task(stage.parameters, buffers, task, previous, scratch))


def _wake(k: Builder, team: Pointer, rank: Int) -> None:
    member = _member(team, rank)
    with k.when(member.atomic_word(_ASLEEP) > 0), k.when(member.atomic_update("xchg", _ASLEEP, 0) > 0):
        k.call_c(team.pointer(RELEASE).ref, "void", member.pointer(LOCK))


def _go_on(k: Builder, team: Pointer, rank: Int, start: Int) -> None:
    """From stage `start`, run those that need no team, then open the next or end the list."""
    index, count = Variable(start), team.pointer(LAUNCHES, "word").word(0)
    opened = Variable(k.truth(False))
    with k.while_(lambda: (index.value < count) & ~opened.value):
        stage = _listed(team, index.value)
        for alone in k.branch(k.min(stage.tasks, team.word(THREADS)) <= 1):
            if alone:
                with k.loop(stage.tasks) as task:
                    _run_task(k, team, rank, stage, task, task - 1)
                index.value += 1
                continue
            first = team.atomic_word(_END)
            team.set_word(_STAGE, index.value)
            k.do(f"store atomic {first}, {team.cast('word') + _FIRST} release, align 8")
            team.atomic_update("xchg", _END, first + stage.tasks)
            with (
                k.when(team.atomic_word(_SLEEPERS) > 0),
                k.loop(team.word(THREADS)) as other,
                k.when(_share(k, team, other, stage.tasks)[1] > 0),
            ):
                _wake(k, team, other)
            opened.value = k.truth(True)
    with k.when(~opened.value):
        team.atomic_update("xchg", FINISHED, 1)
        with k.loop(team.word(CALLERS)) as caller:
            _wake(k, team, caller)


def _claim(k: Builder, share: Pointer, first: Int, size: Int) -> Bool:
    """Whether one more of a share's tasks is now this thread's."""
    won, left = Variable(k.truth(False)), Variable(k.truth(True))
    with k.while_(lambda: left.value & ~won.value):
        seen = share.atomic_word(_CLAIMED)
        claimed = k.max(seen, first)
        left.value = claimed < first + size
        with k.when(left.value):
            swap = k.emit(f"cmpxchg {share + _CLAIMED}, {seen}, {claimed + 1} seq_cst seq_cst")
            won.value = Bool(k, "i1", k.emit(f"extractvalue {{i64, i1}} {swap}, 1"))
    return won.value


def _drain(
    k: Builder, team: Pointer, rank: Int, owner: Int, first: Int, end: Int, last: Variable[Int]
) -> None:
    """Run what is left of a share of the stage whose tasks are numbered from `first` to `end`."""
    share, (start, size) = _member(team, owner), _share(k, team, owner, end - first)
    done = Variable(k.int(0))
    with k.while_(lambda: _claim(k, share, first, size)):
        task = Variable(start + done.value)
        with k.when(~k.equal(owner, rank)):
            share.atomic_update("max", _STOLEN, first)
            task.value = start + size - 1 - (share.atomic_update("add", _STOLEN, 1) - first)
        with k.when(done.value < 1):
            _set_float_control(k, team.word(_CONTROL))
        _run_task(k, team, rank, _listed(team, team.word(_STAGE)), task.value, last.value)
        last.value, done.value = task.value, done.value + 1
    with k.when(done.value > 0), k.when(team.atomic_update("add", _DONE, done.value) + done.value >= end):
        _go_on(k, team, rank, team.word(_STAGE) + 1)


def _sleep(k: Builder, team: Pointer, rank: Int, seen: Int, returns: bool) -> None:
    me = _member(team, rank)
    me.atomic_update("xchg", _ASLEEP, 1)
    team.atomic_update("add", _SLEEPERS, 1)
    # Whoever opened a stage or ended the list just now may have seen this member awake.
    must_block, news = Variable(k.truth(True)), team.atomic_word(_END) > seen
    with k.when(news | (team.atomic_word(FINISHED) > 0) if returns else news):
        must_block.value = me.atomic_update("xchg", _ASLEEP, 0) < 1
    with k.when(must_block.value):
        k.call_c(team.pointer(ACQUIRE).ref, "void", me.pointer(LOCK), Value(k, "i32", "1"))
    team.atomic_update("sub", _SLEEPERS, 1)


def _take_part(k: Builder, team: Pointer, rank: Int, returns: bool) -> None:
    """Work on each stage as it opens. In between: spin, then give the core away, then sleep."""
    first, seen, spins, last = (Variable(k.int(0)) for _ in range(4))
    threads = team.word(THREADS)
    with k.while_(lambda: team.atomic_word(FINISHED) < 1 if returns else True):
        end = team.atomic_word(_END)
        is_new = end > seen.value
        with k.when(is_new):
            # If this is a later stage's already, it is no less than `end`, and there is nothing to do.
            first.value = k.min(team.atomic_word(_FIRST), end)
            seen.value, spins.value, last.value = end, k.int(0), k.int(-1)
        with k.when(is_new | k.equal(spins.value, _SPINS_BEFORE_STEALING)):
            distance, farthest = Variable(k.min(spins.value, 1)), k.select(is_new, k.int(1), threads)
            with k.while_(lambda: (distance.value < farthest) & k.equal(team.atomic_word(_END), end)):
                _drain(k, team, rank, (rank + distance.value) % threads, first.value, end, last)
                distance.value += 1
        spins.value += 1
        with k.when(~is_new):
            _pause(k)
        with k.when(spins.value > _SPINS_BEFORE_STEALING + team.word(SPINS_BEFORE_YIELD)):
            k.call_c(team.pointer(YIELD).ref, "void")
        with k.when(spins.value > _SPINS_BEFORE_STEALING + team.word(SPINS_BEFORE_SLEEP)):
            _sleep(k, team, rank, seen.value, returns)
            spins.value = k.int(1)


def _begin(k: Builder, team: Pointer) -> None:
    team.set_word(_CONTROL, _float_control(k))
    _go_on(k, team, k.int(0), k.int(0))


def _lead(k: Builder) -> None:
    """The calling thread's part. Its argument is the team."""
    k.argument.set_word(FINISHED, 0)
    _begin(k, k.argument)
    _take_part(k, k.argument, k.int(0), returns=True)


def _work(k: Builder) -> None:
    """A worker's whole life. Its argument is its member."""
    _take_part(k, k.argument.pointer(TEAM), k.argument.word(RANK), returns=False)


def _join_gnu(k: Builder) -> None:
    _join_openmp(k, k.argument)


def _join_llvm(k: Builder) -> None:
    _join_openmp(k, k.further_argument(2))  # after two numbers of the thread


def _join_openmp(k: Builder, team: Pointer) -> None:
    """The body of an OpenMP parallel region, whose threads stand in for the team."""
    own_control = _float_control(k)
    rank32 = k.call_c(team.pointer(OPENMP_RANK).ref, "i32")
    rank = Int(k, "i64", k.emit(f"zext i32 {rank32} to i64"))
    with k.when(rank < 1):
        _begin(k, team)
    _take_part(k, team, rank, returns=True)
    _set_float_control(k, own_control)
    with k.when(rank < 1):
        team.set_word(_LEFT_AT, _now(k, team))


def _now(k: Builder, team: Pointer) -> Int:
    return system.read_clock(k, team.pointer(CLOCK))


def _lead_openmp(k: Builder) -> None:
    """A region ends only when every thread has had a core, however little there was to do."""
    team = k.argument
    start, threads = _now(k, team), Value(k, "i32", k.emit(f"trunc {team.word(THREADS)} to i32"))
    team.set_word(FINISHED, 0)
    parallel, body = team.pointer(OPENMP_PARALLEL).ref, team.pointer(OPENMP_BODY)
    for is_gnu in k.branch(k.equal(team.word(OPENMP_LOCATION), 0)):
        if is_gnu:
            k.call_c(parallel, "void", body, team, threads, Value(k, "i32", "0"))
        else:
            location = team.pointer(OPENMP_LOCATION)
            k.do(f"call void (ptr, i32, ptr, ...) {parallel}({location}, i32 1, {body}, {team})")
    worked, waited = team.word(_LEFT_AT) - start, _now(k, team) - team.word(_LEFT_AT)
    lost = team.word(LOST_NS)
    team.set_word(LOST_NS, k.max(lost - (lost >> 4) + k.min(waited - worked, _MOST_LOST_NS), 0))


LEAD, WORK, LEAD_OPENMP, JOIN_GNU, JOIN_LLVM = routines([_lead, _work, _lead_openmp, _join_gnu, _join_llvm])
