"""What a handle serves while its find-db cannot be read, and afterwards."""

import sqlite3
import time
from contextlib import closing, contextmanager

import pytest

import miopen_py as mi
import toys
from miopen_py.selection import dispatcher
from miopen_py.storage import store_sources
from miopen_py.testing import assert_picks
from toys import Axpy, solver

Fast, Tuned = solver("Fast", 0.9), solver("Tuned")


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.setattr("finddb.connections.READ_WAIT_S", 0.01)
    with toys.handle(db=tmp_path / "find.db") as handle:
        for length in (1, 2):
            toys.record(handle, Axpy(length), ("Tuned", 1.0))
    return tmp_path / "find.db"


@contextmanager
def locked(db):
    with closing(sqlite3.connect(db)) as other, pytest.warns(mi.DatabaseWarning, match="locked"):
        other.execute("BEGIN EXCLUSIVE")
        yield


@pytest.mark.parametrize("role", ["db", "system_db"])
def test_a_known_pick_keeps_serving_and_an_unknown_one_names_the_cause(db, role):
    handle = toys.handle(Fast, Tuned, mode="frozen", **{role: db})
    known = mi.find_convolution(Axpy(1), handle)
    with locked(db):
        time.sleep(dispatcher.POLL_INTERVAL_S)
        assert mi.find_convolution(Axpy(1), handle) is known
        assert mi.explain(Axpy(1), handle).source == "find-db"
        with pytest.raises(mi.NoSolution, match=r"could be read: .*database is locked"):
            mi.find_convolution(Axpy(2), handle)
    assert_picks(Axpy(2), "Tuned", handle)
    with pytest.raises(mi.NoSolution, match="tune it first"):
        mi.find_convolution(Axpy(3), handle)


def test_a_pick_made_without_the_database_does_not_outlast_the_outage(db, monkeypatch):
    monkeypatch.setattr(store_sources, "READ_RETRY_S", 0.0)
    handle = toys.handle(Fast, Tuned, db=db)
    with monkeypatch.context() as patch:
        patch.setattr(dispatcher, "monotonic", lambda: 0.0)  # no poll falls within it
        assert_picks(Axpy(1), "Tuned", handle)
        with locked(db):
            assert_picks(Axpy(2), "Fast", handle)
    assert_picks(Axpy(2), "Tuned", handle)
