"""The `db` group, with `db stats`, `db show` and `db remove`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs
import click

from miopen_py.cli import exchanging, output, reconciling
from miopen_py.cli.options import warn_of_missing_database, with_database, with_handle, with_workload
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import Refusal
from miopen_py.handle import Handle
from miopen_py.io import tables
from miopen_py.miopen import serving
from miopen_py.problems.conv import keys
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.workloads.workload import Workload

if TYPE_CHECKING:
    from finddb.database import FindDb


@click.group()
def db() -> None:
    """Inspect and edit the find-db."""


for command in (
    exchanging.import_,
    exchanging.export,
    reconciling.merge,
    reconciling.diff,
    reconciling.check,
):
    db.add_command(command)


@db.command()
@with_database
def stats(handle: Handle, as_json: bool) -> None:
    """Count the records and trials of each target."""
    from finddb import FORMAT_VERSION, Outcome

    warn_of_missing_database(handle)
    with handle.engine.store.user_database() as database:
        targets = database.summary()
    records, trials = sum(t.records for t in targets), sum(sum(t.trials.values()) for t in targets)
    if as_json:
        totals = {"db": handle.db, "format_version": FORMAT_VERSION, "records": records, "trials": trials}
        output.show_json({**totals, "targets": [attrs.asdict(target) for target in targets]})
        return
    rows = [(t.target, t.records, t.partial_records, *t.trials.values(), t.parameters) for t in targets]
    table = [tables.render(rows, ["target", "records", "partial", *Outcome, "parameters"])] if rows else []
    counts = f"{tables.counted(records, 'record')}, {tables.counted(trials, 'trial')}"
    output.show(*table, f"{handle.db} (format {FORMAT_VERSION}): {counts}.")


@db.command()
@with_workload
@with_handle
@click.option("--trials", "with_trials", is_flag=True, help="List every trial, not only those that failed.")
def show(workload: Workload, handle: Handle, as_json: bool, with_trials: bool) -> None:
    """Show each problem's record, best entry first."""
    with handle.engine.store.user_database() as database:
        database.generation()  # an unreadable database is an error here, not an empty one
        names = _stored_names(database, handle)
        described = [
            {**_describe(handle, problem, with_trials), "parameters": _parameters(database, names, problem)}
            for problem in workload
        ]
    if as_json:
        output.show_json(described)
    else:
        output.show(*(_as_text(problem, found) for problem, found in zip(workload, described, strict=True)))


def _describe(handle: Handle, problem: Problem, with_trials: bool) -> dict[str, Any]:
    ranking = handle.engine.dispatcher.ranking(problem)
    record = next(iter(handle.engine.store.lookup(problem.key)[0]), None)
    entries = [
        {
            **{name: getattr(entry, name) for name in ("solver", "config", "time_ms", "workspace")},
            "stale": ranking.is_stale(entry),
            "dropped": verdict.reason if isinstance(verdict := ranking.judge(entry), Refusal) else None,
        }
        for entry in (record.entries if record else ())
    ]
    trials = [
        {
            name: getattr(trial, name)
            for name in ("solver", "config", "outcome", "time_ms", "workspace", "detail")
        }
        for trial in handle.engine.store.trials(problem.key).values()
        if with_trials or trial.outcome != "passed"
    ]
    return {
        "key": problem.key,
        "target": record and record.hardware.name,
        "rocm": (record.hardware.model or None) if record and handle.target.rules.mirrors else None,
        "borrowed": record is not None and record.hardware.name != handle.target.identity.name,
        "complete": record and record.complete,
        "entries": entries,
        "trials": trials,
    }


def _parameters(database: FindDb, names: list[str], problem: Problem) -> dict[str, str]:
    """From an imported perf-db, by solver."""
    from finddb import Parameters
    from miopen_py.miopen import perf_db

    if not isinstance(problem, ConvProblem) or problem.needs:
        return {}
    key = perf_db.key_of(keys.parse(problem.key).fields)
    return {item.solver: item.value for item in serving.merged(database, Parameters, names, key)}


def _stored_names(database: FindDb, handle: Handle) -> list[str]:
    return [
        name
        for names in serving.names_by_card(
            database, serving.target_name(handle.engine.store.hardware)
        ).values()
        for name in names
    ]


def _as_text(problem: Problem, found: dict[str, Any]) -> str:
    def row(item: dict[str, Any], note: str) -> tuple[Any, ...]:
        cost = (tables.milliseconds(item["time_ms"]), tables.size(item["workspace"]))
        return item["solver"], *cost, tables.config(item["config"]), note

    status = "no record"
    if found["target"]:
        status = f"{'borrowed from' if found['borrowed'] else 'recorded on'} {found['target']}"
        status += f" under ROCm {found['rocm']}" if found["rocm"] else ""
        status += "" if found["complete"] else ", partial search"
    rows = [
        row(e, f"dropped: {e['dropped']}" if e["dropped"] else "stale" * e["stale"]) for e in found["entries"]
    ]
    rows += [row(t, f"trial {t['outcome']}: {t['detail']}".removesuffix(": ")) for t in found["trials"]]
    rows += [(solver, "", "", value, "perf-db") for solver, value in found["parameters"].items()]
    table = "\n" + tables.render(rows, ["solver", "ms", "workspace", "config", "note"]) if rows else ""
    return tables.printable(f"{problem.key} ({problem.label()}): {status}") + table


@db.command()
@with_workload
@with_database
def remove(workload: Workload, handle: Handle, as_json: bool) -> None:
    """Delete this target's records and trials of the workload; if it names a release, only that one's."""
    from finddb import Hardware

    target, wanted = serving.target_name(handle.engine.store.hardware), [problem.key for problem in workload]
    release = serving.split(target)[1]
    with handle.engine.store.user_database() as database:
        names = [n for n in _stored_names(database, handle) if release in (None, serving.split(n)[1])]
        removed = [database.remove(Hardware(name), wanted) for name in names]
    records, trials = (sum(counts[at] for counts in removed) for at in (0, 1))
    if as_json:
        output.show_json({"records": records, "trials": trials})
    else:
        counts = f"{tables.counted(records, 'record')} and {tables.counted(trials, 'trial')}"
        output.show(f"Removed {counts} of {target}.")
