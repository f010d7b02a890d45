"""The operations on a find-db. Each raises `finddb.Error` when the database cannot be used."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import attrs
import sqlalchemy as sa

from finddb import rows, schema
from finddb.connections import Connections
from finddb.location import Location
from finddb.model import Hardware, Outcome, Record, Trial
from finddb.schema import header, records, targets, trials

_BATCH = 2000
_FAILURES = (Outcome.WRONG, Outcome.CRASHED)


@attrs.frozen
class TargetSummary:
    target: str
    records: int
    partial_records: int
    trials: dict[str, int]  # by outcome


class FindDb:
    """Safe to share among threads and across `fork`; any number of processes may open one file."""

    def __init__(self, location: Location, *, read_only: bool = False) -> None:
        self.location = location
        self._connections = Connections(location, read_only)
        dialect = self._connections.engine.dialect
        self._lookup = _Prepared(_lookup_statement(), dialect)
        self._header = _Prepared(sa.select(header), dialect)

    def generation(self) -> Hashable:
        """A value that changes whenever a lookup might answer differently."""
        file_id = self._connections.follow_replacement()
        found = self._connections.read(self._header.fetch, None)
        if found is None:
            return None
        version, generation = found[0] if found else (None, None)
        self._connections.check_format(version)
        return file_id, generation

    def lookup(self, hardware: Hardware, key: str) -> tuple[list[Record], list[Trial]]:
        """The records of this hardware and of its architecture, and its wrong or crashed trials."""

        def query(connection: sa.Connection) -> tuple[list[Record], bool]:
            found = self._lookup.fetch(
                connection, key=key, name=hardware.name, architecture=hardware.architecture or None
            )
            published = [rows.read_record(row) for row in found if row[0] is not None]
            return published, len(published) < len(found)

        published, any_failed = self._connections.read(query, ([], False))
        failed = (
            [trial for trial in self.trials(hardware, key) if trial.outcome in _FAILURES]
            if any_failed
            else []
        )
        return published, failed

    def trials(self, hardware: Hardware, key: str) -> list[Trial]:
        statement = (
            sa.select(*rows.TRIAL_COLUMNS)
            .select_from(trials.join(targets))
            .where(trials.c.key == key, targets.c.name == hardware.name)
        )
        return self._connections.read(
            lambda c: [rows.read_trial(row) for row in c.execute(statement).all()], []
        )

    def records(self, target: str | None = None) -> Iterator[Record]:
        """Every record, or those of one target's name, by key. No lock is held between batches."""
        statement = sa.select(*rows.RECORD_COLUMNS).select_from(records.join(targets))
        if target is not None:
            statement = statement.where(targets.c.name == target)
        statement = statement.order_by(records.c.key, targets.c.name).limit(_BATCH)

        def fetch(page: sa.Select[Any]) -> list[Record]:
            return self._connections.read(lambda c: [rows.read_record(r) for r in c.execute(page).all()], [])

        batch = fetch(statement)
        while batch:
            yield from batch
            key, name = batch[-1].key, batch[-1].hardware.name
            batch = fetch(
                statement.where(records.c.key >= key, (records.c.key > key) | (targets.c.name > name))
            )

    def save(self, *, trials: Collection[Trial] = (), records: Iterable[Record] = ()) -> None:
        """Store all or nothing, replacing earlier results of the same things."""
        with self._connections.write() as connection:
            _upsert(connection, schema.trials, trials, rows.trial_row)
            published = _upsert(connection, schema.records, records, rows.record_row)
            if published or any(trial.outcome in _FAILURES for trial in trials):
                _announce(connection)

    def remove(self, hardware: Hardware, keys: Iterable[str]) -> tuple[int, int]:
        """Delete the records and trials of these keys; returns how many of each there were."""
        if self.generation() is None:
            return 0, 0
        target_id = sa.select(targets.c.id).where(targets.c.name == hardware.name).scalar_subquery()
        counts = [0, 0]
        with self._connections.write() as connection:
            for batch in _batches(keys):
                for index, table in enumerate((records, trials)):
                    doomed = table.delete().where(table.c.key.in_(batch), table.c.target_id == target_id)
                    counts[index] += connection.execute(doomed).rowcount
            _announce(connection)
        return counts[0], counts[1]

    def check_writable(self) -> None:
        """Create the database if need be, and prove that a write goes through."""
        with self._connections.write() as connection:
            _announce(connection)

    def summary(self) -> list[TargetSummary]:
        def query(connection: sa.Connection) -> list[TargetSummary]:
            def tally(table: sa.Table, column: str) -> dict[str, dict[Any, int]]:
                groups = (targets.c.name, table.c[column])
                counts: dict[str, dict[Any, int]] = {}
                statement = sa.select(*groups, sa.func.count()).select_from(table.join(targets))
                for name, value, count in connection.execute(statement.group_by(*groups)).all():
                    counts.setdefault(name, {})[value] = count
                return counts

            published, tried = tally(records, "complete"), tally(trials, "outcome")
            return [
                TargetSummary(
                    name,
                    sum(published.get(name, {}).values()),
                    published.get(name, {}).get(False, 0),
                    {outcome.value: tried.get(name, {}).get(outcome.value, 0) for outcome in Outcome},
                )
                for name in sorted({*published, *tried})
            ]

        return self._connections.read(query, [])

    def close(self) -> None:
        self._connections.close()


