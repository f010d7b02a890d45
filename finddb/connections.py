"""Connections and transactions, with bounded waits and one kind of error.

SQLite files use the rollback journal, never WAL: one plain file then works on network file systems and
in read-only directories, and can be copied whenever no write is under way.
"""

from __future__ import annotations

import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import sqlalchemy as sa
import sqlalchemy.dialects.sqlite  # now, so that opening a database imports nothing

from finddb import forking, schema
from finddb.location import Location
from finddb.model import FORMAT_VERSION, Busy, DamagedRow, Error

READ_WAIT_S = 1.0
_STILL_LOCKED_WAIT_S = 0.05  # a lock that has outlasted one wait should not hold up every reader as long
WRITE_WAIT_S = 20.0
_READ_PAUSE_S, _WRITE_PAUSE_S = 0.005, 0.03
OLDEST_SQLITE = (3, 24)  # the first with ON CONFLICT DO UPDATE

T = TypeVar("T")

_TROUBLE = (sa.exc.SQLAlchemyError, sqlite3.Error, OSError, ValueError, DamagedRow)


class _Memory(sqlite3.Connection):
    """SQLAlchemy closes a connection whose statement was interrupted, which would lose the whole database."""

    def close(self) -> None:
        self.rollback()


class Connections:
    """One shared connection for reading, and another for each write transaction."""

    def __init__(self, location: Location, read_only: bool) -> None:
        self.location, self._read_only = location, read_only
        self.lock = threading.RLock()
        self._reader: sa.Connection | None = None
        self._file_id: tuple[int, int] | None = None
        self._memory: sqlite3.Connection | None = None
        self._was_locked = False
        self._postgres: Any = None  # the module, where the database is on a server
        try:
            self.engine = self._create_engine()
        except _TROUBLE as error:
            raise self._error(error) from None
        self._trouble = (*_TROUBLE, self.engine.dialect.loaded_dbapi.Error)
        forking.watch(self)

    def _create_engine(self) -> sa.Engine:
        if self.location.url:
            if not self.location.url.lower().startswith("postgres"):
                raise ValueError("only SQLite files and postgresql:// URLs are supported")
            try:
                from finddb import postgres
            except ImportError:
                raise ValueError(
                    "it needs psycopg: run pip install '.[postgres]' in miopen-py's source folder"
                ) from None
            self._postgres = postgres
            return postgres.create_engine(self.location.url)
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            needed = ".".join(map(str, OLDEST_SQLITE))
            raise ValueError(f"it needs SQLite {needed}, and this Python has {sqlite3.sqlite_version}")
        path = self.location.path
        # Transactions and waiting are ours; see `write` and `_patiently`.
        connect = partial(sqlite3.connect, timeout=0, isolation_level=None, check_same_thread=False, uri=True)
        if path is None:
            memory = self._memory = connect(":memory:", factory=_Memory)
            return sa.create_engine("sqlite://", creator=lambda: memory, poolclass=sa.NullPool)
        # SQLite refuses the URI that `as_uri` gives for a network share.
        name = f"file:{quote(os.fsencode(path), safe='')}?mode={'ro' if self._read_only else 'rw'}"
        return sa.create_engine("sqlite://", creator=lambda: connect(name), poolclass=sa.NullPool)

    def read(self, query: Callable[[sa.Connection], T], missing: Any, *, lengthy: bool = False) -> T:
        """Run a query, or give `missing` while there is no database. A `lengthy` one reads whole tables."""

        def attempt() -> T:
            if self._reader is None and not self._open_reader():
                return missing
            assert self._reader is not None
            if self._postgres:
                self._postgres.begin_read(self._reader, lengthy)
            return query(self._reader)

        with self.lock:
            try:
                if self._postgres and self._reader is not None:
                    try:
                        return attempt()
                    except self._trouble as error:
                        if not self._postgres.was_dropped(error):
                            raise
                        self.close()
                wait_s, self._was_locked = _STILL_LOCKED_WAIT_S if self._was_locked else READ_WAIT_S, False
                return _patiently(attempt, wait_s, _READ_PAUSE_S)
            except self._trouble as error:
                self._was_locked = _is_busy(error)
                self.close()
                raise self._error(error) from None
            except BaseException:  # the connection may be in the middle of a query
                self.close()
                raise

    def _open_reader(self) -> bool:
        self._file_id = self._identify_file()
        if self.location.path and self._file_id is None:
            return False
        connection = self.engine.connect()
        try:
            if self.location.url:
                connection.execution_options(isolation_level="AUTOCOMMIT")
            if self._has_tables(connection):
                self._reader = connection
        finally:
            if self._reader is None:
                connection.close()
        return self._reader is not None

    def _identify_file(self) -> tuple[int, int] | None:
        if self.location.path is None:
            return None
        try:
            status = os.stat(self.location.path)
        except FileNotFoundError:
            return None
        return status.st_dev, status.st_ino

    def follow_replacement(self) -> tuple[int, int] | None:
        """Let go of a file that was deleted or replaced; returns the identity of the present one."""
        with self.lock:
            try:
                file_id = self._identify_file()
            except OSError as error:
                raise self._error(error) from None
            if file_id != self._file_id:
                self.close()
            return file_id

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """One transaction, alone among writers. Creates the database if there is none."""
        if self._read_only:
            raise Error(f"the find-db {self.location} is opened read-only")
        try:
            if (path := self.location.path) and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                # Closing any other descriptor of a file drops SQLite's locks on it, so let SQLite create it.
                sqlite3.connect(path).close()
            alone = self.lock if self.location.in_memory else nullcontext()
            with forking.postponement(), alone, self.engine.begin() as connection:
                self._begin_write(connection)
                if not self._has_tables(connection):
                    schema.metadata.create_all(connection)
                    connection.execute(
                        schema.header.insert().values(format_version=FORMAT_VERSION, generation=0)
                    )
                yield connection
        except self._trouble as error:
            raise self._error(error) from None

    def _begin_write(self, connection: sa.Connection) -> None:
        if self._postgres:
            self._postgres.begin_write(connection, WRITE_WAIT_S)
        else:
            driver: Any = connection.connection.driver_connection
            _patiently(lambda: driver.execute("BEGIN IMMEDIATE"), WRITE_WAIT_S, _WRITE_PAUSE_S)
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {WRITE_WAIT_S * 1000:.0f}")

    def _has_tables(self, connection: sa.Connection) -> bool:
        """False for a blank database. Raises for one that is not ours to read or change."""
        tables = sa.inspect(connection).get_table_names()
        if schema.header.name not in tables:
            if tables and not self.location.url:
                raise Error(f"{self.location} is a SQLite file of something else, not a find-db")
            return False
        self.check_format(connection.scalar(sa.select(schema.header.c.format_version)))
        return True

    def check_format(self, version: Any) -> None:
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise Error(
                f"the find-db {self.location} has format {version}, newer than this release's "
                f"{FORMAT_VERSION}; it is left untouched (upgrade miopen-py to use it)"
            )
        if version != FORMAT_VERSION:
            raise Error(f"the find-db {self.location} is damaged: its format version is {version!r}")

    def _error(self, error: BaseException) -> Error:
        if isinstance(error, DamagedRow):
            return DamagedRow(f"in the find-db {self.location}, {error}")
        cause = getattr(error, "orig", None) or error
        if self.location.path and os.path.isdir(self.location.path):
            cause = "it is a directory"
        elif getattr(cause, "sqlite_errorname", "") == "SQLITE_READONLY_ROLLBACK":
            cause = "a write to it was interrupted; `db check --db` repairs that, given leave to write"
        first_line = self.location.without_password(str(cause)).strip().partition("\n")[0]
        return (Busy if _is_busy(error) else Error)(
            f"the find-db {self.location} cannot be used: {first_line}"
        )

    def close(self) -> None:
        with self.lock:
            reader, self._reader = self._reader, None
            if reader is not None:
                with suppress(sa.exc.SQLAlchemyError, self.engine.dialect.loaded_dbapi.Error):
                    if self.location.url:
                        reader.invalidate()  # closing would first roll back, and log it if that fails
                    reader.close()
            if self.location.url:
                self.engine.dispose()

    def __del__(self) -> None:
        if hasattr(self, "_trouble"):
            self.close()
        if self._memory is not None:  # it outlives `close`
            sqlite3.Connection.close(self._memory)


def _is_busy(error: BaseException) -> bool:
    return getattr(getattr(error, "orig", error), "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


def _patiently(attempt: Callable[[], T], wait_s: float, pause_s: float) -> T:
    """Retry while SQLite is locked. Its own back-off sleeps so long that busy writers starve the rest."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            return attempt()
        except (sqlite3.OperationalError, sa.exc.OperationalError) as error:
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
        time.sleep(random.uniform(0, pause_s))
