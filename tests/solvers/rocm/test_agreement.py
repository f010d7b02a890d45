"""Against the answers of the real libraries, and the files that MIOpen ships."""

from pathlib import Path

import pytest

import miopen_py as mi
from benchmarks import miopen_agreement, miopen_find, miopen_picks
from command_line import data
from miopen_files import gfx, shipped

PICKS = ["picks-rocm-6.4.3.jsonl.bz2", "picks-rocm-7.2.4.jsonl.bz2"]


@pytest.mark.parametrize("name", PICKS)
def test_we_answer_as_the_real_library(name):
    counts = miopen_picks.agreement(Path(__file__).with_name("data") / name)
    assert counts["right in every respect"] == counts["answers"] > 600


def test_we_answer_as_the_real_library_with_tunanet():
    counts = miopen_picks.agreement(shipped(PICKS[1]), shipped("rocm-7.2.4"))
    assert counts["right in every respect"] >= 0.998 * counts["answers"] > 2000


def test_the_entries_of_a_later_release_have_their_workspace():
    counts, _ = miopen_agreement.find_db_agreement(shipped("rocm-7.2.4/gfx942130.HIP.fdb.txt.bz2"), 19)
    assert counts["same workspace"] >= 0.999 * counts["entries"] > 30_000


@pytest.mark.parametrize("name", ["gfx942130.HIP.3_5_1_7567d839", "gfx950100.HIP.3_5_2_9d056e8e328"])
def test_tuned_winners_are_kept_and_foreseen(name):
    result = miopen_find.measure(shipped(f"../diffusion/{name}.ufdb.txt"))
    assert result.winners_dropped == result.false_alarms == 0 < result.records
    assert result.slowdown < 1.15 and result.estimate_error < 1.5


@pytest.mark.parametrize(
    ("name", "every"),
    [("gfx942130.HIP.fdb.txt.bz2", 1), ("gfx90a68.HIP.fdb.txt.bz2", 7), ("gfx906_60.OpenCL.fdb.txt.bz2", 1)],
)
def test_recorded_entries_are_applicable_with_their_workspace(name, every):
    counts, refusals = miopen_agreement.find_db_agreement(shipped(name), every)
    assert counts["keys printed back"] == counts["keys"] > 7000
    assert counts["refused keys"] == counts["skipped"] == 0
    # The OpenCL file is from a release in which this solver still took FP16.
    outdated = refusals["ConvHipImplicitGemmBwdDataV1R1", "needs FP32 throughout"] * ("OpenCL" in name)
    assert counts["applicable"] >= 0.999 * (counts["entries"] - outdated)
    assert counts["same workspace"] >= 0.99 * counts["applicable"]


def test_the_perf_db_lists_exactly_the_applicable_solvers():
    counts = miopen_agreement.perf_db_agreement(
        shipped("gfx942130.db.bz2"), shipped("gfx942130.HIP.fdb.txt.bz2")
    )
    assert counts["solvers"] == 7
    assert counts["only ours"] + counts["only theirs"] <= 0.001 * counts["both"]


@pytest.mark.parametrize("name", ["gfx942.tn.model", "gfx90a.tn.model", "rocm-7.2.4/gfx942.tn.model"])
def test_tunanet_reproduces_its_test_vectors(name):
    assert miopen_agreement.tunanet_error(shipped(name)) < 1e-4


def test_tunanet_often_finds_the_recorded_winner():
    path = shipped("gfx942130.HIP.fdb.txt.bz2")
    recorded, predicting = gfx(system_db=path, heuristic="wti"), gfx().replace(tunanet=path.parent)
    problems = mi.load_workload(path)[::10]
    same = [
        mi.find_convolution(p, recorded).solver == mi.find_convolution(p, predicting).solver for p in problems
    ]
    assert sum(same) > 0.55 * len(same)


def test_every_entry_survives_import_and_export(tmp_path):
    names = ["gfx942130.HIP.fdb.txt.bz2", "gfx942130.db.bz2"]
    imported = data("db", "import", *map(shipped, names))
    assert imported[0]["entries"] > 20_000 and imported[1]["parameters"] > 20_000
    data("db", "export", tmp_path / "out", "--sqlite")
    again = data("db", "import", tmp_path / "out", "--db", tmp_path / "again.db")
    assert sorted((one["entries"], one["parameters"]) for one in again) == [
        (0, imported[1]["parameters"]),
        (imported[0]["entries"], 0),
    ]
    assert data("db", "diff", tmp_path / "again.db") == []


@pytest.mark.filterwarnings("error")
def test_every_shipped_command_is_read():
    for path in shipped("commands").iterdir():
        assert mi.load_workload(path).counts.total() == path.read_text().count("MIOpenDriver")
