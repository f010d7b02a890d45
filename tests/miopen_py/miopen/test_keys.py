import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import miopen_py as mi
from miopen_files import gfx

SHAPE = "6-12-10-3x3-8-12-10-2-1x1-1x1-1x1-0-"
WIDER = [
    SHAPE + "NCHW-FP8-F",
    SHAPE + "NCHW-INT8-F",
    SHAPE + "NCHW-INT8INT8FP32-F",
    SHAPE + "NCHW-FP16-F_g2_ciFP8_cwBF8",
    SHAPE + "NCHW-FP32-F_cxTF32",
    SHAPE + "NHWC-NCHW-CHWN-FP32FP16BF16-B_coBF8",
    SHAPE + "NCHWc-CHWNc-NCHWc-FP16-F",
    "6-2-2-5x5-8-1-1-2-0x0-1x1-1x1-0-NCHW-FP32-F",
    "6-12-10-3x3-8-6-5-2-0x0-2x2-1x1-0-NCHW-FP32-F",
    "8-1-4-4-3x1x1-6-2-4-4-2-0x0x0-1x1x1-1x1x1-0-NCDHW-BF16-W",
]


@pytest.mark.parametrize("key", WIDER)
def test_a_key_beyond_convproblem_is_kept_and_refused_on_our_targets(key, tmp_path):
    problem = mi.ConvProblem.from_key(key.lower())
    assert (type(problem), problem.key) == (mi.MiopenOnlyProblem, key)
    assert pickle.loads(pickle.dumps(problem)) == problem
    mi.save_workload([problem], tmp_path / "saved")
    assert mi.load_workload(tmp_path / "saved") == [problem]
    assert mi.explain(problem, gfx()).candidates
    with pytest.raises(mi.NoSolution, match="MiopenOnlyProblem"):
        mi.find_convolution(problem)


def test_backward_keys_exchange_everything_about_x_and_y():
    fields = mi.KeyFields.of(mi.ConvProblem.from_key(SHAPE + "NHWC-NCHW-CHWN-FP32FP16BF16-B_coBF8"))
    assert (fields.c, fields.layouts, fields.types, fields.casts) == (
        8,
        ("CHWN", "NCHW", "NHWC"),
        ("BF16", "FP16", "FP32"),
        ("BF8", "", ""),
    )


def test_overrides_can_make_a_problem_ours():
    (problem,) = mi.load_workload(WIDER[3], dtype="bf16", layout="NHWC", batch=7, direction="wrw")
    assert problem == mi.ConvProblem(
        n=7, c=6, k=8, size=(12, 10), filter=3, pad=1, groups=2, dtype="bf16", layout="NHWC", direction="wrw"
    )


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("8-4-4-4-1x1x1-6-4-4-4-2-0x0-1x1x1-1x1x1-0-NCHW-FP32-B", "obsolete"),
        (SHAPE + "NCHW-FP8-F_g4", "groups"),
        (SHAPE + "NCHW-FP8-F_cwFP8_ciFP8", "in that order"),
        (SHAPE + "NCHW-FP8-F+bias", "fused"),
        (SHAPE + "NDHWC-FP8-F", "layout"),
        (SHAPE.replace("-2-", "-99999999999-") + "NCHW-FP8-F", "n must be"),
        (SHAPE.replace("1x1-1x1-0", "0x0-1x1-0") + "NCHW-FP8-F", "stride"),
    ],
)
def test_an_impossible_key(key, cause):
    with pytest.raises(mi.BadProblem, match=cause):
        mi.ConvProblem.from_key(key)


@given(
    st.sampled_from(WIDER), st.integers(0, 60), st.integers(0, 2), st.text("0123456789-x_gciF", max_size=9)
)
def test_a_mangled_key_is_refused_or_can_be_explained(key, at, dropped, inserted):
    try:
        problem = mi.ConvProblem.from_key(key[:at] + inserted + key[at + dropped :])
    except mi.BadProblem:
        return
    assert mi.ConvProblem.from_key(problem.key) == problem
    assert not [c for c in mi.explain(problem, gfx("gfx90a")).candidates if "failed" in c.reason]
