"""`bundle`."""

from __future__ import annotations

from pathlib import Path

import attrs
import click

from miopen_py.cli import output
from miopen_py.cli.options import with_handle
from miopen_py.handle import Handle


@click.command()
@click.argument(
    "directory", metavar="DIR", type=click.Path(file_okay=False, resolve_path=True, path_type=Path)
)
@with_handle
def bundle(directory: Path, handle: Handle, as_json: bool) -> None:
    """Write a read-only find-db and its compiled kernels, to ship."""
    from miopen_py.dbtools.bundle import bundle

    report = bundle(handle, directory)
    if as_json:
        output.show_json(attrs.asdict(report))
    else:
        output.show(report)
