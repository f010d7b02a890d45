"""A find-db on a real PostgreSQL, which stops, freezes and comes back."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import attrs
import psycopg
import pytest

import miopen_py as mi
import toys
from command_line import data, invoke
from finddb import Error, Hardware, Location, Outcome, Record, Trial
from finddb.database import FindDb
from finddb.model import LONGEST_SLOT
from miopen_py.selection import dispatcher
from miopen_py.testing import assert_picks
from postgres_server import PASSWORD, pooled
from toys import Axpy, solver

Fast, Unknown = solver("Fast", 0.9, ms=2), solver("Unknown", ms=1)
KEY = mi.ConvProblem(n=1, c=8, k=8, size=(8, 8), filter=1).key


def test_the_commands_work_and_never_show_the_password(postgres):
    db = ("--db", postgres.url)
    shown = [
        invoke(*command, *db).output for command in (["db", "stats"], ["tune", KEY], ["db", "show", KEY])
    ]
    assert data("find", KEY, *db)[0]["source"] == "find-db"
    fused = mi.ConvProblem.from_key(KEY).replace(constant_weights=True).fuse(bias=True)
    sources = [
        mi.find_convolution(one, mi.Handle(db=postgres.url)).source for one in (fused, fused.replace(n=2))
    ]
    assert sources == ["find-db", "wti"]
    assert data("db", "remove", KEY, *db)["records"] == 1
    shown.append(invoke("find", KEY, "--mode", "frozen", *db, status=1).output)
    refused = invoke("tune", KEY, "--db", postgres.url.replace(PASSWORD, "hunter3"), status=1).output
    assert "password authentication failed" in refused
    postgres.stop()
    after = invoke("run", KEY, *db)
    assert after.stderr.count("Warning: the find-db postgresql://tuner:***@") == 1
    assert "1 of 1 correct" in after.stdout
    assert "hunter" not in "".join([*shown, refused, after.output, repr(mi.Handle(db=postgres.url))])


def test_tuning_outlives_the_server_and_saves_when_it_is_back(postgres, caplog):
    postmaster = int((postgres.directory / "data" / "postmaster.pid").read_text().split()[0])

    def pull_the_plug(*operands):
        if os.path.exists(pid_file := postgres_directory + "/data/postmaster.pid"):
            os.kill(postmaster, signal.SIGQUIT)
            while os.path.exists(pid_file):
                time.sleep(0.01)

    postgres_directory = str(postgres.directory)
    handle = toys.handle(Fast, solver("Saboteur", ms=1, body=pull_the_plug), db=postgres.url)
    with pytest.warns(mi.DatabaseWarning, match="cannot be used") as raised:
        report = mi.tune([Axpy(1), Axpy(2)], handle)
    assert (len(raised), report.measurements, report.unsolved) == (1, 4, [])
    assert "hunter" not in report.save_error
    toys.run_right(assert_picks(Axpy(2), "Saboteur", handle, source="find-db"), 2)
    assert not caplog.records

    postgres.start()
    assert mi.tune([], handle).ok
    assert_picks(Axpy(1), "Saboteur", handle.replace(), source="find-db")


def test_a_frozen_server_holds_up_one_lookup_only(postgres):
    handle = toys.handle(Fast, Unknown, db=postgres.url)
    toys.record(handle, Axpy(), ("Unknown", 1.0))
    assert_picks(Axpy(), "Unknown", handle, source="find-db")
    others = (
        "SELECT pid FROM pg_stat_activity WHERE query LIKE '%finddb_records%' AND pid != pg_backend_pid()"
    )
    ((backend,),) = administer(postgres, others)
    os.kill(backend, signal.SIGSTOP)
    try:
        time.sleep(dispatcher.POLL_INTERVAL_S)
        with pytest.warns(mi.DatabaseWarning, match="no answer for 2 s"):
            assert_picks(Axpy(3), "Fast", handle, source="wti")
    finally:
        os.kill(backend, signal.SIGCONT)


def administer(postgres, *statements):
    login = {"host": "127.0.0.1", "port": postgres.port, "user": "tuner", "password": PASSWORD}
    with psycopg.connect(**login, dbname="postgres", autocommit=True, client_encoding="UTF8") as admin:
        cursors = [admin.execute(statement) for statement in statements]
        return cursors[-1].fetchall() if cursors[-1].description else None


@pytest.mark.filterwarnings("error")
def test_a_databases_encoding_and_isolation_are_not_assumed(postgres):
    create = "CREATE DATABASE {} ENCODING '{}' LOCALE 'C' TEMPLATE template0"
    strict = "ALTER DATABASE raw SET default_transaction_isolation = 'serializable'"
    administer(postgres, create.format("raw", "SQL_ASCII"), create.format("latin", "LATIN1"), strict)
    url = postgres.url.removesuffix("postgres")

    def publish(length):
        toys.record(toys.handle(db=url + "raw"), Axpy(length), ("Schnell→", 1.0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(publish, range(1, 13)))
    handle = toys.handle(Fast, solver("Schnell→"), db=url + "raw")
    for length in range(1, 13):
        assert_picks(Axpy(length), "Schnell→", handle, source="find-db")
    assert "encoding is LATIN1" in invoke("tune", KEY, "--db", url + "latin", status=1).stderr


@pytest.mark.filterwarnings("error")
def test_a_dropped_connection_is_made_again_unnoticed(postgres):
    handle = toys.handle(Fast, Unknown, db=postgres.url)
    toys.record(handle, Axpy(), ("Unknown", 1.0))
    toys.record(handle, Axpy(3), ("Unknown", 1.0))
    assert_picks(Axpy(), "Unknown", handle, source="find-db")
    others = "FROM pg_stat_activity WHERE usename = 'tuner' AND pid != pg_backend_pid()"
    assert administer(postgres, f"SELECT pg_terminate_backend(pid, 5000) {others}")
    assert_picks(Axpy(3), "Unknown", handle, source="find-db")


def test_the_longest_key_fits_the_index_and_a_longer_one_holds_back_nothing(postgres):
    key = random.Random(0).randbytes(LONGEST_SLOT).hex()[: LONGEST_SLOT - len("S{}")]  # incompressible
    trial = Trial(Hardware("h"), key, "S", {}, Outcome.CRASHED, detail="\0 and \udc80")
    with toys.handle(db=postgres.url) as handle, handle.engine.store.user_database() as database:
        with pytest.warns(mi.DatabaseWarning, match="memory only: .* more than 2600 bytes"):
            handle.engine.store.save(attrs.evolve(trial, solver="SS"))
        handle.engine.store.save(trial)
        assert database.trials(trial.hardware, key) == [attrs.evolve(trial, detail="  and ?")]


def test_slow_totals_are_waited_for_and_a_writer_that_gives_up_leaves_no_session(postgres, monkeypatch):
    monkeypatch.setattr("finddb.postgres.ANSWER_WAIT_S", 0.5)
    monkeypatch.setattr("finddb.connections.WRITE_WAIT_S", 0.1)
    first, second = (FindDb(Location.parse(postgres.url)) for _ in range(2))
    first.save(records=[Record(Hardware("h"), "key", [])])
    with first.transaction():
        with pytest.raises(Error, match="lock timeout"):
            second.check_writable()
        assert administer(postgres, "SELECT pid FROM pg_locks WHERE NOT granted") == []
    slow = "CREATE VIEW finddb_records AS SELECT kept.* FROM kept, pg_sleep(0.8)"
    administer(postgres, "ALTER TABLE finddb_records RENAME TO kept", slow)
    assert [summary.records for summary in second.summary()] == [1]


@pytest.mark.filterwarnings("error")
def test_behind_pgbouncer_each_transaction_may_have_another_session(postgres):
    with pooled(postgres) as url:
        handles = [toys.handle(Fast, Unknown, db=url) for _ in range(3)]
        with handles[0].engine.store.user_database() as database, database.transaction():
            assert_picks(Axpy(), "Fast", handles[1])  # needs a second session
        for length in range(1, 13):
            toys.record(handles[length % 3], Axpy(length), ("Unknown", 1.0))
        for length in range(1, 13):
            for handle in handles:
                assert_picks(Axpy(length), "Unknown", handle, source="find-db")


def test_urls_as_libpq_and_sqlalchemy_write_them(postgres, tmp_path):
    toys.record(toys.handle(db=postgres.url), Axpy(), ("Unknown", 1.0))
    login, port = f"tuner:{quote(PASSWORD, safe='')}", postgres.port
    sockets, no_server = quote(str(postgres.directory), safe=""), quote(str(tmp_path), safe="")
    for url in (
        f"{postgres.url}?prepare_threshold=None",
        f"{postgres.url}?prepare_threshold=0&application_name=a%20b",
        f"postgres://{login}@{sockets}:{port}/postgres",
        f"postgresql://{login}@{no_server}:1,127.0.0.1:{port}/postgres?target_session_attrs=read-write",
        f"postgresql://127.0.0.1:{port},127.0.0.1:{port}/postgres?user=tuner&password={PASSWORD}",
        f"postgresql+psycopg2://{login}@/postgres?host=127.0.0.1:{port}&host=127.0.0.1:{port}",
        f"postgresql://{login}@/postgres?host={sockets}&port={port}",
    ):
        with toys.handle(Fast, Unknown, db=url) as handle:
            assert_picks(Axpy(), "Unknown", handle, source="find-db")
            assert "hunter" not in handle.db
    for option in ("prepare_threshold", "autocommit", "colour"):
        with pytest.warns(mi.DatabaseWarning, match=option):
            assert_picks(Axpy(), "Fast", toys.handle(Fast, Unknown, db=f"{postgres.url}?{option}=blue"))
