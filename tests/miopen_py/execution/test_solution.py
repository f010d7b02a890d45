"""What a call accepts and refuses, whichever solver is behind it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import miopen_py as mi
import toys
from numpy_solvers import ByReference

PROBLEM = mi.ConvProblem(n=2, c=4, k=4, size=(6, 6), filter=3, pad=1)
FUSED = PROBLEM.fuse(bias=True, residual=True, activation="relu")


def solve(problem, cls=ByReference):
    return mi.find_convolution(problem, mi.Handle(db=":memory:", registry=mi.Registry([cls])))


def sample(problem, seed=0):
    inputs = problem.sample(np.random.default_rng(seed))
    return inputs, problem.reference(inputs)["out"]


def assert_close(result, expected):
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, atol=1e-4 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "shape", [{"size": (7,)}, {"size": (4, 5), "transposed": True, "output_pad": 1}, {"n": 0}]
)
def test_solvers_see_canonical_problems_and_callers_their_own(direction, layout, shape):
    fields = {"n": 2, "c": 4, "k": 6, "size": (5, 5), "filter": 3, "stride": 2, "groups": 2, **shape}
    problem = mi.ConvProblem(**fields, direction=direction, layout=layout)
    inputs, expected = sample(problem)
    first, second = (inputs[operand.name] for operand in problem.operands[:2])
    assert_close(solve(problem)(first, second), expected)
    out = np.full(expected.shape, np.nan, np.float32)
    assert solve(problem)(first, second, out=out) is out
    assert_close(out, expected)
    if direction != "wrw":
        assert_close(solve(problem).bind(second)(first), expected)


def test_read_only_strided_and_unaligned_inputs_work():
    inputs, expected = sample(PROBLEM)
    x = np.asfortranarray(inputs["x"])
    w = np.frombuffer(b"\0" + inputs["w"].tobytes(), np.float32, offset=1).reshape(PROBLEM.w_shape)
    assert_close(solve(PROBLEM)(x, w), expected)


def test_keyword_operands_and_scales():
    problem = FUSED.replace(size=(6,), filter=3, pad=1, stride=1, dilation=1, output_pad=0)
    inputs, expected = sample(problem)
    x, w = inputs.pop("x"), inputs.pop("w")
    assert_close(solve(problem)(x, w, **inputs), expected)
    assert_close(solve(problem).bind(w)(x, **inputs), expected)


class NeverRuns(ByReference):
    def GetSolution(self, ctx, problem, config):
        return lambda *operands, **keywords: pytest.fail("a kernel ran")


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"x must have shape \(2, 4, 6, 6\)", lambda s, x, w: s(x[:1], w)),
        ("w must have dtype float32", lambda s, x, w: s(x, w.astype(np.float64))),
        ("w must have dtype", lambda s, x, w: s(x, w.astype(">f4"))),
        ("x must be a NumPy array, not list", lambda s, x, w: s(x.tolist(), w)),
        (r"takes \(x, w\), but 1", lambda s, x, w: s(x)),
        ("out must have shape", lambda s, x, w: s(x, w, out=w.copy())),
        ("out is read-only", lambda s, x, w: s(x, w, out=read_only(x.copy()))),
        ("out must be C-contiguous", lambda s, x, w: s(x, w, out=np.asfortranarray(x))),
        ("out overlaps x", lambda s, x, w: s(x, w, out=x)),
        ("out overlaps x", lambda s, x, w: s(x[::-1], w, out=x)),
        ("out overlaps x", lambda s, x, w: s.bind(w)(x, out=x)),
        ("takes no bias", lambda s, x, w: s(x, w, bias=w)),
        ("w must have shape", lambda s, x, w: s.bind(x)),
    ],
)
def test_bad_operands_are_refused_before_any_kernel(message, call):
    inputs, _ = sample(PROBLEM)
    with pytest.raises(mi.BadOperand, match=message):
        call(solve(PROBLEM, NeverRuns), inputs["x"], inputs["w"])


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("needs bias=", lambda given: given.pop("bias")),
        ("bias must have shape", lambda given: given.update(bias=given["bias"][:2])),
        ("conv_scale must be a finite number", lambda given: given.update(conv_scale="2")),
        ("out overlaps residual", lambda given: given.update(out=given["residual"])),
    ],
)
def test_bad_keywords_are_refused(message, change):
    inputs, _ = sample(FUSED)
    x, w = inputs.pop("x"), inputs.pop("w")
    change(inputs)
    with pytest.raises(mi.BadOperand, match=message):
        solve(FUSED, NeverRuns)(x, w, **inputs)


def test_an_updated_operand_is_never_copied_or_shared():
    solution = mi.find_convolution(toys.Axpy(4), toys.handle(toys.solver("Only", 1.0)))
    x = np.ones(8, np.float32)
    for y, message in (
        (x.copy()[::2], "contiguous"),
        (read_only(x.copy()[:4]), "read-only"),
        (x[2:6], "overlaps"),
    ):
        with pytest.raises(mi.BadOperand, match=message):
            solution(x[:4], y)


def test_bind_prepares_once_and_keeps_its_own_weights():
    prepared = []

    class Packing(ByReference):
        def GetSolution(self, ctx, problem, config):
            run = super().GetSolution(ctx, problem, config)
            return mi.Plan(
                run,
                prepare=lambda w: prepared.append(1) or [w],
                run_prepared=lambda x, packed, *others: run(x, packed[0], *others),
            )

    inputs, expected = sample(PROBLEM)
    bound = solve(PROBLEM, Packing).bind(inputs["w"])
    inputs["w"][...] = 0
    for _ in range(2):
        assert_close(bound(inputs["x"]), expected)
    assert prepared == [1]


def test_a_plain_solver_never_receives_a_fused_problem():
    class Plain(ByReference):
        problem_type = mi.ConvProblem

    with pytest.raises(mi.NoSolution, match=r"none takes this kind of problem \(FusedConvProblem\)"):
        solve(FUSED, Plain)


def test_a_run_that_raises_is_named():
    class Raises(ByReference):
        def GetSolution(self, ctx, problem, config):
            return lambda *operands: 1 / 0

    inputs, _ = sample(PROBLEM)
    with pytest.raises(mi.SolverError, match=r"Raises failed.*ZeroDivisionError"):
        solve(PROBLEM, Raises)(inputs["x"], inputs["w"])


def test_a_solution_is_immutable():
    solution = solve(PROBLEM)
    solution.config["tile"] = 3
    assert solution.config == {}
    with pytest.raises(AttributeError):
        solution.solver = "Other"


def test_threads_find_and_call_at_once():
    handle = mi.Handle(db=":memory:")

    def work(seed):
        problem = PROBLEM.replace(n=1 + seed % 3, c=16, k=16, size=(20, 20))
        inputs, expected = sample(problem, seed)
        for _ in range(10):
            assert_close(mi.find_convolution(problem, handle)(inputs["x"], inputs["w"]), expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))


def test_constant_weights_use_the_plain_record_without_its_time():
    handle = mi.Handle(db=":memory:", registry=mi.Registry.builtin(ByReference))
    toys.record(handle, PROBLEM, ("CpuNaive", 1.0))
    solution = mi.testing.assert_picks(
        PROBLEM.replace(constant_weights=True), "CpuNaive", handle, source="find-db"
    )
    assert solution.time_ms is None


class Producing(ByReference):
    """Its `produce` is off by `error`, which shows which entry ran."""

    error = 0

    def GetSolution(self, ctx, problem, config):
        run = super().GetSolution(ctx, problem, config)

        def produce(first, second, workspace):
            out = np.empty(problem.operands[2].shape, np.float32)
            run(first, second, out, workspace)
            return out + self.error

        return mi.Plan(run, produce=produce)


class BadlyProducing(Producing):
    error = 100


def test_produce_serves_calls_with_no_out_and_is_checked():
    problem = mi.ConvProblem(n=1, c=2, k=3, size=(5,), filter=2, transposed=True)
    solution = mi.find_convolution(problem, mi.Handle(db=":memory:", registry=mi.Registry([BadlyProducing])))
    x, w = np.ones(problem.x_shape, np.float32), np.ones(problem.w_shape, np.float32)
    written = solution(x, w, out=np.empty(problem.y_shape, np.float32))
    np.testing.assert_array_equal(solution(x, w), written + 100)
    np.testing.assert_array_equal(solution.bind(w)(x), written + 100)
    assert mi.testing.check_solver(Producing, problem) == 1
    with pytest.raises(AssertionError, match="relative error"):
        mi.testing.check_solver(BadlyProducing, problem)
