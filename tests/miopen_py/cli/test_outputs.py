import os
import subprocess
import sys

import pytest

import miopen_py as mi
from command_line import invoke

KEY = mi.ConvProblem(n=2, c=16, k=16, size=(8, 8), filter=1).key
FIND = f"find {KEY} --target gfx942"


def in_shell(line, folder):
    line = line.replace("miopen-py", f"'{sys.executable}' -m miopen_py")
    return subprocess.run(line, shell=True, cwd=folder, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"miopen-py {FIND} >/dev/full", "cannot write to standard output: No space"),
        ("miopen-py --help >/dev/full", "No space left"),
        (f"miopen-py {FIND} >&-", "standard output: it is closed"),
        ("miopen-py find - <&-", "standard input: it is closed"),
        (f'rmdir "$PWD"; miopen-py {FIND} --db relative.db', "working directory"),
        (f"miopen-py {FIND} --html page >page", "is standard output"),
        (f"echo {KEY} >log; miopen-py find - --html log <log", "is standard input"),
    ],
)
def test_trouble_with_the_streams_is_one_message(line, message, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    done = in_shell(line, folder)
    assert done.returncode in (1, 2)
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_no_output_replaces_another_or_an_input_under_another_name(tmp_path):
    (log := tmp_path / "log").write_text(KEY)
    os.link(log, tmp_path / "hard")
    (tmp_path / "soft").symlink_to(page := tmp_path / "page")
    find = ("find", log, "--target", "gfx942")
    assert "another output" in invoke(*find, "--html", page, "--fix", tmp_path / "soft", status=2).stderr
    assert "the workload" in invoke(*find, "--html", tmp_path / "hard", status=2).stderr
    assert "no folder" in invoke(*find, "--fix", page, "--html", tmp_path / "a" / "b", status=1).stderr
    assert (log.read_text(), page.exists()) == (KEY, False)
    invoke(*find, "--html", os.devnull, "--fix", os.devnull)
