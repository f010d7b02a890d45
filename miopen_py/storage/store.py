"""A handle's view of its find-dbs: the user's in front of the system's, and no trouble fatal."""

from __future__ import annotations

import reprlib
import time
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import attrs

import finddb
from finddb import Hardware, Location, Outcome, Record, Trial
from miopen_py.contracts.target import Target
from miopen_py.errors import DatabaseError, DatabaseWarning, reraise_interruption
from miopen_py.storage import changes
from miopen_py.storage.store_sources import MiopenSource, Source, patiently, system_sources

if TYPE_CHECKING:
    from finddb.database import FindDb

WRITE_RETRY_S = 60.0

T = TypeVar("T")
Result = TypeVar("Result", Trial, Record)


class Store:
    """Results that cannot be written wait in memory, serve from there, and go out with the next write."""

    def __init__(self, target: Target, db: str, system_db: str | None) -> None:
        self.hardware = Hardware(**attrs.asdict(target.identity))
        self._rules = target.rules
        self._user = Source(Location.parse(db), read_only=False)
        user_file, system_file = target.rules.user_file, target.rules.system_file
        self._sources = [MiopenSource(user_file), self._user] if user_file else [self._user]
        self._unfit_system_db = ""
        if system_db is not None:
            try:
                self._sources += system_sources(Location.parse(system_db), self.hardware)
            except finddb.Error as error:
                reraise_interruption(error)
                self._unfit_system_db = str(error)
                warnings.warn(self._unfit_system_db, DatabaseWarning, stacklevel=2)
        elif system_file is not None:
            self._sources.append(MiopenSource(system_file))
        self._unsaved_trials: dict[tuple[str, str], dict[tuple[str, str], Trial]] = {}  # by hardware and key
        self._unsaved_records: dict[tuple[str, str], Record] = {}
        self._next_write = 0.0
        self._writes = 0
        self.write_error: str | None = None

    @property
    def location(self) -> Location:
        return self._user.location

    @property
    def others(self) -> list[Location]:
        """The read-only databases."""
        return [source.location for source in self._sources if source is not self._user]

    def troubles(self) -> list[str]:
        """What has been warned of so far, a line for each database."""
        return list(filter(None, [*(source.trouble() for source in self._sources), self._unfit_system_db]))

    def outages(self) -> list[str]:
        """Why each database that cannot be read just now cannot."""
        return [outage for source in self._sources if (outage := source.outage())]

    def end_outages(self) -> None:
        """Try them again at the next lookup."""
        for source in self._sources:
            source.end_outage()

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """For tuning: a database that failed is tried again now, and locks are waited for."""
        with patiently():
            self._user.probe()
            yield

    def model(self, kind: str) -> str | None:
        """The learned model of this hardware, or of the nearest that lends."""
        models = [model for source in self._sources for model in source.models() if model.kind == kind]
        usable = [model for model in models if self.hardware.can_use(model.hardware)]
        return min(usable, key=lambda model: self.hardware.distance(model.hardware)).body if usable else None

    def generation(self) -> Hashable:
        """Changes whenever a lookup might answer differently."""
        return self._writes, *[source.generation() for source in self._sources]

    def is_blank(self) -> bool:
        """Whether there is no database at all yet, and no result waits for one."""
        waiting = self._unsaved_records or self._unsaved_trials
        return not waiting and all(source.is_blank() for source in self._sources)

    def lookup(self, key: str, hardware: Hardware | None = None) -> tuple[list[Record], list[Trial]]:
        """The records that may serve, in order, and this hardware's wrong or crashed trials.

        A record of this very hardware hides all others; failing that, lenders come nearest first.
        """
        hardware = hardware or self.hardware
        place = (hardware.name, key)
        records = [unsaved] if (unsaved := self._unsaved_records.get(place)) else []
        failures = [
            trial
            for trial in list(self._unsaved_trials.get(place, {}).values())
            if trial.outcome in (Outcome.WRONG, Outcome.CRASHED)
        ]
        for source in self._sources_of(key):
            found, failed = source.lookup(hardware, key)
            records += self._rules._serving(found)
            failures += failed
            for record in records:
                if record.hardware.name == hardware.name:
                    return [record], failures
        return sorted(records, key=lambda record: hardware.distance(record.hardware)), failures

    def lookup_all(self, keys: Sequence[str]) -> tuple[list[Record], list[Trial]]:
        """The answers for several keys, joined in order. There are usually none, which one query shows."""
        waiting = self._unsaved_records or self._unsaved_trials
        if len(keys) > 1 and not waiting and all(map(str.isprintable, keys)):
            keys = keys if any(source.mentions(keys) for source in self._sources) else ()
        answers = [self.lookup(key) for key in keys]
        return [one for found, _ in answers for one in found], [
            one for _, failed in answers for one in failed
        ]

    def _sources_of(self, key: str) -> list[Source]:
        return self._sources if key.isprintable() else []  # the very question would be an error

    def record(self, key: str, hardware: Hardware | None = None) -> Record | None:
        """This very hardware's record."""
        hardware = hardware or self.hardware
        records, _ = self.lookup(key, hardware)
        return records[0] if records and records[0].hardware.name == hardware.name else None

    def trials(self, key: str, hardware: Hardware | None = None) -> dict[tuple[str, str], Trial]:
        """By solver and config text; the user's hide the system's."""
        hardware = hardware or self.hardware
        found = {}
        for source in reversed(self._sources_of(key)):
            for trial in source.read(lambda db: db.trials(hardware, key), []):
                found[trial.solver, finddb.config_text(trial.config)] = trial
        return found | self._unsaved_trials.get((hardware.name, key), {})

    def save(self, result: Trial | Record) -> None:
        """Keep a trial or publish a record, under the hardware that it names."""
        place = (result.hardware.name, result.key)
        if reason := finddb.unstorable(result, self.location):
            message = f"a result of {reprlib.repr(result.key)} is kept in memory only: {reason}"
            warnings.warn(message, DatabaseWarning, stacklevel=2)
        if isinstance(result, Record):
            self._unsaved_records[place] = result
        else:
            name = (result.solver, finddb.config_text(result.config))
            self._unsaved_trials.setdefault(place, {})[name] = result
        try:
            if time.monotonic() >= self._next_write:
                self._write()
        finally:
            self._writes += 1
            changes.announce()

    def flush(self) -> None:
        """Try again to write whatever waits. Afterwards `write_error` is None if nothing does."""
        if self.write_error is not None:
            self._user.probe()
            self._write()

    def _write(self) -> None:
        trials = self._storable(
            trial for of_key in self._unsaved_trials.values() for trial in of_key.values()
        )
        records = self._storable(self._unsaved_records.values())
        if not (trials or records):
            return
        try:
            self._user.save(trials, list(map(self._with_stored, records)) if self.write_error else records)
        except finddb.Error as error:
            reraise_interruption(error)
            self.write_error, self._next_write = str(error), time.monotonic() + WRITE_RETRY_S
            self._user.warn(f"{error}; results are kept in memory only")
        else:
            left = {place: self._unstorable(of_key) for place, of_key in self._unsaved_trials.items()}
            self._unsaved_trials = {place: of_key for place, of_key in left.items() if of_key}
            self._unsaved_records, self.write_error = self._unstorable(self._unsaved_records), None

    def _storable(self, results: Iterable[Result]) -> list[Result]:
        """One that the database refuses must not hold back those written with it."""
        return [result for result in results if not finddb.unstorable(result, self.location)]

    def _unstorable(self, results: dict[T, Result]) -> dict[T, Result]:
        return {name: result for name, result in results.items() if finddb.unstorable(result, self.location)}

    def _with_stored(self, record: Record) -> Record:
        """A record made while the database was away must not lose the other solvers' entries in it."""
        found, _ = self._user.read(lambda db: db.lookup(record.hardware, record.key), ([], []))
        stored = [entry for other in found if other.slot == record.slot for entry in other.entries]
        unseen = [entry for entry in stored if entry.solver not in {own.solver for own in record.entries}]
        entries = sorted([*record.entries, *unseen], key=lambda entry: entry.order)
        return attrs.evolve(record, entries=entries, basis="") if unseen else record

    @contextmanager
    def user_database(self) -> Iterator[FindDb]:
        """For work that is about the database itself, where trouble is an error."""
        try:
            yield self._user.database
        except finddb.Error as error:
            reraise_interruption(error)
            raise DatabaseError(str(error)) from None
        finally:
            changes.announce()

    def close(self) -> None:
        for source in self._sources:
            source.close()
