"""Selection, on a fake target with an in-place problem."""

import warnings

import pytest

import miopen_py as mi
import toys
from miopen_py.handle import twin
from toys import Axpy, ToyTarget, solver

PROBLEM = Axpy()
Fast, Slow = solver("Fast", 0.9, ms=2), solver("Slow", 0.5, ms=3, algorithm="plodding")
Ck, Naive = solver("Ck", mi.WTI_CK, ms=4), solver("Naive", mi.WTI_NAIVE, ms=9)
Unknown = solver("Unknown", ms=1)
Refusing = solver("Refusing", 5.0, IsApplicable=lambda self, ctx, problem: mi.Refusal("not on Fridays"))


def ranking(handle):
    return [solution.solver for solution in mi.get_solutions(PROBLEM, handle)]


def test_a_miss_ranks_by_wti_and_measures_nothing():
    static = solver("Static", 2.0, IsDynamic=lambda self: False)
    handle = toys.handle(Naive, Ck, Unknown, Slow, static, Refusing, Fast, solver("Twin", 0.9))
    solution = mi.find_convolution(PROBLEM, handle)
    assert (solution.solver, solution.source, solution.wti, solution.time_ms) == ("Fast", "wti", 0.9, None)
    assert handle.stats == mi.Stats(db_hits=0, db_misses=1, measurements=0, compiles=0)
    assert ranking(handle) == ["Fast", "Twin", "Slow", "Ck", "Naive"]
    assert mi.find_convolution(Axpy(), handle) is solution
    toys.run_right(solution)


def test_selection_never_builds_a_kernel():
    built = []
    spy = solver("Spy", 1.0, GetSolution=lambda *arguments: built.append(1) or print)
    handle = toys.handle(spy)
    solution = mi.find_convolution(PROBLEM, handle)
    mi.explain(PROBLEM, handle)
    assert not built
    assert solution.compile().compile() is solution
    assert built == [1]


def test_a_record_beats_a_higher_wti_and_replaces_the_cached_pick():
    handle = toys.handle(Fast, Slow, Unknown)
    assert mi.find_convolution(PROBLEM, handle).solver == "Fast"
    toys.record(handle, PROBLEM, ("Unknown", 1.5), ("Slow", 2.5))
    solution = mi.find_convolution(PROBLEM, handle)
    assert (solution.solver, solution.source, solution.wti, solution.time_ms) == (
        "Unknown",
        "find-db",
        -2,
        1.5,
    )
    assert handle.stats.db_hits == 1


@pytest.mark.parametrize("entry", [("Removed", 0.1), ("Refusing", 0.1), ("Fast", 0.1, {"tile": 7})])
def test_an_unusable_entry_falls_through(entry):
    handle = toys.handle(Fast, Slow, Refusing)
    toys.record(handle, PROBLEM, entry, ("Slow", 2.0))
    mi.testing.assert_picks(PROBLEM, "Slow", handle, source="find-db")
    assert entry[0] in mi.explain(PROBLEM, handle).notes[0]
    toys.record(handle, PROBLEM, entry)
    mi.testing.assert_picks(PROBLEM, "Fast", handle, source="wti")


def test_a_user_record_hides_the_system_record_even_when_nothing_in_it_survives(tmp_path):
    toys.record(toys.handle(Slow, db=tmp_path / "system.db"), PROBLEM, ("Slow", 1.0))
    handle = toys.handle(Fast, Slow, Ck, system_db=tmp_path / "system.db")
    mi.testing.assert_picks(PROBLEM, "Slow", handle, source="find-db")
    toys.record(handle, PROBLEM, ("Ck", 5.0))
    assert ranking(handle) == ["Ck"]
    toys.record(handle, PROBLEM, ("Removed", 5.0))
    mi.testing.assert_picks(PROBLEM, "Fast", handle, source="wti")


