import bz2

import pytest

import miopen_py as mi
from miopen_files import CONV, GEMM, NAIVE, WINOGRAD, gfx, record, write, write_tunanet

SYSTEM, USER = "gfx942130.HIP.fdb.txt", "gfx942130.HIP.3_3_0_abc.ufdb.txt"


def pick(handle, problem=CONV):
    solution = mi.find_convolution(problem, handle)
    return solution.solver, solution.source


def notes(handle, problem=CONV):
    return "\n".join(mi.explain(problem, handle).notes)


def test_the_fastest_usable_entry_wins(tmp_path):
    dropped = [("ConvOclDirectFwd3x3", 0.1), ("ConvOclDirectFwdFused", 0.1), ("GemmBwdRest", 0.1)]
    entries = [(NAIVE, -1), (WINOGRAD, 3), (GEMM, 2, 777), (GEMM, 0.5), *dropped]
    handle = gfx(system_db=write(tmp_path / SYSTEM, record(CONV, *entries)))
    ranking = [(s.solver, s.time_ms, s.workspace) for s in mi.get_solutions(CONV, handle)]
    assert ranking == [(GEMM, 2, 777), (WINOGRAD, 3, 0), (NAIVE, None, 0)]
    assert "ConvOclDirectFwd3x3 is dropped: removed" in notes(handle)
    assert pick(handle.replace(workspace_limit=777)) == (GEMM, "find-db")
    assert pick(handle.replace(workspace_limit=776)) == (WINOGRAD, "find-db")
    assert pick(handle, CONV.fuse(bias=True)) == (GEMM, "find-db")


@pytest.mark.parametrize(("target", "name"), [("gfx942", "ConvNewer<4-3>"), ("gfx900", WINOGRAD)])
def test_a_solver_without_rules_is_marked_and_can_win(target, name, tmp_path):
    handle = gfx(target, system_db=write(tmp_path / "records", record(CONV, (GEMM, 2), (name, 0))))
    best = mi.explain(CONV, handle).candidates[0]
    assert (best.solver, best.applicable, best.time_ms) == (name, True, 0)
    assert "taken on trust" in best.reason
    assert mi.find_convolution(CONV, handle, solver=name).source == "find-db"
    assert pick(handle.replace(exclude=["winograd", "implicitgemm"])) == (GEMM, "find-db")
    assert ("partial" in notes(handle)) == (target == "gfx900")


def test_a_user_record_hides_the_system_one_even_if_nothing_in_it_survives(tmp_path):
    other, third = CONV.replace(n=5), CONV.replace(n=6)
    write(tmp_path / SYSTEM, *(record(problem, (WINOGRAD, 1)) for problem in (CONV, other, third)))
    write(tmp_path / USER, record(CONV, (NAIVE, 9)), record(other, ("gemm", 1)))
    write(tmp_path / USER.replace("3_3", "2_9"), record(CONV, (GEMM, 9)))
    for handle in (gfx(system_db=tmp_path), gfx(USER_DB_PATH=tmp_path, SYSTEM_DB_PATH=tmp_path)):
        picks = [pick(handle, problem) for problem in (CONV, other, third)]
        assert picks == [(NAIVE, "find-db"), (GEMM, "wti"), (WINOGRAD, "find-db")]
        assert USER in notes(handle)


def test_only_the_exact_card_is_served(tmp_path):
    packed = tmp_path / "gfx90a6e.HIP.fdb.txt.bz2"
    packed.write_bytes(bz2.compress(record(CONV, (WINOGRAD, 1)).encode()))
    for system_db in (packed, tmp_path):
        assert pick(gfx("gfx90a", system_db=system_db)) == (WINOGRAD, "find-db")
        with pytest.warns(mi.DatabaseWarning, match="gfx90a6e"):
            assert pick(gfx("gfx90a:104", system_db=system_db)) == (GEMM, "wti")


def test_a_file_read_in_place_is_followed_and_its_damage_reported(tmp_path):
    handle = gfx(system_db=write(tmp_path / SYSTEM, record(CONV, (WINOGRAD, 1))))
    assert pick(handle)[0] == WINOGRAD
    write(tmp_path / SYSTEM, "torn\n", record(CONV, (NAIVE, 1)))
    with pytest.warns(mi.DatabaseWarning, match="line 1"):
        assert mi.explain(CONV, handle).solver == NAIVE
    (tmp_path / SYSTEM).write_bytes(bz2.compress(b"text" * 99)[:-9])
    with pytest.warns(mi.DatabaseWarning, match="cannot be used"):
        assert mi.explain(CONV, handle.replace()).source == "wti"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"DEBUG_CONV_WINOGRAD": "Off"}, (NAIVE, "find-db")),
        ({"DEBUG_DISABLE_FIND_DB": "yes"}, (GEMM, "wti")),
        ({"DEBUG_CONV_WINOGRAD": 0, "DEBUG_CONV_DIRECT": 0}, (GEMM, "wti")),
        ({"DEBUG_CONV_GEMM": 0, "DEBUG_CONV_IMMED_FALLBACK": 0, "DEBUG_CONV_WINOGRAD": 1}, None),
        ({"DEBUG_FIND_ONLY_SOLVER": "91;ConvAsmBwdWrW3x3", "FIND_MODE": "normal"}, None),
    ],
)
def test_a_variable_is_named_when_it_changes_the_answer(variables, expected, tmp_path):
    handle = gfx(system_db=write(tmp_path / SYSTEM, record(CONV, (WINOGRAD, 1), (NAIVE, 2))), **variables)
    assert pick(handle) == (expected or (WINOGRAD, "find-db"))
    for name, value in variables.items():
        assert (f"MIOPEN_{name}={value} changed the answer" in notes(handle)) == bool(expected)


