"""A target that compiles in parallel gets a model's kernels in one go."""

import pytest
import torch
from torch import nn

import miopen_py as mi
from miopen_py.torch import optimize


@pytest.fixture
def fast_and_batches(monkeypatch):
    """An optimised model, and the calls of `compile` that brought new kernels."""
    handle, batches = mi.Handle("cpu", ":memory:"), []
    runtime = handle.target.runtime
    compile_kernels = runtime.compile

    def noting(kernels):
        if new := set(kernels).difference(*batches):
            batches.append(new)
        compile_kernels(kernels)

    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 1), nn.Conv2d(16, 16, 3, groups=16))
    with torch.no_grad():
        optimize(nn.Conv2d(3, 3, 1), handle)(torch.randn(1, 3, 4, 4))  # the runtime's own kernels
    monkeypatch.setattr(runtime, "parallel_compiles", 4)
    monkeypatch.setattr(runtime, "compile", noting)
    return optimize(model, handle), batches


def test_inference(fast_and_batches):
    fast, batches = fast_and_batches
    with torch.no_grad():
        fast.eval()(torch.randn(2, 3, 9, 9))
    assert len(batches) == 1


def test_the_backward_pass(fast_and_batches):
    fast, batches = fast_and_batches
    loss = fast(torch.randn(2, 3, 9, 9)).sum()
    forward = len(batches)
    loss.backward()
    assert len(batches) == forward + 1
