"""Logs rewritten from public reports get the causes and remedies that those reports arrived at."""

import json
import shutil

import pytest

from command_line import data, invoke
from miopen_logs import REPORTS

CASES = [json.loads(line) for line in (REPORTS / "answers.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_a_report(case):
    arguments = ("doctor", REPORTS / case["file"], "--target", case["target"])
    found = data(*arguments, env=case["env"])
    assert {finding["kind"] for finding in found["findings"]} == set(case["kinds"])
    assert [layer["key"] for layer in found["layers"]] == case["keys"]
    assert {layer["key"]: layer["solver"] for layer in found["layers"]}.items() >= case["picks"].items()
    result = invoke(*arguments, env=case["env"])
    lines, text = result.stdout.splitlines(), " ".join(result.stdout.split())
    assert lines[0].startswith("Verdict: ") and len(lines) <= 36 and result.stderr == ""
    assert [words for words in case["says"] if words not in text] == []
    assert ("Retune" in text) == ("slow-layer" in case["kinds"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_no_target_is_needed_to_exit_well(case):
    found = data("doctor", REPORTS / case["file"], env=case["env"])
    names_card = case["target"] in (REPORTS / case["file"]).read_text()
    assert ("names no card" not in " ".join(found["notes"])) == names_card
    assert not names_card or found["target"].startswith(case["target"])


@pytest.mark.parametrize(
    ("file", "name", "target"),
    [
        ("rdna4-db-new-name.log", "gfx120140.HIP.fdb.txt", "gfx1201"),
        ("mi300-ck-over-2gib.log", "gfx942130.HIP.3_5_2_abc.ufdb.txt", "gfx942"),
    ],
)
def test_the_same_lines_as_a_database(file, name, target, tmp_path):
    shutil.copy(REPORTS / file, tmp_path / name)
    keys = "\n".join(line.partition("=")[0] for line in (REPORTS / file).read_text().splitlines())
    for found in (
        data("doctor", keys, "--target", target, "--system-db", tmp_path),
        data("doctor", tmp_path / name),
    ):
        assert found["findings"] == [] and found["target"].startswith(target)
        assert {(layer["solver"], layer["evidence"]) for layer in found["layers"]} == {
            ("ConvHipImplicitGemm3DGroupFwdXdlops", "find-db")
        }


def test_normal_mode_searches_despite_a_user_database(tmp_path):
    shutil.copy(REPORTS / "naive-timed-by-find.log", tmp_path / "gfx1151_20.HIP.3_5_1_a.ufdb.txt")
    key = (REPORTS / "naive-timed-by-find.log").read_text().partition("=")[0]
    warm = {"MIOPEN_USER_DB_PATH": str(tmp_path)}
    arguments = ("doctor", key, "--target", "gfx1151")
    assert "search-cost" not in [finding["kind"] for finding in data(*arguments, env=warm)["findings"]]
    worst = data(*arguments, env=warm | {"MIOPEN_FIND_MODE": "NORMAL"})["findings"][0]
    assert worst["kind"] == "search-cost" and "4967 ms a run" in worst["cause"]
