import warnings

import numpy as np
import pytest

import embedding_cases
import miopen_py as mi
from command_line import data, invoke
from embedding_solvers import EmbeddingByReference, Idle
from miopen_py.tuning import checker

PROBLEM = mi.EmbeddingProblem(tables=[(5, 4), (7, 8)], batch=2, direction="bwd")


def handle(*solvers, **settings):
    return mi.Handle(db=":memory:", registry=mi.Registry([EmbeddingByReference, *solvers]), **settings)


def arguments(problem=PROBLEM, **changes):
    return {
        "weights": [np.ones(table, np.float32) for table in problem.tables],
        "indices": np.array([0, 4, 2, 6, 5]),
        "offsets": np.array([0, 2, 3, 3, 5]),
        "grad_output": np.ones(problem.output_shape, np.float32),
        "state": problem.new_state(),
        **changes,
    }


def step(problem=PROBLEM, **changes):
    given = arguments(problem, **changes)
    mi.find_embedding(problem, handle())(**given)
    return np.concatenate([table.ravel() for table in given["weights"]])


@pytest.mark.parametrize("case", embedding_cases.GOLDEN, ids=lambda case: case["name"])
def test_the_reference_matches_fbgemm(case):
    embedding_cases.check_golden(case, handle())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"indices": [0, 4, 5, 6, 5]}, r"feature 0, bag 1: indices\[2\] is 5, but table 0 has 5 rows"),
        ({"indices": [0, 4, 2, 6, -2]}, r"feature 1, bag 1: indices\[4\] is -2"),
        ({"indices": [0, 4, 2, 2**32, 5]}, "feature 1, bag 1.* is 4294967296"),
        ({"offsets": [0, 3, 2, 3, 5]}, "feature 0, bag 1: its offsets are 3 and 2"),
        ({"offsets": [-1, 2, 3, 3, 5]}, "feature 0, bag 0: its offsets are -1 and 2"),
        ({"offsets": [0, 2, 3, 9, 5]}, "feature 1, bag 0: its offsets are 3 and 9"),
        ({"offsets": [0, 2, 3, 3, 4]}, "feature 1, bag 1: the last offset is 4, but there are 5 indices"),
    ],
)
def test_a_bounds_fault_is_named_before_any_weight_changes(changes, cause):
    given = arguments(**{name: np.array(values) for name, values in changes.items()})
    with pytest.raises(mi.BadOperand, match=cause):
        mi.find_embedding(PROBLEM, handle())(**given)
    assert all((table == 1).all() for table in given["weights"]) and not any(s.any() for s in given["state"])


@pytest.mark.parametrize("bounds", ["warning", "ignore"])
def test_lenient_modes_repair_a_copy(bounds):
    indices, offsets = np.array([9, -1, -7, 6, 7], np.int32), np.array([-4, 3, 2, 99, 1], np.int32)
    indices.flags.writeable = offsets.flags.writeable = False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        weights = step(PROBLEM.replace(bounds=bounds), indices=indices, offsets=offsets)
    repaired = step(indices=np.array([0, -1, 0, 6, 0]), offsets=np.array([0, 3, 3, 5, 5]))
    np.testing.assert_array_equal(weights, repaired)
    assert [(w.category, w.filename) for w in caught] == [(mi.BoundsWarning, __file__)] * (
        bounds == "warning"
    )


def test_a_pruned_index_counts_in_the_mean_and_adds_nothing():
    problem = mi.EmbeddingProblem(tables=[(2, 1)], batch=1, pooling="mean")
    pooled = mi.find_embedding(problem, handle())(
        [np.float32([[4], [6]])], np.array([0, -1]), np.array([0, 2])
    )
    assert pooled.tolist() == [[2.0]]


def read_only(array):
    array.flags.writeable = False
    return array


TABLE, BUFFER = np.ones((5, 4), np.float32), np.ones(56, np.float32)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"weights": [TABLE]}, "weights must be a list of 2 arrays, not one of 1"),
        ({"weights": TABLE}, "weights must be a list of 2 arrays, not ndarray"),
        ({"weights": [TABLE, TABLE]}, r"weights\[1\] must have shape \(7, 8\)"),
        ({"weights": [TABLE, np.ones((7, 8))]}, r"weights\[1\] must have dtype float32"),
        ({"weights": [TABLE, read_only(np.ones((7, 8), np.float32))]}, r"weights\[1\] is read-only"),
        ({"weights": [TABLE, np.ones((8, 7), np.float32).T]}, r"weights\[1\] must be C-contiguous"),
        (
            {"weights": [BUFFER[4:24].reshape(5, 4), BUFFER.reshape(7, 8)]},
            r"weights\[0\] overlaps weights\[1\]",
        ),
        ({"weights": [TABLE, BUFFER.reshape(7, 8)], "grad_output": BUFFER[:24].reshape(2, 12)}, "overlaps"),
        ({"state": None}, "needs state"),
        (
            {"state": [np.zeros(5, np.float32), np.zeros(14, np.float32)[::2]]},
            r"state\[1\] must be C-contiguous",
        ),
        ({"indices": [0, 4, 2, 6, 5]}, "indices must be a NumPy array, not list"),
        ({"indices": np.zeros(5)}, "indices must be int32 or int64, not float64"),
        ({"indices": np.zeros((5, 1), int)}, "indices must have one axis"),
        ({"offsets": np.array([0, 2, 3, 3])}, r"offsets must have shape \(5,\)"),
        ({"per_sample_weights": np.ones(5, np.float32)}, "weighted=False takes no per_sample_weights"),
        ({"lr": float("nan")}, "lr must be a finite number"),
        ({"eps": -1}, "eps must not be negative"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"momentum": 0.9}, "takes no momentum"),
        ({"out": np.ones(5, np.float32)}, "takes no out"),
    ],
)
def test_bad_operands_are_refused(changes, cause):
    with pytest.raises(mi.BadOperand, match=cause):
        step(**changes)


