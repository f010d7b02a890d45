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
    assert [entry.time_ms for entry in handle.engine.store.record(PROBLEM.key).entries] == [1, 2, 3]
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


def test_an_untuned_pick_that_runs_out_of_memory_gives_way(db):
    handle = toys.handle(solver("Greedy", 2.0, body=FAULTS["OutOfMemory"][0]), Default, db=db)
    report = mi.tune(PROBLEM, handle)
    assert report.ok and report.problems[0].failures[0].outcome == "skipped"
    assert_picks(PROBLEM, "Default", handle, source="find-db")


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


@pytest.mark.parametrize("again", [{"force": True}, {"driver": "2"}])
def test_a_partial_search_keeps_the_earlier_winner(db, again):
    mi.tune(PROBLEM, toys.handle(Default, Unknown, db=db))
    handle = toys.handle(Default, Unknown, db=db, target=ToyTarget(driver=again.get("driver", "1")))
    assert mi.tune(PROBLEM, handle, budget_s=0, force="force" in again).measurements == 1
    assert assert_picks(PROBLEM, "Unknown", handle, source="find-db").time_ms == 2


def test_what_spends_one_budget_does_not_starve_the_next():
    handle = toys.handle(Default, solver("Sleepy", 0.5, body=lambda *_: time.sleep(3600)), Unknown)
    assert mi.tune(PROBLEM, handle, budget_s=1).problems[0].tuned.solver == "Default"
    assert mi.tune(PROBLEM, handle, budget_s=1).problems[0].tuned.solver == "Unknown"


def test_only_a_longer_timeout_tries_a_timed_out_trial_again(tmp_path):
    def slow_at_first(*operands, marker=str(tmp_path / "ran")):
        if not os.path.exists(marker):
            os.mkdir(marker)
            time.sleep(3600)

    handle = toys.handle(solver("Drowsy", 1.0, body=slow_at_first))
    runs = [
        mi.tune(PROBLEM, handle, **limit)
        for limit in ({"timeout_s": 2}, {"timeout_s": 2}, {}, {"timeout_s": 60})
    ]
    assert [(run.measurements, run.ok) for run in runs] == [(1, False), (0, False), (0, False), (1, True)]


def test_a_crash_in_the_final_is_blamed_on_its_cause(tmp_path):
    def fragile(self, ctx, problem, config, marker=str(tmp_path / "built")):
        if os.path.exists(marker):
            os._exit(1)
        os.mkdir(marker)
        return Default.GetSolution(self, ctx, problem, {"ms": 3.5})

    (report,) = mi.tune(PROBLEM, toys.handle(Default, solver("Fragile", GetSolution=fragile)))
    assert (report.tuned.solver, [(f.solver, f.outcome) for f in report.failures]) == (
        "Default",
        [("Fragile", "crashed")],
    )


def test_nobody_is_blamed_for_an_outside_kill_or_a_rivals_mess(tmp_path):
    def killed_once(*operands, marker=str(tmp_path / "killed")):
        if not os.path.exists(marker):
            os.mkdir(marker)
            os.kill(os.getpid(), 9)

    messy = solver("Messy", 5.0, body=lambda x, *_: (setattr(x, "shape", (4, 4)), x.fill(0), 1 / 0))
    (report,) = mi.tune(PROBLEM, toys.handle(messy, Default, solver("Unlucky", body=killed_once)))
    assert (report.tuned.solver, [failure.solver for failure in report.failures]) == ("Unlucky", ["Messy"])


def test_a_loser_that_goes_wrong_after_its_first_run_is_not_recorded():
    def degrading(self, ctx, problem, config):
        right, runs = Default.GetSolution(self, ctx, problem, {"ms": 9}), iter(range(1, 999))
        return lambda x, y, out, workspace, a: right(x, y, out, workspace, a * next(runs))

    (report,) = mi.tune(PROBLEM, toys.handle(Default, solver("Degrading", GetSolution=degrading)))
    assert [(failure.solver, failure.outcome) for failure in report.failures] == [("Degrading", "wrong")]


def test_a_wrong_bind_fails_the_plain_problem_too():
    from numpy_solvers import ByReference

    class BadPacking(ByReference):
        def GetSolution(self, ctx, problem, config):
            return mi.Plan(super().GetSolution(ctx, problem, config), prepare=lambda w: -w)

    handle = mi.Handle(db=":memory:", registry=mi.Registry([BadPacking]))
    assert not mi.tune(mi.ConvProblem(n=1, c=2, k=2, size=(3, 3), filter=1), handle).ok


def test_a_withdrawn_winner_gives_way_to_a_measured_config(db, monkeypatch):
    def configs(self, ctx, problem):
        return [{"ms": int(ms)} for ms in os.environ["TOY_CONFIGS"]]

    shrinking = solver("Shrinking", 1.0, GetConfigs=configs)
    for listed, best in (("91", 1), ("9", 9)):
        monkeypatch.setenv("TOY_CONFIGS", listed)
        assert mi.tune(PROBLEM, toys.handle(shrinking, db=db)).problems[0].tuned.time_ms == best


def test_a_solver_that_reads_the_filters_itself_still_makes_a_filtered_search_partial(db):
    coy = solver("Coy", 5.0, IsApplicable=lambda self, ctx, problem: not ctx.deterministic)
    mi.tune(PROBLEM, toys.handle(Default, coy, db=db, deterministic=True))
    assert_picks(PROBLEM, "Coy", toys.handle(Default, coy, db=db), source="wti")


def test_a_fault_that_poisons_the_device_costs_only_its_own_trial():
    class Fragile(toys.ToyRuntime):
        faulted = False

        def synchronize(self):
            if self.faulted:
                raise RuntimeError("an illegal memory access")

    def faulting(self, ctx, problem, config):
        return lambda *operands, a: setattr(ctx.target.runtime, "faulted", True)

    target = ToyTarget()
    target._runtime = Fragile()
    (report,) = mi.tune(
        PROBLEM, toys.handle(solver("Faults", 5.0, GetSolution=faulting), Default, target=target)
    )
    assert report.tuned.solver == "Default"
    assert [(failure.solver, failure.outcome) for failure in report.failures] == [("Faults", "crashed")]
