import bz2
import gzip
import lzma
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import miopen_py as mi
from command_line import data, invoke
from finddb import Record
from miopen_files import CONV, GEMM, NAIVE, WINOGRAD, record, write
from miopen_py.io.skips import Skips
from miopen_py.miopen import find_db, perf_db

SYSTEM, USER = "gfx90a6e.HIP.fdb.txt", "gfx90a6e.HIP.3_00_0_.ufdb.txt"
TARGET = ("--target", "gfx90a:110")
OTHER = CONV.replace(n=5)
PERF_KEY = "2x16x20x18x1x3x3x1x32x4x1x1x0x1x1x0x1x1x0x0x1xNCHWxFP32xF"
RECORDS = record(CONV, (WINOGRAD, 1e-05), ("New<2-3>", 0.1234567891, 2**40), (NAIVE, -1))
PARAMETERS = f"{PERF_KEY}=A:8,8;B<1>:Device<256, 128> Default\n"


def winner(problem=CONV):
    return data("find", problem.key, *TARGET)[0]["solver"]


@pytest.mark.parametrize("pack", [bytes, bz2.compress, gzip.compress, lzma.compress])
def test_import_then_export_loses_nothing(pack, tmp_path):
    obsolete = record("8-4-4-4-1x1x1-6-4-4-4-2-0x0-1x1x1-1x1x1-0-NCHW-FP32-F", ("gemm", 0))
    (tmp_path / f"{SYSTEM}.gz").write_bytes(pack((RECORDS + obsolete).encode()))
    (tmp_path / "gfx90a6e.db.txt").write_bytes(pack(PARAMETERS.encode("utf-16")))
    invoke("db", "import", tmp_path)
    assert winner() == WINOGRAD
    assert data("db", "show", CONV.key, *TARGET)[0]["parameters"]["A"] == "8,8"
    invoke("db", "export", tmp_path / "out")
    written = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
    assert written == {SYSTEM: RECORDS + obsolete, "gfx90a6e.db.txt": PARAMETERS}


def test_legacy_values_leave_in_the_current_format(tmp_path):
    legacy = (
        f"{CONV.key}=miopenConvolutionFwdAlgoGEMM:{GEMM},2.5,64,rocBlas,not used;"
        f"miopenConvolutionFwdAlgoWinograd:{WINOGRAD},1,0,miopenConvolutionFwdAlgoWinograd,<unused>\r\n"
    )
    invoke("db", "import", "-", *TARGET, input=legacy)
    invoke("db", "export", tmp_path / f"{SYSTEM}.bz2")
    exported = bz2.decompress((tmp_path / f"{SYSTEM}.bz2").read_bytes()).decode()
    assert exported == record(CONV, (WINOGRAD, 1), (GEMM, 2.5, 64))


def test_user_names_and_the_sqlite_perf_db(tmp_path):
    invoke("db", "import", write(tmp_path / SYSTEM, RECORDS), write(tmp_path / "gfx90a6e.db.txt", PARAMETERS))
    files = data("db", "export", tmp_path / "out", "--user", "3.3.0.abc-dirty", "--sqlite")
    names = [file["file"].rpartition("/")[2] for file in files]
    assert names == ["gfx90a6e.HIP.3_3_0_abc-dirty.ufdb.txt", "gfx90a6e_1.1.0.udb"]
    with closing(sqlite3.connect(files[1]["file"])) as database:
        query = "SELECT in_channels, in_h, in_w, in_d, pad_d, layout, solver FROM perf_db, config"
        assert database.execute(query).fetchone() == (16, 20, 18, 1, 0, "NCHW", "A")
        database.execute("PRAGMA journal_mode = WAL")
        with database:
            database.execute(
                "INSERT INTO perf_db (solver, config, params) VALUES ('C', 1, '3'), ('D', 99, '4')"
            )
        (imported,) = data("db", "import", files[1]["file"], "--db", tmp_path / "second.db")
    assert (imported["user"], imported["parameters"], imported["skipped"]) == (True, 3, {"damaged row": 1})