class _Prepared:
    """A statement compiled once and run on the driver's cursor, which saves most of a lookup's time."""

    def __init__(self, statement: sa.ClauseElement, dialect: sa.Dialect) -> None:
        compiled: Any = statement.compile(dialect=dialect)
        self._sql, self._positions = str(compiled), compiled.positiontup

    def fetch(self, connection: sa.Connection, **values: Any) -> Any:
        cursor = connection.connection.cursor()
        try:
            cursor.execute(
                self._sql, [values[name] for name in self._positions] if self._positions else values
            )
            return cursor.fetchall()
        finally:
            cursor.close()


def _lookup_statement() -> sa.ClauseElement:
    """Records, then a row of NULLs for each failed trial, so that the usual lookup is one query."""
    key, name = sa.bindparam("key", None, sa.Text), sa.bindparam("name", None, sa.Text)
    lends = targets.c.architecture == sa.bindparam("architecture", None, sa.Text)
    published = (
        sa.select(*rows.RECORD_COLUMNS)
        .select_from(records.join(targets))
        .where(records.c.key == key, (targets.c.name == name) | lends)
    )
    failed = (
        sa.select(*[sa.null() for _ in rows.RECORD_COLUMNS])
        .select_from(trials.join(targets))
        .where(trials.c.key == key, targets.c.name == name)
        .where(trials.c.outcome != sa.literal_column(f"'{Outcome.PASSED}'"))
    )
    return sa.union_all(published, failed)


def _announce(connection: sa.Connection) -> None:
    connection.execute(header.update().values(generation=header.c.generation + 1))


def _batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, _BATCH)):
        yield batch


def _insert(connection: sa.Connection, table: sa.Table) -> Any:
    return importlib.import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)


def _target_id(connection: sa.Connection, hardware: Hardware) -> int:
    find = sa.select(targets.c.id).where(targets.c.name == hardware.name)
    if (found := connection.scalar(find)) is not None:
        return found
    connection.execute(_insert(connection, targets).values(attrs.asdict(hardware)).on_conflict_do_nothing())
    return connection.execute(find).scalar_one()


def _upsert(
    connection: sa.Connection,
    table: sa.Table,
    items: Iterable[Any],
    to_row: Callable[[Any, int], dict[str, Any]],
) -> int:
    insert = _insert(connection, table)
    others = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
    statement = insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=others)
    ids: dict[Hardware, int] = {}
    count = 0
    for batch in _batches(items):
        for hardware in {item.hardware for item in batch} - ids.keys():
            ids[hardware] = _target_id(connection, hardware)
        connection.execute(statement, [to_row(item, ids[item.hardware]) for item in batch])
        count += len(batch)
    return count
