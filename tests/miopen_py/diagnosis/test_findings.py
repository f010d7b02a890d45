"""Each kind of finding comes when it should, with the remedies that help and no others."""

import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import miopen_py as mi
from command_line import data, invoke
from miopen_files import CONV, GEMM, NAIVE, WINOGRAD, record, write
from miopen_logs import REPORTS, calls, chosen, header

RDNA3 = header("gfx1100")
BIG = CONV.replace(n=8, c=256, k=256, size=(128, 128))
DILATED = CONV.replace(size=(1, 900), filter=(1, 3), pad=0, dilation=(1, 3))
VIDEO = mi.ConvProblem(n=1, c=128, k=128, size=(18, 482, 834), filter=3, dtype="fp16")
REFUSAL = "MIOpen: Warning [A] Solver <{}>, workspace required: 4096, provided ptr: 0 size: {}\n"


def remedies(found, kind):
    return "\n".join(found["kinds"][kind]["remedies"])


def test_the_split_is_the_smallest_that_fits_the_ceiling(doctor):
    found = doctor(RDNA3, calls(VIDEO))
    assert "depth into 8 parts" in remedies(found, "naive") and "Retune" not in remedies(found, "naive")
    picks = [
        doctor(RDNA3, calls(VIDEO.replace(size=(d + 2, 482, 834))))["layers"][0]["solver"] for d in (2, 3)
    ]
    assert picks == [GEMM, NAIVE]


def test_only_changes_that_change_the_pick_are_offered(doctor):
    offered = doctor(RDNA3, calls(BIG.replace(layout="NHWC")))["kinds"]["naive"]["remedies"]
    assert offered[0].startswith("Use NCHW") and "(estimate)" in offered[0]
    assert not [remedy for remedy in offered if "FAST" in remedy or "Split" in remedy or "Use FP16" in remedy]


def test_a_variable_that_causes_the_trouble_is_named(doctor):
    found = doctor(RDNA3, calls(BIG.replace(dtype="bf16")), DEBUG_CONV_GEMM="0", DEBUG_CONV_FFT="0")
    assert "MIOPEN_DEBUG_CONV_GEMM=0 switches off" in found["kinds"]["naive"]["cause"]
    assert "export MIOPEN_DEBUG_CONV_GEMM=1" in remedies(found, "naive") and "FFT" not in remedies(
        found, "naive"
    )


def test_a_refusal_is_predicted_and_fast_mode_cures_it(doctor):
    found = doctor(RDNA3, calls(DILATED))
    assert [finding["kind"] for finding in found["findings"]] == ["workspace-refused", "naive"]
    assert "Retune" not in remedies(found, "naive")
    cured = doctor(RDNA3, calls(DILATED), FIND_MODE="FAST")
    assert (cured["findings"], cured["layers"][0]["solver"]) == ([], GEMM)
    assert list(doctor(RDNA3, calls(DILATED), DEBUG_CONV_DIRECT_NAIVE_CONV_FWD="0")["kinds"]) == ["no-solver"]


def test_a_model_is_ranked_as_if_it_ran_many_times():
    kinds = [finding["kind"] for finding in data("doctor", "audio", "--target", "gfx1151")["findings"]]
    assert kinds[:2] == ["workspace-refused", "naive"]


def test_a_refused_solver_is_not_the_answer(doctor):
    found = doctor(RDNA3, calls(CONV.replace(dtype="bf16")), REFUSAL.format(GEMM, 512))
    assert found["layers"][0]["solver"] == NAIVE
    assert "got 512" in found["findings"][0]["cause"] and "dilated" not in found["findings"][0]["cause"]


def test_a_dilated_layer_may_be_offered_another_solvers_workspace(doctor):
    found = doctor(header("gfx942"), calls(DILATED), REFUSAL.format(GEMM, 512))["kinds"]["workspace-refused"]
    assert "got 512" in found["cause"] and "dilated" in found["cause"] and "FAST" in found["remedies"][0]


@pytest.mark.parametrize(
    "name",
    [f"&lt;{GEMM}&gt;", rf"\<{GEMM}\>", rf"\u003c{GEMM}\u003e", ""],
    ids=["html", "md", "json", "lost"],
)
def test_a_refusal_as_a_forum_shows_it(name, doctor):
    (found,) = doctor("> " + REFUSAL.replace("<{}>", "{}").format(name, 0))["findings"]
    assert f"{GEMM if name else 'A solver'} needed 4.0 KiB" in found["cause"]
    assert "FAST" in found["remedies"][0]


