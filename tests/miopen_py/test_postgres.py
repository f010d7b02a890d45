"""A find-db on a real PostgreSQL, which stops, freezes and comes back."""

import os
import signal
import time

import psycopg
import pytest

import miopen_py as mi
import toys
from command_line import data, invoke
from miopen_py.selection import dispatcher
from miopen_py.testing import assert_picks
from postgres_server import PASSWORD
from toys import Axpy, solver

Fast, Unknown = solver("Fast", 0.9, ms=2), solver("Unknown", ms=1)
KEY = mi.ConvProblem(n=1, c=8, k=8, size=(8, 8), filter=1).key


def test_the_commands_work_and_never_show_the_password(postgres):
    db = ("--db", postgres.url)
    shown = [
        invoke(*command, *db).output for command in (["db", "stats"], ["tune", KEY], ["db", "show", KEY])
    ]
    assert data("find", KEY, *db)[0]["source"] == "find-db"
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
    with psycopg.connect(
        host="127.0.0.1", port=postgres.port, user="tuner", password=PASSWORD, dbname="postgres"
    ) as admin:
        others = (
            "SELECT pid FROM pg_stat_activity WHERE query LIKE '%finddb_records%' AND pid != pg_backend_pid()"
        )
        ((backend,),) = admin.execute(others).fetchall()
    os.kill(backend, signal.SIGSTOP)
    try:
        time.sleep(dispatcher.POLL_INTERVAL_S)
        with pytest.warns(mi.DatabaseWarning, match="no answer for 2 s"):
            assert_picks(Axpy(3), "Fast", handle, source="wti")
    finally:
        os.kill(backend, signal.SIGCONT)
