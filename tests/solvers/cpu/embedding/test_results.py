"""The embedding solvers against FBGEMM's recordings and the float64 reference."""

import mmap
import sys

import numpy as np
import pytest

import miopen_py as mi
from embedding_cases import GOLDEN, check_case, check_golden, random_case
from miopen_py.execution import calls

NAIVE, GENERAL, ROWWISE = "CpuEmbeddingNaive", "CpuEmbeddingGeneral", "CpuEmbeddingRowwise"
PLAIN = {"weights_dtype": "fp32", "grad_dtype": "fp32", "weight_decay_mode": "none", "pooling": "sum"}
PLAIN |= {"optimizer": "rowwise_adagrad", "weighted": False}
MAP_NORESERVE = 0x4000


@pytest.fixture
def handle():
    return mi.Handle(db=":memory:", threads=3)


def check_all(problem, inputs, handle):
    solutions = mi.get_solutions(problem, handle)
    assert {NAIVE, GENERAL} <= {solution.solver for solution in solutions}
    for solution in solutions:
        check_case(solution, handle, inputs)


@pytest.mark.parametrize("solver", [NAIVE, GENERAL])
@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["name"])
@pytest.mark.filterwarnings("ignore::miopen_py.BoundsWarning")
def test_golden(case, solver, handle):
    check_golden(case, handle, solver)


@pytest.mark.parametrize("seed", range(24))
def test_awkward_problems(seed, handle):
    check_all(*random_case(seed), handle)


@pytest.mark.parametrize(
    ("dim", "fields"),
    [
        (64, {"weight_decay_mode": "l2", "weighted": True}),
        (128, {"weight_decay_mode": "decouple", "pooling": "mean", "grad_dtype": "bf16"}),
        (192, {"weights_dtype": "fp16", "grad_dtype": "fp16", "stochastic_rounding": True}),
        (256, {}),
    ],
)
def test_every_config_of_the_specialised_solver(dim, fields, handle):
    fields = PLAIN | fields | {"direction": "bwd", "batch": 17, "bag_length": 30}
    problem, inputs = random_case(dim, tables=[(300, dim), (7, dim)], **fields)
    for unroll in (2, 4, 8, 16):
        for prefetch in (2, 4, 8, 16, 32) if unroll * handle.target.lanes <= dim else ():
            config = {"prefetch": prefetch, "unroll": unroll}
            check_case(mi.find_embedding(problem, handle, solver=ROWWISE, config=config), handle, inputs)


@pytest.mark.parametrize("lanes", ["4", "16"])
def test_other_vector_widths(lanes, monkeypatch):
    monkeypatch.setenv("MIOPEN_PY_CPU_LANES", lanes)
    handle = mi.Handle(db=":memory:")
    fields = {"weights_dtype": "fp16", "optimizer": "rowwise_adagrad", "batch": 17, "bag_length": 30}
    for direction, dims in (("fwd", (255, 1)), ("bwd", (255, 1)), ("bwd", (192, 192))):
        problem, inputs = random_case(1, tables=[(50, dim) for dim in dims], direction=direction, **fields)
        check_case(mi.find_embedding(problem, handle), handle, inputs)


@pytest.mark.parametrize("direction", ["fwd", "bwd"])
@pytest.mark.parametrize(
    "sizes",
    [
        {"tables": [(9, dim) for dim in range(1, 131)], "batch": 3, "bag_length": 60},
        {"tables": [(1 + table % 5, 3) for table in range(1000)], "batch": 2, "bag_length": 1},
        {"tables": [(3, 4099), (40, 2)], "batch": 40, "bag_length": 15},
        {"tables": [(300_000, 2), (2, 5)], "batch": 1000, "bag_length": 20},
    ],
    ids=["every dim", "1000 tables", "wide rows", "sorted in pieces"],
)
def test_sizes(sizes, direction, handle):
    check_all(*random_case(2, direction=direction, feature_table_map=None, **PLAIN | sizes), handle)


