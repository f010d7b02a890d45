import json
import pickle

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import miopen_py as mi

BASE = {"n": 6, "c": 24, "k": 48, "size": (40, 36), "filter": (3, 3)}


def conv(**changes):
    return mi.ConvProblem(**{**BASE, **changes})


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"pad": 1, "dtype": "fp16"}, "24-40-36-3x3-48-40-36-6-1x1-1x1-1x1-0-NCHW-FP16-F"),
        ({"pad": 1, "layout": "NHWC"}, "24-40-36-3x3-48-40-36-6-1x1-1x1-1x1-0-NHWC-NHWC-NHWC-FP32-F"),
        ({"pad": 1, "groups": 2}, "24-40-36-3x3-48-40-36-6-1x1-1x1-1x1-0-NCHW-FP32-F_g2"),
        ({"direction": "wrw"}, "48-38-34-3x3-24-40-36-6-0x0-1x1-1x1-0-NCHW-FP32-W"),
        ({"direction": "bwd", "stride": (2, 1)}, "48-19-34-3x3-24-40-36-6-0x0-2x1-1x1-0-NCHW-FP32-B"),
        ({"dtype": "int8", "dilation": (1, 2)}, "24-40-36-3x3-48-38-32-6-0x0-1x1-1x2-0-NCHW-INT8INT8INT32-F"),
        ({"size": (50,), "filter": 5, "pad": 2}, "24-1-50-1x5-48-1-50-6-0x2-1x1-1x1-0-NCHW-FP32-F"),
        (
            {"size": (9, 40, 36), "filter": 3, "pad": (0, 1, 1), "dtype": "bf16"},
            "24-9-40-36-3x3x3-48-7-40-36-6-0x1x1-1x1x1-1x1x1-0-NCDHW-BF16-F",
        ),
        (
            {"size": (4, 4, 4), "filter": 1, "layout": "NHWC"},
            "24-4-4-4-1x1x1-48-4-4-4-6-0x0x0-1x1x1-1x1x1-0-NDHWC-NDHWC-NDHWC-FP32-F",
        ),
        ({"transposed": True}, "24-40-36-3x3-48-42-38-6-0x0-1x1-1x1-0-NCHW-FP32-B"),
        ({"transposed": True, "direction": "bwd"}, "48-42-38-3x3-24-40-36-6-0x0-1x1-1x1-0-NCHW-FP32-F"),
        ({"transposed": True, "direction": "wrw"}, "24-40-36-3x3-48-42-38-6-0x0-1x1-1x1-0-NCHW-FP32-W"),
        (
            {"transposed": True, "stride": 2, "output_pad": (1, 0)},
            "24-40-36-3x3-48-82-73-6-0x0-2x2-1x1-0-NCHW-FP32-B",
        ),
        (
            {"c": 1, "k": 1, "size": (1, 1), "filter": 1, "layout": "NHWC"},
            "1-1-1-1x1-1-1-1-6-0x0-1x1-1x1-0-NCHW-FP32-F",
        ),
        ({"constant_weights": True}, "24-40-36-3x3-48-38-34-6-0x0-1x1-1x1-0-NCHW-FP32-F+constant"),
    ],
)
def test_key(changes, key):
    assert conv(**changes).key == key
    assert mi.ConvProblem.from_key(key).key == key
    assert mi.ConvProblem.from_key(f" {key.lower()}\r\n").key == key


@st.composite
def problems(draw):
    rank, groups = draw(st.integers(2, 3)), draw(st.integers(1, 4))

    def axes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    try:
        return mi.ConvProblem(
            n=draw(st.integers(0, 9)),
            c=groups * draw(st.integers(2, 9)),
            k=groups * draw(st.integers(1, 9)),
            size=axes(4, 30),
            filter=axes(1, 4),
            stride=axes(1, 4),
            pad=axes(0, 3),
            dilation=axes(1, 2),
            groups=groups,
            dtype=draw(st.sampled_from(["fp32", "fp16", "bf16"])),
            layout=draw(st.sampled_from(["NCHW", "NHWC"])),
            direction=draw(st.sampled_from(["fwd", "bwd", "wrw"])),
        )
    except mi.BadProblem:
        assume(False)


@given(problems())
def test_keys_and_pickles_give_the_problem_back(problem):
    assert mi.ConvProblem.from_key(problem.key) == problem
    copy = pickle.loads(pickle.dumps(problem))
    assert (copy, hash(copy)) == (problem, hash(problem))


@pytest.mark.parametrize("suffix", ["", "+bias+relu", "_cxTF32"])
def test_a_pickle_holds_no_cached_hash(suffix):
    problem = mi.ConvProblem.from_key(conv().key + suffix)
    fresh = pickle.dumps(problem)
    assert {problem: problem.flops} and pickle.dumps(problem) == fresh
    assert pickle.loads(fresh) == problem


