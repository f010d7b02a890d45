"""Tuning, on a fake target whose clock the solvers advance. Trials run in the real worker process."""

import ctypes
import os
import time

import numpy as np
import pytest

import miopen_py as mi
import toys
from miopen_py.testing import assert_picks
from toys import Axpy, ToyTarget, solver

PROBLEM = Axpy()
Default, Unknown = solver("Default", 0.9, ms=4), solver("Unknown", ms=2)
Tiled = solver("Tiled", mi.WTI_CK, configs=[{"ms": 9}, {"ms": 1}, {"ms": 5}])


@pytest.fixture
def db(tmp_path):
    return tmp_path / "find.db"


def test_the_fastest_config_wins_and_is_remembered(db):
    report = mi.tune([PROBLEM, Axpy(), Axpy(4)], toys.handle(Default, Unknown, Tiled, db=db))
    first = report.problems[0]
    assert (len(report), report.measurements, report.ok) == (2, 10, True)
    assert (first.untuned.solver, first.tuned.solver, first.gain) == ("Default", "Tiled", 4)
    assert "4.00x" in str(report)

    handle = toys.handle(Default, Unknown, Tiled, db=db)
    solutions = mi.get_solutions(PROBLEM, handle)
    assert [(s.solver, s.time_ms) for s in solutions] == [("Tiled", 1), ("Unknown", 2), ("Default", 4)]
    assert solutions[0].config == {"ms": 1}
    toys.run_right(solutions[0])
    assert mi.tune(PROBLEM, handle).measurements == 0
    assert mi.tune(PROBLEM, handle, force=True).measurements == handle.stats.measurements == 5


def test_a_new_solver_leaves_the_record_serving_and_alone_is_measured(db):
    mi.tune(PROBLEM, toys.handle(Default, Unknown, db=db))
    handle = toys.handle(Default, Unknown, solver("New", 5.0, ms=1), db=db)
    assert_picks(PROBLEM, "Unknown", handle, source="find-db")
    assert mi.tune(PROBLEM, handle).measurements == 1
    assert_picks(PROBLEM, "New", handle, source="find-db")


def test_stale_entries_serve_until_they_are_measured_again(db):
    mi.tune(PROBLEM, toys.handle(Default, Unknown, db=db))
    edited = toys.handle(Default, solver("Unknown", ms=7), db=db)
    assert [(c.solver, c.stale) for c in mi.explain(PROBLEM, edited).candidates] == [
        ("Unknown", True),
        ("Default", False),
    ]
    assert mi.tune(PROBLEM, edited).measurements == 1
    assert_picks(PROBLEM, "Default", edited, source="find-db")
    upgraded = toys.handle(Default, db=db, target=ToyTarget(driver="2"))
    assert "(stale)" in str(mi.explain(PROBLEM, upgraded))
    assert mi.tune(PROBLEM, upgraded).measurements == 1


def test_a_search_that_filtered_out_this_handles_pick_is_a_miss(db):
    slow = solver("Slow", 0.1, ms=50)
    mi.tune(PROBLEM, toys.handle(Default, slow, db=db, exclude=["Default"]))
    handle = toys.handle(Default, slow, db=db)
    assert_picks(PROBLEM, "Default", handle, source="wti")
    assert_picks(PROBLEM, "Slow", handle.replace(exclude=["Default"]), source="find-db")
    assert mi.tune(PROBLEM, handle).measurements == 1
    assert_picks(PROBLEM, "Default", handle, source="find-db")


def test_a_record_keeps_slower_configs_that_pass_other_filters(db):
    configs = [{"ms": 1, "workspace": 99}, {"ms": 2, "atomic": True}, {"ms": 3}, {"ms": 4}]
    handle = toys.handle(solver("Split", 1.0, configs=configs), db=db)
    mi.tune(PROBLEM, handle)
    assert [entry.time_ms for entry in handle._store.record(PROBLEM.key).entries] == [1, 2, 3]
    assert mi.find_convolution(PROBLEM, handle.replace(workspace_limit=0)).time_ms == 2
    assert mi.find_convolution(PROBLEM, handle.replace(workspace_limit=0, deterministic=True)).time_ms == 3


@pytest.mark.parametrize(("rival_ms", "winner"), [(3.99, "Default"), (3.5, "Rival")])
def test_the_default_keeps_its_place_within_the_noise(rival_ms, winner):
    handle = toys.handle(solver("Rival", ms=rival_ms), Default)
    mi.tune(PROBLEM, handle)
    solutions = mi.get_solutions(PROBLEM, handle)
    assert solutions[0].solver == winner
    assert solutions[0].time_ms <= solutions[1].time_ms