def test_with_no_fallback_a_miss_has_no_solution():
    with pytest.raises(mi.NoSolution, match="MIOPEN_DEBUG_CONV_IMMED_FALLBACK=0"):
        pick(gfx(DEBUG_CONV_IMMED_FALLBACK=0))


@pytest.mark.parametrize(
    ("variables", "mode", "on_hit", "on_miss"),
    [
        ({"FIND_MODE": ""}, "DYNAMIC_HYBRID", False, True),
        ({"FIND_MODE": "fast"}, "FAST", False, False),
        ({"FIND_MODE": 3, "DEBUG_FORCE_IMMED_MODE_FALLBACK": 1}, "HYBRID", False, False),
        ({"FIND_MODE": 4}, "NORMAL", True, True),
        ({"FIND_MODE": 2, "FIND_ENFORCE": "search"}, "NORMAL", True, True),
    ],
)
def test_where_find_would_benchmark(variables, mode, on_hit, on_miss, tmp_path):
    handle = gfx(system_db=write(tmp_path / SYSTEM, record(CONV, (GEMM, 1))), **variables)
    hit, miss = notes(handle), notes(handle, CONV.replace(n=9))
    assert f"in {mode} mode" in hit and "MIOpen 3.3.0 in immediate mode" in hit
    assert ("to benchmark" in hit, "to benchmark" in miss) == (on_hit, on_miss)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DEBUG_CONV_FFT", ""),
        ("DEBUG_CONV_GEMM", 2),
        ("FIND_MODE", "quick"),
        ("DEBUG_FIND_ONLY_SOLVER", "gemmfwdrest"),
    ],
)
def test_a_value_that_stops_miopen_stops_us(name, value):
    with pytest.raises(mi.BadSetting, match=name):
        gfx(**{name: value})


def test_a_number_out_of_range_gives_the_default():
    with pytest.warns(mi.Warning, match="out of range"):
        assert "in DYNAMIC_HYBRID mode" in notes(gfx(FIND_MODE=9))


RANKED = ["Stranger", "GemmBwdRest", "ConvMlirIgemmFwdXdlops", WINOGRAD, GEMM, NAIVE]


@pytest.mark.parametrize(
    ("target", "files", "inputs", "position_of_k"),
    [("gfx942", "gfx942", 18, 3), ("gfx90a", "gfx90a", 18, 3), ("gfx906", "gfx908", 24, 7)],
)
def test_tunanet_ranks_the_dynamic_applicable_solvers(target, files, inputs, position_of_k, tmp_path):
    write_tunanet(tmp_path, files, RANKED, inputs, position_of_k)
    handle = gfx(target, SYSTEM_DB_PATH=tmp_path)
    assert [s.solver for s in mi.get_solutions(CONV, handle)] == [WINOGRAD, GEMM, NAIVE]
    assert pick(handle, CONV.replace(k=101)) == (NAIVE, "tunanet")
    assert pick(handle, CONV.replace(c=101)) == (WINOGRAD, "tunanet")
    assert pick(gfx(target).replace(tunanet=tmp_path)) == (WINOGRAD, "tunanet")
    assert pick(handle.replace(heuristic="wti")) == (GEMM, "wti")
    assert pick(handle, CONV.replace(groups=2))[1] == ("wti" if files == "gfx908" else "tunanet")


def test_tunanet_declines(tmp_path):
    write_tunanet(tmp_path, "gfx942", RANKED)
    handle = gfx(SYSTEM_DB_PATH=tmp_path)
    for problem, reason in [
        (CONV.replace(stride=(1, 2)), "equal strides"),
        (CONV.replace(direction="wrw", dtype="bf16"), "none of"),
    ]:
        assert pick(handle, problem)[1] == "wti"
        assert "tunanet declined" in notes(handle, problem) and reason in notes(handle, problem)
    off = gfx(SYSTEM_DB_PATH=tmp_path, DEBUG_ENABLE_AI_IMMED_MODE_FALLBACK=0)
    assert pick(off) == (GEMM, "wti")
    assert f"without it the pick is {WINOGRAD} (tunanet)" in notes(off)


@pytest.mark.parametrize("content", ["", "[]", '{"architecture": 3}', "[" * 100_000], ids=len)
def test_a_damaged_model_costs_one_warning(content, tmp_path):
    write_tunanet(tmp_path, "gfx942", RANKED)
    write(tmp_path / "gfx942.tn.model", content)
    handle = gfx(SYSTEM_DB_PATH=tmp_path)
    with pytest.warns(mi.Warning, match="TunaNet is left out") as caught:
        assert [pick(handle, CONV.replace(n=n)) for n in (4, 5)] == [(GEMM, "wti")] * 2
    assert len(caught) == 1


def test_tunanet_without_its_files(tmp_path):
    with pytest.warns(mi.Warning, match=r"gfx942\.tn\.model"):
        assert pick(gfx(heuristic="tunanet")) == (GEMM, "wti")
    with pytest.raises(mi.BadSetting, match="absent"):
        mi.Handle("gfx942", tunanet=tmp_path / "absent")
