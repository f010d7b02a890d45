"""Whatever a parser is given, there is a result that can be used, or one of our errors."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import sqlite3
import tempfile
import zipfile
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import miopen_py as mi
from command_line import invoke
from finddb import Location
from fuzzing import SCALARS, capped, examples, mangle_json, mangled, mangled_bytes, mangled_json
from miopen_files import CONV, FLAGS, GEMM, NAIVE, WINOGRAD, gfx, logged, record, write_tunanet
from miopen_py.cli import main
from miopen_py.execution import categories
from miopen_py.problems.keys import problem_of_key
from processes import ROOT

STORED = ROOT / "tests" / "promises" / "format1.db"
SAVED = (ROOT / "tests" / "promises" / "workload1.txt").read_text().splitlines()
KEYS = [line.split()[0] for line in SAVED if not line.startswith("{")]
COMMANDS = [
    *(mi.driver_command(p) for p in mi.load_workload("\n".join(SAVED)) if isinstance(p, mi.ConvProblem)),
    f"./bin/MIOpenDriver convint8 {FLAGS} -z same -Z 1 -L 4 -I NCHW -f CHWN -O NCHW -F $F -S 84 2>&1 | tee",
    f"MIOpenDriver CAInferbfp16 {FLAGS} -F 5 -m 5 -A 1.5 -B 2 -G 3",
]
LOG = f"""\
MIOpen(HIP): Info [get_device_name] Raw device name: gfx90a:sramecc+:xnack-
MIOpen(HIP): Info [Detect] MIOpen version 3.1.0.abc, MIOPEN_FIND_MODE = FAST(2)
[rank3]: {logged(function="LogCmdFindConvolution")}\
[rank3]: MIOpen(HIP): Info2 [Find] Looking for key {CONV.key} in cache for file "gfx90a68.HIP.fdb.txt"
[rank3]: MIOpen(HIP): Warning [X] Solver <{GEMM}>, workspace required: 622080, provided ptr: 0 size: 0
[rank3]: MIOpen(HIP): Info [Fill] FW Chosen Algorithm: {GEMM} , 622080, 0.31
     12 {logged().replace("-m conv -g 1", "-m trans -g 2")}\
MIOpen Forward Conv. Algorithm: 0, Solution: 91/{GEMM}
GPU Kernel Time Forward Conv. Elapsed: 0.310000 ms (average)
Forward Convolution FAILED: 0.3 > 0.0082
"""
FIND_DB = record(CONV, (GEMM, 0.5, 64), (NAIVE, 2)) + (
    f"{CONV.replace(n=1).key}=miopenConvolutionFwdAlgoWinograd:{WINOGRAD},0.9,0,unused,<unused>\n"
)
PERF_DB = f"2x16x20x18x1x3x3x1x32x4x1x1x0x1x1x0x1x1x0x0x1xNCHWxFP32xF={WINOGRAD}:60;Other<2-3>:1,2,fwd\n"


@cache
def handles():
    return [gfx("gfx90a"), gfx("gfx942"), mi.Handle(db=":memory:", threads=2)]


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as directory, capped():
        yield Path(directory)


def succeeds(*arguments, **options):
    """Whether it did; the only other way to end is our message."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code in (0, 1) and "not enough memory" not in result.stderr, result.output
    result.output.encode()
    return result.exit_code == 0


def check_workload(content):
    with scratch() as directory:
        (path := directory / "workload").write_bytes(content)
        try:
            workload = mi.load_workload(path)
        except mi.BadProblem:
            return
        with suppress(mi.BadProblem):  # too long for a line, or too many calls
            mi.save_workload(workload, saved := directory / "saved")
        assert not saved.exists() or mi.load_workload(saved).items() == workload.items()
        outputs = ("--html", directory / "page", "--fix", directory / "script", "--json")
        succeeds("find", path, "--target", "gfx90a", "--db", ":memory:", *outputs)


@examples(300)
@given(mangled(*KEYS))
def test_keys(text):
    with capped():
        try:
            problem = problem_of_key(text)
        except mi.BadProblem:
            return
        assert "tables." in problem.key or problem_of_key(problem.key).key == problem.key
        for handle in handles():
            assert problem.key in str(mi.explain(problem, handle))


@examples(60)
@given(mangled(*COMMANDS) | mangled(LOG))
def test_commands_and_logs(text):
    check_workload(text.encode())


@examples(100)
@given(mangled(*SAVED) | mangled_json(*[json.loads(s) for s in SAVED if s.startswith("{")]).map(json.dumps))
def test_workload_files(text):
    check_workload(text.encode())


@pytest.mark.parametrize("line", ["conv" * 16_000, f"{KEYS[0]} " + "\u0301\u0316" * 32_000], ids=len)
def test_long_lines_take_linear_time(line):
    check_workload((logged() + f"{line}\n" * 8).encode())


def packed(content):
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("member"), content, zipfile.ZIP_DEFLATED)
    return gzip.compress(content, mtime=0), bz2.compress(content), lzma.compress(content), zipped.getvalue()


@examples(100)
@given(mangled_bytes(*packed(KEYS[0].encode()), KEYS[0].encode("utf-16"), KEYS[0].encode("utf-32")))
def test_packed_and_encoded_files(content):
    check_workload(content)