def test_records_are_borrowed_within_an_architecture_nearest_first(tmp_path):
    def on(**hardware):
        return toys.handle(Fast, Slow, Ck, Naive, db=tmp_path / "find.db", target=ToyTarget(**hardware))

    toys.record(on(units=8), PROBLEM, ("Slow", 1.0))
    toys.record(on(units=64), PROBLEM, ("Ck", 1.0))
    toys.record(on(model="soroban", units=4), PROBLEM, ("Naive", 1.0))
    assert mi.testing.assert_picks(PROBLEM, "Slow", on(units=4), source="borrowed").time_ms is None
    mi.testing.assert_picks(PROBLEM, "Ck", on(units=32), source="borrowed")
    mi.testing.assert_picks(PROBLEM, "Naive", on(model="suanpan", units=4), source="borrowed")
    mi.testing.assert_picks(PROBLEM, "Fast", on(model="slide rule", architecture="logs"), source="wti")
    mi.testing.assert_picks(PROBLEM, "Fast", on(model="fingers", architecture=""), source="wti")
    assert mi.tune(PROBLEM, on(units=4)).measurements == 4


@pytest.mark.parametrize(
    ("setting", "config", "reason"),
    [
        ({"workspace_limit": 63}, {"workspace": 64}, "workspace"),
        ({"deterministic": True}, {"atomic": True}, "deterministic"),
        ({"accuracy": "strict"}, {"accuracy": "standard"}, "accuracy"),
        ({}, {"accuracy": "tf32"}, "accuracy"),
        ({"exclude": ["best"]}, {}, "excluded"),
        ({"exclude": "other"}, {}, "excluded"),
    ],
)
def test_filters_bind_the_heuristic_hits_names_and_tuning(setting, config, reason):
    handle = toys.handle(solver("Best", 1.0, ms=0.1, configs=[config]), Slow, **setting)
    assert ranking(handle) == ["Slow"]
    assert reason in mi.explain(PROBLEM, handle).candidates[1].reason
    with pytest.raises(mi.NoSolution, match=reason):
        mi.find_convolution(PROBLEM, handle, solver="Best")
    assert mi.tune(PROBLEM, handle).measurements == 1
    toys.record(handle, PROBLEM, ("Best", 0.1, config), ("Slow", 3.0))
    assert ranking(handle) == ["Slow"]


def test_a_filtered_default_gives_way_to_the_solvers_next_config():
    split = solver("Split", 1.0, configs=[{"atomic": True}, {"atomic": False}])
    assert mi.find_convolution(PROBLEM, toys.handle(split, deterministic=True)).config == {"atomic": False}


def test_no_solution_lists_each_reason():
    silent = solver("Silent", IsApplicable=lambda self, ctx, problem: False)
    with pytest.raises(
        mi.NoSolution, match=r"(?s)Unknown: its WTI is unknown.*Fridays.*Silent: not applicable"
    ):
        mi.find_convolution(PROBLEM, toys.handle(Refusing, Unknown, silent))


def test_frozen_mode_raises_on_a_miss_only():
    handle = toys.handle(Fast, Slow, mode="frozen")
    with pytest.raises(mi.NoSolution, match=r"frozen.*axpy-16"):
        mi.find_convolution(PROBLEM, handle)
    toys.record(handle, PROBLEM, ("Slow", 1.0))
    assert ranking(handle) == ["Slow"]


def test_hybrid_mode_measures_a_miss_once():
    with toys.handle(Fast, Unknown, mode="hybrid") as handle:
        mi.explain(PROBLEM, handle)
        assert handle.stats.measurements == 0
        assert mi.testing.assert_picks(PROBLEM, "Unknown", handle, source="measured").time_ms == 1
        mi.testing.assert_picks(PROBLEM, "Unknown", handle, source="find-db")
        assert handle.stats.measurements == 2


def test_normal_mode_measures_despite_a_record():
    with toys.handle(Fast, Unknown, mode="normal") as handle:
        toys.record(handle, PROBLEM, ("Fast", 0.001))
        for measurements in (2, 4):
            mi.testing.assert_picks(PROBLEM, "Unknown", handle, source="measured")
            assert handle.stats.measurements == measurements


