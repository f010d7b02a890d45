"""The forecast of a Find call."""

import pytest

import miopen_py as mi
from miopen_files import CONV, GEMM, NAIVE, WINOGRAD, gfx, record, write, write_tunanet
from miopen_py.diagnosis.mirror import Mirror

DILATED = mi.ConvProblem.from_key("128-1-302-1x3-128-1-302-1-0x2-1x1-1x2-0-NCHW-FP32-F")
VIDEO = mi.ConvProblem.from_key("512-3-242-322-3x3x3-256-1-240-320-1-0x0x0-1x1x1-1x1x1-0-NCDHW-BF16-F")
SYSTEM, USER = "gfx1100_48.HIP.fdb.txt", "gfx1100_48.HIP.3_5_1_.ufdb.txt"


def mirror(target="gfx1100", **settings):
    return Mirror(gfx(target, **settings))


def names(picks):
    return [pick.solver for pick in picks]


def test_gemm_gets_no_workspace_for_a_dilated_layer():
    found = mirror().find(DILATED)
    assert (found.workspace, found.winner.solver, found.stores_record) == (0, NAIVE, False)
    assert [(pick.solver, pick.workspace) for pick in found.refused] == [(GEMM, 463_872)]
    assert mirror(DEBUG_CONV_DIRECT_NAIVE_CONV_FWD=0).find(DILATED).winner is None
    fast = mirror().what_if(variables={"MIOPEN_FIND_MODE": "FAST"}).find(DILATED)
    assert (fast.workspace, fast.winner.solver, fast.searches) == (463_872, GEMM, False)


def test_another_solvers_workspace_may_be_enough_for_gemm():
    found = mirror("gfx942").find(DILATED)
    assert found.workspace >= 463_872 and GEMM in names(found.timed) and found.stores_record


def test_a_workspace_limit_refuses_too():
    assert names(mirror(limit=1000).find(CONV).refused) == [GEMM]


@pytest.mark.parametrize("target", ["gfx1100", "gfx942@7.14", "gfx950@10.1", "gfx906", "gfx900"])
def test_naive_wins_only_alone(target):
    tiny = mi.ConvProblem(n=1, c=1, k=1, size=(2, 2, 2), filter=2, dtype="bf16")
    for problem in (tiny, tiny.replace(layout="NHWC"), CONV.replace(layout="NHWC"), DILATED):
        found = mirror(target).find(problem)
        assert found.timed[-1].naive and found.winner.naive == (len(found.timed) == 1)


@pytest.mark.parametrize(
    ("mode", "file", "timed", "tunes"),
    [
        ("DYNAMIC_HYBRID", None, 4, False),
        ("DYNAMIC_HYBRID", SYSTEM, 0, False),
        ("FAST", None, 0, False),
        ("NORMAL", USER, 4, False),
        ("TRUST_VERIFY", USER, 0, False),
        ("TRUST_VERIFY", SYSTEM, 1, False),
        ("7", None, 4, True),
    ],
)
def test_what_each_mode_times(mode, file, timed, tunes, tmp_path):
    system_db = file and write(tmp_path / file, record(CONV, (WINOGRAD, 1), (NAIVE, 2)))
    found = mirror(system_db=system_db, FIND_MODE=mode).find(CONV)
    assert (len(found.timed), found.tunes, found.search_ms > 0) == (timed, tunes, timed > 0)
    assert file is None or (found.winner.solver, found.winner.estimated) == (WINOGRAD, False)


def test_trust_verify_times_tunanets_first_two_and_came_late(tmp_path):
    write_tunanet(tmp_path, "gfx908", [NAIVE, GEMM, WINOGRAD], 24)
    assert names(mirror(SYSTEM_DB_PATH=tmp_path, FIND_MODE=6).find(CONV).timed) == [GEMM, NAIVE]
    with pytest.raises(mi.BadSetting, match=r"ROCm 6\.4 .* lacks"):
        mirror("gfx1100@6.4", FIND_MODE="TRUST_VERIFY")


def test_only_a_full_search_reaches_the_transposing_wrappers():
    problem = CONV.replace(layout="NHWC")
    default, full = (mirror("gfx1100@7.13", FIND_MODE=mode).find(problem).winner for mode in ("", "NORMAL"))
    assert default.naive and full.solver.startswith("Transposed")


def test_a_search_may_be_narrowed():
    assert names(mirror(DEBUG_FIND_ONLY_SOLVER=91).find(CONV).timed) == [GEMM]
    assert {pick.algorithm for pick in mirror("gfx906").find(CONV.replace(c=32)).timed} == {"Winograd"}


def test_measured_times_decide():
    times = {GEMM: 54.5, NAIVE: 4966.7}
    found = mirror("gfx1151").find(VIDEO, times | {"ConvNewIgemm": 20.0})
    assert names(found.timed) == ["ConvNewIgemm", GEMM, NAIVE] and not found.winner.estimated
    assert mirror().find(CONV, {NAIVE: 0.001, GEMM: 1.0}).winner.naive
    seconds = [round(mirror(f"gfx1151@{rocm}").search_ms(times) / 1000, 1) for rocm in ("6.4", "7.2", "10.0")]
    assert seconds == [10.4, 40.2, 0.6]
    assert mirror("gfx1151@10.0", NAIVE_TIMEOUT=0).search_ms(times) > 40_000


@pytest.mark.parametrize(
    ("key", "target", "solver", "reported_ms"),
    [
        (VIDEO.key, "gfx1151", NAIVE, 4967),
        (VIDEO.key, "gfx1151", GEMM, 54.5),
        ("64-256-256-3x3-64-256-256-32-1x1-1x1-1x1-0-NHWC-NHWC-NHWC-FP16-F", "gfx1201", NAIVE, 815),
        ("64-256-256-3x3-64-256-256-32-1x1-1x1-1x1-0-NCHW-FP16-F", "gfx1201", GEMM, 19.6),
        ("96-6-482-834-3x3x3-3-4-480-832-1-0x0x0-1x1x1-1x1x1-0-NCDHW-FP32-F", "gfx1201", NAIVE, 3147),
        ("512-512-512-3x3-512-512-512-1-1x1-1x1-1x1-0-NCHW-BF16-F", "gfx1100", GEMM, 18.5),
        ("256-1024-1024-3x3-256-1024-1024-1-1x1-1x1-1x1-0-NCHW-FP32-F", "gfx1151", WINOGRAD, 58.2),
        ("1280-52-64-3x3-1280-52-64-2-1x1-1x1-1x1-0-NCHW-FP16-F", "gfx90a", NAIVE, 241),
    ],
)
def test_estimates_are_near_what_users_reported(key, target, solver, reported_ms):
    assert 0.5 < mirror(target).estimate_ms(mi.ConvProblem.from_key(key), solver) / reported_ms < 2


def test_every_solver_has_an_estimate_for_every_problem():
    one, odd = mirror("gfx950@10.1"), mi.ConvProblem.from_key(CONV.key.replace("FP32", "FP64"))
    line = mi.ConvProblem(n=1, c=4, k=4, size=(9,), filter=3, transposed=True, direction="wrw")
    for solver in [*one.handle.registry.solvers("rocm"), None]:
        for problem in (CONV.replace(n=0), odd, line, VIDEO, CONV.fuse(bias=True)):
            assert one.estimate_ms(problem, getattr(solver, "name", "Stranger")) >= 0