def check_miopen_database(name, content):
    with scratch() as directory:
        (path := directory / name).write_bytes(content)
        invoke("find", CONV.key, "--target", "gfx942", "--db", ":memory:", "--system-db", path, "--json")
        db, out = directory / "ours.db", directory / "out"
        if succeeds("db", "import", path, "--db", db):
            invoke("db", "check", db, "--json")
            invoke("db", "export", out, "--db", db, "--sqlite")
            assert invoke("db", "diff", db, out).stdout == "No differences.\n"


@examples(15)
@given(mangled(FIND_DB))
def test_find_db_text(text):
    check_miopen_database("gfx942130.HIP.fdb.txt", text.encode())


@examples(15)
@given(mangled(PERF_DB))
def test_perf_db_text(text):
    check_miopen_database("gfx942130.db.txt", text.encode())


def spoil_a_cell(path, rng, table=None):
    """Returns the row's key, if it has one."""
    with closing(sqlite3.connect(path)) as connection, connection:
        tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type='table'")]
        connection.row_factory = sqlite3.Row
        table = table or rng.choice(tables)
        row = dict(rng.choice(connection.execute(f"SELECT rowid AS place, * FROM {table}").fetchall()))
        column = "body" if table == "finddb_models" and rng.random() < 0.9 else rng.choice(list(row)[1:])
        value = rng.choice([*SCALARS, b"\xff"])
        if str(row[column])[:1] in ("[", "{") and rng.random() < 0.9:
            value = json.dumps(mangle_json(json.loads(row[column]), rng))
        with suppress(sqlite3.IntegrityError):
            connection.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", [value, row["place"]])
        return row.get("key")


@examples(10)
@given(st.randoms(use_true_random=True))
def test_sqlite_perf_dbs(rng):
    with tempfile.TemporaryDirectory() as directory:
        invoke("db", "export", path := Path(directory, "gfx90a6e.db"), "--db", STORED)
        spoil_a_cell(path, rng)
        check_miopen_database("gfx942130.db", path.read_bytes())


@examples(15)
@given(st.randoms(use_true_random=True))
def test_our_own_databases(rng):
    with scratch() as directory:
        db, copy = (shutil.copyfile(STORED, directory / name) for name in ("spoilt.db", "copy.db"))
        key = spoil_a_cell(db, rng, rng.choice([None, "finddb_records"]))
        key = key if key in KEYS or (key or "").endswith("-F") else CONV.key
        for target in ("cpu", "gfx908_60"):
            succeeds("find", key, "--db", db, "--target", target, "--html", directory / "page")
            succeeds("db", "show", key, "--db", db, "--target", target, "--json")
        sound = succeeds("db", "check", db, "--json")
        for command in (["stats"], ["diff", copy, "--json"], ["export", directory / "out"], ["merge", copy]):
            assert succeeds("db", *command, "--db", db) or not sound


@pytest.mark.parametrize(
    "change",
    [
        "published_at = 'never'",
        "basis = x'ff'",
        """entries = '[["S",{"tile":NaN},1,0,"",""]]'""",
        f"""entries = '[["{GEMM}",null,1,{10**400},"",""]]'""",
        f"""entries = '[["{GEMM}",null,{10**400},0,"",""]]'""",
        """entries = '[["\\ud800\\u0000",null,1,0,"",""]]'""",
    ],
    ids=len,
)
def test_records_that_sqlite_lets_through(change, tmp_path):
    with closing(sqlite3.connect(db := shutil.copyfile(STORED, tmp_path / "db"))) as connection, connection:
        connection.execute(f"UPDATE finddb_records SET {change} WHERE key = ?", [CONV.key])
    invoke("find", CONV.key, "--db", db, "--target", "gfx908_60", "--html", tmp_path / "page")
    assert succeeds("db", "check", db) == succeeds("db", "merge", STORED, "--db", db) == ("u0000" in change)


@examples(100)
@given(st.randoms(use_true_random=True))
def test_stored_rankers(rng):
    with scratch() as directory:
        spoil_a_cell(db := shutil.copyfile(STORED, directory / "spoilt.db"), rng, "finddb_models")
        with gfx("gfx908_60", db, heuristic="learned") as handle:
            assert mi.find_convolution(CONV.replace(c=20), handle).source in ("learned", "wti")


@examples(150)
@given(st.randoms(use_true_random=True))
def test_tunanet_files(rng):
    with scratch() as directory:
        write_tunanet(directory, "gfx942", [GEMM, WINOGRAD])
        path = rng.choice(sorted(directory.iterdir()))
        path.write_text(json.dumps(mangle_json(json.loads(path.read_text()), rng)))
        assert mi.find_convolution(CONV, gfx(SYSTEM_DB_PATH=directory)).source in ("tunanet", "wti")


@examples(100)
@given(mangled("+convolution,-cudnn", "FUSION, cublas,while"))
def test_capture_strings(text):
    with capped(), suppress(mi.BadSetting):
        assert categories.enabled(text) <= categories.KNOWN


@examples(100)
@given(mangled("gfx90a:sramecc+:xnack-", "gfx90a:110", "gfx1030_36", "gfx942130", "cpu"))
def test_target_names(text):
    with capped(), suppress(mi.BadSetting):
        assert mi.find_convolution(CONV, gfx(text)).source == "wti"


@examples(100)
@given(mangled("postgresql://ann:se/cr%40t@host:5432/x?sslmode=require&password=a", "sqlite:///~/a%20b.db"))
def test_database_locations(text):
    """Parsed only: nothing is opened."""
    with capped():
        location = Location.parse(text)
        assert Location.parse(location.text) == location and str(location)
