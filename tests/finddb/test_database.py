import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import attrs
import pytest

import finddb
import processes
from finddb import Entry, Hardware, Location, Outcome, Record, Trial, database
from finddb.database import FindDb

HERE, NEAR, FAR = Hardware("a/4", "x", "a", 4), Hardware("a/8", "x", "a", 8), Hardware("b/4", "y", "b", 4)
NASTY = "k'; DROP TABLE finddb_records; -- %s ? é"
RECORD = Record(
    HERE,
    NASTY,
    (Entry("S<2-3>", {"tile": 4, "name": "ü", "on": True}, 0.1234567890123, 2**40, "abc"), Entry("Imported")),
    {"Naive": []},
    complete=False,
    basis="def",
    published_at=1.5,
)
TRIAL = Trial(HERE, NASTY, "S<2-3>", {"tile": 4}, Outcome.WRONG, None, 2**40, {"llvm": "20"}, "bad", 2.5)
ODD_NAME = "odd #% name" if sys.platform == "win32" else "odd ?#% name"


@pytest.fixture(params=["file", "memory"])
def db(request, tmp_path):
    return FindDb(Location.parse(tmp_path / ODD_NAME / "find.db" if request.param == "file" else ":memory:"))


def test_everything_stored_comes_back(db):
    assert (db.generation(), db.lookup(HERE, NASTY), db.summary()) == (None, ([], []), [])
    passed = attrs.evolve(TRIAL, solver="Good", outcome=Outcome.PASSED, time_ms=2.0)
    db.save(records=[RECORD], trials=[TRIAL, passed])
    assert db.lookup(HERE, NASTY) == ([RECORD], [TRIAL])
    assert db.trials(HERE, NASTY) == [passed, TRIAL]
    counts = {"passed": 1, "wrong": 1, "crashed": 0, "timed out": 0}
    assert db.summary() == [database.TargetSummary("a/4", 1, 1, counts, 0)]


def test_a_lookup_spans_the_architecture_and_a_removal_one_target(db):
    db.save(
        records=[attrs.evolve(RECORD, hardware=hardware) for hardware in (HERE, NEAR, FAR)], trials=[TRIAL]
    )
    assert {record.hardware for record in db.lookup(HERE, NASTY)[0]} == {HERE, NEAR}
    before = db.generation()
    assert db.remove(HERE, [NASTY, "absent"]) == (1, 1)
    assert db.generation() != before
    assert db.lookup(HERE, NASTY) == ([attrs.evolve(RECORD, hardware=NEAR)], [])


def test_records_stream_in_batches(db, monkeypatch):
    monkeypatch.setattr(database, "_PAGE", 3)
    records = [
        attrs.evolve(RECORD, hardware=hardware, key=key) for key in "abcd" for hardware in (HERE, NEAR)
    ]
    db.save(records=records)
    assert list(db.records()) == records
    assert list(db.records("a/8")) == records[1::2]


def test_an_interrupted_save_changes_nothing(db, monkeypatch):
    def records():
        yield from (attrs.evolve(RECORD, key=key) for key in "abcd")
        raise KeyboardInterrupt

    monkeypatch.setattr("finddb.transaction._BATCH", 2)
    db.save(records=[RECORD])
    with pytest.raises(KeyboardInterrupt):
        db.save(records=records())
    assert list(db.records()) == [RECORD]


def test_threads_share_one_database(db):
    def work(index):
        record = attrs.evolve(RECORD, key=str(index))
        db.save(records=[record])
        return db.lookup(HERE, record.key)[0] == [record]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(24)))


def test_processes_create_and_write_one_file_at_once(tmp_path):
    script = """
        import sys
        from finddb import *
        from finddb.database import FindDb
        db = FindDb(Location.parse(sys.argv[1]))
        for index in range(10):
            db.save(records=[Record(Hardware("h"), f"{sys.argv[2]}-{index}", [Entry("S")])])
    """
    writers = [processes.start(script, arguments=[tmp_path / "find.db", index]) for index in range(4)]
    assert [writer.communicate()[1] for writer in writers] == [""] * 4
    assert FindDb(Location.parse(tmp_path / "find.db")).summary()[0].records == 40
    assert [file.name for file in tmp_path.iterdir()] == ["find.db"]


def test_a_format_that_turns_newer_is_no_longer_written(tmp_path):
    db = FindDb(Location.parse(tmp_path / "find.db"))
    db.save(records=[RECORD])
    assert db.generation()
    with closing(sqlite3.connect(tmp_path / "find.db")) as connection, connection:
        assert connection.execute("SELECT format_version FROM finddb_header").fetchall() == [(1,)]
        connection.execute("UPDATE finddb_header SET format_version = 2")
    for attempt in (db.generation, lambda: db.save(trials=[TRIAL])):
        with pytest.raises(finddb.Error, match="format 2, newer"):
            attempt()


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("sqlite:////data/a.db", "/data/a.db"),
        ("sqlite:///a.db", "a.db"),
        ("sqlite://", None),
        ("~/a.db", "~/a.db"),
    ],
)
def test_locations(text, path):
    assert Location.parse(text).path == (path and Path(path).expanduser().absolute())


@pytest.mark.parametrize(
    "url", ["nosuchdb://ann:s3cr@t@host/x", "nosuchdb://host/x?user=ann&password=s3cr&x=1"]
)
def test_errors_hide_passwords(url):
    with pytest.raises(finddb.Error, match="nosuchdb") as raised:
        FindDb(Location.parse(url))
    assert "s3cr" not in str(raised.value) + repr(Location.parse(url))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_fork_during_another_threads_write_leaves_the_child_free_to_write(tmp_path):
    script = """
        import os, sys, threading, time
        from finddb import *
        from finddb.database import FindDb
        db, writing = FindDb(Location.parse(sys.argv[1])), threading.Event()
        def slowly():
            writing.set()
            time.sleep(0.3)
            yield Record(Hardware("h"), "parent", [])
        threading.Thread(target=lambda: db.save(records=slowly())).start()
        writing.wait()
        if os.fork() == 0:
            db.save(records=[Record(Hardware("h"), "child", [])])
            os._exit(0)
        assert os.wait()[1] == 0
        print(*(record.key for record in db.records()))
    """
    assert processes.run(script, arguments=[tmp_path / "find.db"]) == "child parent\n"


def test_old_releases_of_sqlite(tmp_path, monkeypatch):
    connect = sqlite3.connect

    def with_the_limit_before_3_32(*arguments, **keywords):
        connection = connect(*arguments, **keywords)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    monkeypatch.setattr(sqlite3, "connect", with_the_limit_before_3_32)
    db, keys = FindDb(Location()), list(map(str, range(1200)))
    db.save(records=[attrs.evolve(RECORD, key=key) for key in keys])
    assert db.remove(HERE, keys) == (1200, 0)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(finddb.Error, match=r"needs SQLite 3\.24"):
        FindDb(Location())
