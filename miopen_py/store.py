"""A handle's view of its find-dbs: the user's in front of the system's, and no trouble fatal."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

import finddb
from finddb import Hardware, Location, Outcome, Record, Trial
from miopen_py import changes
from miopen_py.errors import DatabaseError, DatabaseWarning
from miopen_py.target import Identity

if TYPE_CHECKING:
    from finddb.database import FindDb

# After a failure a database is left alone this long, so that it holds up one lookup rather than each.
READ_RETRY_S = 5.0
WRITE_RETRY_S = 60.0

T = TypeVar("T")


class _Source:
    """One database, opened at first use. Its first failure is a warning, and later ones are silent."""

    def __init__(self, location: Location, read_only: bool) -> None:
        self.location, self._read_only = location, read_only
        self._database: FindDb | None = None
        self._next_read, self._read_error = 0.0, ""
        self._warned = False

    @property
    def database(self) -> FindDb:
        if self._database is None:
            from finddb.database import FindDb

            self._database = FindDb(self.location, read_only=self._read_only)
        return self._database

    def read(self, query: Callable[[FindDb], T], otherwise: Any) -> T:
        if time.monotonic() < self._next_read:
            return otherwise
        try:
            return otherwise if self._database is None and self._absent() else query(self.database)
        except finddb.Error as error:
            if not isinstance(error, finddb.DamagedRow):
                self._next_read, self._read_error = time.monotonic() + READ_RETRY_S, str(error)
            self.warn(f"{error}; going on without it")
            return otherwise

    def _absent(self) -> bool:
        """Spares an untuned user the import of SQLAlchemy."""
        path = self.location.path
        if path is None or os.path.exists(path):
            return self.location.in_memory
        if self._read_only:
            raise finddb.Error(f"the system find-db {path} does not exist")
        return True

    def save(self, trials: Collection[Trial], records: Iterable[Record]) -> None:
        if time.monotonic() < self._next_read:  # writing to a damaged file could make it worse
            raise finddb.Error(self._read_error)
        self.database.save(trials=trials, records=records)

    def warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, DatabaseWarning, stacklevel=2)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()


class Store:
    """Results that cannot be written wait in memory, serve from there, and go out with the next write."""

    def __init__(self, identity: Identity, db: str, system_db: str | None) -> None:
        self.hardware = Hardware(**attrs.asdict(identity))
        self._user = _Source(Location.parse(db), read_only=False)
        self._sources = [self._user]
        if system_db is not None:
            self._sources.append(_Source(Location.parse(system_db), read_only=True))
        self._unsaved_trials: dict[str, dict[tuple[str, str], Trial]] = {}
        self._unsaved_records: dict[str, Record] = {}
        self._next_write = 0.0
        self._writes = 0
        self.write_error: str | None = None

    @property
    def location(self) -> Location:
        return self._user.location

    def generation(self) -> Hashable:
        """Changes whenever a lookup might answer differently."""
        return self._writes, *[source.read(lambda db: db.generation(), None) for source in self._sources]

    def lookup(self, key: str) -> tuple[list[Record], list[Trial]]:
        """The records that may serve, in order, and this hardware's wrong or crashed trials.

        A record of this very hardware hides all others; failing that, lenders come nearest first.
        """
        records = [self._unsaved_records[key]] if key in self._unsaved_records else []
        failures = [
            trial
            for trial in self._unsaved_trials.get(key, {}).values()
            if trial.outcome in (Outcome.WRONG, Outcome.CRASHED)
        ]
        for source in self._sources:
            found, failed = source.read(lambda db: db.lookup(self.hardware, key), ([], []))
            records += found
            failures += failed
            for record in records:
                if record.hardware.name == self.hardware.name:
                    return [record], failures
        return sorted(records, key=lambda record: self.hardware.distance(record.hardware)), failures

    def record(self, key: str) -> Record | None:
        """This very hardware's record."""
        records, _ = self.lookup(key)
        return records[0] if records and records[0].hardware.name == self.hardware.name else None

    def trials(self, key: str) -> dict[tuple[str, str], Trial]:
        """By solver and config text; the user's hide the system's."""
        found = {}
        for source in reversed(self._sources):
            for trial in source.read(lambda db: db.trials(self.hardware, key), []):
                found[trial.solver, finddb.config_text(trial.config)] = trial
        return found | self._unsaved_trials.get(key, {})

    def save_trial(self, trial: Trial) -> None:
        self._unsaved_trials.setdefault(trial.key, {})[trial.solver, finddb.config_text(trial.config)] = trial
        self._saved_something()

    def publish(self, record: Record) -> None:
        self._unsaved_records[record.key] = record
        self._saved_something()

    def _saved_something(self) -> None:
        if time.monotonic() >= self._next_write:
            self.flush()
        self._writes += 1
        changes.announce()

    def flush(self) -> None:
        """Try to write whatever waits. Afterwards `write_error` is None if nothing does."""
        trials = [trial for of_key in self._unsaved_trials.values() for trial in of_key.values()]
        if not (trials or self._unsaved_records):
            return
        try:
            self._user.save(trials, self._unsaved_records.values())
        except finddb.Error as error:
            self.write_error, self._next_write = str(error), time.monotonic() + WRITE_RETRY_S
            self._user.warn(f"{error}; results are kept in memory only")
        else:
            self._unsaved_trials, self._unsaved_records, self.write_error = {}, {}, None

    @contextmanager
    def user_database(self) -> Iterator[FindDb]:
        """For work that is about the database itself, where trouble is an error."""
        try:
            yield self._user.database
        except finddb.Error as error:
            raise DatabaseError(str(error)) from None
        finally:
            changes.announce()

    def close(self) -> None:
        for source in self._sources:
            source.close()