def test_a_named_solver_takes_its_recorded_config_unless_given_one():
    handle = toys.handle(Fast, solver("Tiled", configs=[{"tile": 1}, {"tile": 2}]))
    assert mi.find_convolution(PROBLEM, handle, solver="Tiled").config == {"tile": 1}
    toys.record(handle, PROBLEM, ("Fast", 1.0), ("Tiled", 2.0, {"tile": 2}))
    assert mi.find_convolution(PROBLEM, handle, solver="tiled").time_ms == 2.0
    assert mi.find_convolution(PROBLEM, handle, solver="Tiled", config={"tile": 1}).time_ms is None
    with pytest.raises(mi.NoSolution, match="not one of"):
        mi.find_convolution(PROBLEM, handle, solver="Tiled", config={"tile": 3})
    with pytest.raises(mi.BadSetting, match="flat mapping"):
        mi.find_convolution(PROBLEM, handle, solver="Tiled", config={"tile": [1]})
    with pytest.raises(mi.NoSolution, match="did you mean Tiled"):
        mi.find_convolution(PROBLEM, handle, solver="Tilde")


def broken(*arguments):
    raise ZeroDivisionError("oops")


@pytest.mark.parametrize(
    "method",
    [
        "IsApplicable",
        "GetWti",
        "IsDynamic",
        "GetConfigs",
        "IsValidConfig",
        "GetWorkspaceSize",
        "GetTraits",
        "__init__",
    ],
)
def test_a_solver_that_raises_is_named_once_and_skipped(method):
    handle = toys.handle(
        solver("Buggy", **{method: broken} | {"GetWti": broken if method == "GetWti" else lambda *_: 9}), Slow
    )
    with pytest.warns(mi.PluginWarning, match="Buggy.*oops") as raised:
        picks = [mi.find_convolution(Axpy(length), handle).solver for length in (1, 2)]
    assert (picks, len(raised)) == (["Slow", "Slow"], 1)


@pytest.mark.parametrize(
    ("method", "answer"),
    [("GetWti", float("nan")), ("GetWti", None), ("GetWorkspaceSize", -1), ("GetTraits", {})],
)
def test_a_nonsensical_answer_counts_as_raising(method, answer):
    handle = toys.handle(solver("Buggy", **{"GetWti": lambda *_: 9, method: lambda *_: answer}), Slow)
    with pytest.warns(mi.PluginWarning, match=f"Buggy.*{method}"):
        assert ranking(handle) == ["Slow"]


def test_a_pick_that_cannot_be_built_gives_way_but_a_named_solver_raises():
    handle = toys.handle(solver("Buggy", 9.0, GetSolution=broken), Slow)
    with pytest.raises(mi.SolverError, match=r"Buggy.*oops"):
        mi.find_convolution(PROBLEM, handle, solver="Buggy").compile()
    with pytest.warns(mi.PluginWarning, match="Buggy.*oops"):
        toys.run_right(mi.find_convolution(PROBLEM, handle))
    assert mi.find_convolution(PROBLEM, handle).solver == "Slow"


def test_falling_to_naive_warns_once_and_only_for_a_sizeable_problem():
    handle = toys.handle(Naive)
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        mi.find_convolution(PROBLEM, handle)
        mi.find_convolution(Axpy(10**8), handle)
        toys.record(handle, PROBLEM, ("Naive", 1.0))
        mi.find_convolution(Axpy(10**8), handle)
    assert [(w.category, w.filename) for w in raised] == [(mi.PerformanceWarning, __file__)]


def test_a_solver_can_build_on_another_problems_solution():
    def halves(self, ctx, problem, config):
        half = ctx.find(Axpy(8))
        return lambda x, y, out, workspace, a: [half(x[i : i + 8], y[i : i + 8], a=a) for i in (0, 8)]

    halving = solver(
        "Halves", 2.0, IsApplicable=lambda self, ctx, problem: problem.length == 16, GetSolution=halves
    )
    handle = toys.handle(halving, Fast)
    toys.run_right(mi.testing.assert_picks(PROBLEM, "Halves", handle))
    assert mi.tune(PROBLEM, handle).problems[0].untuned.time_ms == 4


