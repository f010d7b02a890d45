"""Layers that run as one problem, or in another order, give the model's own results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import miopen_py as mi
from blocks import Block, norm
from miopen_py.graph import preparing
from miopen_py.torch import optimize, problems_of


def pointwise(c, k, *after):
    return nn.Sequential(nn.Conv2d(c, k, 1), norm(k), *after)


def excitation(c, linear=False):
    if linear:
        layers = (
            nn.Flatten(),
            nn.Linear(c, 5),
            nn.ReLU(),
            nn.Linear(5, c),
            nn.Sigmoid(),
            nn.Unflatten(1, (c, 1, 1)),
        )
    else:
        layers = nn.Conv2d(c, 5, 1), nn.ReLU(), nn.Conv2d(5, c, 1), nn.Hardsigmoid()
    return Block(lambda x, gate: x * gate(x), nn.Sequential(nn.AdaptiveAvgPool2d(1), *layers))


def bottleneck(*middle, stride=1):
    depthwise = nn.Conv2d(40, 40, 3, stride, 1, groups=40), norm(40), nn.Mish()
    return nn.Sequential(pointwise(8, 40, nn.ReLU6()), *depthwise, *middle, pointwise(40, 8))


def enlarged(x, mode="bilinear"):
    return F.interpolate(x, scale_factor=2, mode=mode)


@pytest.fixture
def handle():
    return mi.Handle("cpu", ":memory:", threads=2)


@torch.no_grad()
def checked(model, handle):
    """The report, after calls at two sizes."""
    fast = optimize(model.eval(), handle)
    for shape in [(2, 8, 12, 10)] * 3 + [(3, 8, 6, 14)] * 2:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), model(x), atol=2e-5, rtol=1e-4)
    return fast.report()


@pytest.mark.parametrize(
    "build",
    [
        lambda: bottleneck(stride=2),
        lambda: Block(lambda x, rest: rest(x.repeat(1, 5, 1, 1)), bottleneck()[1:]),
        lambda: Block(lambda x, block: (x + block(x)).relu(), bottleneck(excitation(40), nn.Dropout())),
        lambda: bottleneck(excitation(40, linear=True)),
    ],
    ids=["strided", "without expansion", "residual", "linear excitation"],
)
def test_a_mobile_block_is_one_problem(build, handle):
    report = checked(build(), handle)
    assert {layer.solver for layer in report} == {"CpuBottleneck"}
    assert all(isinstance(layer.problem, mi.ConvProblem) and layer.problem.n == 3 for layer in report)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, first, bn, gate, last: last(bn(torch.cat([x[:, 1:6], first(x)[:, :3]], 1)).relu()),
        lambda x, first, bn, gate, last: last(gate(first(x))) + x,
        lambda x, first, bn, gate, last: (
            last(F.leaky_relu(bn(x), 0.3)).permute(0, 2, 3, 1) + first(x).permute(0, 2, 3, 1)
        ),
    ],
    ids=["dense", "gated", "preactivated"],
)
def test_a_pointwise_layer_prepares_its_own_input(function, handle):
    model = Block(function, nn.Conv2d(8, 8, 3, padding=1), norm(8), excitation(8), nn.Conv2d(8, 8, 1))
    assert {layer.name: layer.solver for layer in checked(model, handle)}["parts.3"] == "CpuProjection"


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, dw, b: (b(dw(wide := a(x))), wide),
        lambda x, a, dw, b: (b(hidden := dw(a(x))), hidden),
        lambda x, a, dw, b: b(hidden := dw(a(x))) + hidden,
        lambda x, a, dw, b: b(dw(a(x)) * x.mean((2, 3), keepdim=True)),
        lambda x, a, dw, b: b((hidden := dw(x)) * a(dw(hidden).mean((2, 3), keepdim=True))),
        lambda x, a, dw, b: b(dw(a(x)) * x.mean((0, 2), keepdim=True)),
        lambda x, a, dw, b: b(torch.cat([a(x), dw(x)], 2)),
    ],
)
def test_what_only_resembles_a_chain_stays_right(function, handle):
    checked(
        Block(function, pointwise(8, 8), nn.Conv2d(8, 8, 3, padding=1, groups=8), pointwise(8, 8)), handle
    )


def test_the_layers_of_a_chain_are_still_listed_and_may_run_apart():
    model = bottleneck(excitation(40)).eval()
    assert len(problems_of(model, torch.randn(1, 8, 9, 9))) == 5
    report = checked(model, mi.Handle("cpu", ":memory:", exclude=["CpuBottleneck", "CpuProjection"]))
    assert {layer.solver for layer in report} == {"CpuGemm1x1", "CpuDepthwise"}


@pytest.mark.parametrize(
    ("pool", "moves"),
    [
        (nn.AvgPool2d(2), True),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), True),
        (nn.AvgPool2d(3, 2, 1), False),
        (nn.MaxPool2d(2), False),
    ],
)
def test_an_average_goes_before_a_pointwise_layer(pool, moves, handle):
    *_, layer = checked(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), pointwise(8, 6), pool), handle)
    assert (layer.problem.size != (6, 14)) == moves


@pytest.mark.parametrize(
    "join",
    [
        lambda x, low: enlarged(torch.cat([x, x, low(x)], 1)),
        lambda x, low: torch.cat([enlarged(x), enlarged(x * 2, "nearest"), enlarged(low(x))], 1),
        lambda x, low: torch.cat([x, enlarged(F.avg_pool2d(low(x), 2)), x + 1], 1),
    ],
)
def test_an_enlargement_goes_after_a_pointwise_layer(join, handle):
    last = pointwise(24, 12, nn.ReLU())
    model = Block(lambda x, low, last: last(join(x, low)), nn.Conv2d(8, 8, 3, padding=1), last)
    checked(model, handle)
    whole = [p for p in problems_of(model, torch.randn(1, 8, 6, 6)) if p.k == 12]
    assert sum(p.flops for p in whole) < 2 * 24 * 12 * model(torch.randn(1, 8, 6, 6))[0, 0].numel()


@pytest.mark.parametrize("allowance", [0, 1 << 18])
def test_filters_beyond_the_allowance_are_prepared_in_each_call(allowance, handle, monkeypatch):
    monkeypatch.setattr(preparing, "ALLOWANCE_BYTES", allowance)
    layers = nn.Conv2d(8, 64, 3), norm(64), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 200, 1)
    checked(nn.Sequential(*layers), handle)
