"""Command buffers on the CPU, and on a card where there is one."""

import sys

import numpy as np
import pytest

import miopen_py as mi
from miopen_py.execution import command_buffer as buffers
from miopen_py.execution.categories import DEFAULT, enabled
from numpy_solvers import ByReference

PROBLEM = mi.ConvProblem(n=1, c=16, k=16, size=(8, 8), filter=3, pad=1, layout="NHWC").fuse(
    bias=True, activation="tanh"
)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def handle(request):
    if request.param == "gpu" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a card")
    return mi.Handle(request.param, ":memory:", exclude=["vendor"])


class Chain:
    """A buffer of layers, each reading the one before, and the same chain in NumPy."""

    def __init__(self, handle, **options):
        self.runtime, self.solution = handle.target.runtime, mi.find_convolution(PROBLEM, handle)
        self.inputs = PROBLEM.sample(np.random.default_rng(0))
        self.x, self.w, self.bias = (self.runtime.upload(self.inputs[name]) for name in ("x", "w", "bias"))
        self.buffer, self.last, self.model = mi.CommandBuffer(handle, **options), self.x, []

    def convolve(self, count, solution=None):
        for index in range(count):
            command, weights = (
                (solution or self.solution, [self.w])
                if index % 2
                else ((solution or self.solution).bind(self.w), [])
            )
            self.last = self.buffer.add(command, self.last, *weights, bias=self.bias)
            self.model.append(
                lambda x: PROBLEM.reference({"x": x, "w": self.inputs["w"], "bias": self.inputs["bias"]})[
                    "out"
                ]
            )
        return self

    def double(self, wrap=lambda function: function):
        self.buffer.add(wrap(lambda y: y.__imul__(2)), self.last)
        self.model.append(lambda x: 2 * x)
        return self

    def check(self, x=None, seed=1):
        expected = np.random.default_rng(seed).standard_normal(PROBLEM.x_shape, np.float32)
        self.runtime.copy(self.runtime.upload(expected), self.x if x is None else x)
        self.buffer.run()
        for step in self.model:
            expected = step(expected)
        np.testing.assert_allclose(
            self.runtime.gather(self.last, np.arange(expected.size)), expected.ravel(), atol=2e-4
        )

    def shape(self):
        return [(segment.captured, len(segment.commands)) for segment in self.buffer.segments]


def test_runs_of_capturable_commands_form_segments(handle):
    chain = (
        Chain(handle, capture="+convolution").convolve(3).double(mi.Command).convolve(2).double().convolve(4)
    )
    assert chain.shape() == [(True, 6), (False, 1), (False, 4)]
    reasons = [segment.reason for segment in chain.buffer.segments]
    assert (reasons[0], "plain callable" in reasons[1], "min_size is 5" in reasons[2]) == (None, True, True)
    compiles = handle.stats.compiles
    for seed in range(3):
        chain.check(seed=seed)
    assert handle.stats.compiles == compiles
    assert chain.convolve(1).shape()[-1] == (True, 5)
    chain.check(seed=4), chain.check(seed=5)


def test_convolutions_are_off_by_default(handle):
    chain = Chain(handle).convolve(6)
    assert chain.shape() == [(False, 6)]
    assert "+convolution" in chain.buffer.segments[0].reason
    chain.check(seed=1), chain.check(seed=2)
    chain.buffer.replace(chain.x, other := chain.runtime.upload(chain.inputs["x"]))
    chain.check(other, 3), chain.check(other, 4)


