"""Which release is mirrored, and what differs between them."""

import pytest

import miopen_py as mi
from miopen_files import CONV, GEMM, NAIVE, WINOGRAD, gfx, record, write, write_tunanet
from miopen_py.diagnosis.mirror import Mirror
from miopen_py.miopen.releases import ReleaseName

FURY, RAGE = "ConvWinoFuryRxS<2-3>", "ConvWinoRageRxS<2-3>"
ASSEMBLY = "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC"
CK, CK_3D = "ConvHipImplicitGemmGroupFwdXdlops", "ConvHipImplicitGemm3DGroupFwdXdlops"
HALF = CONV.replace(dtype="fp16")
VIDEO = mi.ConvProblem(n=1, c=96, k=96, size=(6, 482, 834), filter=3, dtype="fp16")
HUGE = mi.ConvProblem(n=1, c=128, k=128, size=(123, 274, 482), filter=3, dtype="bf16")
DEPTHWISE = mi.ConvProblem(n=2, c=32, k=32, groups=32, size=(56, 56), filter=3, pad=1, dtype="fp16")


def candidate(problem, target, solver, **variables):
    return next(c for c in mi.explain(problem, gfx(target, **variables)).candidates if c.solver == solver)


def notes(handle, problem=CONV):
    return "\n".join(mi.explain(problem, handle).notes)


@pytest.mark.parametrize(
    ("target", "device", "rocm", "quality"),
    [
        ("gfx942", "gfx942130", "6.3", "exact"),
        ("gfx1100", "gfx1100_48", "7.2", "exact"),
        ("gfx120140@6.4.3", "gfx1201_32", "6.4", "exact"),
        ("MI300A@3.5.1", "gfx942e4", "7.2", "exact"),
        ("AMD Instinct MI355X@3.5.2", "gfx950100", "7.14", "approximate"),
        ("AMD Radeon RX 7900 XTX @ ROCm 10", "gfx1100_48", "10.0", "approximate"),
        ("rx7900xt@7.1", "gfx1100_42", "7.1", "nearest rules, those of ROCm 7.2"),
        ("RX 9070@7.9", "gfx1201_28", "7.9", "nearest rules, those of ROCm 7.2"),
        ("AMD Radeon(TM) 8060S Graphics@11.1", "gfx1151_20", "11.1", "nearest rules, those of ROCm 10.1"),
        ("Radeon PRO W7900@3.9.0", "gfx1100_48", "3.9.0", "nearest rules, those of ROCm 10.1"),
        ("mi250x@5.7", "gfx90a6e", "5.7", "nearest rules, those of ROCm 6.3"),
    ],
)
def test_a_target_names_its_card_and_release(target, device, rocm, quality):
    handle = gfx(target)
    assert (handle.target.identity.name, Mirror(handle).release.rocm) == (device, rocm)
    assert quality in notes(handle) and (", as given" in notes(handle)) == ("@" in target)


@pytest.mark.parametrize(
    "target", ["gfx942@", "gfx942@new", "gfx942@7.2@6.4", "RX 7900", "MI300", "gfx110061"]
)
def test_a_target_that_names_neither(target):
    with pytest.raises(mi.BadSetting, match=r"7\.2"):
        gfx(target)


@pytest.mark.parametrize(
    ("miopen", "hip", "rocm"),
    [
        ("3.5.1.", None, "7.2"),
        ("3.5.1.dabb6df2b9", "7.12.60610", "7.12"),
        ("3.6.0.abc", "7.13.0", "7.13"),
        ("3.5.2.abc", "7.2.53211", "7.14"),
        ("3.4.0", "11.0.1", "6.4"),
        (None, "6.4.43484", "6.4"),
    ],
)
def test_hips_version_tells_releases_of_one_miopen_apart(miopen, hip, rocm):
    assert str(ReleaseName.logged(miopen, hip)) == rocm


