"""`learn`."""

from __future__ import annotations

import attrs
import click

from miopen_py import api
from miopen_py.cli import output
from miopen_py.cli.options import with_handle
from miopen_py.handle import Handle


@click.command()
@with_handle
def learn(handle: Handle, as_json: bool) -> None:
    """Fit a ranker to the target's records, and store it in the find-db."""
    report = api.learn(handle)
    if as_json:
        output.show_json(attrs.asdict(report))
    else:
        output.show(report)