@pytest.mark.parametrize("direction", ["fwd", "bwd"])
@pytest.mark.parametrize(
    "runs",
    [[256, 256], [255, 2, 255], [1, 255, 512, 1], [257, 1023], [0, 0, 700], [5, 100_000, 3]],
    ids=str,
)
@pytest.mark.parametrize("pruned", [0, 600])
def test_hot_rows_that_all_lie_in_one_bag(runs, pruned, direction, handle):
    """Runs start and end on and around the edges of the backward pass's slices."""
    fields = PLAIN | {"weighted": True, "weight_decay_mode": "l2", "feature_table_map": None}
    problem, inputs = random_case(3, tables=[(4, 64)], batch=3, direction=direction, **fields)
    rng = np.random.default_rng(0)
    indices = rng.permutation(np.repeat(np.arange(-1, len(runs)), [pruned, *runs]))
    inputs["per_sample_weights"] = rng.random(len(indices), np.float32)
    inputs |= {"indices": indices, "offsets": np.array([0, 0, len(indices), len(indices)])}
    check_all(problem, inputs, handle)


@pytest.mark.parametrize("solver", [NAIVE, GENERAL])
def test_millions_of_equal_terms_lose_no_accuracy(solver, handle):
    count, tenth = 3_000_000, np.full((1, 5), 0.1, np.float32)
    problem = mi.EmbeddingProblem(tables=[(1, 5)], batch=1, optimizer="sgd")
    arrays = [tenth.copy()], np.zeros(count, np.int32), np.array([0, count])
    np.testing.assert_allclose(mi.find_embedding(problem, handle, solver=solver)(*arrays), count / 10, 1e-5)
    step = mi.find_embedding(problem.replace(direction="bwd"), handle, solver=solver)
    step(*arrays, grad_output=tenth, lr=1.0)
    np.testing.assert_allclose(arrays[0][0], -count / 10, 1e-5)


@pytest.mark.parametrize("seed", range(24))
def test_kernels_stay_inside_their_buffers(seed, make_bench, fenced):
    problem, inputs = random_case(seed, batch=17)
    inputs["offsets"] = inputs["offsets"].astype(np.int64)
    problem, bench = problem._fitted(problem._call_shape(inputs)), make_bench()
    expected, at_end = problem.reference(inputs), seed % 3 > 0
    for solver, config in bench.candidates(problem, configs=1):
        buffers = {o.name: fenced(o.shape, mi.numpy_dtype(o.dtype), at_end) for o in problem.operands}
        for name in buffers.keys() & inputs.keys():
            buffers[name].array[...] = inputs[name]
        nbytes = solver.GetWorkspaceSize(bench.ctx, problem, config)
        workspace = fenced((nbytes,), np.uint8, at_end, alignment=64)
        arguments = {name: value for name, value in inputs.items() if name not in buffers}
        for name, operands in calls.parameters(problem).items():
            arguments[name] = (
                [buffers[o.name].array for o in operands] if operands[0].group else buffers[name].array
            )
        written = calls.result(problem)
        out = buffers[written.name].array if written else None
        solver.GetSolution(bench.ctx, problem, config).run(out=out, workspace=workspace.array, **arguments)
        assert all(buffer.is_intact for buffer in (*buffers.values(), workspace))
        for name, values in expected.items():
            limit = problem.tolerance("strict") * np.abs(values).max(initial=0)
            np.testing.assert_allclose(buffers[name].array.astype(np.float64), values, rtol=0, atol=limit)


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is mapped but not reserved")
@pytest.mark.parametrize("rows", [2**33, 2**40], ids=["past 32 bits", "too many bits for one word"])
def test_rows_far_into_a_huge_table(rows, handle):
    try:
        memory = mmap.mmap(-1, 2 * rows, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    except OSError:
        pytest.skip("this system does not overcommit memory")
    weights = [np.frombuffer(memory, np.float16).reshape(rows, 1), np.zeros((1, 4096), np.float16)]
    tables = [table.shape for table in weights]
    problem = mi.EmbeddingProblem(tables=tables, batch=2048, weights_dtype="fp16", optimizer="sgd")
    used = np.array([5, 2**31 + 5, 2**32 + 5, rows - 1])
    indices, offsets = used[[3, 1, 0, 2, 3, 1, 3]], np.arange(4097).clip(0, 7)
    gradient = np.zeros(problem.output_shape, np.float32)
    gradient[:7, 0] = [1, 2, 4, 8, 16, 32, 64]
    backward = mi.find_embedding(problem.replace(direction="bwd"), handle)
    backward(weights, indices, offsets, grad_output=gradient, lr=1.0)
    assert weights[0][used, 0].tolist() == [-4, -34, -8, -81]
    pooled = mi.find_embedding(problem, handle)(weights, indices, offsets)
    assert pooled[:8, 0].tolist() == [-81, -34, -4, -8, -81, -34, -81, 0]
