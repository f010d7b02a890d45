"""PostgreSQL through psycopg, with a deadline on every exchange."""

from __future__ import annotations

import re
import time
from collections.abc import Generator
from typing import Any

import psycopg
import sqlalchemy as sa
import sqlalchemy.dialects.postgresql
from psycopg.conninfo import make_conninfo

CONNECT_WAIT_S = 2  # the shortest that libpq allows
ANSWER_WAIT_S = 2.0
LENGTHY_ANSWER_WAIT_S = 300.0

_WRITERS_LOCK = int.from_bytes(b"finddb")
# Several hosts, or a socket's directory: libpq reads these, and SQLAlchemy does not.
_LIBPQ_HOSTS = re.compile(r"(?P<before>[^/]*//(?:[^/?]*@)?)(?P<hosts>[^/?@]*[,%][^/?@]*)(?=[/?]|$)")


class _NoAnswer(psycopg.OperationalError):
    pass


class _Connection(psycopg.Connection):
    """The server's own timeouts cannot help when it is frozen or cut off."""

    wait_s = ANSWER_WAIT_S

    def wait(self, gen: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().wait(self._before_deadline(gen), *arguments, **keywords)

    def _before_deadline(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes an exchange at least every 0.1 s. From 3.2.11 it says truly whether it is ready."""
        deadline = time.monotonic() + self.wait_s
        try:
            awaited = next(steps)
            while True:
                ready = yield awaited
                if ready:
                    deadline = time.monotonic() + self.wait_s
                elif time.monotonic() > deadline:
                    self.close()
                    raise _NoAnswer(f"the server gave no answer for {self.wait_s:g} s")
                awaited = steps.send(ready)
        except StopIteration as end:
            return end.value


def create_engine(url: str) -> sa.Engine:
    hosts = ""
    if match := _LIBPQ_HOSTS.match(url):
        hosts, url = f"postgresql://{match['hosts']}", match["before"] + url[match.end() :]
    address = sa.make_url(url).set(drivername="postgresql+psycopg")
    # Logging in costs far more than saving a trial, so one connection is kept between writes.
    # Under a stricter default, a writer that had waited its turn would see the tables as they were before.
    engine = sa.create_engine(
        address, pool_size=1, max_overflow=-1, pool_pre_ping=True, isolation_level="READ COMMITTED"
    )

    @sa.event.listens_for(engine, "checkin")
    def forget_patience(driver: _Connection | None, record: Any) -> None:
        if driver is not None:
            driver.wait_s = ANSWER_WAIT_S

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: Any, record: Any, arguments: list[Any], keywords: dict[str, Any]) -> _Connection:
        # Left to itself, psycopg gives bytes for the text of a SQL_ASCII database.
        options = {"connect_timeout": CONNECT_WAIT_S, **keywords, "client_encoding": "UTF8"}
        adapters, threshold = options.pop("context", None), _threshold(options.pop("prepare_threshold", ""))
        settings = make_conninfo(hosts, **options)
        driver = _Connection.connect(settings, context=adapters, prepare_threshold=threshold)
        if (encoding := driver.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII", None):
            driver.close()
            raise psycopg.OperationalError(f"its encoding is {encoding}; create it with ENCODING 'UTF8'")
        return driver

    return engine


def _threshold(text: Any) -> int | None:
    """Nothing is prepared unless the URL asks: behind a pooler, each transaction has another session."""
    if str(text).lower() in ("", "none"):
        return None
    if not str(text).isdecimal():
        raise ValueError(f"prepare_threshold must be None or a whole number, not {text!r}")
    return int(text)


def begin_read(connection: sa.Connection, lengthy: bool) -> None:
    driver: Any = connection.connection.driver_connection
    driver.wait_s = LENGTHY_ANSWER_WAIT_S if lengthy else ANSWER_WAIT_S


def was_dropped(error: BaseException) -> bool:
    """Whether a new connection may do better, as after a restart or the server's limit on idle sessions."""
    cause = getattr(error, "orig", error)
    return isinstance(cause, psycopg.OperationalError) and not isinstance(cause, _NoAnswer)


def begin_write(connection: sa.Connection, wait_s: float) -> None:
    """Writers take turns, as on SQLite: two could otherwise both create the tables."""
    driver: Any = connection.connection.driver_connection
    # The server does not notice a client that has given up, whose session would go on waiting.
    connection.exec_driver_sql(f"SET LOCAL lock_timeout = {wait_s * 1000:.0f}")
    driver.wait_s = wait_s + ANSWER_WAIT_S
    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.literal(_WRITERS_LOCK, sa.BigInteger))))
