"""The same bits for any thread count and caller, stochastic rounding included."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import miopen_py as mi
from embedding_cases import random_case, results_of

SOLVERS = ["CpuEmbeddingNaive", "CpuEmbeddingGeneral", "CpuEmbeddingRowwise"]
ROUNDED = {"weights_dtype": "fp16", "stochastic_rounding": True, "direction": "bwd"}


def bits_of(problem, inputs, threads, solver):
    handle = mi.Handle(db=":memory:", threads=threads, deterministic=True)
    results = results_of(mi.find_embedding(problem, handle, solver=solver), handle, inputs)
    return {name: values.tobytes() for name, values in results.items()}


@pytest.mark.parametrize(("direction", "solver"), [("fwd", SOLVERS[1]), *(("bwd", name) for name in SOLVERS)])
def test_threads_and_concurrent_callers_change_no_bit(direction, solver):
    fields = {"optimizer": "rowwise_adagrad", "weighted": True, "batch": 400, "bag_length": 30}
    problem, inputs = random_case(
        4, tables=[(500, 64), (3, 64)], **ROUNDED | fields | {"direction": direction}
    )
    expected = bits_of(problem, inputs, 1, solver)
    for threads in (2, 3, 7):
        assert bits_of(problem, inputs, threads, solver) == expected
    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda _: bits_of(problem, inputs, 3, solver) == expected, range(8)))


def rounded(values, seed, solver=SOLVERS[1], tables=1):
    """Each of `tables` tables of zeros, after an SGD step whose exact result is `values`."""
    rows, dim = values.shape
    problem = mi.EmbeddingProblem(tables=[(rows, dim)] * tables, batch=rows, optimizer="sgd", **ROUNDED)
    weights = [np.zeros((rows, dim), np.float16) for _ in range(tables)]
    bags = np.tile(np.arange(rows), tables), np.arange(tables * rows + 1)
    step = mi.find_embedding(problem, mi.Handle(db=":memory:"), solver=solver)
    step(weights, *bags, grad_output=np.tile(-values, tables), lr=1.0, seed=seed)
    return np.stack(weights)


@pytest.mark.parametrize("share", [1 / 64, 0.25, 0.5, 0.9])
@pytest.mark.parametrize(
    ("below", "above"),
    [
        (1.0, 1 + 2.0**-10),
        (-(2.0**-3 - 2.0**-14), -(2.0**-3)),
        (0.0, 2.0**-24),
        (-167 * 2.0**-24, -168 * 2.0**-24),
        (2.0**-14 - 2.0**-24, 2.0**-14),
    ],
)
def test_rounding_is_unbiased_in_every_row_and_column(below, above, share):
    side = 511
    (result,) = rounded(np.full((side, side), below + share * (above - below), np.float32), seed=0)
    assert set(np.unique(result)) == {below, above}
    raised, deviation = result == above, np.sqrt(share * (1 - share))
    assert abs(raised.mean() - share) < 4 * deviation / side
    for axis in (0, 1):
        assert raised.mean(axis).std() == pytest.approx(deviation / np.sqrt(side), rel=0.15)


def test_random_bits_follow_the_seed_and_the_place_alone():
    halfway = np.full((300, 77), 1 + 2.0**-11, np.float32)
    first, second = rounded(halfway, seed=1, tables=2)
    assert (rounded(halfway, seed=1, solver=SOLVERS[0], tables=2) == [first, second]).all()
    (other_seed,) = rounded(halfway, seed=2)
    pairs = [(first, second), (first, other_seed), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]
    assert [(a == b).mean() for a, b in pairs] == pytest.approx([0.5] * 4, abs=0.015)


def test_rounding_leaves_every_fp16_number_as_it_is():
    numbers = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(rounded(numbers.astype(np.float32), seed=3)[0], numbers)


def test_rounding_never_overflows():
    assert rounded(np.float32([[65535, -7e4, 3.4e38]]), seed=5).tolist() == [[[65504, -65504, 65504]]]
