import pytest

import miopen_py as mi
import processes
from miopen_files import CONV, GEMM, NAIVE, WINOGRAD, gfx

COSTED = "ConvBinWinogradRxSf2x3g1"
ASSEMBLY = "ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC"
GROUPED = "ConvHipImplicitGemmGroup{}Xdlops"
POINTWISE = CONV.replace(filter=1, pad=0)
HUGE = POINTWISE.replace(n=4096, c=1024, size=(64, 64), stride=2)


def key(ending, problem=CONV):
    return mi.ConvProblem.from_key(problem.key.partition("-NCHW")[0] + "-" + ending)


def candidates(problem, target="gfx942", **variables):
    return {c.solver: c for c in mi.explain(problem, gfx(target, **variables)).candidates}


@pytest.mark.parametrize(
    ("target", "wti"),
    [("gfx942", 1.20307), ("gfx90a", 1.45483), ("gfx1030", 1.55455), ("gfx908:104", 1.45483)],
)
def test_the_winograd_cost_model(target, wti):
    problem = mi.ConvProblem.from_key("64-56-56-3x3-64-56-56-32-1x1-1x1-1x1-0-NCHW-FP32-F")
    first, second, *_ = mi.get_solutions(problem, gfx(target))
    assert (first.solver, round(first.wti, 5), first.source, first.time_ms) == (COSTED, wti, "wti", None)
    assert (second.solver, second.wti) == (GEMM, 0.2592)
    assert candidates(problem.replace(stride=2), target)[COSTED].wti == mi.WTI_UNKNOWN
    assert candidates(problem.replace(n=1), target)[COSTED].wti == mi.WTI_UNKNOWN


PADDED = mi.ConvProblem(n=8, c=16, k=32, size=(14, 14), filter=1, pad=1, dtype="fp16")
PATCHES = mi.ConvProblem(
    n=12920, c=3, k=1280, size=(2, 14, 14), filter=(2, 14, 14), stride=(2, 14, 14), dtype="fp16"
)
VIDEO = mi.ConvProblem(n=2, c=64, k=64, size=(40, 120, 120), filter=3, pad=1, dtype="bf16", direction="bwd")