def test_a_size_that_is_cut_off_is_not_made_up(doctor):
    (found,) = doctor(REFUSAL.format(GEMM, 7).partition(" provided")[0])["findings"]
    assert "4096 bytes" in found["cause"] and " got " not in found["cause"]


FAILS = "MIOpen Error: h:/a.cpp:2: No suitable algorithm was found\n"
UNTIMED = "MIOpen: Error [EvaluateInvokers] a.cpp:3: Invalid elapsed time detected\n"


@pytest.mark.parametrize(
    ("lines", "cause", "advice"),
    [
        ((calls(CONV), UNTIMED), "other errors", ["FIND_MODE=FAST", "cudnn.enabled"]),
        ((calls(DILATED), REFUSAL.format(GEMM, 0)), "probably switched off", ["FAST", "CONV_FWD=1"]),
        ((REFUSAL.format("GemmBwdRest", 0),), "dilated", ["FAST", "CONV_BWD=1", "LOGGING_CMD"]),
        (
            ("MIOPEN_DEBUG_CONV_DIRECT_NAIVE_CONV_FWD=0\n", calls(VIDEO)),
            "over its ceiling",
            ["Upgrade", "Split", "CONV_FWD=1"],
        ),
        (
            ("MIOPEN_DEBUG_FIND_ONLY_SOLVER=GemmFwd1x1_0_1\n", calls(CONV)),
            "ONLY_SOLVER=GemmFwd1x1_0_1",
            ["unset MIOPEN_DEBUG_FIND_ONLY_SOLVER", "FAST"],
        ),
    ],
    ids=range(5),
)
def test_why_no_solver_is_left(lines, cause, advice, doctor):
    found = doctor(RDNA3, *lines, FAILS)["findings"][0]
    assert found["kind"] == "no-solver" and cause in found["cause"]
    assert all(words in remedy for words, remedy in zip(advice, found["remedies"], strict=True))


@pytest.mark.parametrize("line", [UNTIMED, REFUSAL.format(GEMM, 0)], ids=range(2))
def test_a_search_despite_fast_mode(line, doctor):
    assert "cudnn.benchmark = False" in doctor(line, FIND_MODE="FAST")["findings"][0]["remedies"][0]


def test_bf16_on_im2col_where_ck_was_expected(doctor):
    lines = header("gfx1200", "7.14.0", "3.5.2"), calls(BIG.replace(dtype="bf16"))
    assert "Xdlops" in doctor(*lines)["layers"][0]["solver"]
    assert "Use FP16" in remedies(doctor(*lines, chosen(GEMM, 0, 6.5)), "gemm-fallback")


def test_naive_is_no_fault_where_it_was_the_fastest(log):
    depthwise = CONV.replace(c=768, k=768, groups=768, size=(7, 7), dtype="fp16")
    file = log(
        header("gfx942"), record(depthwise, (NAIVE, 0.001), ("ConvHipImplicitGemmGroupFwdXdlops", 0.5))
    )
    assert invoke("doctor", file).stdout.startswith("Verdict: Nothing is wrong")


@pytest.mark.parametrize(
    ("card", "advice"),
    [("gfx1100_48", "ROCm 10.0"), ("gfx1100_42", "ROCm 10.1"), ("gfx1103_6", "Keep the user")],
)
def test_which_release_has_a_find_db(card, advice, log):
    text = invoke("doctor", log(f'MIOpen: Warning [A] File is unreadable: "/a/{card}.HIP.fdb.txt"\n')).stdout
    assert text.startswith("Verdict: There is no system find-db") and advice in text


def test_a_card_of_unknown_speed_has_no_peak(log):
    text = invoke("doctor", log(header("gfx1250"), calls(BIG), chosen("ConvNew", 0, 400.5))).stdout
    assert "peak" not in text and "speed of gfx1250 is unknown" in text


def test_naive_is_not_switched_off_where_a_layer_needs_it(doctor):
    timed = record(BIG, (WINOGRAD, 3), (NAIVE, 900))
    assert "NAIVE_CONV_FWD=0" in remedies(doctor(RDNA3, timed), "search-cost")
    assert "NAIVE" not in remedies(doctor(RDNA3, timed, calls(CONV.replace(layout="NHWC"))), "search-cost")