@given(st.data())
def test_a_mangled_key_gives_a_problem_or_our_error(data):
    key = conv(groups=2).fuse(bias=True, activation="relu").key
    cut = data.draw(st.integers(0, len(key)))
    key = (
        key[:cut]
        + data.draw(st.text("0123456789-x_+gFBé \0", max_size=4))
        + key[cut + data.draw(st.integers(0, 3)) :]
    )
    try:
        problem = mi.ConvProblem.from_key(key)
    except mi.BadProblem as error:
        assert str(error)
    else:
        assert mi.ConvProblem.from_key(problem.key) == problem


def test_shapes_follow_the_layout():
    first, last = conv(groups=2), conv(groups=2, layout="NHWC")
    assert (first.x_shape, first.w_shape, first.y_shape) == ((6, 24, 40, 36), (48, 12, 3, 3), (6, 48, 38, 34))
    assert (last.x_shape, last.w_shape, last.y_shape) == ((6, 40, 36, 24), (48, 3, 3, 12), (6, 38, 34, 48))
    assert conv(groups=2, transposed=True).w_shape == (24, 24, 3, 3)
    assert first.flops == 2 * 6 * 38 * 34 * 48 * 12 * 9
    assert conv(transposed=True, stride=2).flops == 2 * 6 * 40 * 36 * 24 * 48 * 9


def test_spellings_of_one_problem_are_equal():
    spelled = conv(
        n=np.int64(6), size=[40, 36], filter=3, stride=np.array([1, 1]), dtype="FP32", layout="ncdhw"
    )
    assert spelled == conv()
    assert json.dumps([spelled.n, spelled.stride]) == "[6, [1, 1]]"
    assert conv(size=8, filter=3).size == (8, 8)
    assert conv(size=8, filter=3, layout="NDHWC").size == (8, 8, 8)
    assert conv(size=8, filter=(3,)).size == (8,)


def test_is_frozen_and_keyword_only():
    with pytest.raises(AttributeError):
        conv().n = 3
    with pytest.raises(TypeError):
        mi.ConvProblem(1, 1, 1, 1, 1)


@pytest.mark.parametrize(
    ("field", "changes"),
    [
        ("n", {"n": -1}),
        ("n", {"n": True}),
        ("n", {"n": 10**5000}),
        ("c", {"c": 0}),
        ("k", {"k": 2.5}),
        ("size", {"size": ()}),
        ("size", {"size": (4, 4, 4, 4)}),
        ("size", {"size": "40"}),
        ("size", {"size": (2**31 - 1,) * 2}),
        ("filter", {"filter": (3,)}),
        ("filter", {"filter": 41}),
        ("stride", {"stride": 0}),
        ("pad", {"pad": (1, -1)}),
        ("pad", {"pad": 30, "transposed": True}),
        ("dilation", {"dilation": None}),
        ("groups", {"groups": 5}),
        ("dtype", {"dtype": "fp64"}),
        ("dtype", {"dtype": "int8", "direction": "bwd"}),
        ("layout", {"layout": "CHWN"}),
        ("direction", {"direction": "up"}),
        ("transposed", {"transposed": "no"}),
        ("output_pad", {"output_pad": 1, "stride": 2}),
        ("output_pad", {"output_pad": 2, "stride": 2, "transposed": True}),
        ("constant_weights", {"constant_weights": True, "direction": "wrw"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_problem_names_its_field(field, changes):
    with pytest.raises(mi.BadProblem, match=rf"\b{field}\b") as raised:
        conv(**changes)
    assert isinstance(raised.value, ValueError)


def test_a_key_whose_sizes_disagree_is_refused():
    with pytest.raises(mi.BadProblem, match="output size"):
        mi.ConvProblem.from_key("24-40-36-3x3-48-39-36-6-0x0-1x1-1x1-0-NCHW-FP32-F")


def test_fusion_has_its_own_key_but_its_parameters_do_not():
    slow, steep = (
        conv(constant_weights=True).fuse(bias=True, activation="leakyrelu", alpha=a) for a in (None, 0.5)
    )
    assert slow.fusion.alpha == 0.01
    assert slow != steep
    assert slow.key == steep.key == conv().key + "+bias+leakyrelu+constant"
    assert slow.fallback_keys == (conv().key + "+bias+leakyrelu", conv().key + "+constant", conv().key)
    transposed = conv(transposed=True, stride=2, output_pad=1).fuse(residual=True)
    assert mi.ConvProblem.from_key(transposed.key) == transposed


@pytest.mark.parametrize(
    ("problem", "fusion", "cause"),
    [
        (conv(), {"activation": "swish"}, "activation"),
        (conv(), {"activation": "power", "alpha": 1}, "beta"),
        (conv(), {"activation": "elu", "alpha": float("nan")}, "alpha"),
        (conv(direction="bwd"), {"bias": True}, "direction"),
        (conv(dtype="int8"), {"bias": True}, "dtype"),
    ],
)
def test_a_bad_fusion_names_its_cause(problem, fusion, cause):
    with pytest.raises(mi.BadProblem, match=cause):
        problem.fuse(**fusion)
