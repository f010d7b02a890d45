"""On the card: a capture that fails leaves right results, and PyTorch as it was."""

import warnings

import pytest
import torch

import miopen_py as mi

pytestmark = pytest.mark.gpu


def synchronises(x):
    x.add_(1).sum().item()


def refuses_at_once(x):
    if torch.cuda.is_current_stream_capturing():
        raise mi.Error("not in a graph")
    x.add_(1)


def swallows_its_error(x):
    try:
        synchronises(x)
    except RuntimeError:
        return


def assert_pytorch_works():
    assert torch.rand(64, device="cuda").std() > 0
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


@pytest.mark.parametrize("step", [synchronises, refuses_at_once, swallows_its_error])
class TestAFailedCapture:
    def test_in_a_command_buffer(self, card, step):
        x, buffer = torch.zeros(8, device="cuda"), mi.CommandBuffer(card, min_size=1)
        buffer.add(mi.Command(step), x)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(3):
                buffer.run()
        assert [warning.category for warning in caught] == [mi.PerformanceWarning]
        assert x.tolist() == [3] * 8
        assert_pytorch_works()

    def test_in_a_timer(self, card, step):
        x, timer = torch.zeros(8, device="cuda"), card.target.runtime.timer
        step(x)
        with warnings.catch_warnings(action="error"):
            timers = [timer(lambda: x + 1), timer(lambda: step(x)), timer(lambda: x + 2)]
            assert all(0 < measure() < 1000 for measure in timers)
        assert x.tolist() == [3] * 8  # before, to estimate, and to measure
        assert_pytorch_works()
