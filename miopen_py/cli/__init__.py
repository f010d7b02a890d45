"""The `miopen-py` command."""

from __future__ import annotations

import click

from miopen_py.cli import bundling, database, doctor, learning, running, selecting, tuning
from miopen_py.cli.output import ReportingGroup
from miopen_py.version import __version__


@click.group(cls=ReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="miopen-py")
def main() -> None:
    """Pick, tune and run convolutions and embeddings, and diagnose MIOpen's logs.

    A WORKLOAD is a built-in name such as resnet50 or dlrm, a find-db key, a quoted MIOpenDriver command,
    a file of those, a log of MIOpen, an ONNX model, or - for standard input.
    """


for command in (
    doctor.doctor,
    selecting.find,
    selecting.explain,
    running.run,
    tuning.tune,
    bundling.bundle,
    learning.learn,
    database.db,
):
    main.add_command(command)
