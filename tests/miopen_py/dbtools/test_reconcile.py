import sqlite3
from contextlib import closing

import attrs
import pytest

from command_line import data, invoke
from finddb import Entry, Hardware, Location, Model, Outcome, Record, Trial
from finddb.database import FindDb
from miopen_files import CONV, GEMM, NAIVE, WINOGRAD, record, write
from miopen_py.dbtools.merging import merge
from miopen_py.storage import provenance

HERE = Hardware("here")
SYSTEM = "gfx942130.HIP.fdb.txt"
OLD, NEW = {"llvm": "1"}, {"llvm": "2"}
PASSED = Trial(HERE, "key", "S", {}, Outcome.PASSED, 2.0, versions=OLD, measured_at=1.0)


def merged(first, second, current=None):
    """What two items become, which must not depend on which is merged into which."""
    results = []
    for pair in ((first, second), (second, first)):
        source, destination = databases = FindDb(Location()), FindDb(Location())
        for database, item in zip(databases, pair, strict=True):
            with database.transaction() as transaction:
                transaction.put(type(item), [item])
        merge([source], destination, lambda hardware, solver: current)
        results += destination.scan(type(first))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    ("changes", "current", "replaces"),
    [
        ({"time_ms": 1.0, "measured_at": 0.0}, None, True),
        ({"time_ms": 3.0, "measured_at": 9.0}, None, False),
        ({"outcome": Outcome.WRONG, "time_ms": None}, None, True),
        ({"outcome": Outcome.TIMED_OUT, "time_ms": None}, None, False),
        ({"time_ms": 3.0, "measured_at": 9.0, "versions": NEW}, None, True),
        ({"time_ms": 1.0, "measured_at": 9.0, "versions": NEW}, provenance.stamp(OLD), False),
    ],
)
def test_which_trial_is_kept(changes, current, replaces):
    other = attrs.evolve(PASSED, **changes)
    assert merged(PASSED, other, current) == (other if replaces else PASSED)


def test_records_merge_entry_by_entry():
    def made(published_at, skipped, *entries):
        listed = tuple(Entry(solver, {}, ms, 0, stamp) for solver, ms, stamp in entries)
        return Record(HERE, "key", listed, skipped, published_at > 1, "basis", published_at=published_at)

    earlier = made(1.0, {"D": [], "E": [{"a": 1}]}, ("A", 1.0, "old"), ("B", 2.0, "same"), ("C", 5.0, "same"))
    later = made(2.0, {"C": [], "E": []}, ("B", 3.0, "same"), ("A", 4.0, "new"), ("D", 6.0, "same"))
    result = merged(earlier, later)
    assert [(e.solver, e.time_ms) for e in result.entries] == [("B", 2), ("A", 4), ("C", 5), ("D", 6)]
    assert (result.skipped, result.complete, result.basis) == ({"E": [{"a": 1}]}, True, "")
    assert merged(earlier, later, current="old").entries[0] == earlier.entries[0]
    assert merged(later, later) == later
    assert merged(Model(HERE, "trees", "[1]", 1.0), Model(HERE, "trees", "[2]", 2.0)).body == "[2]"


@pytest.fixture
def files(tmp_path):
    same, faster, gone, added = (CONV.replace(n=n) for n in (1, 2, 3, 5))
    first = [record(CONV, (GEMM, 2), (NAIVE, 3)), *(record(p, (GEMM, 2)) for p in (same, faster, gone))]
    second = [record(CONV, (WINOGRAD, 1), (GEMM, -1)), record(faster, (GEMM, 1)), record(same, (GEMM, 2))]
    return write(tmp_path / "a" / SYSTEM, *first), write(
        tmp_path / "b" / SYSTEM, *second, record(added, (GEMM, 1))
    )


def test_diff_and_merge_across_databases(files, tmp_path):
    first, second = files
    changes = {d["key"].split("-")[7]: d["change"] for d in data("db", "diff", first, second)}
    assert changes == {
        "2": "other entries",
        "3": "only in the first",
        "4": "another winner",
        "5": "only in the second",
    }
    assert "4 differences" in invoke("db", "diff", first, second).stdout
    invoke("db", "import", second, "--db", tmp_path / "second.db")
    assert data("db", "merge", first, tmp_path / "second.db")["records"] == {
        "added": 5,
        "updated": 2,
        "kept": 1,
    }
    entries = data("db", "show", CONV.key, "--target", "gfx942")[0]["entries"]
    assert [(entry["solver"], entry["time_ms"]) for entry in entries] == [
        (WINOGRAD, 1),
        (GEMM, 2),
        (NAIVE, 3),
    ]
    assert data("db", "merge", first)["records"] == {"added": 0, "updated": 0, "kept": 4}
    assert "into itself" in invoke("db", "merge", tmp_path / "default.db", status=1).stderr
    invoke("db", "merge", write(tmp_path / "gfx942130.HIP.3_3_0_.ufdb.txt", record(CONV, (NAIVE, 9))), second)
    assert data("find", CONV.key, "--target", "gfx942")[0]["solver"] == NAIVE


def test_check_lists_what_never_hits_or_looks_wrong(files, tmp_path):
    assert "nothing is wrong" in invoke("db", "check", files[0]).stdout
    lines = [
        record(CONV, (GEMM, 0), (WINOGRAD, -1), (NAIVE, 2e5), ("ConvOclDirectFwd3x3", 1), ("ConvAsm3x3U", 2)),
        record("8-4-4-4-1x1x1-6-4-4-4-2-0x0-1x1x1-1x1x1-0-NCHW-FP32-F", (GEMM, 1)),
        record(CONV.key + "_g1", (GEMM, 1), ("Newer", 2)),
        record(CONV.replace(direction="bwd"), (WINOGRAD, 1)),
    ]
    invoke("db", "import", write(tmp_path / SYSTEM, *lines))
    assert data("db", "check") == data("db", "check", tmp_path / SYSTEM)
    assert [(finding["kind"], finding["solver"]) for finding in data("db", "check")] == [
        ("zero time", GEMM),
        ("removed solver", "ConvOclDirectFwd3x3"),
        ("inapplicable", "ConvAsm3x3U"),
        ("huge time", NAIVE),
        ("negative time", WINOGRAD),
        ("invalid key", None),
        ("wrong direction", WINOGRAD),
        ("obsolete key", None),
    ]
    assert "line 1" in invoke("db", "check", write(tmp_path / SYSTEM, "torn\n", *lines), status=1).stdout


def test_check_finds_stale_entries_of_our_own(tmp_path):
    here = Hardware(data("explain", CONV.key)[0]["target"])
    FindDb(Location(tmp_path / "default.db")).save(
        records=[Record(here, CONV.key, [Entry("CpuNaive", None, 1.0, 0, "old")])]
    )
    assert [finding["kind"] for finding in data("db", "check")] == ["stale"]


def test_check_finds_damage(files, tmp_path):
    invoke("db", "import", files[0])
    path = tmp_path / "default.db"
    sound = path.read_bytes()
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE finddb_records SET entries = '[[1' WHERE key = ?", [CONV.key])
    assert f"{CONV.key} is damaged" in (text := invoke("db", "check", status=1).stdout)
    assert "Checked 3 records" in text
    for content in (sound[: len(sound) // 2], sound[:8192] + b"\xff" * (len(sound) - 8192)):
        path.write_bytes(content)
        assert "found damage" in invoke("db", "check", status=1).stderr
