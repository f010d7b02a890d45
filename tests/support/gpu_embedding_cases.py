"""Checks of the GPU's embedding solvers, each of which takes a handle: the card's, or the interpreter's."""

import numpy as np

import embedding_cases
import miopen_py as mi

SPACINGS = [(1.5, 2.0**-10), (2.0**-20, 2.0**-24)]  # of fp16, at a normal and a subnormal number
NAIVE, GENERAL, ROWWISE = "GpuEmbeddingNaive", "GpuEmbeddingGeneral", "GpuEmbeddingRowwise"


def interpreted(check, *arguments, **keywords):
    with mi.Handle("gpu", ":memory:", environ={}) as handle:
        check(handle, *arguments, **keywords)


def golden(handle, number, solver):
    embedding_cases.check_golden(embedding_cases.GOLDEN[number], handle, solver)


def awkward(handle, seed, solver, config=None, **fixed):
    problem, inputs = embedding_cases.random_case(seed, **fixed)
    solution = mi.find_embedding(problem, handle, solver=solver, config=config)
    embedding_cases.check_case(solution, handle, inputs)


def runs_of(handle, lengths, solver, dim, **fields):
    """Row i occurs `lengths[i]` times, in shuffled places; so do some pruned rows."""
    rng = np.random.default_rng(0)
    problem = mi.EmbeddingProblem(tables=[(len(lengths), dim)], batch=7, direction="bwd", **fields)
    inputs = problem.sample(rng)
    indices = rng.permutation(np.repeat(np.arange(-1, len(lengths)), [300, *lengths]))
    inputs["indices"] = indices
    inputs["offsets"] = np.array([0, *np.sort(rng.integers(0, len(indices), 6)), len(indices)])
    if problem.weighted:
        inputs["per_sample_weights"] = rng.standard_normal(len(indices), np.float32)
    embedding_cases.check_case(mi.find_embedding(problem, handle, solver=solver), handle, inputs)


def range_check(handle, trials, longest):
    """Against the framework's check on the host, with one entry spoilt in most trials."""
    runtime, rng = handle.target.runtime, np.random.default_rng(0)
    limits, segments, verdicts = (5, 2**33, 1, 900), 3, set()
    ours = runtime.range_checker(limits, segments)
    theirs = mi.Runtime.range_checker(runtime, limits, segments)
    for trial in range(trials):
        lengths = rng.integers(0, longest, len(limits) * segments) * rng.integers(
            0, 2, len(limits) * segments
        )
        offsets = np.cumsum([trial % 3, *lengths])
        limit_at = np.repeat([10**6, *limits], [offsets[0], *np.diff(offsets[::segments])])
        values = rng.integers(-1, limit_at)
        if trial % 4 == 1 and len(values):
            at = rng.integers(len(values))
            values[at] = rng.choice([limit_at[at], limit_at[at] - 1, -2, -(2**63), 2**63 - 1])
        if trial % 4 == 2:
            at = rng.choice([0, -1, rng.integers(len(offsets))])
            offsets[at] = rng.choice([offsets[at] + 1, offsets[at] - 1, -1, -(2**63), 2**63 - 1])
        arrays = [runtime.upload(values.astype(rng.choice(["int32", "int64"]))), runtime.upload(offsets)]
        assert ours(*arrays) == theirs(*arrays), (values, offsets)
        verdicts.add(ours(*arrays))
    assert verdicts == {True, False}


def stochastic_rounding(handle, rows, size, spacing):
    """A step of a quarter of fp16's spacing moves a quarter of the weights, and which depends on the seed."""
    runtime, dim = handle.target.runtime, 64
    problem = mi.EmbeddingProblem(
        tables=[(rows, dim)],
        batch=1,
        direction="bwd",
        optimizer="sgd",
        weights_dtype="fp16",
        stochastic_rounding=True,
    )
    start = np.tile(np.float16([size, -size]), (rows, dim // 2))
    start[0, :4] = extremes = [np.inf, -np.inf, np.nan, -65504]
    gradient = np.float32([[-1, 1] * (dim // 2)]) * np.float32(spacing / 4)
    gradient[0, 3] = 1000
    bags = [runtime.upload(array) for array in (np.arange(rows), np.array([0, rows]))]

    def step(solver, seed):
        weights = runtime.upload(start)
        solution = mi.find_embedding(problem, handle, solver=solver)
        solution([weights], *bags, grad_output=runtime.upload(gradient), lr=1.0, seed=seed)
        return embedding_cases.to_host(runtime, weights)

    result = step(GENERAL, 5)
    np.testing.assert_array_equal(result[0, :4], extremes)
    steps = (np.abs(result[:, 4:]) - size) / spacing
    assert set(np.unique(steps)) == {0, 1}
    for axis in (None, 0, 1):
        spread = np.sqrt(0.25 * 0.75 / np.size(steps, axis))
        assert np.abs(steps.mean(axis) - 0.25).max() < (4 if axis is None else 6) * spread
    np.testing.assert_array_equal(step(NAIVE, 5), result)
    for seed in (6, 5 + 2**40):
        assert 0.3 < np.mean(step(GENERAL, seed)[:, 4:] != result[:, 4:]) < 0.45
