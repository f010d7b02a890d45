"""`db merge`, `db diff` and `db check`, each of which takes our databases and MIOpen's alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import click

from miopen_py.cli import output
from miopen_py.cli.exchanging import given_gfx_target, given_target
from miopen_py.cli.options import warn_of_missing_database, with_database
from miopen_py.errors import DatabaseError, DatabaseWarning
from miopen_py.handle import Handle
from miopen_py.io import tables
from miopen_py.io.skips import Skips
from miopen_py.storage import provenance

if TYPE_CHECKING:
    from finddb import Hardware
    from finddb.database import FindDb


@contextmanager
def _opened(places: Iterable[str], handle: Handle, skips: Skips) -> Iterator[list[FindDb]]:
    from miopen_py.dbtools.sources import opened

    with ExitStack() as stack:
        yield [stack.enter_context(opened(place, skips, given_gfx_target(handle))) for place in places]


def _tally(words: Iterable[str]) -> str:
    return ", ".join(f"{word} ({count})" for word, count in Counter(words).most_common())


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@with_database
def merge(sources: tuple[str, ...], handle: Handle, as_json: bool) -> None:
    """Copy databases into --db, keeping the better of two entries."""
    from miopen_py.dbtools import merging

    solvers = {solver.name: solver for solver in handle.registry.solvers(handle.target.family)}

    def current_stamp(hardware: Hardware, solver: str) -> str | None:
        if hardware.name != handle.target.identity.name or solver not in solvers:
            return None
        return provenance.stamp(provenance.versions(handle.target, solvers[solver]))

    with (
        _opened(sources, handle, skips := Skips()) as opened,
        handle.engine.store.user_database() as database,
    ):
        tally = merging.merge(opened, database, current_stamp)
    skips.warn(DatabaseWarning)
    if as_json:
        output.show_json(tally)
    else:
        rows = [(kind, *counts.values()) for kind, counts in tally.items()]
        output.show(tables.render(rows, ["", "added", "updated", "kept"]), f"Merged into {handle.db}.")


@click.command()
@click.argument("first")
@click.argument("second", required=False)
@with_database
def diff(first: str, second: str | None, handle: Handle, as_json: bool) -> None:
    """Compare two databases; given one, compare --db with it."""
    from miopen_py.dbtools.comparing import differences

    places = [first] if second is None else [first, second]
    with _opened(places, handle, skips := Skips()) as opened, handle.engine.store.user_database() as database:
        sides = [database, *opened]
        found = list(differences(sides[-2], sides[-1], given_target(handle)))
    skips.warn(DatabaseWarning)
    if as_json:
        output.show_json([attrs.asdict(difference) for difference in found])
    elif found:
        rows = [(d.target, d.key, d.change, _best(d.first), _best(d.second)) for d in found]
        table = tables.render(rows, ["target", "key", "change", "first", "second"])
        output.show(table, f"{tables.counted(len(found), 'difference')}: {_tally(d.change for d in found)}.")
    else:
        output.show("No differences.")


def _best(entries: list[dict[str, Any]]) -> str:
    if not entries:
        return ""
    best = entries[0]
    time = None if best.get("time_ms") is None else f"{tables.milliseconds(best['time_ms'])} ms"
    return " ".join(
        filter(None, [best["solver"], tables.config(best.get("config")), best.get("parameters"), time])
    )


@click.command()
@click.argument("databases", nargs=-1, metavar="[DATABASE]...")
@with_database
def check(databases: tuple[str, ...], handle: Handle, as_json: bool) -> None:
    """List damage, and entries that never hit or look wrong, in --db or those given."""
    from miopen_py.dbtools import checking

    if not databases:
        warn_of_missing_database(handle)
    with (
        _opened(databases, handle, skips := Skips()) as opened,
        handle.engine.store.user_database() as database,
    ):
        results = [checking.check(one, handle, given_target(handle)) for one in opened or [database]]
    findings = [checking.Finding(checking.DAMAGE, fault) for fault in skips.faults]
    findings += [finding for _, of_one in results for finding in of_one]
    if as_json:
        output.show_json([attrs.asdict(finding) for finding in findings])
    else:
        rows = [(f.kind, f.target, f.key, f.solver, f.detail) for f in findings]
        table = [tables.render(rows, ["finding", "target", "key", "solver", "detail"])] if rows else []
        checked = tables.counted(sum(count for count, _ in results), "record")
        verdict = _tally(finding.kind for finding in findings) or "nothing is wrong"
        output.show(*table, f"Checked {checked}: {verdict}. {skips.summary()}".strip())
    if damage := [finding for finding in findings if finding.kind == checking.DAMAGE]:
        raise DatabaseError(
            f"found damage in {tables.counted(len(damage), 'place')}, first: {damage[0].detail}"
        )
