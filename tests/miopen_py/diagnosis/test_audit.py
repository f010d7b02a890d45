import os
import shlex
import subprocess

import pytest

import miopen_py as mi
from command_line import data, invoke
from miopen_files import CONV, GEMM, NAIVE, WINOGRAD, logged, record, write
from miopen_logs import HOSTILE, calls, chosen

GOOD, SUSPECT, MISS = (CONV.replace(n=n) for n in (1, 2, 3))
SLOW = CONV.replace(n=512, layout="NHWC")


@pytest.fixture
def find(tmp_path):
    """The arguments that audit a log of these lines."""
    records = record(GOOD, (WINOGRAD, 0.5), (GEMM, 0.7)), record(SUSPECT, (NAIVE, 4), (GEMM, 5))
    options = ("--target", "gfx1030", "--system-db", write(tmp_path / "gfx1030_36.HIP.fdb.txt", *records))
    return lambda *lines: ("find", write(tmp_path / "train.log", *lines), *options)


LOG = (calls(GOOD, 12), calls(SUSPECT), calls(MISS, 2), calls(SLOW, 5))


def test_the_audit_lists_the_worst_first(find):
    paragraphs = invoke(*find(*LOG, "Epoch 2\n")).stdout.split("\n\n")
    sections = {part.split(":\n")[0]: part.splitlines()[3:] for part in paragraphs}
    fallbacks = sections["Misses that fall to a naive or GEMM solver"]
    assert [(row.split()[1], row.split()[-1]) for row in fallbacks] == [("n512", "naive"), ("n3", "GEMM")]
    assert all("(estimate)" in row for row in fallbacks)
    assert [row.split()[1] for row in sections["Largest calls x time"]] == ["n512", "n1", "n2", "n3"]
    assert "the naive solver wins" in sections["Suspect records"][0]
    for expected in (
        "hit rate: 50.0% (2 of 4 problems), 65.0% of calls",
        "benchmark on each miss",
        "other text (1)",
    ):
        assert expected in paragraphs[-1]


def test_an_estimate_is_never_a_time(find):
    good, _, miss, _ = data(*find(*LOG))
    assert (good["time_ms"], good["estimated_ms"], good["fallback"]) == (0.5, None, None)
    assert (miss["time_ms"], miss["fallback"]) == (None, "GEMM") and miss["estimated_ms"] > 0


@pytest.mark.parametrize(
    ("lines", "solver", "estimate", "disagreement"),
    [
        (chosen(WINOGRAD, 0, 0.6), WINOGRAD, False, None),
        (chosen(WINOGRAD, 0, 1.5), WINOGRAD, False, "the record says 0.5"),
        (chosen(WINOGRAD, 64, 0.5), WINOGRAD, False, "64 bytes"),
        (chosen(GEMM, 0, 27.7778), GEMM, True, f"MIOpen chose {GEMM}"),
        (
            "MIOpen: Info2 [GetSolutionsFallback] Using WTI Fallback\n" + chosen(WINOGRAD, 0, 7),
            WINOGRAD,
            True,
            None,
        ),
        (calls(GOOD).replace("\n", " -S 85\n"), NAIVE, False, f"MIOpen chose {NAIVE}"),
        (
            f"MIOpen Forward Conv. Algorithm: 3, Solution: 37/{WINOGRAD}\n"
            "GPU Kernel Time Forward Conv. Elapsed: 10.000000 ms (average)\n",
            WINOGRAD,
            False,
            "it took 10 ms",
        ),
        (
            f"MIOpen(HIP): Warning [IsEnoughWorkspace] [GetSolutions] Solver <{WINOGRAD}>, "
            "workspace required: 512, provided ptr: 0000000000000000 size: 8\n",
            None,
            False,
            "--workspace-limit 8",
        ),
        ("Forward Convolution FAILED: 0.3 > 0.0082\n", None, False, "verification failed"),
    ],
    ids=lambda value: str(value)[-16:],
)
def test_the_log_stands_beside_the_prediction(lines, solver, estimate, disagreement, find):
    arguments = find(calls(MISS), calls(GOOD), lines)
    miss, good = data(*arguments)
    assert miss["logged"] is None
    assert (good["logged"]["solver"], good["logged"]["time_is_estimate"]) == (solver, estimate)
    assert [disagreement in text for text in good["logged"]["disagreements"]] == [True] * bool(disagreement)
    assert ("The log disagrees" in invoke(*arguments).stdout) == bool(disagreement)


@pytest.mark.parametrize("prefix", ["[rank{}]:", "{}: ", "host 471{} "])
def test_interleaved_ranks_keep_their_own_results(prefix, find):
    first, second = prefix.format(0), prefix.format(1)
    lines = first + calls(GOOD), second + calls(MISS), chosen("A", 0, 1, first), chosen("B", 0, 1, second)
    assert [layer["logged"]["solver"] for layer in data(*find(*lines))] == ["A", "B"]


