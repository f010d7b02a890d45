"""`tune`."""

from __future__ import annotations

from pathlib import Path

import click

from miopen_py import api
from miopen_py.cli import output
from miopen_py.cli.options import with_handle, with_workload
from miopen_py.cli.paths import check_outputs
from miopen_py.errors import DatabaseError, Error
from miopen_py.handle import Handle
from miopen_py.io import tables
from miopen_py.io.writing import write_text
from miopen_py.tuning.report import TuningInterrupted, TuningReport
from miopen_py.workloads.workload import Workload


@click.command()
@with_workload
@with_handle
@click.option("--budget", type=click.FloatRange(min=0), metavar="SECONDS", help="For each problem.")
@click.option(
    "--timeout", type=click.FloatRange(min=0, min_open=True), metavar="SECONDS", help="For each trial."
)
@click.option(
    "--solver", "solvers", multiple=True, metavar="NAME", help="Try only this solver. May be repeated."
)
@click.option("--force", is_flag=True, help="Measure again what already has a current trial.")
@click.option("--scheduler", metavar="ADDRESS", help="Spread the problems over a Dask scheduler's workers.")
@click.option(
    "--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write the report as a page."
)
def tune(
    workload: Workload,
    handle: Handle,
    as_json: bool,
    budget: float | None,
    timeout: float | None,
    solvers: tuple[str, ...],
    force: bool,
    scheduler: str | None,
    html: Path | None,
) -> None:
    """Check and time the solvers, and fill the find-db."""
    # Better to fail now than after hours.
    check_outputs(handle, html)
    if not handle.target.selection_only:
        with handle.engine.store.user_database() as database:
            database.check_writable()
    try:
        report = api.tune(
            workload,
            handle,
            budget_s=budget,
            timeout_s=timeout,
            force=force,
            scheduler=scheduler,
            progress=True,
            solver=[name.strip() for listed in solvers for name in listed.split(",")],
        )
    except TuningInterrupted as interruption:
        _show(interruption.report, as_json, html)
        raise
    _show(report, as_json, html)
    if solvers and (others := len({problem.key for problem in workload}) - len(report)):
        click.echo(f"Left out {tables.counted(others, 'problem')} that --solver does not take.", err=True)
    if report.save_error:
        raise DatabaseError(f"some results were not saved: {report.save_error}")
    if report.unsolved:
        unsolved = tables.counted(len(report.unsolved), "problem")
        raise Error(f"no solver passed for {unsolved}, such as {report.unsolved[0].key}; `explain` says why")


def _show(report: TuningReport, as_json: bool, html: Path | None) -> None:
    if as_json:
        output.show_json([problem.as_dict() for problem in report])
        click.echo(report.summary(), err=True)
    else:
        output.show(report)
    if html is not None:
        write_text(html, report.html())
