"""Small models, and the comparison of an optimised one with its original."""

import pytest
import torch
from torch import nn

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")],
    ),
]


def norm(channels, kind=nn.BatchNorm2d):
    layer = kind(channels)
    with torch.no_grad():
        for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
            tensor.uniform_(0.5, 1.5)
    return layer


class Net(nn.Module):
    """A stem, a pool, a residual block and a classifier."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1, bias=False), norm(16), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        )
        self.first, self.second, self.norm = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 1), norm(16)
        self.head = nn.Linear(16, 5)
        self.eval()

    def forward(self, x, scale=1.0):
        if not isinstance(x, torch.Tensor) or x.shape[1] != 3:
            raise ValueError("needs three channels")
        x = self.stem(x)
        y = self.norm(self.second(self.first(x).relu()))
        y += x
        return self.head(torch.relu_(y).view(len(x), 16, -1).mean(-1)) * scale


class Around(nn.Module):
    def __init__(self, then, extra=None):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)
        self.then, self.extra = then, extra
        self.eval()

    def forward(self, x):
        return self.then(self, x, self.second(self.first(x)))


def image(side=12, batch=2, device="cpu", seed=0):
    return torch.randn(batch, 3, side, side, generator=torch.Generator().manual_seed(seed)).to(device)


def assert_close(ours, theirs, tolerance=None):
    tolerance = tolerance or {torch.float32: 2e-4, torch.float64: 1e-12}.get(theirs.dtype, 4e-2)
    if theirs.is_cuda:
        tolerance = max(tolerance, 5e-3)  # PyTorch's default is tf32
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=tolerance * (theirs.abs().max().item() if theirs.numel() else 0)
    )


def assert_same_results(fast, model, *inputs, calls=3, **keywords):
    """The first call runs straight through, the second records, and later ones replay."""
    with torch.no_grad():
        expected = model(*inputs, **keywords)
        for _ in range(calls):
            assert_close(result := fast(*inputs, **keywords), expected)
    return result, expected


def entries_of(fast):
    """What the whole model keeps for each signature."""
    return list(fast._session.units[id(fast._model)].region._state.executor.variants.values())


def recordings_of(fast):
    return len({entry.source for entry in entries_of(fast)})


def operators_of(fast, *inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, torch.no_grad():
        fast(*inputs)
    return {event.name for event in profile.events()}


def fusions(fast):
    return {
        layer.name: layer.problem and layer.problem.fusion and layer.problem.fusion.steps
        for layer in fast.report()
    }
