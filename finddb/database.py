"""The operations on a find-db. Each raises `finddb.Error` when the database cannot be used."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import attrs
import sqlalchemy as sa

from finddb import rows
from finddb.connections import Connections
from finddb.location import Location
from finddb.model import DamagedRow, Hardware, Model, Outcome, Record, Trial
from finddb.schema import header, parameters, records, targets, trials
from finddb.transaction import Transaction

_FAILURES = (Outcome.WRONG, Outcome.CRASHED)
_PAGE = 2000
_BULK_CACHE_KIB = 128 * 1024
_RECORDS = rows.KINDS[Record]

T = TypeVar("T")


@attrs.frozen
class TargetSummary:
    target: str
    records: int
    partial_records: int
    trials: dict[str, int]  # by outcome
    parameters: int


class FindDb:
    """Safe to share among threads and across `fork`; any number of processes may open one file."""

    def __init__(self, location: Location, *, read_only: bool = False) -> None:
        self.location = location
        self._connections = Connections(location, read_only)
        dialect = self._connections.engine.dialect
        self._lookup = _Prepared(_lookup_statement(), dialect)
        self._header = _Prepared(sa.select(header), dialect)
        self._mentions = cache(lambda count: _Prepared(_mention_statement(count), dialect))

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
            published = []
            for row in found:
                try:
                    published += [] if row[0] is None else [_RECORDS.read(row)]
                except DamagedRow:
                    if row[0] == hardware.name:  # tuning here could never repair a lender's
                        raise
            return published, any(row[0] is None for row in found)

        published, any_failed = self._connections.read(query, ([], False))
        failed = (
            [trial for trial in self.trials(hardware, key) if trial.outcome in _FAILURES]
            if any_failed
            else []
        )
        return published, failed

    def mentions(self, keys: Sequence[str]) -> bool:
        """Whether any hardware has a record or a trial of one of these keys."""
        values = {f"key{index}": key for index, key in enumerate(keys)}
        statement = self._mentions(len(keys))
        return bool(
            self._connections.read(lambda connection: statement.fetch(connection, **values), [[0]])[0][0]
        )

    def trials(self, hardware: Hardware, key: str) -> list[Trial]:
        """A damaged one counts as never made."""
        return list(self.scan(Trial, hardware.name, key=key, on_damage=lambda error: None))

    def records(self, target: str | None = None) -> Iterator[Record]:
        return self.scan(Record, target)

    def scan(
        self,
        kind: type[T],
        target: str | None = None,
        *,
        key: str | None = None,
        on_damage: Callable[[DamagedRow], None] | None = None,
    ) -> Iterator[T]:
        """Every item of a kind, or those of one target's name, by key. No lock is held between batches."""
        stored = rows.KINDS[kind]
        order = list(stored.table.primary_key)
        statement = stored.select().add_columns(*order).order_by(*order).limit(_PAGE)
        if target is not None:
            statement = statement.where(targets.c.name == target)
        if key is not None:
            statement = statement.where(stored.table.c.key == key)

        def read(row: Sequence[Any]) -> list[T]:
            try:
                return [stored.read(row[: -len(order)])]
            except DamagedRow as error:
                if on_damage is None:
                    raise DamagedRow(f"in the find-db {self.location}, {error}") from None
                on_damage(error)
                return []

        page = statement
        while batch := self._fetch(page, lengthy=key is None and kind is not Model):
            yield from (item for row in batch for item in read(row))
            if len(batch) < _PAGE:
                return
            page = statement.where(sa.tuple_(*order) > tuple(batch[-1][-len(order) :]))

    def _fetch(self, statement: sa.Executable, *, lengthy: bool = False) -> Sequence[Any]:
        return self._connections.read(lambda reader: reader.execute(statement).all(), [], lengthy=lengthy)

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """For changes that bear on picks. Other writers wait until it ends."""
        with self._connections.write() as connection:
            if not self.location.url:  # keys come in any order, and their index should stay in memory
                connection.exec_driver_sql(f"PRAGMA cache_size = -{_BULK_CACHE_KIB}")
            yield (transaction := Transaction(connection))
            transaction.announce()

    def save(self, *, trials: Collection[Trial] = (), records: Iterable[Record] = ()) -> None:
        """Store all or nothing, replacing earlier results of the same things."""
        with self._connections.write() as connection:
            transaction = Transaction(connection)
            transaction.put(Trial, trials)
            if transaction.put(Record, records) or any(trial.outcome in _FAILURES for trial in trials):
                transaction.announce()

    def remove(self, hardware: Hardware, keys: Sequence[str]) -> tuple[int, int]:
        """Delete the records and trials of these keys; returns how many of each there were."""
        if self.generation() is None:
            return 0, 0
        with self.transaction() as transaction:
            return transaction.delete(Record, hardware, keys), transaction.delete(Trial, hardware, keys)

    def check_writable(self) -> None:
        """Create the database if need be, and prove that a write goes through."""
        with self.transaction():
            pass

    def structural_damage(self) -> list[str]:
        """What SQLite finds wrong with its file, and rows of no target. A server guards against both."""
        if self.location.url:
            return []
        faults = [row[0] for row in self._fetch(sa.text("PRAGMA integrity_check")) if row[0] != "ok"]
        orphans = Counter(row[0] for row in self._fetch(sa.text("PRAGMA foreign_key_check")))
        return faults + [f"{count} rows of {table} belong to no target" for table, count in orphans.items()]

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
            tuned = tally(parameters, "origin")
            return [
                TargetSummary(
                    name,
                    sum(published.get(name, {}).values()),
                    published.get(name, {}).get(False, 0),
                    {outcome.value: tried.get(name, {}).get(outcome.value, 0) for outcome in Outcome},
                    sum(tuned.get(name, {}).values()),
                )
                for name in sorted({*published, *tried, *tuned})
            ]

        return self._connections.read(query, [], lengthy=True)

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
    published = _RECORDS.select().where(records.c.key == key, (targets.c.name == name) | lends)
    failed = (
        sa.select(*[sa.null() for _ in published.selected_columns])
        .select_from(trials.join(targets))
        .where(trials.c.key == key, targets.c.name == name)
        .where(trials.c.outcome != sa.literal_column(f"'{Outcome.PASSED}'"))
    )
    return sa.union_all(published, failed)


def _mention_statement(count: int) -> sa.ClauseElement:
    keys = [sa.bindparam(f"key{index}", None, sa.Text) for index in range(count)]
    either = (sa.exists().where(sa.or_(*(table.c.key == key for key in keys))) for table in (records, trials))
    return sa.select(sa.or_(*either))