def test_without_its_library_ck_is_no_answer(doctor):
    lines = header("gfx1201", "7.14.0", "3.5.2"), calls(BIG.replace(layout="NHWC", dtype="bf16"))
    assert "Xdlops" in doctor(*lines)["layers"][0]["solver"]
    found = doctor(*lines, "MIOpen: Warning [Open] CK grouped conv library not found for device gfx1201\n")
    assert "newer wheel" in remedies(found, "naive") and found["rocm"] == "7.14"


@pytest.mark.parametrize(
    ("sizes", "mode", "expected"),
    [
        ([(1, 100), (1, 200), (1, 400)], "", True),
        ([(64, 64), (64, 96), (80, 72)], "", True),
        ([(1, 100), (1, 200), (1, 400)], "FAST", False),
        ([(1, 100), (1, 200)], "", False),
        ([(13, 21), (25, 42), (50, 84), (100, 168)], "", False),
    ],
)
def test_many_shapes(sizes, mode, expected, doctor):
    found = doctor(RDNA3, *(calls(CONV.replace(size=size)) for size in sizes), FIND_MODE=mode)
    assert ("many-shapes" in found["kinds"]) == expected


@pytest.mark.parametrize(("ms", "is_slow"), [(4.5, False), (400.5, True)])
def test_a_time_far_below_the_peak(ms, is_slow, doctor):
    found = doctor(RDNA3, calls(BIG, 2), chosen(WINOGRAD, 0, ms))
    assert [(one["kind"], one["cost_ms"]) for one in found["findings"]] == [("slow-layer", 2 * ms)] * is_slow


@pytest.mark.parametrize(
    "entries", [[(GEMM, 0), (WINOGRAD, 3)], [(NAIVE, 900)], [("ConvOclDirectFwd3x3", 3)]]
)
def test_a_suspect_record_is_retuned(entries, doctor, tmp_path):
    database = write(tmp_path / "gfx1100_48.HIP.fdb.txt", record(BIG, *entries))
    assert "SEARCH_DB_UPDATE" in remedies(
        doctor(RDNA3, calls(BIG), options=("--system-db", database)), "suspect-record"
    )


def test_a_time_that_the_card_cannot_reach(doctor):
    assert "too short for this card" in " ".join(
        doctor(RDNA3, calls(BIG), chosen(WINOGRAD, 0, 0.003))["notes"]
    )


def test_a_database_that_is_passed_over_is_named(doctor, tmp_path):
    for name in ("gfx1100_48.HIP.fdb.txt", "gfx1100_48.HIP.3_4_0_a.ufdb.txt"):
        write(tmp_path / "db" / name, record(CONV, (GEMM, 1)))
    notes = doctor(RDNA3, calls(CONV), options=("--system-db", tmp_path / "db"))["notes"]
    assert any("3_4_0_a.ufdb.txt is passed over" in note for note in notes)


@pytest.mark.parametrize(
    ("line", "kind", "advice"),
    [
        ("MIOpen Error: h:/a.cpp:2: No suitable algorithm was found", "no-solver", "NAIVE_CONV_FWD=1"),
        ("MIOpen Error: /sqlite_db.cpp:2: Internal error while accessing SQLite", "error", "USER_DB_PATH"),
        (
            'MIOpen(HIP): Error [Prefetch] Ill-formed record: key not found: "a.ufdb.txt"#3',
            "error",
            "Move the file",
        ),
        ("MIOpen Error: /hipoc_program.cpp:2: Code object build failed. Source: a.cl", "error", "headers"),
        ("MIOpen(HIP): Warning [SQLiteBase] Missing system database file: a.kdb", "missing-file", "cache"),
        ("RuntimeError: HIP error: invalid device function", "error", "build for this card"),
        ("Memory access fault by GPU node-1 on address 0x7f00", "error", "AMD_SERIALIZE_KERNEL"),
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 9 GiB", "error", "smaller batch"),
        ("RuntimeError: miopenStatusUnknownError", "error", "MIOPEN_LOG_LEVEL=6"),
        ("[rank2]: MIOpen(HIP)   0.031: Error [New] Something else", "error", "MIOPEN_LOG_LEVEL=6"),
        ("MIOpen(HIP): Warning [Monitor] 102/0/390 0.01, ETA:8 sec.", "search-cost", "cudnn.benchmark"),
        (f"MIOpen: Warning [A] Find Start: {CONV.key}, findMode: HYBRID(3)", "search-cost", "FAST"),
        ("python : " + REFUSAL.format(GEMM, 0).replace(" req", " \r\nreq"), "workspace-refused", "FAST"),
        ("MIOpen: Error [A] Failed to launch kernel: invalid configuration argument", "error", "smaller"),
        (chosen(NAIVE, 0, 812.5), "naive", "MIOPEN_ENABLE_LOGGING_CMD=1"),
        (REFUSAL.format(GEMM, 0).partition("[A] ")[2], "workspace-refused", "MIOPEN_FIND_MODE=FAST"),
    ],
    ids=range(16),
)
def test_one_pasted_line_is_enough(line, kind, advice):
    (finding,) = data("doctor", "-", input=line)["findings"]
    assert finding["kind"] == kind and advice in " ".join(finding["remedies"])


