"""`db import` and `db export`."""

from __future__ import annotations

from pathlib import Path

import attrs
import click

from miopen_py.cli import output
from miopen_py.cli.options import with_database
from miopen_py.cli.paths import check_outputs
from miopen_py.errors import BadSetting, DatabaseWarning
from miopen_py.handle import Handle
from miopen_py.io import tables
from miopen_py.miopen import serving
from miopen_py.miopen.releases import ReleaseName


def given_target(handle: Handle) -> str | None:
    """None if neither `--target` nor `--rocm` was given, and "@7.2" for `--rocm` alone."""
    given = click.get_current_context().params
    if given["target"] is not None:
        return serving.target_name(handle.engine.store.hardware)
    if given["rocm"] is None:
        return None
    if (release := ReleaseName.parse(given["rocm"])) is None:
        raise BadSetting(f"--rocm takes a release of ROCm, such as 7.2, not {given['rocm']!r}")
    return serving.stored_name("", release)


def given_gfx_target(handle: Handle) -> str | None:
    target = given_target(handle)
    return target if handle.target.rules.mirrors or serving.split(target)[0] is None else None


def _required_gfx_target(handle: Handle) -> str | None:
    if given_target(handle) != given_gfx_target(handle):
        raise BadSetting(f"MIOpen's files belong to gfx targets, not to {handle.target.identity.name}")
    return given_target(handle)


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@with_database
def import_(files: tuple[str, ...], handle: Handle, as_json: bool) -> None:
    """Read MIOpen's find-dbs and perf-dbs, or directories of them."""
    from miopen_py.dbtools.importing import import_files

    with handle.engine.store.user_database() as database:
        results = import_files(
            database, [Path(file).expanduser() for file in files], _required_gfx_target(handle)
        )
    for result in results:
        result.skips.warn(DatabaseWarning)
    if as_json:
        counts = attrs.filters.exclude("skips")
        output.show_json([{**attrs.asdict(r, filter=counts), "skipped": r.skips.counts} for r in results])
        return
    rows = [
        (r.file, r.target, r.rocm or "any", r.records, r.entries, r.parameters, r.skips.counts.total())
        for r in results
    ]
    table = tables.render(rows, ["file", "target", "ROCm", "records", "entries", "parameters", "skipped"])
    skipped = [tables.printable(f"{r.file}: {r.skips.summary()}") for r in results if r.skips.counts]
    total = tables.counted(sum(result.records for result in results), "record")
    if parameters := sum(result.parameters for result in results):
        total += f" and {tables.counted(parameters, 'parameter set')}"
    output.show(table, *skipped, f"Imported {total} into {handle.db}.")


@click.command()
@click.argument("path")
@with_database
@click.option(
    "--user", metavar="VERSION", help="Name them as user databases of this MIOpen: 3.3.0.abc123def."
)
@click.option("--sqlite", is_flag=True, help="Write perf-dbs as SQLite, not as text.")
def export(path: str, handle: Handle, as_json: bool, user: str | None, sqlite: bool) -> None:
    """Write gfx records for MIOpen, into a directory or one file."""
    from miopen_py.dbtools import exporting

    if Path(path).expanduser().is_file():
        check_outputs(handle, path)
    with handle.engine.store.user_database() as database:
        results = exporting.export(
            database, Path(path).expanduser(), _required_gfx_target(handle), user, sqlite
        )
    if as_json:
        output.show_json([attrs.asdict(result) for result in results])
        return
    lines = [
        f"Wrote {tables.counted(result.records, 'record')} to {result.file}."
        + (f" The file that was there is now {result.backup}." if result.backup else "")
        for result in results
    ]
    output.show("\n".join(map(tables.printable, lines)))
