"""The databases behind a store, ours or MIOpen's, each read so that its trouble is only a warning."""

from __future__ import annotations

import contextvars
import importlib
import os
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import finddb
from finddb import Hardware, Location, Model, Record, Trial
from miopen_py import system
from miopen_py.errors import DatabaseWarning, reraise_interruption
from miopen_py.miopen.in_place import FindDbFile, find_dbs_at
from miopen_py.settings import BUNDLE_DB
from miopen_py.system import exists

if TYPE_CHECKING:
    from finddb.database import FindDb

# After a failure a database is left alone this long, so that it holds up one lookup rather than each.
READ_RETRY_S = 5.0
# A tuner that took a locked database for an empty one would measure again and publish too little.
TUNER_WAIT_S = 20.0
REMEMBERED_ANSWERS = 4096

_patience_s = contextvars.ContextVar("patience_s", default=0.0)

T = TypeVar("T")
Answer = tuple[list[Record], list[Trial]]


@contextmanager
def patiently() -> Iterator[None]:
    """This thread's reads wait for a lock as long as writes do."""
    token = _patience_s.set(TUNER_WAIT_S)
    try:
        yield
    finally:
        _patience_s.reset(token)


class Source:
    """One database, opened at first use. Its first failure is a warning, and later ones are silent."""

    def __init__(self, location: Location, read_only: bool) -> None:
        self.location, self._read_only = location, read_only
        self._database: FindDb | None = None
        self._next_read, self._read_error = 0.0, ""
        self._first_trouble = ""
        self._failures = 0
        self._answers: dict[tuple[str, str], Answer] = {}  # by hardware and key

    @property
    def database(self) -> FindDb:
        if self._database is None:
            self._database = system.uninterrupted(self._open)  # SQLAlchemy cannot be imported twice
        return self._database

    def _open(self) -> FindDb:
        with system.no_fork:
            from finddb.database import FindDb

            if self.location.url:
                with suppress(ImportError):  # `FindDb` says what to install
                    importlib.import_module("finddb.postgres")
        return FindDb(self.location, read_only=self._read_only)

    def generation(self) -> Hashable:
        """Changes after an outage too, since the picks made during one lacked the records."""
        return self.read(lambda db: db.generation(), None), self._failures

    def lookup(self, hardware: Hardware, key: str) -> Answer:
        """During an outage, the last answer."""
        place = (hardware.name, key)
        answer: Answer | None = self.read(lambda db: db.lookup(hardware, key), None)
        if answer is None and self.outage():
            return self._answers.get(place, ([], []))
        self._answers.pop(place, None)
        if answer is not None and any(answer):
            if len(self._answers) >= REMEMBERED_ANSWERS:
                self._answers = dict(list(self._answers.items())[REMEMBERED_ANSWERS // 4 :])
            self._answers[place] = answer
        return answer or ([], [])

    def mentions(self, keys: Sequence[str]) -> bool:
        """False only if no lookup of these keys would find anything."""
        found = self.read(lambda db: db.mentions(keys), None)
        return not self.is_blank() if found is None else found

    def outage(self) -> str:
        """Why the database is being left alone, if it is."""
        return self._read_error if time.monotonic() < self._next_read else ""

    def end_outage(self) -> None:
        self._next_read = 0.0

    def read(self, query: Callable[[FindDb], T], otherwise: Any) -> T:
        wait_s = _patience_s.get()
        if time.monotonic() < self._next_read:
            return otherwise
        deadline = time.monotonic() + wait_s
        while True:
            try:
                return otherwise if self.is_blank() else query(self._existing())
            except finddb.Error as error:
                reraise_interruption(error)
                if isinstance(error, finddb.Busy) and time.monotonic() < deadline:
                    continue
                if not isinstance(error, finddb.DamagedRow):
                    self._read_error, self._failures = str(error), self._failures + 1
                    self._next_read = time.monotonic() + max(READ_RETRY_S, 3 * wait_s)
                self.warn(f"{error}; going on without it")
                return otherwise

    def models(self) -> list[Model]:
        return self.read(lambda db: list(db.scan(Model)), [])

    def probe(self) -> None:
        """See now whether a failure has passed."""
        self.end_outage()
        self.generation()

    def is_blank(self) -> bool:
        """Spares an untuned user the import of SQLAlchemy."""
        if self._database is not None or self._read_only:
            return False
        return self.location.in_memory if self.location.path is None else not exists(self.location.path)

    def _existing(self) -> FindDb:
        path = self.location.path
        if self._database is None and self._read_only and path is not None and not exists(path):
            raise finddb.Error(f"the system find-db {path} does not exist")
        return self.database

    def save(self, trials: Collection[Trial], records: Iterable[Record]) -> None:
        if outage := self.outage():  # writing to a damaged file could make it worse
            raise finddb.Error(outage)
        # SQLAlchemy, interrupted, may keep the database locked until the next garbage collection.
        system.uninterrupted(partial(self.database.save, trials=trials, records=records))

    def warn(self, message: str) -> None:
        if not self._first_trouble:
            self._first_trouble = message
            warnings.warn(message, DatabaseWarning, stacklevel=2)

    def trouble(self) -> str:
        return self._first_trouble

    def close(self) -> None:
        if self._database is not None:
            self._database.close()


class MiopenSource(Source):
    """A find-db file in MIOpen's format."""

    def __init__(self, path: Path) -> None:
        super().__init__(Location(path), read_only=True)
        self._file = FindDbFile(path)
        self._database = cast("FindDb", self._file)

    def trouble(self) -> str:
        skips = self._file.skips
        return super().trouble() or (f"in {self.location}, skipped {skips.tally()}" if skips.counts else "")

    def models(self) -> list[Model]:
        return []

    def mentions(self, keys: Sequence[str]) -> bool:
        return True


def system_sources(location: Location, hardware: Hardware) -> list[Source]:
    """`location` is a database of ours, a bundle, or MIOpen's file or directory."""
    if (path := location.path) is not None:
        if not exists(path / BUNDLE_DB) and (files := find_dbs_at(path, hardware)) is not None:
            return [MiopenSource(file) for file in files]
        if os.path.isdir(path):
            location = Location(path / BUNDLE_DB)
    return [Source(location, read_only=True)]
