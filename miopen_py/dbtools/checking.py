"""Finds damage in a database, and entries that can never hit or that look wrong."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import attrs

import finddb
from finddb import Entry, Model, Parameters, Record, Trial
from finddb.database import FindDb
from miopen_py.contracts.solver import Refusal
from miopen_py.contracts.target import Target
from miopen_py.errors import BadProblem
from miopen_py.handle import Handle
from miopen_py.miopen import find_db, serving
from miopen_py.miopen.find_db import LONGEST_PLAUSIBLE_MS
from miopen_py.miopen.serving import names_by_card
from miopen_py.problems.keys import problem_of_key
from miopen_py.selection.ranking import Ranking

DAMAGE = "damage"


@attrs.frozen
class Finding:
    kind: str
    detail: str
    target: str | None = None
    key: str | None = None
    solver: str | None = None


def check(database: FindDb, handle: Handle, target: str | None = None) -> tuple[int, list[Finding]]:
    """How many records were read, and the findings. Rules apply to gfx targets and to the handle's own."""
    findings: list[Finding] = []
    count = 0

    def damaged(error: object) -> None:
        findings.append(Finding(DAMAGE, str(error)))

    @cache
    def judge_of(name: str) -> Handle | None:
        """With no filter, so that only the entry can be at fault."""
        where: str | Target = handle.target
        if (parsed := serving.parse_stored_name(name)) is not None:
            where = serving.stored_name(parsed[0].base_name, parsed[1] or serving.split(target)[1])
        elif name != handle.target.identity.name:
            return None
        return Handle(
            where, ":memory:", accuracy="tf32", threads=handle.threads, registry=handle.registry, environ={}
        )

    try:
        for fault in database.structural_damage():
            damaged(fault)
        names: list[str | None] = [None]
        if target is not None:
            names = [name for stored in names_by_card(database, target).values() for name in stored] or [
                target
            ]
        for name in names:
            for record in database.scan(Record, name, on_damage=damaged):
                count += 1
                findings += _of_record(record, judge_of(record.hardware.name))
            for kind in (Trial, Parameters, Model):
                for _ in database.scan(kind, name, on_damage=damaged):
                    pass
    except finddb.Error as error:
        damaged(error)
    return count, findings


def _of_record(record: Record, judge: Handle | None) -> Iterator[Finding]:
    where = (record.hardware.name, record.key)
    ranking = None
    try:
        problem = problem_of_key(record.key)
    except BadProblem as error:
        if serving.parse_stored_name(record.hardware.name):  # other targets have other kinds of problem too
            yield Finding("obsolete key" if "obsolete" in str(error) else "invalid key", str(error), *where)
    else:
        if problem.key != record.key:
            yield Finding("invalid key", f"it can never hit: it is looked up as {problem.key}", *where)
        ranking = judge and judge.engine.dispatcher.ranking(problem)
    for entry in record.entries:
        faults = [*_of_entry(entry, record.key), *(_verdict(ranking, record, entry) if ranking else ())]
        yield from (Finding(kind, detail, *where, entry.solver) for kind, detail in faults)


def _of_entry(entry: Entry, key: str) -> Iterator[tuple[str, str]]:
    time_ms = entry.time_ms
    if time_ms == 0:
        yield "zero time", "it wins whatever its real time"
    elif time_ms is not None and time_ms < 0:
        yield "negative time", f"{time_ms:g} ms ranks it last"
    elif time_ms is not None and time_ms > LONGEST_PLAUSIBLE_MS:
        yield "huge time", f"{time_ms:g} ms is over {LONGEST_PLAUSIBLE_MS // 1000} seconds"
    shape = entry.algorithm and find_db.KEY.fullmatch(key)
    if shape and f"{find_db.STAGES[shape['direction']]}Algo" not in entry.algorithm:
        yield "wrong direction", f"its algorithm is {entry.algorithm}"


def _verdict(ranking: Ranking, record: Record, entry: Entry) -> Iterator[tuple[str, str]]:
    if isinstance(verdict := ranking.judge(entry), Refusal):
        if (solver := ranking.solvers.get(entry.solver)) is None:
            yield "removed solver", verdict.reason
        elif not ranking.filters.rules._vouches_for(record, solver, ranking.canonical):
            yield "inapplicable", verdict.reason
    elif ranking.is_stale(entry):
        yield "stale", "measured with other versions; it serves until `tune` measures it again"
