"""Padding that differs between the two ends of an axis."""

import itertools
import pickle

import pytest

import miopen_py as mi


def conv(**fields):
    return mi.ConvProblem(**{"n": 2, "c": 4, "k": 6, "size": (10, 11), "filter": 3} | fields)


@pytest.mark.parametrize(
    ("fields", "pad", "pad_end"),
    [
        ({"pad": 1, "pad_end": 1}, (1, 1), None),
        ({"pad": "valid"}, (0, 0), None),
        ({"pad": "SAME"}, (1, 1), None),
        ({"pad": "same", "stride": 2}, (0, 1), (1, 1)),
        ({"pad": "same", "filter": 4, "dilation": (1, 2)}, (1, 3), (2, 3)),
        ({"pad": "same", "filter": 1, "stride": 3}, (0, 0), None),
        ({"pad": "causal", "dilation": 2}, (4, 2), (0, 2)),
        ({"pad": "causal", "size": (9,), "stride": 2}, (2,), (0,)),
        ({"pad": "same", "stride": 2, "transposed": True}, (0, 0), (1, 1)),
    ],
)
def test_padding_is_stored_as_numbers(fields, pad, pad_end):
    problem = conv(**fields)
    assert (problem.pad, problem.pad_end) == (pad, pad_end)
    assert problem.needs == ({"pad_end"} if pad_end else set())


def test_same_divides_or_multiplies_the_size_by_the_stride():
    for side, taps, stride, dilation in itertools.product(range(1, 8), range(1, 5), range(1, 5), (1, 2)):
        fields = {"size": (side,), "filter": taps, "stride": stride, "dilation": dilation}
        assert conv(**fields, pad="same").out_size == conv(**fields, pad="causal").out_size
        assert conv(**fields, pad="same").out_size == (-(-side // stride),)
        assert conv(**fields, pad="same", transposed=True).out_size == (side * stride,)


def test_replacing_pad_moves_both_ends_unless_they_differed():
    assert conv(pad=1).replace(pad=2) == conv(pad=2)
    assert conv(pad=1, pad_end=0).replace(pad=2) == conv(pad=2, pad_end=0)
    assert conv(pad=1, pad_end=0).fuse().replace(pad="valid") == conv().fuse()


def test_keys_name_the_far_padding():
    problem = conv(pad=1, pad_end=(2, -1), constant_weights=True).fuse(bias=True)
    stem = "4-10-11-3x3-6-11-9-2-1x1-1x1-1x1-0-NCHW-FP32-F+end2xm1"
    assert problem.key == stem + "+bias+constant"
    assert problem.fallback_keys == (stem + "+bias", stem + "+constant", stem)
    assert mi.ConvProblem.from_key(problem.key) == problem == pickle.loads(pickle.dumps(problem))
    for damaged in (stem.replace("end2", "end3"), stem + "x1"):
        with pytest.raises(mi.BadProblem, match="end"):
            mi.ConvProblem.from_key(damaged)


def test_an_output_pad_of_a_stride_or_more_is_a_crop():
    problem = conv(size=(5,), transposed=True, pad=1, dilation=3, output_pad=2).fuse(bias=True)
    canonical = problem.canonical()
    assert (problem.out_size, canonical.out_size, canonical.pad_end) == ((11,), (1, 5), (0, -1))
    assert problem.needs == canonical.needs == {"pad_end"}
    assert mi.ConvProblem.from_key(problem.key).canonical() == canonical


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"pad": "full"}, "same, valid, causal"),
        ({"pad": "same", "pad_end": 1}, "decides pad_end"),
        ({"pad": "causal", "transposed": True}, "ambiguous"),
        ({"pad_end": (1, 1, 1)}, "pad_end has 3 numbers"),
        ({"pad_end": -8}, r"pad_end \(-8, -8\)"),
        ({"transposed": True, "dilation": 2, "output_pad": 2}, "or dilation"),
    ],
)
def test_impossible_padding_is_refused(fields, words):
    with pytest.raises(mi.BadProblem, match=words):
        conv(**fields)