def test_a_spent_budget_still_measures_the_untuned_pick_and_a_later_run_finishes():
    handle = toys.handle(Tiled, Unknown, Default)
    (partial,) = mi.tune(PROBLEM, handle, budget_s=0)
    assert (partial.measurements, partial.complete, partial.tuned.solver) == (1, False, "Default")
    (whole,) = mi.tune(PROBLEM, handle)
    assert (whole.measurements, whole.complete, whole.tuned.solver) == (4, True, "Tiled")


def test_a_budget_stops_a_long_trial_without_blaming_it():
    handle = toys.handle(Default, solver("Sleepy", body=lambda *_: time.sleep(3600)))
    (report,) = mi.tune(PROBLEM, handle, budget_s=2, timeout_s=3000)
    assert (report.measurements, report.complete, report.failures) == (1, False, [])


def test_a_slow_naive_solver_is_left_untried_when_another_is_far_ahead():
    class Estimating(ToyTarget):
        def ideal_ms(self, problem):
            return 1.0

    naive = solver("Naive", mi.WTI_NAIVE, ms=100)
    assert mi.tune(PROBLEM, toys.handle(Default, naive, target=Estimating())).measurements == 1
    handle = toys.handle(solver("Worse", 0.5, ms=200), naive, target=Estimating())
    assert mi.tune(PROBLEM, handle).problems[0].tuned.solver == "Naive"


FAULTS = {
    "Garbage": (lambda x, y, workspace: y.__imul__(1.001), "wrong", "relative error"),
    "ReadsWorkspace": (lambda x, y, workspace: y.__iadd__(0 * workspace.view(np.float32)[0]), "wrong", "NaN"),
    "WritesInput": (lambda x, y, workspace: x.fill(0), "wrong", "changed x"),
    "Raises": (lambda *_: 1 / 0, "crashed", "ZeroDivisionError"),
    "Exits": (lambda *_: os._exit(3), "crashed", "status 3"),
    "Segfaults": (lambda *_: ctypes.string_at(0), "crashed", "signal 11"),
    "Hangs": (lambda *_: time.sleep(3600), "timed out", "no result after 5 s"),
    "OutOfMemory": (lambda *_: np.empty(1 << 60, np.uint8), "skipped", "out of memory"),
}


def test_no_faulty_solver_wins_and_the_run_goes_on(db):
    faulty = [
        solver(name, 2.0, 0.1, configs=[{"workspace": 4}], body=fault[0]) for name, fault in FAULTS.items()
    ]
    (report,) = mi.tune(PROBLEM, toys.handle(*faulty, Default, db=db), timeout_s=5)
    assert report.tuned.solver == "Default"
    assert {failure.solver: failure.outcome for failure in report.failures} == {
        n: f[1] for n, f in FAULTS.items()
    }
    assert all(FAULTS[failure.solver][2] in failure.detail for failure in report.failures)
    handle = toys.handle(*faulty, Default, db=db, exclude=["OutOfMemory"])
    assert [solution.solver for solution in mi.get_solutions(PROBLEM, handle)] == ["Default"]
    assert mi.tune(PROBLEM, handle).measurements == 0


def test_a_wrong_trial_leaves_the_heuristic_until_the_solver_changes(db):
    wrong = solver("Mended", 2.0, body=FAULTS["Garbage"][0])
    report = mi.tune(PROBLEM, toys.handle(wrong, db=db))
    assert (report.ok, report.problems[0].tuned) == (False, None)
    assert_picks(PROBLEM, "Default", toys.handle(wrong, Default, db=db), source="wti")
    assert_picks(PROBLEM, "Mended", toys.handle(solver("Mended", 2.0), Default, db=db), source="wti")


def test_a_solver_that_cannot_reach_the_worker_is_skipped_not_blamed():
    import threading

    (report,) = mi.tune(PROBLEM, toys.handle(solver("Locked", lock=threading.Lock()), Default))
    assert [(failure.solver, failure.outcome) for failure in report.failures] == [("Locked", "skipped")]


class InThisModule(Unknown):
    """Pickled by reference, to a module that is on no import path."""


def test_a_solver_of_a_test_module_reaches_the_worker():
    assert mi.tune(PROBLEM, toys.handle(InThisModule)).problems[0].tuned.time_ms == 2


@pytest.mark.parametrize(
    "limit", [{"budget_s": -1}, {"timeout_s": 0}, {"budget_s": "1"}, {"timeout_s": float("nan")}]
)
def test_a_bad_limit_is_named(limit):
    with pytest.raises(mi.BadSetting, match=next(iter(limit))):
        mi.tune(PROBLEM, toys.handle(Default), **limit)
