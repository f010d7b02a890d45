"""PostgreSQL through psycopg, with a deadline on every exchange."""

from __future__ import annotations

import time
from collections.abc import Generator
from typing import Any

import psycopg
import sqlalchemy as sa

CONNECT_WAIT_S = 2  # the shortest that libpq allows
ANSWER_WAIT_S = 2.0

_WRITERS_LOCK = int.from_bytes(b"finddb")


class _Connection(psycopg.Connection):
    """The server's own timeouts cannot help when it is frozen or cut off."""

    wait_s = ANSWER_WAIT_S

    def wait(self, gen: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().wait(self._before_deadline(gen), *arguments, **keywords)

    def _before_deadline(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes an exchange at least every 0.1 s, whether or not the socket is ready."""
        deadline = time.monotonic() + self.wait_s
        try:
            awaited = next(steps)
            while True:
                ready = yield awaited
                if ready:
                    deadline = time.monotonic() + self.wait_s
                elif time.monotonic() > deadline:
                    self.close()
                    raise psycopg.OperationalError(f"the server gave no answer for {self.wait_s:g} s")
                awaited = steps.send(ready)
        except StopIteration as end:
            return end.value


def create_engine(url: str) -> sa.Engine:
    # Logging in costs far more than saving a trial, so one connection is kept between writes.
    address = sa.make_url(url).set(drivername="postgresql+psycopg")
    engine = sa.create_engine(address, pool_size=1, max_overflow=-1, pool_pre_ping=True)

    @sa.event.listens_for(engine, "checkin")
    def forget_patience(driver: _Connection | None, record: Any) -> None:
        if driver is not None:
            driver.wait_s = ANSWER_WAIT_S

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: Any, arguments: list[Any], keywords: dict[str, Any]) -> _Connection:
        return _Connection.connect(*arguments, **{"connect_timeout": CONNECT_WAIT_S, **keywords})

    return engine


def begin_write(connection: sa.Connection, wait_s: float) -> None:
    """Writers take turns, as on SQLite: two could otherwise both create the tables."""
    driver: Any = connection.connection.driver_connection
    driver.wait_s = wait_s
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.literal(_WRITERS_LOCK, sa.BigInteger))))