def test_a_failed_verification_of_fp16_winograd(doctor):
    lines = (
        calls(CONV.replace(dtype="fp16")),
        chosen(WINOGRAD, 0, 0.1),
        "Forward Convolution FAILED: 0.3 > 0.008\n",
    )
    assert "MIOPEN_DEBUG_CONV_WINOGRAD=0" in remedies(doctor(RDNA3, *lines), "error")


def test_no_error_is_passed_over_and_one_screen_is_enough(log):
    words = [f"trouble {first}{second}" for first in "ghijkl" for second in "mnopq"]
    errors = [f"MIOpen(HIP): Error [A] {word}" for word in words]
    others = [file.read_text() for file in sorted(REPORTS.glob("*.log"))]
    file = log(
        *others, calls(CONV).strip(), *errors[:3], "\n", "\n".join(errors[3:]), "\nRuntimeError: later\n"
    )
    short, whole = (invoke("doctor", file, *flags).stdout for flags in ((), ("--all",)))
    assert len(short.splitlines()) <= 36 and "--all shows" in short
    assert [word for word in [*words, "RuntimeError: later"] if word not in whole] == []
    assert (
        len(whole.partition("\nlayer ")[2].split("\n\n")[0].splitlines())
        == len(data("doctor", file)["layers"]) + 1
    )


def test_what_changed_between_two_runs(log):
    old = log(
        header("gfx1100", "6.4.1", "3.4.0"),
        calls(BIG.replace(layout="NHWC"), 2),
        chosen(NAIVE, 0, 800.5),
        calls(VIDEO),
        name="old",
    )
    new = log("export MIOPEN_FIND_MODE=FAST\n", RDNA3, calls(BIG, 4), chosen(WINOGRAD, 0, 4.0025))
    changes = data("doctor", new, "--before", old)["before"]
    assert (changes["cured"], changes["removed"], changes["added"]) == (["naive"], [VIDEO.key], [])
    assert [(pair["before"]["solver"], pair["after"]["solver"]) for pair in changes["changed"]] == [
        (NAIVE, WINOGRAD)
    ]
    text = " ".join(invoke("doctor", new, "--before", old).stdout.split())
    for words in (
        "16 ms instead of 3.2 s, 200.0x faster",
        "ROCm: 6.4 -> 7.2",
        "DYNAMIC_HYBRID -> FAST",
        "(NHWC)",
    ):
        assert words in text
    assert "No solver or time changed" in invoke("doctor", new, "--before", new).stdout


LINES = [line for file in sorted(REPORTS.glob("*.log")) for line in file.read_text().splitlines()]
ODD = ["0", "-1", "1e99", "9" * 19, "nan", "", "\0", "{", "gfx9", "UNKNOWN", "-F", "trans", "convint8"]


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(LINES), st.integers(0, 60), st.sampled_from(ODD)), min_size=1, max_size=6
    )
)
def test_any_mangled_mix_of_lines_gets_an_answer(tmp_path_factory, edits):
    lines = []
    for line, at, word in edits:
        words = line.split(" ")
        lines.append(" ".join([*words[:at], *[word][: len(words) - at], *words[at + 1 :]]))
    folder = tmp_path_factory.getbasetemp()
    with warnings.catch_warnings(action="ignore"):
        arguments = ("--html", folder / "a.html", "--fix", folder / "a.sh")
        assert invoke("doctor", "-", *arguments, input="\n".join([RDNA3, *lines])).stdout.startswith(
            "Verdict"
        )
