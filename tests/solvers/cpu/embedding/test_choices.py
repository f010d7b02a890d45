"""Which embedding solver is picked, what it takes, and what it compiles."""

import re

import numpy as np
import pytest

import miopen_py as mi
from embedding_cases import check_case, random_case
from miopen_py.testing import assert_picks
from solvers.cpu.jit import compiler
from solvers.cpu.jit.isa import AVX512, NEON, SSE2
from solvers.cpu.micro.ranges import CHECK
from solvers.cpu.target import CpuTarget

STEP = mi.EmbeddingProblem(tables=[(200_000, 128)] * 8, batch=2048, direction="bwd")


@pytest.mark.parametrize("dim", [64, 128, 192, 256])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"weight_decay_mode": "l2", "weighted": True},
        {"weight_decay_mode": "decouple", "pooling": "mean", "weights_dtype": "fp16"},
        {"batch": 1, "bag_length": 0},
        {"bag_length": 10_000},
    ],
    ids=str,
)
def test_the_specialised_solver_ranks_first_where_it_applies(dim, fields):
    problem = STEP.replace(tables=[(200_000, dim)] * 8, **fields)
    assert_picks(problem, "CpuEmbeddingRowwise", source="wti")
    _, general, naive = mi.get_solutions(problem, mi.Handle(db=":memory:"))
    assert (general.solver, naive.solver, naive.wti) == ("CpuEmbeddingGeneral", "CpuEmbeddingNaive", 0.01)
    assert mi.WTI_COMPUTED_MIN <= general.wti <= 1


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"direction": "fwd"}, "backward pass only"),
        ({"optimizer": "sgd"}, "rowwise_adagrad, not sgd"),
        ({"optimizer": "adagrad"}, "rowwise_adagrad, not adagrad"),
        ({"tables": [(10, 96)]}, "64, 128, 192 or 256, not 96"),
        ({"tables": [(10, 64), (10, 128)]}, "one dimension for all features, not 64 to 128"),
    ],
)
def test_the_general_solver_takes_what_the_specialised_one_refuses(fields, reason):
    problem = STEP.replace(**fields)
    assert_picks(problem, "CpuEmbeddingGeneral", source="wti")
    reasons = {c.solver: c.reason for c in mi.explain(problem, mi.Handle(db=":memory:")).candidates}
    assert reason in reasons["CpuEmbeddingRowwise"]


def test_a_table_that_no_feature_uses_may_have_any_dimension():
    fields = {"direction": "bwd", "optimizer": "rowwise_adagrad", "batch": 17, "bag_length": 30}
    problem, inputs = random_case(0, tables=[(9, 5), (50, 64), (9, 700)], feature_table_map=[1, 1], **fields)
    handle = mi.Handle(db=":memory:")
    check_case(mi.find_embedding(problem, handle, solver="CpuEmbeddingRowwise"), handle, inputs)


def test_workspace_grows_with_the_indices_and_not_with_the_tables():
    def workspace(**fields):
        return mi.find_embedding(STEP.replace(**fields), mi.Handle(db=":memory:", threads=4)).workspace

    assert workspace(tables=[(10, 128)] * 8) == workspace(tables=[(10**10, 128)] * 8)
    for batch in (1, 64, 65_536):
        assert 16 <= workspace(batch=batch) / (8 * batch * 20) <= 28
    assert workspace(direction="fwd") == 0


@pytest.mark.parametrize("direction", ["fwd", "bwd"])
def test_other_sizes_and_index_types_compile_nothing(direction):
    fields = {"direction": direction, "weights_dtype": "fp32", "grad_dtype": "fp32", "optimizer": "sgd"}
    fields |= {"weighted": False, "pooling": "sum"}
    handle = mi.Handle(db=":memory:")
    mi.find_embedding(STEP.replace(**fields), handle).compile()
    compiles = handle.stats.compiles
    for seed in range(10):
        problem, inputs = random_case(seed, **fields)
        check_case(mi.find_embedding(problem, handle), handle, inputs)
    assert handle.stats.compiles == compiles


@pytest.mark.parametrize("isa", [SSE2, AVX512, NEON], ids=lambda isa: isa.name)
def test_kernels_compile_for_other_processors(isa, make_bench, tmp_path):
    bench = make_bench()
    target = CpuTarget(mi.TargetRequest(name="cpu", threads=2, cache_dir=tmp_path), isa)
    bench.ctx = mi.Context(target=target, threads=2, find=None)
    halves = STEP.replace(weights_dtype="fp16", grad_dtype="bf16", stochastic_rounding=True)
    problems = [
        halves.replace(direction="fwd", pooling="mean"),
        halves.replace(weighted=True, weight_decay_mode="l2"),
        STEP.replace(optimizer="adagrad", pooling="mean"),
    ]
    kernels = {CHECK.kernel}
    for problem in problems:
        for solver, config in bench.candidates(problem, configs=1):
            kernels.update(solver.GetSolution(bench.ctx, problem, config).kernels)
    assert len(kernels) > 10
    for kernel in kernels:
        # Nothing links a kernel, so it must not call into any library.
        assert not re.search(
            r"\t(callq?|bl)\t[A-Za-z_]|movabsq\s+\$[A-Za-z_]", compiler.assembly(kernel, isa)
        )


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("count", [0, 1, 37, 50_000])
def test_the_bounds_check_agrees_with_numpys_on_any_contents(count, dtype, fenced):
    runtime, rng = mi.Handle(db=":memory:", threads=3).target.runtime, np.random.default_rng(count)
    limits, batch = (7, 2**35, 3), 5
    ours, numpys = runtime.range_checker(limits, batch), mi.Runtime.range_checker(runtime, limits, batch)
    values, offsets = fenced((count,), dtype, True).array, fenced((16,), np.int64, True).array
    verdicts = set()
    for _ in range(200):
        values[:] = rng.integers(-1, 3, count)
        offsets[:] = [*np.sort(rng.integers(0, count + 1, 15)), count]
        array = values if count and rng.random() < 0.6 else offsets
        extremes = np.iinfo(array.dtype)
        place = rng.choice([0, -1, rng.integers(len(array)), min(offsets[5], len(array) - 1)])
        array[place] = rng.choice([extremes.min, -2, -1, 0, 2, 3, 6, 7, count, count + 1, extremes.max])
        verdicts.add(verdict := ours(values, offsets))
        assert verdict == numpys(values, offsets)
    assert verdicts == {True, False}