def test_a_given_release_outranks_the_logs_and_that_a_files(tmp_path):
    write(tmp_path / "gfx942130.HIP.3_5_2_abc.ufdb.txt", record(CONV, (NAIVE, 1)))
    logged = ReleaseName.parse("7.2")
    by_file = Mirror(gfx(USER_DB_PATH=tmp_path))
    given = Mirror(gfx("gfx942@6.4", USER_DB_PATH=tmp_path))
    mirrors = [by_file, by_file.with_logged(logged), given.with_logged(logged)]
    chosen = [(m.release.rocm, m.release.source, m.immediate(CONV).source) for m in mirrors]
    assert chosen == [("7.14", "database", "find-db"), ("7.2", "log", "wti"), ("6.4", "given", "wti")]
    assert "3_5_2_abc.ufdb.txt is passed over: it is of MIOpen 3.5.2" in notes(given.handle)


@pytest.mark.parametrize(
    ("problem", "card", "solver", "without", "having"),
    [
        (CONV, "gfx1201", WINOGRAD, "6.4", "7.2"),
        (HALF, "gfx950", WINOGRAD, "6.4", "7.2"),
        (CONV, "gfx950", ASSEMBLY, "6.4", "7.0"),
        (CONV, "gfx950", CK, "7.0", "7.1"),
        (HALF, "gfx1201", FURY, "7.1", "7.2"),
        (HALF, "gfx942", RAGE, "6.4", "7.2"),
        (HALF, "gfx1200", RAGE, "7.14", "10.0"),
        (HALF, "gfx950", RAGE, "10.0", "10.1"),
        (HALF.replace(layout="NHWC"), "gfx1151", CK, "7.2", "7.11"),
        (HALF.replace(layout="NHWC"), "gfx1100", f"Transposed{FURY}", "7.12", "7.13"),
        (VIDEO, "gfx1100", GEMM, "7.2", "7.11"),
        (HUGE.replace(n=1, c=64), "gfx942", CK_3D, "6.3", "7.2"),
        (HUGE.replace(c=256), "gfx950", CK_3D, "7.13", "7.14"),
        (DEPTHWISE, "gfx942", "ConvDepthwiseFwd2D", "7.11", "7.12"),
        (DEPTHWISE, "gfx1201", "ConvDepthwiseFwd2D", "10.0", "10.1"),
        (CONV.replace(layout="NHWC"), "gfx942", "ConvHipImplicitGemmFwdXdlops", "7.14", "7.13"),
        (CONV.replace(direction="wrw", pad=4), "gfx90a", "ConvWinograd3x3MultipassWrW<3-4>", "6.4", "6.3"),
        (CONV.replace(filter=1, pad=0), "gfx90a", "ConvOclDirectFwd1x1", "7.14", "7.13"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_solvers_come_and_go(problem, card, solver, without, having):
    applicable = [candidate(problem, f"{card}@{rocm}", solver).applicable for rocm in (without, having)]
    assert applicable == [False, True]


@pytest.mark.parametrize(
    ("key", "target", "solver", "wti"),
    [
        ("64-56-56-3x3-64-56-56-32", "gfx1201@7.2", FURY, 0.777681),
        ("64-56-56-3x3-64-56-56-32", "gfx1201@10.0", RAGE, 0.962414),
        ("64-56-56-3x3-64-56-56-32", "gfx942@10.0", RAGE, 0.252492),
        ("320-64-64-3x3-320-64-64-1", "gfx1201@10.1", RAGE, 1.09028),
        ("64-56-56-3x3-64-56-56-32", "gfx942@7.2", RAGE, mi.WTI_UNKNOWN),
    ],
)
def test_the_matrix_winograd_models(key, target, solver, wti):
    problem = mi.ConvProblem.from_key(f"{key}-1x1-1x1-1x1-0-NCHW-FP16-F")
    assert candidate(problem, target, solver).wti == pytest.approx(wti, rel=1e-5)


def test_later_changes_to_ck_and_gemm():
    wtis = [
        candidate(p, f"gfx942@{r}", CK_3D).wti for p in (VIDEO, VIDEO.replace(c=3)) for r in ("6.4", "7.2")
    ]
    assert wtis == [0.02, 1.0, 0.02, 0.00002]
    weights = CONV.replace(dtype="bf16", direction="wrw")
    sizes = [candidate(weights, f"gfx942@{r}", "GemmWrwUniversal").workspace for r in ("7.12", "7.13")]
    assert sizes == [103_680, 103_680 + 4 * 32 * 16 * 9]
    patch = mi.ConvProblem(n=64, c=3, k=8, size=(14, 14), filter=14, stride=14)
    old, new = (candidate(patch, f"gfx942@{r}", GEMM) for r in ("10.0", "10.1"))
    assert (old.wti, old.workspace, new.wti, new.workspace) == (0.2592, 2352, 0.855, 0)


def test_a_named_cards_memory_limits_gemm():
    single = VIDEO.replace(dtype="fp32")
    fitting = [
        candidate(single, f"{card}@7.14", GEMM).applicable for card in ("RX 9070 XT", "R9700", "gfx1201")
    ]
    assert fitting == [False, True, True]
    assert Mirror(gfx("gfx1201")).gemm_workspace(single) == (16_562_257_920, 14_574_367_538)


def test_a_product_that_overflows_passes_winograds_check():
    problem = mi.ConvProblem(n=1, c=2047, k=8, size=(1024, 1024), filter=3, pad=1)
    assert [candidate(problem, f"gfx1100@{r}", WINOGRAD).applicable for r in ("7.2", "7.13")] == [True, False]


def test_rules_that_we_lack_are_not_modelled():
    mirror = Mirror(gfx("gfx950@10.1"))
    assert all(
        mirror.obstacle(CONV, name).startswith("not modelled") for name in ("ConvHipConv", "ConvAsm3x3U")
    )
    assert "ConvHipConv is not modelled" in notes(mirror.handle)


@pytest.mark.parametrize(
    ("name", "target", "kept"),
    [
        ("gfx942130.HIP.3_5_1_a.ufdb.txt", "gfx942@7.2", True),
        ("gfx942130.HIP.3_9_0_a.ufdb.txt", "gfx942", True),
        ("gfx942130.HIP.fdb.txt", "gfx942", True),
        ("gfx942130.HIP.fdb.txt", "gfx942@7.2", False),
    ],
)
def test_what_miopen_measured_outranks_our_rules(name, target, kept, tmp_path):
    file = write(tmp_path / name, record(VIDEO, ("GemmBwdRest", 1), (GEMM, 2), (NAIVE, 9)))
    mirror = Mirror(gfx(target, system_db=file))
    assert mirror.immediate(VIDEO).solver == (GEMM if kept else NAIVE)
    assert list(mirror.dropped(VIDEO)) == ["GemmBwdRest"] + [GEMM] * (not kept)
    assert mirror.what_if(variables={"MIOPEN_DEBUG_CONV_GEMM": "0"}).immediate(VIDEO).solver == NAIVE


def test_a_guess_never_drops_a_record_but_determinism_does(tmp_path):
    handle = gfx("gfx942@6.3", system_db=write(tmp_path / "records", record(HUGE, (CK_3D, 1), (NAIVE, 9))))
    assert mi.find_convolution(HUGE, handle).solver == CK_3D
    assert mi.find_convolution(HUGE, handle.replace(deterministic=True)).solver == NAIVE


def test_only_the_latest_releases_take_the_nearest_cards_file(tmp_path):
    write(tmp_path / "gfx110060.HIP.fdb.txt", record(CONV, (NAIVE, 1)))
    assert mi.find_convolution(CONV, gfx("RX 7900 XT@10.1", system_db=tmp_path)).source == "find-db"
    handle = gfx("RX 7900 XT@10.0", SYSTEM_DB_PATH=tmp_path)
    assert mi.find_convolution(CONV, handle).source == "wti"
    assert "gfx110060.HIP.fdb.txt is passed over" in notes(handle)


def test_no_find_db_is_passed_over_silently(tmp_path):
    names = [
        "gfx942130.OpenCL.fdb.txt",
        "gfx942130.HIP.fdb.txt.bz2",
        "mine.HIP.fdb.txt",
        "gfx942e4.HIP.fdb.txt",
    ]
    for name in [*names, "gfx942130.HIP.fdb.txt"]:
        write(tmp_path / name, record(CONV, (NAIVE, 1)))
    for handle in (gfx("MI300X", system_db=tmp_path), gfx("MI300X", SYSTEM_DB_PATH=tmp_path)):
        assert all(f"{name} is passed over" in notes(handle) for name in names)


@pytest.mark.parametrize(
    ("target", "files", "inputs", "source"),
    [
        ("gfx950@6.4", "gfx908", 24, "tunanet"),
        ("gfx950@7.2", "gfx942", 19, "tunanet"),
        ("gfx1100@7.2", "gfx908", 24, "tunanet"),
        ("gfx1100@10.0", "gfx908", 24, "wti"),
        ("gfx942@7.14", "gfx942", 19, "wti"),
    ],
)
def test_each_release_has_its_tunanet(target, files, inputs, source, tmp_path):
    write_tunanet(tmp_path, files, [NAIVE, GEMM], inputs, keras=3)
    handle = gfx(target, SYSTEM_DB_PATH=tmp_path)
    assert mi.find_convolution(CONV, handle).source == source
    assert ("7.14 and later are not modelled" in notes(handle)) == ("7.14" in target)


def test_a_network_of_a_newer_kind_is_declined(tmp_path):
    write_tunanet(tmp_path, "gfx942", [NAIVE, GEMM], 46, keras=3)
    with pytest.warns(mi.Warning, match="46 inputs"):
        assert mi.find_convolution(CONV, gfx(system_db=None, SYSTEM_DB_PATH=tmp_path)).source == "wti"


@pytest.mark.parametrize(
    ("variable", "value", "solver", "before", "since"),
    [
        ("DEBUG_CONV_DIRECT_NAIVE_CONV_FWD", 0, NAIVE, None, "6.3"),
        ("DEBUG_AMD_WINOGRAD_RXS_F3X2", "off", WINOGRAD, None, "7.2"),
        ("DEBUG_AMD_WINOGRAD_RAGE_RXS_F2X3", 0, RAGE, "7.2", "7.11"),
        ("CONV_DIRECT_MAX_SIZE", 46_079, NAIVE, "7.12", "7.13"),
    ],
)
def test_a_variable_removes_a_solver(variable, value, solver, before, since):
    assert (
        f"disabled by MIOPEN_{variable}"
        in candidate(HALF, f"gfx942@{since}", solver, **{variable: value}).reason
    )
    assert (
        before is None or Mirror(gfx(f"gfx942@{before}", **{variable: value})).obstacle(HALF, solver) is None
    )


def test_a_variable_hides_one_side_of_the_databases(tmp_path):
    write(tmp_path / "gfx942130.HIP.3_6_1_a.ufdb.txt", record(CONV, (NAIVE, 1)))
    write(tmp_path / "gfx942130.HIP.fdb.txt", record(CONV, (WINOGRAD, 1)))
    picks = [
        mi.find_convolution(
            CONV, gfx(system_db=tmp_path, **{f"DEBUG_DISABLE_{s}_DB": 1 for s in sides})
        ).solver
        for sides in ([], ["USER"], ["USER", "SYSTEM"])
    ]
    assert picks == [NAIVE, WINOGRAD, GEMM]
    assert "no effect before ROCm 10.1" in notes(gfx(DEBUG_DISABLE_USER_DB=1))


def test_tf32_has_keys_of_its_own(tmp_path):
    file = write(tmp_path / "records", record(CONV, (GEMM, 1)), record(CONV.key + "_cxTF32", (CK, 1)))
    mirrors = [
        Mirror(gfx(target, system_db=file, TF32_OVERRIDE=1)) for target in ("gfx942@7.14", "gfx942@7.2")
    ]
    assert [mirror.immediate(CONV).solver for mirror in mirrors] == [CK, GEMM]
    assert [round(mirror.peak_tflops(CONV)) for mirror in mirrors] == [654, 163]
