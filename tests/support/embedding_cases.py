"""Embedding cases for any target: FBGEMM's recordings, and seeded awkward problems.

embedding-golden.json was recorded from fbgemm-gpu-cpu 1.8.0 (Meta, BSD licence).
"""

import json
from pathlib import Path

import numpy as np

import miopen_py as mi
from miopen_py.execution import calls

GOLDEN = json.loads(Path(__file__).with_name("embedding-golden.json").read_text())["cases"]


def golden_problem(case, direction):
    return mi.EmbeddingProblem(
        tables=[(table["rows"], table["dim"]) for table in case["tables"]],
        batch=case["B"],
        feature_table_map=case["feature_table_map"],
        pooling=case["pooling"],
        weighted=case["steps"][0]["per_sample_weights"] is not None,
        weights_dtype=case["emb_dtype"],
        grad_dtype=case["grad_dtype"],
        direction=direction,
        optimizer=case["optimizer"],
        weight_decay_mode=case["weight_decay_mode"],
        bounds=case["bounds_check_mode"],
    )


def to_host(runtime, array):
    return runtime.gather(array, np.arange(int(np.prod(array.shape)))).reshape(tuple(array.shape))


def check_golden(case, handle, solver=None):
    runtime = handle.target.runtime
    forward, backward = (
        mi.find_embedding(golden_problem(case, direction), handle, solver=solver)
        for direction in ("fwd", "bwd")
    )

    def up(values, dtype):
        return None if values is None else runtime.upload(np.array(values, mi.numpy_dtype(dtype)))

    def same(array, expected):
        np.testing.assert_allclose(to_host(runtime, array), expected, rtol=0, atol=case["atol"])

    weights = [up(table, case["emb_dtype"]) for table in case["initial_weights"]]
    state = [runtime.upload(array) for array in backward.problem.new_state()]
    for step in case["steps"]:
        expected = step["expected"]
        bags = (
            up(step["indices"], "int64"),
            up(step["offsets"], "int64"),
            up(step["per_sample_weights"], "fp32"),
        )
        same(forward(weights, *bags), expected["output"])
        gradient = backward(
            weights,
            *bags,
            grad_output=up(step["grad_output"], case["grad_dtype"]),
            state=state,
            lr=case["learning_rate"],
            eps=case["eps"],
            weight_decay=case["weight_decay"],
        )
        if expected["grad_per_sample_weights"] is None:
            assert gradient is None
        else:
            same(gradient, expected["grad_per_sample_weights"])
        for array, values in zip(
            [*weights, *state], expected["weights"] + (expected["state"] or []), strict=False
        ):
            same(array, values)


def random_case(seed, **fixed):
    """A small problem with inputs by operand name: odd dims, shared and unused tables, empty bags, pruned
    rows, a hot row, and sometimes indices before the first bag. `fixed` overrides the problem's fields."""
    rng = np.random.default_rng(seed)

    def any_of(*choices):
        return choices[rng.integers(len(choices))]

    tables = fixed.get("tables") or [
        (any_of(1, 7, 50, 300), any_of(1, 3, 4, 12, 20, 64, 100, 128, 260)) for _ in range(any_of(1, 2, 4))
    ]
    weighted = fixed.get("weighted", fixed.get("pooling") != "mean" and any_of(False, True))
    fields = {
        "tables": tables,
        "batch": any_of(1, 3, 17),
        "feature_table_map": any_of(None, rng.integers(0, len(tables), len(tables) + 1)),
        "pooling": "sum" if weighted else any_of("sum", "mean"),
        "weighted": weighted,
        "weights_dtype": any_of("fp32", "fp16"),
        "grad_dtype": any_of("fp32", "fp16", "bf16"),
        "direction": any_of("fwd", "bwd", "bwd"),
        "optimizer": any_of("sgd", "adagrad", "rowwise_adagrad", "rowwise_adagrad"),
        "weight_decay_mode": any_of("none", "l2", "decouple"),
        "stochastic_rounding": any_of(False, True),
        "bag_length": any_of(0, 1, 1, 4, 4, 4, 30, 30),
    }
    problem = mi.EmbeddingProblem(**fields | fixed)
    inputs = problem.sample(rng)
    indices, lead = inputs["indices"], any_of(0, 0, 3)
    indices[rng.random(len(indices)) < any_of(0, 0.5)] = 0
    indices[rng.random(len(indices)) < any_of(0, 0.2)] = -1
    inputs["indices"] = np.append(np.full(lead, 2**31 - 1), indices).astype(any_of(np.int32, np.int64))
    inputs["offsets"] = (inputs["offsets"] + lead).astype(any_of(np.int32, np.int64))
    if problem.weighted:
        inputs["per_sample_weights"] = rng.standard_normal(len(inputs["indices"]), np.float32)
    return problem, inputs


def results_of(solution, handle, inputs):
    """Calls the solution on copies of the inputs; gives what it wrote, as float64 by operand name."""
    problem, runtime = solution.problem, handle.target.runtime
    arrays = {name: runtime.upload(v) for name, v in inputs.items() if isinstance(v, np.ndarray)}
    arguments = {name: value for name, value in inputs.items() if name not in arrays}
    for name, operands in calls.parameters(problem).items():
        arguments[name] = [arrays[o.name] for o in operands] if operands[0].group else arrays[name]
    if written := calls.result(problem._fitted(problem._call_shape(arguments))):
        arguments["out"] = arrays[written.name] = runtime.allocator(written)()
        runtime.poison(arguments["out"])
    solution(**arguments)
    for operand in problem.operands:
        if operand.access == "read":
            np.testing.assert_array_equal(
                to_host(runtime, arrays[operand.name]), inputs[operand.name].astype(np.float64)
            )
    return {o.name: to_host(runtime, arrays[o.name]) for o in problem.operands if o.access != "read"}


def check_case(solution, handle, inputs):
    problem, results = solution.problem, results_of(solution, handle, inputs)
    for name, expected in problem.reference(inputs).items():
        operand = next(operand for operand in problem.operands if operand.name == name)
        limit = problem.tolerance("strict", operand) * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(
            results[name], expected, rtol=0, atol=limit, err_msg=f"{name} of {problem}"
        )
