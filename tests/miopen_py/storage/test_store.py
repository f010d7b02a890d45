"""Whatever is wrong with a database, there is one warning and a right result, and the file is left alone."""

import os
import sqlite3
import tempfile
import threading
import time
import warnings
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import miopen_py as mi
import processes
import toys
from command_line import invoke
from finddb import Outcome, Trial, connections
from miopen_py.selection import dispatcher
from miopen_py.storage import store_sources
from toys import Axpy, solver

Fast, Unknown = solver("Fast", 0.9, ms=2), solver("Unknown", ms=1)


@pytest.fixture
def db(tmp_path):
    with toys.handle(Fast, Unknown, db=tmp_path / "find.db") as handle:
        toys.record(handle, Axpy(), ("Unknown", 1.0))
    return tmp_path / "find.db"


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


DAMAGE = {
    "not a database": lambda db: db.write_text("my thesis\n" * 200),
    "malformed": lambda db: db.write_bytes(db.read_bytes()[:5000]),
    "newer": lambda db: sql(db, "UPDATE finddb_header SET format_version = 99"),
    "something else": lambda db: (db.unlink(), sql(db, "CREATE TABLE recipes (name)")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_an_unusable_file(cause, db):
    DAMAGE[cause](db)
    before = db.read_bytes()
    with pytest.warns(mi.DatabaseWarning, match=cause) as raised, toys.handle(Fast, Unknown, db=db) as handle:
        toys.run_right(mi.testing.assert_picks(Axpy(), "Fast", handle, source="wti"))
        mi.find_convolution(Axpy(3), handle)
        report = mi.tune(Axpy(), handle)
        mi.testing.assert_picks(Axpy(), "Unknown", handle, source="find-db")
    assert len(raised) == 1
    assert cause in report.save_error
    assert db.read_bytes() == before


def test_a_damaged_record_spoils_no_other_and_tuning_repairs_it(db):
    sql(db, "UPDATE finddb_records SET entries = '[[1]]'")
    handle = toys.handle(Fast, Unknown, db=db)
    toys.record(handle, Axpy(3), ("Unknown", 1.0))
    with pytest.warns(mi.DatabaseWarning, match="record of axpy-16 is damaged"):
        mi.testing.assert_picks(Axpy(), "Fast", handle, source="wti")
    mi.testing.assert_picks(Axpy(3), "Unknown", handle, source="find-db")
    assert mi.tune(Axpy(), handle).ok
    mi.testing.assert_picks(Axpy(), "Unknown", handle.replace(), source="find-db")


@pytest.mark.parametrize(("setting", "cause"), [("db", "is a directory"), ("system_db", "does not exist")])
def test_a_path_that_is_no_database(setting, cause, tmp_path):
    with pytest.warns(mi.DatabaseWarning, match=cause):
        mi.testing.assert_picks(Axpy(), "Fast", toys.handle(Fast, **{setting: tmp_path}))


def test_a_locked_file_serves_again_once_it_is_free(db, monkeypatch):
    monkeypatch.setattr(connections, "READ_WAIT_S", 0.05)
    monkeypatch.setattr(store_sources, "READ_RETRY_S", 0.05)
    handle = toys.handle(Fast, Unknown, db=db)
    with closing(sqlite3.connect(db, isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.warns(mi.DatabaseWarning, match="locked"):
            mi.testing.assert_picks(Axpy(), "Fast", handle, source="wti")
    time.sleep(2 * dispatcher.POLL_INTERVAL_S)
    mi.testing.assert_picks(Axpy(), "Unknown", handle, source="find-db")


def test_results_that_could_not_be_written_go_out_later(db, monkeypatch):
    monkeypatch.setattr(connections, "WRITE_WAIT_S", 0.05)
    handle = toys.handle(Fast, Unknown, db=db)
    with closing(sqlite3.connect(db, isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        with pytest.warns(mi.DatabaseWarning, match="locked"):
            assert mi.tune(Axpy(3), handle).save_error
    assert mi.tune(Axpy(4), handle).ok
    mi.testing.assert_picks(Axpy(3), "Unknown", handle.replace(), source="find-db")


def test_a_read_only_file_serves_an_unprivileged_user(db):
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory, "find.db")
        copy.write_bytes(db.read_bytes())
        copy.chmod(0o444)
        os.chmod(directory, 0o555)
        before = """
            import sys, warnings, miopen_py as mi, toys
            handle = toys.handle(toys.solver("Fast", 0.9), toys.solver("Unknown"))
            toys.record(handle, toys.Axpy(), ("Fast", 1.0)), mi.find_convolution(toys.Axpy(), handle)
        """
        after = """
            handle = handle.replace(db=sys.argv[1])
            with warnings.catch_warnings(record=True) as raised:
                print(mi.find_convolution(toys.Axpy(), handle).solver, len(raised))
                for length in (3, 4):
                    toys.record(handle, toys.Axpy(length), ("Unknown", 1.0))
                print(mi.find_convolution(toys.Axpy(3), handle).solver, len(raised), raised[0].message)
        """
        output = processes.run(before, processes.DROP_PRIVILEGES, after, arguments=[copy]).splitlines()
        assert output[0] == "Unknown 0"
        assert output[1].startswith("Unknown 1 ")
        assert "readonly" in output[1]
        assert copy.read_bytes() == db.read_bytes()


def test_a_lookup_creates_no_file(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mi.find_convolution(Axpy(), toys.handle(Fast, db=tmp_path / "new" / "find.db"))
    assert not list(tmp_path.iterdir())


def test_a_running_process_sees_another_publish_and_a_replaced_file(db):
    handle = toys.handle(Fast, Unknown, db=db)
    mi.testing.assert_picks(Axpy(3), "Fast", handle, source="wti")
    publish = "import sys, toys; toys.record(toys.handle(db=sys.argv[1]), toys.Axpy(3), (sys.argv[2], 1.0))"
    for name in ("Unknown", "Fast"):
        processes.run(publish, arguments=[db, name])
        time.sleep(dispatcher.POLL_INTERVAL_S)
        mi.testing.assert_picks(Axpy(3), name, handle, source="find-db")
        db.unlink()


def test_a_forked_child_reads_writes_and_tunes(db):
    script = """
        import os, sys, miopen_py as mi, toys
        solvers = toys.solver("Fast", 0.9, 2), toys.solver("Unknown")
        handle = toys.handle(*solvers, db=sys.argv[1], mode="hybrid")
        print(mi.find_convolution(toys.Axpy(1), handle).source, flush=True)
        if os.fork() == 0:
            print(*(mi.find_convolution(toys.Axpy(n), handle).source for n in (1, 2)), flush=True)
            sys.exit()
        assert os.wait()[1] == 0
        print(*(mi.find_convolution(toys.Axpy(n), handle).source for n in (2, 3)))
    """
    assert processes.run(script, arguments=[db]).split() == ["measured", "find-db"] * 2 + ["measured"]


def test_a_tuner_waits_out_a_lock_that_a_lookup_would_not(db, monkeypatch):
    monkeypatch.setattr(connections, "READ_WAIT_S", 0.02)
    mi.tune(Axpy(), toys.handle(Fast, Unknown, db=db))
    with closing(sqlite3.connect(db, isolation_level=None, check_same_thread=False)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        (release := threading.Timer(0.3, holder.execute, ["COMMIT"])).start()
        assert mi.tune(Axpy(), toys.handle(Fast, Unknown, db=db)).measurements == 0
        release.join()


def test_a_record_made_while_the_file_was_away_loses_no_stored_entry(db):
    saved, handle = db.read_bytes(), toys.handle(Fast, db=db)
    db.write_text("away\n" * 200)
    with pytest.warns(mi.DatabaseWarning):
        mi.tune(Axpy(), handle)
    db.write_bytes(saved)
    assert mi.tune([], handle).ok
    assert [s.solver for s in mi.get_solutions(Axpy(), toys.handle(Fast, Unknown, db=db))] == [
        "Unknown",
        "Fast",
    ]


@pytest.mark.parametrize("key", ["nul\0", "surrogate\udc80"])
def test_a_result_that_no_database_takes_holds_back_no_other(key, db):
    handle = toys.handle(Fast, Unknown, db=db)
    with pytest.warns(mi.DatabaseWarning, match="kept in memory only: its key"):
        toys.record(handle, SimpleNamespace(key=key), ("Unknown", 1.0))
    with warnings.catch_warnings(action="error"):
        assert handle.engine.store.trials(key) == {}
        toys.record(handle, Axpy(2), ("Unknown", 1.0))
    assert handle.engine.store.record(key).key == key
    assert mi.find_convolution(Axpy(2), handle.replace()).source == "find-db"


def test_naming_a_file_as_the_system_db_keeps_a_writers_lock_on_it(db):
    intrude = """
        import sqlite3, sys
        try:
            sqlite3.connect(sys.argv[1], timeout=0).execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            print(error)
    """
    with toys.handle(db=db).engine.store.user_database() as database, database.transaction():
        toys.handle(system_db=db)
        assert processes.run(intrude, arguments=[db]) == "database is locked\n"


def test_an_interrupted_write_is_named_to_those_who_cannot_undo_it(db):
    die_writing = """
        import os, sqlite3, sys
        connection = sqlite3.connect(sys.argv[1])
        connection.execute("PRAGMA cache_size = 1")
        connection.execute("UPDATE finddb_records SET basis = zeroblob(1000000)")
        os._exit(0)
    """
    processes.run(die_writing, arguments=[db])
    with pytest.warns(mi.DatabaseWarning, match="interrupted; `db check --db`"):
        assert mi.find_convolution(Axpy(), toys.handle(Fast, Unknown, system_db=db)).source == "wti"
    invoke("db", "check", "--db", db)
    assert mi.find_convolution(Axpy(), toys.handle(Fast, Unknown, system_db=db)).source == "find-db"


@pytest.mark.filterwarnings("error")
def test_damage_that_tuning_would_not_replace_spoils_no_hit(db):
    handle = toys.handle(Fast, Unknown, db=db)
    toys.record(toys.handle(db=db, target=toys.ToyTarget(units=8)), Axpy(), ("Fast", 1.0))
    handle.engine.store.save(
        Trial(handle.engine.store.hardware, Axpy().key, "Uninstalled", {}, Outcome.CRASHED)
    )
    sql(db, "UPDATE finddb_records SET published_at = 'never' WHERE target_id = 2")
    sql(db, "UPDATE finddb_trials SET versions = '{'")
    assert mi.find_convolution(Axpy(), handle).solver == "Unknown"
    assert "damage in 2 places" in invoke("db", "check", db, status=1).stderr
