"""Embedding tables on the card."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import command_line
import gpu_cases
import gpu_embedding_cases as cases
import miopen_py as mi
from embedding_cases import GOLDEN
from gpu_embedding_cases import GENERAL, NAIVE, ROWWISE
from miopen_py.testing import check_solver
from solvers.gpu.embedding.solvers import SOLVERS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("solver", [GENERAL, NAIVE])
@pytest.mark.parametrize("number", range(len(GOLDEN)))
def test_golden(card, number, solver):
    cases.golden(card, number, solver)


@pytest.mark.parametrize("seed", range(40))
def test_awkward_problems(card, seed):
    cases.awkward(card, seed, NAIVE if seed % 4 == 3 else GENERAL)


@pytest.mark.parametrize("seed", range(12))
def test_awkward_problems_on_the_specialised_solver(card, seed):
    tables = [(rows, 64 * (seed % 4 + 1)) for rows in (300, 1, 20)]
    cases.awkward(card, seed, ROWWISE, tables=tables, direction="bwd", optimizer="rowwise_adagrad")


@pytest.mark.parametrize(
    ("solver", "dim", "fields"),
    [
        (ROWWISE, 192, {"weighted": True, "weight_decay_mode": "l2"}),
        (GENERAL, 1, {"optimizer": "adagrad"}),
        (GENERAL, 1100, {"pooling": "mean", "weight_decay_mode": "l2"}),
        (GENERAL, 2051, {"optimizer": "sgd", "weighted": True}),
    ],
)
def test_runs_of_every_length(card, solver, dim, fields):
    cases.runs_of(card, [*range(70), *range(250, 260), 511, 512, 513, 20_000], solver, dim, **fields)


def test_a_thousand_tables(card):
    tables = [(5 + number % 7, 4 + number % 3 * 4) for number in range(1000)]
    for direction in ("fwd", "bwd"):
        cases.awkward(card, 0, None, tables=tables, direction=direction, bag_length=2, batch=3)


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_config(card, solver):
    problem = mi.EmbeddingProblem(tables=[(3000, 128), (40, 128)], batch=300)
    check_solver(solver, [problem, problem.replace(direction="bwd")], card)


def test_the_range_check(card):
    cases.range_check(card, trials=400, longest=3000)


@pytest.mark.parametrize(("size", "spacing"), cases.SPACINGS)
def test_stochastic_rounding(card, size, spacing):
    cases.stochastic_rounding(card, 20_000, size, spacing)


def zipf_step(rows=100_000, dim=128, batch=8192, features=3):
    """Features that share one table, whose hottest row takes tens of thousands of terms."""
    generator = torch.Generator("cuda").manual_seed(0)
    problem = mi.EmbeddingProblem(
        tables=[(rows, dim)], feature_table_map=[0] * features, batch=batch, direction="bwd"
    )
    offsets = torch.arange(features * batch + 1, device="cuda") * 20
    indices = (rows ** torch.rand(features * batch * 20, device="cuda", generator=generator)).long() - 1
    weights, grad_output = (
        torch.randn(shape, device="cuda", generator=generator)
        for shape in ((rows, dim), (batch, features * dim))
    )

    def step(solution):
        updated, state = weights.clone(), torch.ones(rows, device="cuda")
        solution([updated], indices, offsets, grad_output=grad_output, state=[state], lr=0.5)
        return updated, state

    terms = grad_output.view(batch, features, dim).transpose(0, 1).reshape(-1, dim).repeat_interleave(20, 0)
    sums = torch.zeros_like(weights, dtype=torch.double).index_add_(0, indices, terms.double())
    state = 1 + sums.square().mean(1)
    return problem, step, (weights - 0.5 * sums / state.sqrt()[:, None], state)


@pytest.mark.parametrize("solver", [ROWWISE, GENERAL, NAIVE])
def test_zipf_indices_give_the_same_right_bits_every_time(solver):
    problem, step, expected = zipf_step()
    with mi.Handle("gpu", ":memory:", deterministic=True) as handle:
        solution = mi.find_embedding(problem, handle, solver=solver)
        first = step(solution)
        torch.testing.assert_close([array.double() for array in first], list(expected), rtol=1e-4, atol=1e-5)
        assert all(all(map(torch.equal, step(solution), first)) for _ in range(20))


def test_millions_of_indices(card):
    problem, step, expected = zipf_step(rows=5_000_000, dim=64, batch=80_000)
    results = [array.double() for array in step(mi.find_embedding(problem, card))]
    torch.testing.assert_close(results, list(expected), rtol=1e-4, atol=1e-5)


def test_threads_on_their_own_streams_share_a_solution(card):
    problem, step, _ = zipf_step(batch=512)
    solution = mi.find_embedding(problem, card)
    expected = step(solution)
    torch.cuda.synchronize()

    def repeats_exactly(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(all(map(torch.equal, step(solution), expected)) for _ in range(20))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(repeats_exactly, range(4)))


@pytest.mark.parametrize(("rows", "dim"), [(2**25 + 9, 64), (2**31 + 9, 1)], ids=["elements", "rows"])
def test_tables_past_32_bits(card, rows, dim):
    problem = mi.EmbeddingProblem(tables=[(3, dim), (rows, dim)], batch=2, weights_dtype="fp16")
    weights = [torch.zeros(table, dtype=torch.half, device="cuda") for table in problem.tables]
    state = [torch.zeros(table[0], device="cuda") for table in problem.tables]
    indices = torch.tensor([2, rows - 1, 5, *[rows - 2] * 600], device="cuda")
    offsets = torch.tensor([0, 1, 1, 3, 603], device="cuda")
    backward = mi.find_embedding(problem.replace(direction="bwd"), card)
    backward(
        weights, indices, offsets, grad_output=torch.ones(2, 2 * dim, device="cuda"), state=state, lr=1.0
    )
    assert state[1][[5, -2, -1]].tolist() == [1, 600**2, 1]
    assert weights[1].sum(dtype=torch.float) == -3 * dim
    pooled = mi.find_embedding(problem, card)(weights, indices, offsets)
    assert pooled.tolist() == [[-1] * dim + [-2] * dim, [0] * dim + [-600] * dim]


def test_a_stray_index_changes_nothing(card):
    problem = mi.EmbeddingProblem(tables=[(10, 64)], batch=2, direction="bwd", optimizer="sgd")
    weights, gradient = torch.zeros(10, 64, device="cuda"), torch.ones(2, 64, device="cuda")
    solution, offsets = mi.find_embedding(problem, card), torch.tensor([0, 1, 2], device="cuda")
    with pytest.raises(mi.BadOperand, match="feature 0, bag 1"):
        solution([weights], torch.tensor([3, 10], device="cuda"), offsets, grad_output=gradient)
    assert not weights.any()
    solution([weights], torch.tensor([3, 9], device="cuda"), offsets, grad_output=gradient)
    assert weights.any(1).nonzero().flatten().tolist() == [3, 9]


def test_other_sizes_compile_nothing(card):
    def run(rows, batch):
        problem, step, _ = zipf_step(rows=rows, batch=batch, features=batch % 5 + 1)
        step(mi.find_embedding(problem, card))
        return len(gpu_cases.context(card).target.runtime._loaded)

    assert run(1000, 64) == run(77, 1) == run(50_000, 3001)


def test_tuning_fills_the_find_db(tmp_path):
    problem, step, expected = zipf_step(rows=20_000, batch=512)
    with mi.Handle("gpu", tmp_path / "find.db") as handle:
        assert mi.tune([problem], handle).ok
        solution = mi.find_embedding(problem, handle)
        assert solution.source == "find-db" and solution.solver != NAIVE and 0 < solution.time_ms < 5
        torch.testing.assert_close(step(solution)[0].double(), expected[0], rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_the_dlrm_workload_runs():
    assert "GpuEmbedding" in command_line.invoke("run", "dlrm", "--target", "gpu", "--db", ":memory:").output