def test_another_device_or_release_is_flagged(find):
    header = (
        "MIOpen(HIP): Info [get_device_name] Raw device name: gfx90a:sramecc+:xnack-\n"
        "MIOpen(HIP): Info [Detect] HIP version 6.1.1, MIOpen version 3.1.0.abc\n"
        'MIOpen(HIP): Info2 [Load] "/db/gfx90a6e.HIP.fdb.txt"\n'
    )
    text = invoke(*find(header, *LOG)).stdout
    assert text.count("disagrees with the target") == 1 and "try --target gfx90a6e" in text
    assert "MIOpen 3.1.0.abc, whose picks may differ" in text
    assert (
        "disagrees"
        not in invoke(*find(header.replace("90a6e", "1030_36").replace("90a", "1030"), *LOG)).stdout
    )


def test_records_of_another_cu_count_are_pointed_out(tmp_path):
    invoke("db", "import", write(tmp_path / "gfx1100_42.HIP.3_4_0_a.ufdb.txt", record(CONV, (GEMM, 1))))
    text = invoke("find", CONV.key, "--target", "gfx1100").stdout
    assert "give --target gfx1100_42" in text


def test_a_problem_with_no_solver_does_not_hide_the_others(find):
    unsolvable = CONV.key.replace("FP32", "FP64")
    assert [layer["solver"] for layer in data(*find(f"{unsolvable}\n{MISS.key}\n"))] == [None, GEMM]
    assert "no solver is left" in invoke(*find(unsolvable), status=1).stderr


def test_the_script_retunes_misses_and_suspect_hits(find, tmp_path):
    inexpressible = CONV.key + "_cxTF32\n"
    invoke(*find(*LOG, calls(MISS), chosen(HOSTILE, 0, 0.1), inexpressible), "--fix", tmp_path / "fix.sh")
    write(
        tmp_path / "bin" / "MIOpenDriver", '#!/bin/sh\necho "$MIOPEN_FIND_ENFORCE MIOpenDriver $*"\n'
    ).chmod(0o755)
    environment = {"PATH": os.defpath, "ROCM_PATH": str(tmp_path)}
    ran = subprocess.check_output([tmp_path / "fix.sh"], env=environment, text=True).splitlines()
    steps = [(line.split()[0], *mi.load_workload(line)) for line in ran]
    assert steps == [("SEARCH", SLOW), ("SEARCH_DB_UPDATE", SUSPECT), ("SEARCH", MISS)]
    text = (tmp_path / "fix.sh").read_text()
    assert "cannot express" in text and "reboot" not in text


def test_outputs_that_cannot_be_written(find, tmp_path):
    arguments = find(logged())
    assert "cannot write" in invoke(*arguments, "--html", tmp_path / "no" / "a.html", status=1).stderr
    assert "is the workload" in invoke(*arguments, "--fix", arguments[1], status=2).stderr
    assert "use `tune`" in invoke("find", CONV.key, "--fix", tmp_path / "fix.sh", status=2).stderr
    assert arguments[1].read_text() == logged()


def test_the_summary_repeats_what_was_wrong_with_the_system_db(find, tmp_path):
    arguments, system = find(*LOG), tmp_path / "gfx1030_36.HIP.fdb.txt"
    write(system, record(GOOD, (WINOGRAD, "fast"), (GEMM, 0.7)), "junk\n", "more junk\n")
    result = invoke(*arguments)
    assert f"Database trouble: in {system}, skipped 3: damaged line (2), damaged entry (1)." in result.stdout
    assert result.stderr.count("Warning") == 3
    for place, trouble in ((tmp_path / "absent", "does not exist"), (tmp_path, "only of gfx1030_36")):
        assert trouble in invoke(*arguments[:2], "--target", "gfx942", "--system-db", place).stdout


def test_the_audit_gives_the_command_that_explains_the_costliest_layer(find):
    options = ("--exclude", WINOGRAD, "--exclude", "fft", "--deterministic", "--workspace-limit", "1GiB")
    lines = invoke(*find(calls(GOOD, 12), calls(MISS)), *options).stdout.splitlines()
    (command,) = [line for line in lines if "miopen-py explain" in line]
    (explained,) = data(*shlex.split(command)[1:])
    assert (explained["key"], explained["solver"], explained["source"]) == (GOOD.key, GEMM, "find-db")


def test_that_command_has_no_password(find, tmp_path):
    output = invoke(*find(*LOG), "--db", f"postgresql://me:secret@/db?host={tmp_path}").output
    assert "me:***@" in output.partition("miopen-py explain")[2] and "secret" not in output


def test_our_own_targets_are_not_compared_with_the_log(find):
    (layer,) = data(*find(calls(GOOD), chosen(WINOGRAD, 0, 0.6))[:2])
    assert layer["logged"] is None and layer["estimated_ms"] > 0
