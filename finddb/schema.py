"""The tables of format 1. Every value is a number, text or JSON text: nothing in them can run."""

from __future__ import annotations

import sqlalchemy as sa

metadata = sa.MetaData()

# One row. `generation` rises whenever a pick may have changed, which is how running processes notice.
header = sa.Table(
    "finddb_header",
    metadata,
    sa.Column("format_version", sa.Integer, nullable=False),
    sa.Column("generation", sa.BigInteger, nullable=False),
)

targets = sa.Table(
    "finddb_targets",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    sa.Column("architecture", sa.Text, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("units", sa.Integer, nullable=False),
)


def _target_id() -> sa.Column[int]:
    return sa.Column("target_id", sa.Integer, sa.ForeignKey(targets.c.id), primary_key=True)


# The key leads each primary key, so one index probe finds a problem on all hardware.
records = sa.Table(
    "finddb_records",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    _target_id(),
    sa.Column("entries", sa.Text, nullable=False),
    sa.Column("skipped", sa.Text, nullable=False),
    sa.Column("complete", sa.Boolean, nullable=False),
    sa.Column("basis", sa.Text, nullable=False),
    sa.Column("origin", sa.Text, nullable=False),
    sa.Column("published_at", sa.Double, nullable=False),
)

trials = sa.Table(
    "finddb_trials",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    _target_id(),
    sa.Column("solver", sa.Text, primary_key=True),
    sa.Column("config", sa.Text, primary_key=True),
    sa.Column("outcome", sa.Text, nullable=False),
    sa.Column("time_ms", sa.Double),
    sa.Column("workspace", sa.BigInteger, nullable=False),
    sa.Column("versions", sa.Text, nullable=False),
    sa.Column("detail", sa.Text, nullable=False),
    sa.Column("measured_at", sa.Double, nullable=False),
)

# Tuning parameters that come with no time and rank nothing, as in MIOpen's perf-db.
parameters = sa.Table(
    "finddb_parameters",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    _target_id(),
    sa.Column("solver", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, nullable=False),
    sa.Column("origin", sa.Text, nullable=False),
)

# Learned rankers, as JSON.
models = sa.Table(
    "finddb_models",
    metadata,
    _target_id(),
    sa.Column("kind", sa.Text, primary_key=True),
    sa.Column("body", sa.Text, nullable=False),
    sa.Column("fitted_at", sa.Double, nullable=False),
)