def test_operands_are_replaced_with_a_bounded_cache_of_recordings(handle, monkeypatch):
    recorded, record = [], handle.target.runtime.record
    monkeypatch.setattr(handle.target.runtime, "record", lambda steps: recorded.append(1) or record(steps))
    monkeypatch.setattr(buffers, "KEPT_RECORDINGS", 2)
    chain = Chain(handle, capture="+convolution").convolve(5)
    arrays, current = [chain.runtime.upload(chain.inputs["x"]) for _ in range(3)], chain.x
    for seed, (index, recordings) in enumerate([(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)]):
        chain.buffer.replace(current, current := arrays[index])
        chain.check(current, seed), chain.check(current, 10 + seed)
        assert len(recorded) == recordings
    with pytest.raises(mi.BadOperand, match="shape"):
        chain.buffer.replace(current, chain.w)
    with pytest.raises(mi.BadOperand, match="no operand"):
        chain.buffer.replace(chain.x, current)
    chain.check(current)


def test_a_strided_operand_is_read_afresh_by_running_eagerly(handle):
    chain = Chain(handle, capture="+convolution").convolve(6)
    chain.buffer.replace(chain.x, strided := chain.x.swapaxes(1, 2))
    assert chain.shape() == [(False, 1), (True, 5)]
    chain.check(strided, 1), chain.check(strided, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("handle", ["gpu"], indirect=True)
def test_a_command_that_synchronises_falls_back_with_one_warning(handle):
    chain = Chain(handle, capture="+convolution").convolve(5)
    chain.buffer.add(mi.Command(lambda y: y.sum().item()), chain.last)
    with pytest.warns(mi.PerformanceWarning, match="capture failed") as raised:
        chain.check(seed=1), chain.check(seed=2)
    assert (len([w for w in raised if w.category is mi.PerformanceWarning]), chain.shape()) == (
        1,
        [(False, 6)],
    )
    assert chain.last.new_empty(64).uniform_().std() > 0  # PyTorch's generator still works


def test_a_failed_recording_falls_back_with_one_warning():
    class Unrecordable(ByReference):
        def GetTraits(self, ctx, problem, config):
            return mi.Traits(capturable=True)

        def GetSolution(self, ctx, problem, config):
            return mi.Plan(super().GetSolution(ctx, problem, config), launches=lambda *a, **k: 1 / 0)

    handle = mi.Handle(db=":memory:", registry=mi.Registry([Unrecordable, ByReference]))
    chain = Chain(handle, capture="convolution", min_size=2).convolve(2).double().convolve(2)
    chain.convolve(2, mi.find_convolution(PROBLEM, handle, solver="ByReference"))
    with pytest.warns(mi.PerformanceWarning, match="ZeroDivisionError") as raised:
        chain.check(seed=1), chain.check(seed=2)
    assert len(raised) == 1
    assert "capture failed" in chain.buffer.segments[0].reason
    assert "ByReference does not declare" in chain.buffer.segments[-1].reason


def test_a_cpu_replay_does_not_return_to_python_between_commands():
    def python_calls(count):
        chain, calls = Chain(mi.Handle(db=":memory:"), capture="+convolution").convolve(count), []
        chain.check(), chain.check()
        sys.setprofile(lambda frame, event, argument: calls.append(event))
        chain.buffer.run()
        sys.setprofile(None)
        return len(calls)

    assert python_calls(5) == python_calls(20)


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        (None, DEFAULT),
        (" ", set()),
        (" CONVOLUTION , Fusion", {"convolution", "fusion"}),
        ("+convolution,-fusion,-while,+convolution", DEFAULT - {"fusion"} | {"convolution"}),
        ("+convolution,-convolution", DEFAULT),
    ],
)
def test_capture_syntax(capture, expected):
    assert enabled(capture) == expected


@pytest.mark.parametrize("capture", ["+convolution,fusion", "+conv", "fusion,,cudnn", "+", True])
def test_a_malformed_capture_is_named(capture):
    with pytest.raises(mi.BadSetting, match="capture") as raised:
        mi.CommandBuffer(capture=capture)
    assert repr(capture) in str(raised.value)


def test_a_segment_that_grows_drops_its_old_recordings():
    chain = Chain(mi.Handle(db=":memory:"), capture="+convolution", min_size=1)
    for seed in range(3):
        chain.convolve(1).check(seed=seed)
    assert list(chain.buffer._recordings) == [(0, 3)]
