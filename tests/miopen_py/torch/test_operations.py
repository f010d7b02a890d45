"""An operation that we do not know costs only itself, and a break only splits the graph."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import miopen_py as mi
from miopen_py.graph.steps import Call
from miopen_py.torch import compat, optimize, problems_of
from torch_models import (
    DEVICES,
    Around,
    Net,
    assert_close,
    assert_same_results,
    entries_of,
    fusions,
    image,
    norm,
)


def opaque(fast):
    return {s.operation.name for e in entries_of(fast) for s in e.program.steps if isinstance(s, Call)}


TYPED = [
    lambda y: (2 - y) / 3 * y.abs().add(1).rsqrt() - y.square() ** 0.5 + 1 / (2 + y.cos()),
    lambda y: F.mish(y) + F.softplus(y, 2, 1) + F.hardsigmoid(y) + F.gelu(y, approximate="tanh"),
    lambda y: torch.maximum(y.clamp(-0.2, 0.3), y.mean(1, keepdim=True)).clamp(min=0.1),
    lambda y: F.prelu(y, torch.arange(4.0, device=y.device)),
    lambda y: F.avg_pool2d(y, 3, 2, 1, True, False) + F.max_pool2d(y, 3, 2, 1, ceil_mode=True),
    lambda y: y.sum((0, 2)).sum(-1) + y.amax((0, 2, 3)) + F.adaptive_max_pool2d(y, 1).mean(0).flatten(),
    lambda y: F.silu(F.group_norm(y, 2)) + F.instance_norm(y),
    lambda y: F.layer_norm(y.permute(0, 2, 3, 1), (4,), torch.full((4,), 2.0, device=y.device)),
    lambda y: F.rms_norm(y.flatten(2).transpose(1, 2), (4,), eps=1e-3).relu(),
    lambda y: F.interpolate(y, scale_factor=3) + F.interpolate(y, scale_factor=3.0, mode="bilinear"),
    lambda y: F.interpolate(y, (7, 17)) + F.interpolate(y, (7, 17), mode="bilinear", align_corners=True),
    lambda y: torch.cat([y, y.relu()[:, 1:3], y.mean(1, keepdim=True)], 1).transpose(1, 3).contiguous(),
    lambda y: torch.cat(y.chunk(2, 1)[::-1], -1),
    lambda y: F.pad(y, (1, 2, 3, 0), "reflect") + F.pad(y, (1, 2, 3, 0), value=2.0),
    lambda y: y.unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2).half().float(),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", TYPED)
def test_what_our_own_solvers_run(function, device):
    model = Around(lambda self, x, y: function(y)).to(device)
    fast = optimize(model)
    for side in (12, 9):
        with torch.no_grad():
            expected = model(x := image(side, device=device))
            for _ in range(3):
                assert_close(fast(x), expected, 2e-3)
    assert (fast.report().untraced, opaque(fast)) == ({}, set())


def assigns(y):
    out = torch.zeros(2, 6, 12, 12, device=y.device)
    out[:, 1:5] = y
    early = out * 2
    out[:, 0].add_(y[:, 1])
    out.masked_fill_(out > 0.3, 0.3)
    return out + early


def through_a_view(y):
    before, flat = y.tanh(), y.view(2, -1)
    flat[:, ::3] *= 2
    return y + before


def builds_a_mask(y):
    mask = torch.zeros(12, device=y.device)
    first = y + mask
    mask[3:] = 5
    return first + mask


def asserts(y):
    torch._assert(y.dim() == 4, "rank")
    assert not y.isnan().any()
    return y


def casts(y):
    with torch.autocast(y.device.type, torch.bfloat16):
        return y @ y


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        lambda y: F.scaled_dot_product_attention(y, y.relu(), y),
        lambda y: torch.einsum("nchw,nkhw->nck", y, y).softmax(-1),
        lambda y: torch.where(y > 0, y, y * y.cumsum(2))[:, [0, 2]].sort(1).values,
        lambda y: torch.view_as_real(torch.view_as_complex(y.reshape(2, -1, 2)) * 1j),
        lambda y: y.gather(1, y.argmax(1, keepdim=True)).roll(1, 2),
        lambda y: F.conv2d(y, y[:, :, :3, :3]),
        lambda y: F.pixel_shuffle(y, 2).sum(),
        assigns,
        through_a_view,
        builds_a_mask,
        asserts,
        casts,
    ],
)
def test_what_stays_in_the_graph_as_opaque(function, mode, device):
    model = Around(lambda self, x, y: function(y)).to(device)
    fast = optimize(model)
    with mode(), warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("error", mi.Warning)
        for seed in range(4):
            assert_close(fast(x := image(seed=seed, device=device)), model(x))
    assert fast.report().untraced == {}
    assert all(layer.solver for layer in fast.report())


@torch.no_grad()
def test_a_branch_on_contents_is_tested_again_at_every_call():
    model = Around(lambda self, x, y: y if x.sum() > 0 else -y)
    fast, x = optimize(model), image().abs()
    assert_same_results(fast, model, x)
    assert fast.report().untraced == {}
    for sign in (-1, 1, -1):
        assert_same_results(fast, model, sign * x)
    assert "contents" in fast.report().untraced[""]


@pytest.mark.parametrize(
    "function",
    [lambda x, y: (y / 2).add_(x), lambda x, y: F.layer_norm(y, (8,)), lambda x, y: y.view(1, 256)],
)
@torch.no_grad()
def test_a_new_size_that_pytorch_refuses_is_refused(function):
    class Model(nn.Conv2d):
        def forward(self, x, y):
            return function(x, super().forward(y))

    fast = optimize(Model(4, 4, 1).eval())
    fast(torch.rand(1, 4, 8, 8), torch.rand(1, 4, 8, 8))
    with pytest.raises(RuntimeError):
        fast(torch.rand(2, 4, 6, 6), torch.rand(1, 4, 6, 6))


@torch.no_grad()
def test_calls_that_never_repeat_stop_being_recorded():
    model = Around(lambda self, x, y: y * x.shape[-1])
    fast = optimize(model)
    for side in range(5, 14):
        assert_same_results(fast, model, image(side), calls=1)
    assert len(entries_of(fast)) == 5
    assert all(layer.solver is None and "never repeat" in layer.reason for layer in fast.report())
    assert_same_results(fast, model, image(13))
    assert fusions(fast) == {"first": ("bias",), "second": ("bias",)}

    model = Around(lambda self, x, y: self.extra(x) * self.gain, Net())
    fast = optimize(model)
    for model.gain in range(1, 9):
        assert_same_results(fast, model, image(), calls=1)
    assert fusions(fast)["extra.stem.0"] == ("bias", "relu")
    assert_same_results(fast, model, image(), calls=6)
    assert fast.report().untraced == {}


@torch.no_grad()
def test_a_new_size_keeps_the_graphs_around_the_modules_that_read_it():
    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                *[m for _ in range(40) for m in (nn.Conv2d(3, 3, 1), norm(3), nn.Tanh())]
            )

        def forward(self, x):
            return F.interpolate(self.body(x[..., ::2, :]), x.shape[-2:])

    fast = optimize(model := Segmenter().eval())
    for side in (12, 9, 10, 11):
        assert_same_results(fast, model, image(side), calls=1)
    assert "sizes" in fast.report().untraced[""]
    assert (len(entries_of(fast)), set(fusions(fast).values())) == (1, {("bias", "tanh")})
    assert_same_results(fast, model, image(10), calls=2)
    assert fast.report().untraced == {}


@pytest.mark.parametrize("convolves", [False, True])
@torch.no_grad()
def test_a_long_tail_of_small_operations_is_watched_only_if_it_has_a_convolution(convolves):
    watched = []

    def tail(self, x, y):
        watched.append(bool(compat.function_modes()))
        y = F.conv2d(y, self.second.weight) if convolves else y
        for _ in range(1100):
            y = y.abs()
        return y

    fast = optimize(Around(tail))
    for _ in range(7):
        fast(image())
    assert watched[-1] == convolves
    assert all(layer.solver for layer in fast.report())


class Peek(nn.Module):
    def forward(self, x):
        return x / type(x.abs().max().item())(2)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_break_in_a_sequence_leaves_both_sides_fused(hooked):
    middle, seen = nn.Identity() if hooked else Peek(), []
    middle.register_forward_hook(lambda module, x, y: seen.append(module)) if hooked else None
    halves = [[nn.Conv2d(c, 4, 3), norm(4), nn.ReLU()] for c in (3, 4)]
    model = nn.Sequential(*halves[0], middle, *halves[1]).eval()
    assert_same_results(fast := optimize(model), model, image(), calls=2)
    assert fusions(fast) == {"0": ("bias", "relu"), "4": ("bias", "relu")}
    assert seen == [middle] * 3 * hooked
    assert set(problems_of(model, image())) == {layer.problem for layer in fast.report()}


class Masked(nn.Module):
    def __init__(self, use, integers):
        super().__init__()
        self.use, self.plain = use, nn.Conv2d(32, 32, 3, padding=1)
        self.register_buffer("counter", torch.full((32, 32, 3, 3), 1.0 if integers else 0.3))
        self.eval()

    def forward(self, x, mask):
        return self.use(self.plain(x), F.conv2d(mask, self.counter, padding=1))


@pytest.mark.parametrize(
    ("use", "integers", "training"),
    [
        (lambda y, seen: y * seen.clamp(0, 1) / (seen + 1e-8), False, False),
        (lambda y, seen: y.masked_fill(seen * 2 == 0, 0), False, False),
        (lambda y, seen: y * seen.sign(), True, True),
    ],
)
@torch.no_grad()
def test_exact_zeros_survive(use, integers, training):
    model = Masked(use, integers).train(training)
    fast = optimize(model)
    for side in (48, 48, 48, 40):
        x, mask = torch.randn(1, 32, side, side), torch.ones(1, 32, side, side)
        mask[..., 9:30, 11:33] = 0
        assert_close(fast(x, mask), model(x, mask))
    assert {layer.name: "Winograd" in layer.solver for layer in fast.report()} == {"plain": True, "": False}


@torch.no_grad()
def test_an_activation_before_a_divisor_keeps_winograd_and_strict_accuracy_never_has_it():
    model, x = Masked(lambda y, seen: y / (1 + seen.sigmoid()), False), torch.randn(1, 32, 48, 48)
    for accuracy in (None, "strict"):
        assert_same_results(fast := optimize(model, accuracy=accuracy), model, x, x + 1)
        assert {"Winograd" in layer.solver for layer in fast.report()} == {accuracy is None}
    with pytest.raises(mi.BadSetting, match="accuracy"):
        optimize(model, accuracy="exact")


class Coder(Net):
    def decode(self, x):
        return {"sample": self.norm(self.second(self.stem(x)))}


@torch.no_grad()
def test_other_methods_are_optimised_and_the_wrapper_passes_for_its_model():
    model = Coder()
    fast = optimize(model)
    for _ in range(3):
        assert_close(fast.decode(image())["sample"], model.decode(image())["sample"])
    assert fusions(fast) == {"stem.0": ("bias", "relu"), "first": None, "second": ("bias",)}
    assert isinstance(fast, Coder) and isinstance(copy.deepcopy(fast), mi.torch.OptimizedModule)


def test_a_registry_needs_solvers_only_for_the_convolutions():
    own = [type(s) for s in mi.Registry.builtin().solvers("cpu") if s.name in ("CpuNaive", "CpuUnfused")]
    model = Around(lambda self, x, y: F.group_norm(F.max_pool2d(y, 2), 2))
    assert_same_results(fast := optimize(model, mi.Handle(registry=mi.Registry(own))), model, image())
    assert (fast.report().untraced, {layer.solver for layer in fast.report()}) == ({}, {"CpuUnfused"})


def test_an_excluded_operation_leaves_the_layers_to_run_one_by_one():
    model = Around(lambda self, x, y: F.max_pool2d(y, 2))
    assert_same_results(fast := optimize(model, mi.Handle(exclude=["CpuPool"])), model, image())
    assert "no solver takes its" in fast.report().untraced[""]


def test_a_model_that_runs_none_of_our_kernels_warns_once():
    fast = optimize(Net().double())
    with pytest.warns(mi.PerformanceWarning, match="float64") as caught, torch.no_grad():
        for _ in range(3):
            fast(image().double())
    assert len(caught) == 1


def test_benchmark_names_each_step_and_what_pytorch_runs(monkeypatch):
    monkeypatch.setattr("miopen_py.torch.benchmark._SECONDS", 0)
    result = optimize(Around(lambda self, x, y: y.cumsum(1))).benchmark(image())
    assert result.speedup == result.original_ms / result.optimized_ms
    assert result.error < 1e-5
    rows = {line.split()[0]: line for line in str(result).splitlines()}
    assert "Cpu" in rows["second"] and "PyTorch" in rows["cumsum"]


def test_without_a_private_call_models_run_layer_by_layer(monkeypatch):
    assert compat.missing == []
    monkeypatch.setattr(compat, "missing", ["torch._C._gone"])
    assert_same_results(fast := optimize(model := Net()), model, image())
    assert all(layer.solver and "torch._C._gone" in layer.reason for layer in fast.report())
