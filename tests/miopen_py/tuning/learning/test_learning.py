"""The ranker, on invented records whose winners follow a rule that WTI does not know."""

import json
import sqlite3
import sys
from contextlib import closing

import lightgbm
import numpy as np
import pytest

import miopen_py as mi
import processes
from command_line import data, invoke
from finddb import Entry, Record
from miopen_files import GEMM, NAIVE, WINOGRAD, record, write
from miopen_py.diagnosis.mirror import Mirror
from miopen_py.testing import assert_picks
from miopen_py.tuning.learning.examples import examples, split
from miopen_py.tuning.learning.forest import MAX_DEPTH, Forest, Forests
from numpy_solvers import ByReference


class Hopeful(ByReference):
    """Has the best WTI, but wins only below 64 channels."""

    def IsApplicable(self, ctx, problem):
        return True


class Wide(Hopeful):
    """Has no WTI. Its second config is the faster on large images."""

    def GetWti(self, ctx, problem):
        return mi.WTI_UNKNOWN

    def GetConfigs(self, ctx, problem):
        return [{"tile": 1}, {"tile": 2}]


class Pointwise(Hopeful):
    def IsApplicable(self, ctx, problem):
        return problem.filter == (1, 1)

    def GetWti(self, ctx, problem):
        return 0.1


def layer(c, side, filter=3, **others):
    return mi.ConvProblem(**{"n": 4, **others}, c=c, k=32, size=(side, side), filter=filter)


def handle_on(db, *extra, **settings):
    return mi.Handle(db=db, registry=mi.Registry([Hopeful, Wide, Pointwise, *extra]), **settings)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    db = tmp_path_factory.mktemp("learned") / "find.db"
    handle, records = handle_on(db), []
    for problem in (
        layer(c, s, f, n=n) for c in range(8, 129, 8) for s in (8, 16, 40, 64) for f in (1, 3) for n in (2, 8)
    ):
        times = [("Hopeful", {}, 2 if problem.c < 64 else 9), ("Wide", {"tile": 1}, 4)]
        times += [("Wide", {"tile": 2}, 3 if problem.size[0] > 20 else 5)]
        times += [("Pointwise", {}, 1)] * (problem.filter == (1, 1))
        records.append(
            Record(
                handle.engine.store.hardware,
                problem.key,
                sorted((Entry(*t) for t in times), key=lambda e: e.time_ms),
            )
        )
    with handle.engine.store.user_database() as database:
        database.save(records=records)
    return db, mi.learn(handle)


def test_it_beats_wti_on_layers_that_it_has_not_seen(learned):
    db, report = learned
    assert (report.records, report.held_out, report.declined) == (256, 52, 0)
    assert report.learned.best_solver > 0.95 > 0.5 > report.wti.best_solver
    assert report.learned.slowdown < 1.05 < 1.5 < report.wti.slowdown
    seen, held_out = split(list(examples(handle_on(db).engine)))
    assert not {e.problem.replace(n=1) for e in seen} & {e.problem.replace(n=1) for e in held_out}


def test_a_miss_gets_its_solver_and_config_within_the_filters(learned):
    handle = handle_on(learned[0], heuristic="learned")
    assert_picks(layer(20, 50), "Hopeful", handle, source="learned")
    assert_picks(layer(100, 50, 1), "Pointwise", handle, source="learned")
    assert assert_picks(layer(100, 50), "Wide", handle, source="learned").config == {"tile": 2}
    assert assert_picks(layer(100, 10), "Wide", handle, source="learned").config == {"tile": 1}
    assert_picks(layer(100, 50), "Hopeful", handle.replace(exclude=["Wide"]), source="learned")
    assert_picks(layer(100, 50), "Wide", handle.replace(threads=handle.threads + 1), source="learned")
    assert_picks(layer(96, 64, n=2), "Wide", handle, source="find-db")
    assert handle.stats.measurements == 0


class Newcomer(Hopeful):
    def GetWti(self, ctx, problem):
        return 99.0


@pytest.mark.parametrize(
    ("problem", "extra", "reason"),
    [
        (layer(5000, 50), (), "far outside"),
        (layer(100, 50, dtype="bf16"), (), "no problem whose dtype is bf16"),
        (layer(100, 50), (Newcomer,), "never seen Newcomer"),
    ],
)
def test_it_declines_what_is_unlike_its_data(learned, problem, extra, reason):
    handle = handle_on(learned[0], *extra, heuristic="learned")
    assert mi.find_convolution(problem, handle).source == "wti"
    assert reason in str(mi.explain(problem, handle))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: "{",
        lambda model: json.dumps({**model, "format": 2}),
        lambda model: json.dumps({**model, "encoding": {"categories": {}, "ranges": {}}}),
        lambda model: json.dumps(
            {**model, "solvers": {"Wide": {**model["solvers"]["Wide"], "roots": "////fw=="}}}
        ),
    ],
)
def test_a_damaged_model_declines(learned, spoil, tmp_path):
    (db := tmp_path / "find.db").write_bytes(learned[0].read_bytes())
    with closing(sqlite3.connect(db)) as connection, connection:
        ((body,),) = connection.execute("SELECT body FROM finddb_models")
        connection.execute("UPDATE finddb_models SET body = ?", [spoil(json.loads(body))])
    handle = handle_on(db, heuristic="learned")
    assert_picks(layer(100, 50), "Hopeful", handle, source="wti")
    assert "cannot be used" in str(mi.explain(layer(100, 50), handle))


