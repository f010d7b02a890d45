"""Results lie in memory as PyTorch's do, so that a caller may `view` them."""

import random

import pytest
import torch
from torch import nn

from miopen_py.torch import optimize
from torch_models import assert_close, norm


class Apply(nn.Module):
    def __init__(self, function, *inner):
        super().__init__()
        self.function, self.inner = function, nn.Sequential(*inner)

    def forward(self, x):
        return self.function(x, self.inner)


def random_order(rng, rank):
    shuffled = rng.sample(range(rank), rank)
    return rng.choice([[*range(rank)], [0, *range(2, rank), 1], [0, *range(2, rank), 1], shuffled])


def random_model(rng, rank, channels):
    def kind(name):
        return getattr(nn, f"{name}{rank}d")

    def convolution(c, k):
        side, groups = rng.choice([1, 3]), rng.choice([1, 1, c]) if c == k else 1
        layer = kind(rng.choice(["Conv", "Conv", "ConvTranspose"]))(c, k, side, 1, side // 2, groups=groups)
        order = random_order(rng, rank + 2) if rng.random() < 0.3 else [*range(rank + 2)]
        layer.weight.data = torch.empty_permuted(layer.weight.shape, order).copy_(layer.weight.data)
        return layer

    steps = [
        lambda c: norm(c, kind("BatchNorm")),
        lambda c: rng.choice([nn.ReLU(), nn.GELU(), nn.Hardswish(), nn.SiLU(), nn.ReLU6()]),
        lambda c: kind("MaxPool")(3, 2, 1),
        lambda c: kind("AdaptiveAvgPool")(rng.choice([1, 2])),
        lambda c: nn.Upsample(scale_factor=2),
        lambda c: Apply(lambda x, inner: x + inner(x), convolution(c, c)),
        lambda c: Apply(lambda x, inner: inner(x).add_(x), convolution(c, c)),
        lambda c: Apply(lambda x, inner: x.transpose(2, -1)),
        lambda c: Apply(lambda x, inner: x[..., ::2]),
        lambda c: Apply(lambda x, inner: x if x.sum() < 1e9 else -x),  # ends the trace
    ]
    layers = []
    for _ in range(rng.randint(1, 3)):
        layers.append(convolution(channels, channels := rng.choice([1, 4, 4, 6])))
        layers += [step(channels) for step in rng.sample(steps, rng.randint(0, 2))]
    return nn.Sequential(*layers).eval()


def steps_in_memory(tensor):
    """Gaps, as a slice leaves them, are not kept."""
    return sorted((axis for axis, side in enumerate(tensor.shape) if side > 1), key=tensor.stride)


@pytest.mark.parametrize("seed", [*range(12), 185, 395])
def test_random_models_give_pytorchs_format_at_every_size(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank, channels = rng.choice([1, 2, 2, 3, 3]), rng.choice([1, 3, 4])
    model, order = random_model(rng, rank, channels), random_order(rng, rank + 2)
    fast = optimize(model)
    for _ in range(4):
        shape = [rng.choice([1, 2]), channels, *(rng.choice([1, 2, 5, 6]) for _ in range(rank))]
        x = torch.empty_permuted(shape, order).normal_()
        for gradients in (False, False, False, True):
            with torch.set_grad_enabled(gradients):
                ours, theirs = fast(x), model(x)
            assert_close(ours, theirs, 1e-3)
            assert steps_in_memory(ours) == steps_in_memory(theirs), (shape, gradients)
            assert ours.is_contiguous() or not theirs.is_contiguous()