def test_sgd_takes_no_state_or_its_own_empty_one():
    sgd = PROBLEM.replace(optimizer="sgd")
    assert step(sgd).min() == step(sgd, state=None).min() == np.float32(0.99)
    with pytest.raises(mi.BadOperand, match="sgd keeps no state"):
        step(sgd, state=PROBLEM.new_state())


def test_workspace_is_sized_per_call_and_bound_by_the_limit():
    problem = mi.EmbeddingProblem(tables=[(3, 2)], batch=1, bag_length=2, weighted=True)
    solution, weights = mi.find_embedding(problem, handle(workspace_limit=80)), [np.ones((3, 2), np.float32)]

    def pooled(count):
        return solution(weights, np.zeros(count, int), np.array([0, count]), np.ones(count, np.float32))

    assert solution.workspace == 16
    assert [pooled(count)[0, 0] for count in (0, 10, 3)] == [0, 10, 3]
    with pytest.raises(mi.BadOperand, match="88 bytes of workspace"):
        pooled(11)


def test_an_empty_batch_runs_no_solver():
    problem = mi.EmbeddingProblem(tables=[(3, 2)], batch=0)
    pooled = mi.find_embedding(problem, handle())(
        [np.ones((3, 2), np.float32)], np.zeros(0, int), np.zeros(1, int)
    )
    assert pooled.shape == (0, 2)


def test_a_command_buffer_runs_an_embedding_eagerly():
    given = arguments()
    buffer = mi.CommandBuffer(session := handle(), capture="+convolution", min_size=1)
    buffer.add(mi.find_embedding(PROBLEM, session), **given)
    buffer.run()
    assert [segment.captured for segment in buffer.segments] == [False]
    np.testing.assert_array_equal(np.concatenate([table.ravel() for table in given["weights"]]), step())


def test_tuning_catches_a_lost_update_in_a_table_too_large_to_check_whole():
    problem = mi.EmbeddingProblem(tables=[(checker.WHOLE_REFERENCE_BYTES // 16, 4)], batch=4, direction="bwd")
    with handle(Idle) as session:
        (report,) = mi.tune(problem, session).problems
        assert [(failure.solver, failure.outcome) for failure in report.failures] == [("Idle", "wrong")]
        mi.testing.assert_picks(problem, EmbeddingByReference, session, source="find-db")


def test_check_solver_has_embedding_problems_of_its_own():
    assert mi.testing.check_solver(EmbeddingByReference) > 20
    with pytest.raises(AssertionError, match="Idle"):
        mi.testing.check_solver(Idle)


def test_the_command_line_finds_tunes_and_runs_embeddings(tmp_path):
    workload = ('{"tables": [[900, 64]], "batch": 32, "direction": "all"}', "--db", tmp_path / "find.db")
    picks = ["CpuEmbeddingGeneral", "CpuEmbeddingRowwise"]
    assert [(one["solver"], one["source"]) for one in data("find", *workload)] == [(p, "wti") for p in picks]
    assert "Rowwise" in invoke("explain", "dlrm").stdout
    invoke("tune", *workload, "--html", tmp_path / "report.html")
    assert [(one["source"], one["passed"]) for one in data("run", *workload)] == [("find-db", True)] * 2
    assert all(one["entries"] for one in data("db", "show", *workload))
    assert data("db", "check", *workload[1:]) == []
    assert data("bundle", tmp_path / "shipped", *workload[1:])["problems"] == 2
    assert data("db", "remove", *workload)["records"] == 2
    assert "MIOpenDriver" not in invoke("explain", "dlrm", "--target", "gfx942").stdout


class WideIndicesOnly(EmbeddingByReference):
    def GetSolution(self, ctx, problem, config):
        run = super().GetSolution(ctx, problem, config)
        return lambda weights, indices, *rest, **more: run(
            weights, indices * (indices.itemsize == 8), *rest, **more
        )


def test_check_solver_tries_other_calls_than_the_typical_one():
    with pytest.raises(AssertionError, match="int32"):
        mi.testing.check_solver(WideIndicesOnly)


def test_copying_a_large_table_is_never_silent():
    solution = mi.find_embedding(mi.EmbeddingProblem(tables=[(1 << 20, 4)], batch=1), handle())
    with pytest.warns(mi.PerformanceWarning, match=r"weights\[0\] is strided"):
        solution([np.zeros((1 << 20, 5), np.float32)[:, :4]], np.array([7]), np.array([0, 1]))


def test_an_empty_workload_runs():
    assert all(one["passed"] for one in data("run", "emb-1x600000x64-b0-l1-sum-fp32-fp32-bwd-sgd"))
