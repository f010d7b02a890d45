import pytest

import miopen_py as mi
import numpy_solvers
from command_line import data, invoke

KEY = mi.ConvProblem(n=2, c=16, k=16, size=(8, 8), filter=1).key
PLUGIN = ("--plugin", numpy_solvers.__file__)


def test_find_lists_each_unique_problem():
    picks = data("find", "resnet50", "--batch", 2, "--layout", "nhwc")
    assert (len(picks), sum(pick["count"] for pick in picks)) == (23, 53)
    assert picks[0].keys() >= {"key", "count", "solver", "source", "wti", "time_ms", "workspace"}
    assert picks[0]["key"] == "3-224-224-7x7-64-112-112-2-3x3-2x2-1x1-0-NHWC-NHWC-NHWC-FP32-F"
    assert "23 unique problems (53 calls)" in invoke("find", "resnet50").stdout
    assert data("find", "-", input=f"{KEY}\n{KEY}\n".encode("utf-16"))[0]["count"] == 2


def test_tune_then_inspect_run_and_remove():
    (tuned,) = data("tune", KEY)
    assert tuned["measurements"] > 1
    assert data("tune", KEY)[0]["measurements"] == 0
    (pick,), (shown,), (ran,) = data("find", KEY), data("db", "show", KEY), data("run", KEY)
    assert pick["source"] == "find-db"
    assert pick["solver"] == tuned["tuned"]["solver"] == shown["entries"][0]["solver"] == ran["solver"]
    assert ran["passed"] and ran["error"] < 1e-4 and ran["gflops"] > 0
    assert (data("db", "stats")["records"], data("db", "stats")["trials"]) == (1, tuned["measurements"])
    for command in (["explain"], ["db", "show"], ["run"], ["tune"]):
        assert pick["solver"] in invoke(*command, KEY).stdout
    assert data("db", "remove", KEY) == {"records": 1, "trials": tuned["measurements"]}
    assert data("find", KEY)[0]["source"] == "wti"
    assert "no record" in invoke("db", "show", KEY).stdout


def test_a_plug_in_is_picked_run_and_tuned_without_spoiling_the_json():
    assert data("find", KEY, *PLUGIN)[0]["solver"] == "ByReference"
    assert data("run", KEY, *PLUGIN)[0]["passed"]
    assert "never written" in invoke("run", KEY, *PLUGIN, "--solver", "Forgetful", status=1).stderr
    (report,) = data("tune", KEY, *PLUGIN)
    assert [(failure["solver"], failure["outcome"]) for failure in report["failures"]] == [
        ("Forgetful", "wrong")
    ]
    assert "trial wrong" in invoke("db", "show", KEY, *PLUGIN).stdout


def test_tune_fails_when_no_solver_passes():
    others = [
        c["solver"] for c in data("explain", KEY, *PLUGIN)[0]["candidates"] if c["solver"] != "Forgetful"
    ]
    assert "no solver passed" in invoke("tune", KEY, *PLUGIN, "--exclude", ",".join(others), status=1).stderr


def test_filters_are_flags():
    best = data("find", KEY)[0]["solver"]
    assert data("find", KEY, "--exclude", best)[0]["solver"] != best
    assert "names no solver" in invoke("find", KEY, "--exclude", "winogard").stderr
    assert {pick["workspace"] for pick in data("find", "resnet50", "--workspace-limit", "0KiB")} == {0}


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["find", "resnet51"], 1, "no built-in network"),
        (["find", "/"], 1, "cannot read /"),
        (["find", KEY, "--batch", "-1"], 1, "n must be"),
        (["find", KEY, "--dtype", "int8", "--direction", "wrw"], 1, "int8"),
        (["find", KEY, "--target", "tpu"], 1, "unknown target"),
        (["find", KEY, "--mode", "frozen"], 1, "tune it first"),
        (["find", KEY, "--threads", "0"], 1, "threads"),
        (["find", KEY, "--plugin", "absent.py"], 1, "absent.py does not exist"),
        (["find", KEY, "--workspace-limit", "lots"], 2, "not a size"),
        (["run", KEY, "--solver", "Nobody"], 1, "no solver named 'Nobody'"),
        (["run", KEY, "--config", "{}"], 2, "needs --solver"),
        (["run", KEY, "--solver", "CpuNaive", "--config", "{"], 1, "JSON object"),
        (["run", KEY, "--solver", "CpuNaive", "--config", "tile=9"], 1, "'tile': 9"),
        (["run", KEY, "--batch", "2000000000"], 1, "not enough memory"),
        (["tune", KEY, "--db", "/"], 1, "is a directory"),
        (["db", "stats", "--db", __file__], 1, "not a database"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_message(arguments, status, message):
    result = invoke(*arguments, status=status)
    assert message in result.stderr
    assert not result.stdout


def test_a_corrupt_database_costs_one_warning(tmp_path):
    (tmp_path / "find.db").write_text("not mine\n" * 100)
    result = invoke("run", KEY, "--db", tmp_path / "find.db")
    assert result.stderr.count("Warning: the find-db") == 1
    assert "1 of 1 correct" in result.stdout


@pytest.mark.parametrize("command", [["db", "stats"], ["find"], ["db", "import"], ["find", KEY, "--plugin"]])
def test_a_misplaced_url_keeps_its_password(command):
    from click.testing import CliRunner

    from miopen_py.cli import main

    result = CliRunner().invoke(main, [*command, "nosuchdb://ann:s3cr3t@127.0.0.1/x"], catch_exceptions=False)
    assert result.exit_code
    assert "s3cr3t" not in result.output


@pytest.mark.parametrize("command", ["find", "tune"])
def test_a_page_never_replaces_an_input(command, tmp_path):
    workload, db, plugin = (tmp_path / name for name in ("layers.txt", "find.db", "plugin.py"))
    workload.write_text(KEY)
    plugin.write_text("")
    for page in (workload, db, plugin):
        result = invoke(command, workload, "--db", db, "--plugin", plugin, "--html", page, status=2)
        assert "would be overwritten" in result.stderr
    assert (workload.read_text(), plugin.read_text(), db.exists()) == (KEY, "", False)


def test_database_commands_mislead_nobody(tmp_path):
    for command in ("stats", "check"):
        assert "does not exist" in invoke("db", command, "--db", tmp_path / "typo.db").stderr
    assert "--exclude" in invoke("db", "remove", KEY, "--exclude", "CpuWinograd", status=2).stderr


def test_a_slice_of_a_workload_keeps_its_counts(tmp_path):
    mi.save_workload(mi.load_workload("resnet50")[:3], tmp_path / "three.txt")
    assert [pick["count"] for pick in data("find", tmp_path / "three.txt")] == [1, 1, 3]