def test_explain_covers_every_solver():
    handle = toys.handle(Refusing, Slow, Unknown, Fast)
    explanation = mi.explain(PROBLEM, handle)
    facts = [(c.solver, c.applicable, c.wti, c.time_ms) for c in explanation.candidates]
    assert facts == [
        ("Fast", True, 0.9, None),
        ("Slow", True, 0.5, None),
        ("Unknown", True, -2, None),
        ("Refusing", False, None, None),
    ]
    assert "not on Fridays" in str(explanation)
    toys.record(handle, PROBLEM, ("Slow", 1.0), ("Fast", 2.0))
    assert "takes 2.00x the pick's time" in str(mi.explain(PROBLEM, handle))


def test_a_selection_only_target_picks_but_cannot_run():
    class Paper(mi.Target):
        family, identity = "toy", mi.Identity(name="paper")

    handle = toys.handle(Fast, target=Paper())
    solution = mi.find_convolution(PROBLEM, handle)
    assert handle.stats.compiles == 0
    for attempt in (solution.compile, lambda: mi.tune(PROBLEM, handle)):
        with pytest.raises(mi.Error, match="selection-only"):
            attempt()


@pytest.mark.parametrize(
    "setting",
    [
        {"target": "tpu"},
        {"db": 5},
        {"mode": "quick"},
        {"heuristic": "guess"},
        {"exclude": [3]},
        {"workspace_limit": -1},
        {"deterministic": "no"},
        {"accuracy": "rough"},
        {"threads": 0},
        {"threads": 10**6},
        {"registry": [Fast]},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(mi.BadSetting, match=next(iter(setting))):
        mi.Handle(**setting)


def test_a_solver_added_since_makes_the_record_stale(tmp_path):
    before = toys.handle(Slow, Refusing, db=tmp_path / "find.db")
    mi.tune(PROBLEM, before)
    assert mi.explain(PROBLEM, before).notes == []
    explanation = mi.explain(PROBLEM, toys.handle(Slow, Refusing, Fast, db=tmp_path / "find.db"))
    assert (explanation.solver, explanation.source) == ("Slow", "find-db")
    assert explanation.notes == ["the record is stale: it has no trial of Fast; tune again"]


@pytest.mark.parametrize("number", ["nan", "inf"])
def test_a_config_holds_no_number_that_json_lacks(number):
    with pytest.raises(mi.BadSetting, match="JSON scalars"):
        mi.find_convolution(Axpy(), toys.handle(solver("S", 0.9)), solver="S", config={"ms": float(number)})


def test_a_target_may_put_off_its_verdict_on_a_plan_and_then_refuse_it():
    class Unproven(ToyTarget):
        capturing = True

        def _vet(self, ctx, problem, option, kernels):
            if not self.capturing and option.solver.name == "Fast":
                raise mi.SolverError("it is wrong")
            return not self.capturing

    solution = mi.find_convolution(PROBLEM, toys.handle(Fast, Slow, target=(target := Unproven())))
    toys.run_right(solution)
    target.capturing = False
    with pytest.warns(
        mi.PluginWarning, match="Fast was skipped: the check of its first result failed: it is"
    ):
        toys.run_right(solution)
    assert target.runtime.now_ms == 2 + 3


def test_a_twin_has_another_accuracy_and_the_same_records():
    rough = solver("Rough", 1.0, configs=[{"accuracy": "standard"}])
    handle = toys.handle(rough, Fast, Slow)
    strict = twin(handle, accuracy="strict")
    assert (twin(handle, accuracy="strict"), twin(handle, accuracy="standard")) == (strict, handle)
    assert (ranking(handle)[0], ranking(strict)[0]) == ("Rough", "Fast")
    toys.record(handle, PROBLEM, ("Slow", 1.0))
    assert (ranking(strict), handle.stats.db_hits) == (["Slow"], 1)