@pytest.mark.parametrize("step", [1, -1])
def test_the_user_wins_in_either_order(step, tmp_path):
    files = [
        write(tmp_path / USER, record(CONV, (NAIVE, 9))),
        write(tmp_path / "gfx90a6e.HIP.3_3_0_a.udb.txt", f"{PERF_KEY}=A:mine\n"),
        write(tmp_path / SYSTEM, RECORDS, record(OTHER, (WINOGRAD, 1))),
        write(tmp_path / "gfx90a6e.db.txt", PARAMETERS),
    ]
    for file in files[::step]:
        invoke("db", "import", file)
    assert (winner(), winner(OTHER)) == (NAIVE, WINOGRAD)
    assert data("db", "show", CONV.key, *TARGET)[0]["parameters"] == {
        "A": "mine",
        "B<1>": "Device<256, 128> Default",
    }


def test_damage_is_reported_by_line_and_the_rest_imported(tmp_path):
    third = record(CONV.replace(n=6), (GEMM, 1))
    lines = [
        RECORDS,
        "\n",
        record(CONV, (GEMM, 0)),
        third[:-9] + third,
        record(OTHER, (GEMM, "nan"), (NAIVE, 1, -5), (WINOGRAD, 3), (GEMM, 1))[:-3] + "\n",
        "no key\n",
    ]
    result = invoke("db", "import", write(tmp_path / SYSTEM, *lines))
    assert [line.split(f"{SYSTEM}, line ")[1][0] for line in result.stderr.splitlines()] == list("345556")
    assert "Skipped 6: damaged entry (3), damaged line (2), repeated key (1)." in result.stdout
    assert (winner(), winner(OTHER), data("db", "stats")["records"]) == (WINOGRAD, WINOGRAD, 2)


def test_a_failed_or_interrupted_import_changes_nothing(tmp_path, monkeypatch):
    invoke("db", "import", write(tmp_path / SYSTEM, RECORDS))
    before = (tmp_path / "default.db").read_bytes()
    many = write(tmp_path / USER, *(record(CONV.replace(n=n), (NAIVE, 1)) for n in range(1, 2500)))
    (cut := tmp_path / f"{USER}.gz").write_bytes(gzip.compress(many.read_bytes())[:-20])
    assert "nothing was imported" in invoke("db", "import", many, cut, status=1).stderr

    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(perf_db, "entries", interrupt)
    invoke("db", "import", many, write(tmp_path / "gfx90a6e.db.txt", PARAMETERS), status=130)
    assert (tmp_path / "default.db").read_bytes() == before


def test_export_keeps_a_file_that_it_replaces(tmp_path):
    invoke("db", "import", write(tmp_path / SYSTEM, RECORDS))
    write(tmp_path / "out" / SYSTEM, "precious\n")
    assert [data("db", "export", tmp_path / "out")[0]["backup"] is None for _ in range(2)] == [False, True]
    assert (tmp_path / "out" / f"{SYSTEM}.bak").read_text() == "precious\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["import", "absent"], "does not exist"),
        (["import", "records"], "--target"),
        (["import", "records", "--target", "cpu"], "gfx targets"),
        (["import", SYSTEM], "holds no record"),
        (["import", "empty"], "holds no database"),
        (["export", "out"], "no record of a gfx target"),
        (["merge", "absent"], "does not exist"),
        (["diff", "records", "absent", *TARGET], "does not exist"),
    ],
)
def test_bad_input_gets_a_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "records", RECORDS)
    write(tmp_path / SYSTEM, "\0\1junk\n")
    (tmp_path / "empty").mkdir()
    assert message in invoke("db", *arguments, status=1).stderr


@given(st.integers(0, len(RECORDS)), st.integers(0, 3), st.text("=;:,-e.019x \0é", max_size=4))
def test_whatever_is_read_from_a_mangled_line_is_written_back(at, dropped, inserted):
    def read(line):
        found = find_db.values([(1, line.strip("\n"))], find_db.KEY, "file", skips)
        return [
            (key, entries) for _, key, value in found if (entries := find_db.entries(value, "file", 1, skips))
        ]

    skips = Skips()
    records = read(RECORDS[:at] + inserted + RECORDS[at + dropped :])
    assert records or skips.faults
    assert [read(find_db.line(Record(None, *one)))[0] for one in records] == records


def test_the_perf_key_of_a_backward_volume():
    problem = mi.ConvProblem(
        n=2, c=4, k=6, size=(7, 8, 9), filter=(1, 2, 3), stride=(2, 1, 1), direction="bwd"
    )
    key = perf_db.key_of(mi.KeyFields.of(problem.canonical()))
    assert key == "3x6x7x7x4x2x3x1x4x2x0x0x0x1x1x2x1x1x1x0x1xNCDHWxFP32xB"
