"""Tuners that are killed, crowd one database, or run out of disk."""

import random
import sqlite3
import time
from contextlib import closing

import pytest

import miopen_py as mi
import processes
import toys
from toys import Axpy

KILLABLE = """
    import sys, time, miopen_py as mi, toys
    from miopen_py.storage.store import Store

    def save(store, result, save=Store.save):
        save(store, result)
        print(result.key, getattr(result, "config", {}).get("ms"), flush=True)

    Store.save = save
    configs = [{"ms": ms} for ms in (8, 1, 2, 4)]
    slow = toys.solver("Tiled", 1.0, configs=configs, body=lambda *_: time.sleep(0.002))
    mi.tune([toys.Axpy(length) for length in range(1, 9)], toys.handle(slow, db=sys.argv[1]))
"""


def test_killed_at_random_moments_no_trial_is_lost_or_repeated(tmp_path):
    db, rng, announced, saved = tmp_path / "find.db", random.Random(0), [], {}
    while True:
        tuner = processes.start(KILLABLE, arguments=[db])
        announced += [tuner.stdout.readline() for _ in range(rng.randint(1, 8))]
        time.sleep(rng.uniform(0, 0.05))
        if announced[-1]:
            tuner.kill()
        announced += tuner.stdout.readlines()
        _, errors = tuner.communicate(timeout=60)  # ends only when the worker, which shares the pipe, has too
        assert not errors
        with closing(sqlite3.connect(db)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            rows = connection.execute("SELECT key, config, measured_at FROM finddb_trials").fetchall()
        now = {(key, config): when for key, config, when in rows}
        assert now.items() >= saved.items()
        saved = now
        trials = [line.split() for line in announced if line and "None" not in line]
        assert {(key, f'{{"ms":{ms}}}') for key, ms in trials} <= saved.keys()
        if tuner.returncode == 0:
            break
    assert len(saved) == 32
    handle = toys.handle(toys.solver("Tiled", configs=[{"ms": 1}]), db=db)
    assert {mi.find_convolution(Axpy(length), handle).time_ms for length in range(1, 9)} == {1}


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_sixteen_writers_lose_nothing(kind, tmp_path, request):
    db = request.getfixturevalue("postgres").url if kind == "postgres" else tmp_path / "find.db"
    script = """
        import multiprocessing, sys, warnings, miopen_py as mi, toys
        from finddb import Outcome, Trial
        import finddb.database, finddb.postgres

        def write(writer):
            handle = toys.handle(toys.solver("Any", 1.0), db=sys.argv[1])
            together.wait()
            for index in range(10):
                facts = ("shared", str(writer), {"index": index}, Outcome.PASSED, 1.0)
                handle.engine.store.save(Trial(handle.engine.store.hardware, *facts))
                toys.record(handle, problem := toys.Axpy(100 * writer + index), ("Any", 1.0))
                assert mi.find_convolution(problem, handle).source == "find-db"

        warnings.simplefilter("error", mi.Warning)
        context = multiprocessing.get_context("fork")
        together = context.Barrier(16)
        writers = [context.Process(target=write, args=[writer]) for writer in range(16)]
        [writer.start() for writer in writers], [writer.join() for writer in writers]
        assert not any(writer.exitcode for writer in writers)
    """
    processes.run(script, arguments=[db])
    with toys.handle(db=db).engine.store.user_database() as database:
        (summary,) = database.summary()
    assert (summary.records, summary.trials["passed"]) == (160, 160)


def test_a_full_disk_loses_nothing_that_was_saved(tmp_path):
    """A limit on file size fails writes just as a full disk does."""
    db = tmp_path / "find.db"
    toys.record(toys.handle(db=db), Axpy(), ("Tiled", 1.0, {"ms": 1, "note": "x" * 3000}))
    script = """
        import os, resource, sys, miopen_py as mi, toys
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[1]),) * 2)
        configs = [{"ms": ms, "note": "x" * 3000} for ms in (8, 4, 2, 1)]
        handle = toys.handle(toys.solver("Tiled", 1.0, configs=configs), db=sys.argv[1])
        print(mi.tune([toys.Axpy(3), toys.Axpy(4)], handle).save_error)
        toys.run_right(mi.testing.assert_picks(toys.Axpy(3), "Tiled", handle, source="find-db"), 3)
        mi.testing.assert_picks(toys.Axpy(), "Tiled", handle.replace(), source="find-db")
    """
    output, errors = processes.start(script, arguments=[db]).communicate()
    assert "disk" in output
    assert errors.count("DatabaseWarning:") == 1
    assert "Traceback" not in errors
