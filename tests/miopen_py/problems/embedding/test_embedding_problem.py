import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import embedding_cases
import miopen_py as mi

SMALL = {"tables": [(5, 4), (7, 8)], "batch": 3}


def test_shapes_follow_the_features():
    problem = mi.EmbeddingProblem(**SMALL, feature_table_map=np.array([1, 0, 1]), pooling="MEAN")
    assert (problem.dims, problem.columns, problem.output_shape) == ((8, 4, 8), (0, 8, 12), (3, 20))
    assert problem.key == "emb-1x5x4+1x7x8-map1.0.1-b3-l20-mean-fp32-fp32-fwd"
    assert pickle.loads(pickle.dumps(problem)) == problem
    assert mi.EmbeddingProblem(**SMALL).replace(tables=[(9, 4)] * 3).feature_table_map == (0, 1, 2)


@pytest.mark.parametrize(
    ("optimizer", "shapes"),
    [("sgd", [(0,), (0,)]), ("adagrad", [(5, 4), (7, 8)]), ("rowwise_adagrad", [(5,), (7,)])],
)
def test_new_state(optimizer, shapes):
    state = mi.EmbeddingProblem(**SMALL, optimizer=optimizer).new_state()
    assert [(array.shape, array.dtype, array.any()) for array in state] == [
        (s, "float32", False) for s in shapes
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tables": []}, "tables must list"),
        ({"tables": (5, 4)}, r"tables\[0\] must be \(rows, dim\)"),
        ({"tables": [(5, 4), (0, 4)]}, r"rows of tables\[1\]"),
        ({"tables": [(5, 4.0)]}, r"dim of tables\[0\] must be an integer"),
        ({"tables": range(10**30)}, "more than 65536"),
        ({"feature_table_map": [0, 2]}, r"feature_table_map\[1\] must be between 0 and 1"),
        ({"batch": -1}, "batch"),
        ({"pooling": "mean", "weighted": True}, "mean.*per-sample weights"),
        ({"weights_dtype": "bf16"}, "weights_dtype must be one of fp32, fp16"),
        ({"direction": "wrw"}, "direction"),
        ({"optimizer": "adam"}, "optimizer"),
        ({"bounds": "none"}, "bounds"),
    ],
)
def test_impossible_problems_are_named(changes, cause):
    with pytest.raises(mi.BadProblem, match=cause):
        mi.EmbeddingProblem(**SMALL | changes)


@given(st.integers(0, 10**6))
def test_a_key_gives_back_the_same_work(seed):
    problem, _ = embedding_cases.random_case(seed, batch=1, bag_length=1)
    again = mi.EmbeddingProblem.from_key(problem.key.upper())
    assert (again.key, again.operands) == (problem.key, problem.operands)
    assert again.rounds_stochastically == problem.rounds_stochastically


def test_many_tables_have_a_short_key_of_their_own():
    first, second = (mi.EmbeddingProblem(tables=[(n + r, 4) for r in range(2000)], batch=1) for n in (1, 2))
    assert first.key != second.key and len(first.key) < 100
    with pytest.raises(mi.BadProblem, match="digest"):
        mi.EmbeddingProblem.from_key(first.key)


@pytest.mark.parametrize("seed", range(12))
def test_the_sampled_reference_is_the_whole_one(seed):
    problem, inputs = embedding_cases.random_case(seed, bag_length=4)
    problem = problem._fitted(problem._call_shape(inputs))
    for name, whole in problem.reference(inputs).items():
        indices = np.random.default_rng(seed).integers(0, whole.size, 20)
        np.testing.assert_allclose(
            problem.reference_at(inputs, name, indices), whole.flat[indices], atol=1e-12
        )


def test_a_workload_file_keeps_every_field(tmp_path):
    problems = [
        embedding_cases.random_case(seed, bounds="ignore" if seed % 2 else "fatal")[0] for seed in range(9)
    ]
    problems += [
        mi.EmbeddingProblem(tables=[(r, 4) for r in range(1, 900)], batch=2),
        *mi.load_workload("vgg16"),
    ]
    mi.save_workload(problems, tmp_path / "mixed.txt")
    assert mi.load_workload(tmp_path / "mixed.txt") == problems


def test_overrides():
    assert [problem.direction for problem in mi.load_workload("dlrm")] == ["fwd"] * 3 + ["bwd"] * 3
    changed = mi.load_workload("DLRM", batch=7, dtype="bf16", layout="NHWC", direction="bwd")
    assert {(p.batch, p.weights_dtype, p.grad_dtype, p.direction, n) for p, n in changed.items()} == {
        (7, "fp32", "bf16", "bwd", 1)
    }
    with pytest.raises(mi.BadProblem, match="direction must be one of fwd, bwd"):
        mi.load_workload("dlrm", direction="wrw")
    with pytest.raises(mi.BadProblem, match="direction must be one of"):
        mi.load_workload("dlrm", direction="all,sideways")
