"""What release 0.1 wrote must always open whole. The two files beside this one are never written again.

Their hardware and times are invented.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import miopen_py as mi
import toys
from command_line import data
from finddb import Entry, Location, Model, Parameters, Record, Trial
from finddb.database import FindDb
from miopen_files import CONV, GEMM, NAIVE, WINOGRAD, gfx, record
from miopen_py.testing import assert_picks
from miopen_py.tuning.publishing import OUT_OF_BUDGET
from toys import Axpy, solver

pytestmark = pytest.mark.filterwarnings("error")

HERE = Path(__file__).parent
BASE = mi.ConvProblem(n=2, c=32, k=32, size=(14, 14), filter=3, pad=1)
EMBEDDING = mi.EmbeddingProblem(tables=[(1000, 16), (1000, 16), (50, 8)], batch=32)
PROBLEMS = [
    BASE,
    BASE.replace(direction="bwd"),
    BASE.replace(direction="wrw", layout="NHWC", dtype="bf16"),
    BASE.replace(constant_weights=True),
    BASE.fuse(bias=True, residual=True, activation="relu"),
    BASE.replace(constant_weights=True).fuse(bias=True),
    BASE.replace(transposed=True, stride=2, output_pad=1, groups=2),
    BASE.replace(groups=32),
    mi.ConvProblem(n=1, c=8, k=16, size=(100,), filter=5, dilation=2, dtype="fp16"),
    mi.ConvProblem(n=1, c=8, k=16, size=(4, 6, 8), filter=1, dtype="int8", layout="NHWC"),
    EMBEDDING,
    EMBEDDING.replace(
        direction="bwd",
        optimizer="rowwise_adagrad",
        weight_decay_mode="l2",
        weights_dtype="fp16",
        stochastic_rounding=True,
        weighted=True,
        feature_table_map=[0, 0, 1, 2],
    ),
]
KEYED_BY_DIGEST = mi.EmbeddingProblem(tables=[(100 + t, 8) for t in range(300)], batch=4, pooling="mean")
CAST = mi.ConvProblem.from_key("16-20-18-3x3-32-20-18-4-1x1-1x1-1x1-0-NCHW-FP16-F_ciFP8_cwFP8")

ATOMIC, PLAIN = {"ms": 1, "atomic": True, "workspace": 4096}, {"ms": 2.5, "tile": None}
TOYS = solver("Default", 0.9), solver("Tiled", configs=[{"ms": 3, "name": "größer"}, ATOMIC, PLAIN])


@pytest.fixture
def db(tmp_path):
    return shutil.copyfile(HERE / "format1.db", tmp_path / "format1.db")


def contents(path):
    """The schema and every row, with targets by name."""
    with closing(sqlite3.connect(path)) as connection:
        schema = connection.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall()
        found = {"schema": {name: sql.split() for name, sql in schema}}
        for table in ("records", "trials", "parameters", "models"):
            rows = connection.execute(f"SELECT * FROM finddb_{table} JOIN finddb_targets ON id = target_id")
            kept = [at for at, column in enumerate(rows.description) if column[0] not in ("id", "target_id")]
            found[table] = {tuple(row[at] for at in kept) for row in rows}
    return found


def test_every_row_is_read_and_would_be_written_the_same(db, tmp_path):
    merged = data("db", "merge", db, "--db", tmp_path / "copy.db")
    added = {kind: counts["added"] for kind, counts in merged.items()}
    assert added == {"records": 36, "trials": 15, "parameters": 1, "models": 1}
    assert contents(tmp_path / "copy.db") == contents(db)
    assert [finding["kind"] for finding in data("db", "check", db)] == ["negative time"]
    assert db.read_bytes() == (HERE / "format1.db").read_bytes()


@pytest.mark.parametrize(
    ("length", "filters", "pick"),
    [
        (1, {}, ("Tiled", ATOMIC, "find-db", 1.0)),
        (1, {"deterministic": True}, ("Tiled", PLAIN, "find-db", 2.5)),
        (2, {}, ("Default", {}, "find-db", 4.0)),  # its budget ended
        (3, {}, ("Default", {}, "wti", None)),  # searched without Default
        (3, {"exclude": "Default"}, ("Tiled", PLAIN, "find-db", 2.5)),
        (4, {}, ("Tiled", ATOMIC, "borrowed", None)),
    ],
)
def test_searches_of_every_kind_mean_what_they_did(db, length, filters, pick):
    found = mi.find_convolution(Axpy(length), toys.handle(*TOYS, db=db, **filters))
    assert (found.solver, found.config, found.source, found.time_ms) == pick


def test_trials_and_imports_of_every_kind(db):
    with closing(FindDb(Location(db), read_only=True)) as database:
        failed = {(t.key, t.solver): t for t in database.scan(Trial) if t.outcome != "passed"}
        assert [trial.outcome for trial in failed.values()] == ["timed out", "crashed", "wrong", "timed out"]
        assert failed["axpy-1", "Raises"].detail == "RuntimeError: no room → none"
        assert failed["axpy-2", "Hangs"].detail == OUT_OF_BUDGET
        assert [one.key for one in database.scan(Record) if not one.complete] == ["axpy-2"]
        (untimed,) = database.records("cpu:Invented:avx2x8:8t")
        assert untimed.entries == (Entry("CpuNaive"), Entry("CpuDirect"))
        assert [(p.solver, p.value, p.origin) for p in database.scan(Parameters)] == [
            (WINOGRAD, "60", "miopen-system")
        ]
        assert [model.hardware.name for model in database.scan(Model)] == ["gfx908_60"]
    exported = data("db", "export", db.parent / "out", "--db", db, "--target", "gfx90a6e")[0]["file"]
    future = record(CONV, ("ConvFromTheFuture<2-3>", 0.125, 2**40), (NAIVE, -1))
    assert Path(exported).read_text() == record(CAST, (NAIVE, 3)) + future


def test_the_ranker_still_ranks(db):
    handle = gfx("gfx908_60", db, heuristic="learned")
    assert_picks(CONV.replace(c=20), GEMM, handle, source="learned")
    assert_picks(CONV.replace(c=100), WINOGRAD, handle, source="learned")


@pytest.mark.parametrize("problem", [*PROBLEMS, KEYED_BY_DIGEST], ids=lambda problem: problem.key)
def test_keys_solver_names_and_config_fields_are_stable(db, problem):
    with closing(FindDb(Location(db), read_only=True)) as database:
        (stored,) = database.scan(Record, "cpu:Invented:avx2x8:2t", key=problem.key)
    handle = mi.Handle(db=":memory:", threads=2)
    for entry in stored.entries:  # the values that are valid depend on the processor
        default = mi.find_convolution(problem, handle, solver=entry.solver).config
        assert default.keys() - {"microkernel"} == entry.config.keys()  # that field is optional


def test_a_saved_workload():
    others = [BASE.fuse(activation="leakyrelu", alpha=0.25), EMBEDDING.replace(bounds="warning"), CAST]
    counted = [(problem, count) for count, problem in enumerate([*PROBLEMS, *others], 1)]
    assert mi.load_workload(HERE / "workload1.txt").items() == counted