def test_a_running_handle_takes_up_a_new_ranker_learned_from_its_system_db(learned, tmp_path):
    with (
        closing(sqlite3.connect(tmp_path / "system.db")) as copy,
        closing(sqlite3.connect(learned[0])) as source,
    ):
        source.backup(copy)
        copy.execute("DELETE FROM finddb_models")
        copy.commit()
    handle = handle_on(tmp_path / "user.db", system_db=tmp_path / "system.db", heuristic="learned")
    assert_picks(layer(100, 50), "Hopeful", handle, source="wti")
    mi.learn(handle.replace())
    assert_picks(layer(100, 50), "Wide", handle, source="learned")


@pytest.mark.parametrize("spacing", [1, np.finfo(np.float32).eps])
def test_our_walk_agrees_with_lightgbm(spacing):
    steps = np.random.default_rng(0).integers(0, 50, (600, 5))
    rows = (1 + spacing * steps).astype(np.float32)
    parameters = {"max_depth": MAX_DEPTH, "min_data_in_leaf": 2, "verbose": -1, "num_threads": 1}
    boosters = [lightgbm.train(parameters, lightgbm.Dataset(rows, np.sin(steps[:, i])), 20) for i in (0, 1)]
    stored = [Forest.from_lightgbm(booster.dump_model()).to_json() for booster in boosters]
    forests = Forests([Forest.from_json(forest, 5) for forest in stored])
    for pair in rows[:40].reshape(-1, 2, 5):
        expected = [
            booster.predict(row[None], num_threads=1)[0]
            for booster, row in zip(boosters[::-1], pair, strict=True)
        ]
        np.testing.assert_allclose(forests.scores([1, 0], pair), expected, atol=1e-5)


def test_the_command_learns_from_tuning_and_ranking_needs_no_lightgbm(tmp_path):
    assert "at least 5 different layers" in invoke("learn", status=1).stderr
    mi.tune([layer(c, 8, 1) for c in (8, 16, 24, 32, 40, 48)], mi.Handle())
    assert data("learn")["records"] == 6
    assert "mean slowdown" in invoke("learn").stdout
    script = f"""
        import sys, miopen_py as mi
        sys.modules["lightgbm"] = None
        handle = mi.Handle(heuristic="learned")
        print(mi.find_convolution(mi.ConvProblem.from_key("{layer(20, 8, 1).key}"), handle).source)
        try:
            mi.learn(handle)
        except mi.Error as error:
            print(error)
    """
    source, error = processes.run(script).splitlines()
    assert source == "learned"
    assert "pip install '.[learn]'" in error


def test_on_a_gfx_target_it_corrects_the_estimates_and_sharpens_find(tmp_path):
    """Winograd is three times as fast as the best estimate says, and the largest layers have naive alone."""
    handle = mi.Handle("gfx1100", tmp_path / "find.db", environ={})
    mirror, lines = Mirror(handle), []
    for problem in (layer(c, side, dtype="fp16") for c in range(8, 129, 8) for side in (16, 32, 64, 128)):
        times = {name: mirror.estimate_ms(problem, name) for name in (GEMM, NAIVE)}
        times[WINOGRAD] = mirror.find(problem).winner.time_ms / 3
        lines.append(record(problem, *([(NAIVE, times[NAIVE])] if problem.c > 112 else times.items())))
    huge = layer(2048, 512, dtype="fp16")
    assert mirror.find(huge).winner.solver != WINOGRAD
    mi.learn(handle.replace(system_db=write(tmp_path / "gfx1100_48.HIP.fdb.txt", *lines)))
    assert_picks(huge, WINOGRAD, handle.replace(heuristic="learned"), source="learned")
    assert Mirror(handle.replace(target="gfx1100@7.14")).find(huge).winner.solver == WINOGRAD


def test_a_lightgbm_that_cannot_load_is_named(tmp_path, monkeypatch):
    (tmp_path / "lightgbm.py").write_text("import ctypes; ctypes.CDLL('libabsent.so.1')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm")
    assert "cannot be loaded: OSError: libabsent.so.1" in invoke("learn", status=1).stderr