@pytest.mark.parametrize(
    ("problem", "target", "solver", "wti", "workspace"),
    [
        # Values from public reports of MIOpen's own output.
        (PADDED, "gfx908", GEMM, 0.2592, 8192),
        (PADDED.replace(direction="wrw"), "gfx908", "GemmWrwUniversal", 0.18144, 8192),
        (mi.ConvProblem(n=1, c=64, k=1, size=(512, 1024), filter=3, pad=2), "gfx908", GEMM, 0.36, 1215046656),
        (PATCHES, "gfx1100", GEMM, 0.2592, 2352),
        (VIDEO, "gfx1201", "GemmBwdRest", 0.2592, 1990656000),
        (CONV.replace(c=64, size=(56, 56), groups=2), "gfx900", GEMM, 0.24624, 7225344),
        # The other rows of the table.
        (POINTWISE.replace(groups=2), "gfx906", "GemmFwd1x1_0_1", 0.7695, 0),
        (POINTWISE.replace(stride=2), "gfx906", "GemmFwd1x1_0_2", 0.441, 69120),
        (HUGE, "gfx906", GEMM, 0.441, 4194304),
        (POINTWISE.replace(dtype="int8"), "gfx906", "GemmFwd1x1_0_1_int8", 0.5103, 5760),
        (POINTWISE.replace(dtype="int8", groups=2), "gfx906", GEMM, 0.5103, 11520),
        (POINTWISE.replace(dtype="int8", stride=2), "gfx906", "GemmFwd1x1_0_2", 0.3087, 57600),
        (key("NCHW-INT8INT8FP32-F"), "gfx906", GEMM, 0.1551312, 103680),
        (POINTWISE.replace(direction="bwd", groups=2), "gfx906", "GemmBwd1x1_stride1", 0.855, 0),
        (POINTWISE.replace(direction="bwd", stride=2), "gfx906", "GemmBwd1x1_stride2", 0.41895, 69120),
        (POINTWISE.replace(direction="wrw", groups=2), "gfx906", "GemmWrw1x1_stride1", 0.5103, 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_gemm_solver_applies(problem, target, solver, wti, workspace):
    applicable = [c for c in candidates(problem, target).values() if c.applicable and c.algorithm == "GEMM"]
    assert [(c.solver, c.wti, c.workspace) for c in applicable] == [(solver, wti, workspace)]


@pytest.mark.parametrize(
    ("problem", "target", "solver", "reason"),
    [
        (CONV.replace(layout="NHWC"), "gfx942", GEMM, "NCHW"),
        (CONV.replace(size=(4000, 4000), c=128), "gfx942", GEMM, "workspace of at most"),
        (key("NCHW-FP8-F"), "gfx90a", GEMM, "gfx942"),
        (key("NCHW-FP16-F_ciFP8"), "gfx942", GEMM, "both operands cast"),
        (key("NCHW-INT8-F"), "gfx942", GEMM, "INT32 or FP32"),
        (key("NCHW-INT8-F"), "gfx942", NAIVE, "INT32 or FP32"),
        (key("NHWC-NCHW-NCHW-FP32-F"), "gfx942", NAIVE, "throughout"),
        (CONV.replace(dtype="fp16", direction="bwd"), "gfx90a", WINOGRAD, "alternate"),
        (CONV.replace(c=4, size=(6, 6)), "gfx942", WINOGRAD, "more than 4"),
        (CONV.replace(pad=3, direction="bwd"), "gfx942", WINOGRAD, "each pad"),
        (CONV.replace(n=2**16), "gfx942", WINOGRAD, "2^16"),
        (CONV.replace(c=1024, size=(770, 770)), "gfx906", COSTED, "offset"),
        (CONV, "gfx90a:xnack+", WINOGRAD, "XNACK"),
        (CONV.replace(dtype="bf16"), "gfx908", ASSEMBLY, "BF16"),
        (CONV.replace(c=4, dilation=2), "gfx942", ASSEMBLY, "dilated"),
        (CONV, "gfx1030", ASSEMBLY, "gfx908, gfx90a or gfx942"),
        (CONV, "gfx942", "ConvAsm3x3U", "disabled on gfx942"),
        (CONV, "gfx900", WINOGRAD, "not modelled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_says_why(problem, target, solver, reason):
    candidate = candidates(problem, target)[solver]
    assert not candidate.applicable
    assert reason in candidate.reason


def test_alternate_fp16_follows_its_variable():
    def directions(**variables):
        problems = [CONV.replace(dtype="fp16", direction=name) for name in ("fwd", "bwd", "wrw")]
        return [candidates(problem, "gfx90a", **variables)[WINOGRAD].applicable for problem in problems]

    assert directions() == [True, False, False]
    assert directions(DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL=0) == [True, True, True]
    assert directions(DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL=1) == [False, False, False]


def test_channels_last_falls_to_ck_and_then_to_naive():
    problem = CONV.replace(layout="NHWC")
    ranking = [(s.solver, s.wti) for s in mi.get_solutions(problem, gfx())]
    assert ranking == [("ConvHipImplicitGemmFwdXdlops", 0.02), (GROUPED.format("Fwd"), 0.02), (NAIVE, 0.01)]
    assert "only necessary conditions" in mi.explain(problem, gfx()).candidates[0].reason
    assert candidates(problem)[ASSEMBLY].wti == mi.WTI_UNKNOWN
    for handle in (gfx("gfx1030"), gfx().replace(deterministic=True)):
        assert mi.find_convolution(problem, handle).solver == NAIVE


def test_ck_workspace():
    assert candidates(VIDEO)["ConvHipImplicitGemm3DGroupBwdXdlops"].workspace == 295133184
    odd = CONV.replace(c=15, dtype="fp16", direction="wrw", layout="NHWC")
    assert candidates(odd)[GROUPED.format("Wrw")].workspace == 4 * 4 * 15 * 20 * 18


@pytest.mark.parametrize(
    ("direction", "casts"), [("fwd", "_ciFP8_cwFP8"), ("bwd", "_cwFP8_coBF8"), ("wrw", "_ciFP8_coBF8")]
)
def test_casts_reach_their_ck_solver(direction, casts):
    problem = mi.ConvProblem.from_key(
        CONV.replace(dtype="fp16", layout="NHWC", direction=direction).key + casts
    )
    assert candidates(problem)[f"ConvHipImplicitGemmF16F8F16{direction.title()}Xdlops"].applicable


def test_ids_are_distinct_and_in_order():
    ids = [solver.id for solver in mi.Registry.builtin().solvers("rocm")]
    assert ids == sorted(set(ids))


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("GFX942", "gfx942130"),
        ("gfx90a:110", "gfx90a6e"),
        ("gfx90a6e", "gfx90a6e"),
        ("gfx906:64", "gfx906_64"),
        ("gfx1030_36", "gfx1030_36"),
        ("gfx906_nosramecc_60", "gfx906_nosramecc_60"),
        ("gfx90a:sramecc+:xnack+", "gfx90a_xnack68"),
        ("gfx950100", "gfx950100"),
        ("gfx1036", "gfx1036"),
    ],
)
def test_a_target_is_named_as_its_database(name, base):
    assert gfx(name).target.identity.name == base


@pytest.mark.parametrize("name", ["gfx", "gfx94", "gfx942:0", "gfx942:many", "gfx9421", "gfx942:99999"])
def test_an_unknown_target(name):
    with pytest.raises(mi.BadSetting, match="gfx90a:110"):
        gfx(name)


def test_nothing_runs_and_no_compiler_loads():
    script = """
        import sys, miopen_py as mi
        problem = mi.load_workload("resnet50")[0]
        try:
            mi.find_convolution(problem, mi.Handle("gfx942"))(None, None)
        except mi.Error as error:
            print(error, *sys.modules)
    """
    output = processes.run(script)
    assert "selection-only" in output
    assert not {"llvmlite", "triton", "torch", "solvers.cpu"} & set(output.split())
