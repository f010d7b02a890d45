import itertools
import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import miopen_py as mi
from miopen_py.graph import executor
from miopen_py.torch import optimize, problems_of
from torch_models import (
    DEVICES,
    Net,
    assert_close,
    assert_same_results,
    entries_of,
    fusions,
    image,
    norm,
    recordings_of,
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("capture", [None, "-convolution"])
def test_a_whole_model_is_fused_and_its_outputs_stay_valid(device, capture):
    model = Net().to(device)
    before = repr(model), list(model.state_dict())
    fast = optimize(model, capture=capture)
    inputs = [image(seed=seed, device=device) for seed in range(4)]
    with torch.inference_mode():
        outputs = [fast(x) for x in inputs[:3]]
    with torch.no_grad():
        outputs.append(fast(inputs[3]))
    for x, y in zip(inputs, outputs, strict=True):
        assert_close(y, model(x))
    assert fusions(fast) == {
        "stem.0": ("bias", "relu"),
        "first": ("bias", "relu"),
        "second": ("bias", "residual", "relu"),
    }
    assert {(layer.problem.layout, layer.source) for layer in fast.report()} == {("NHWC", "wti")}
    (entry,) = entries_of(fast)
    assert (entry.replay.captured == len(entry.program.steps)) == (capture is None)
    assert (repr(model), list(fast.state_dict())) == before
    assert all(a is b for a, b in zip(fast.parameters(), model.parameters(), strict=True))
    assert_same_results(fast, model, inputs[0], scale=3.0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=3), (2, 4, 20)),
        (lambda: nn.Conv1d(4, 6, 3, padding="valid", groups=2), (4, 20)),
        (lambda: nn.Conv2d(4, 6, (2, 3), padding="same", padding_mode="reflect"), (2, 4, 7, 8)),
        (lambda: nn.Conv2d(4, 6, 3, 2, 1, padding_mode="circular", bias=False), (4, 7, 8)),
        (lambda: nn.Conv2d(4, 6, 3), (0, 4, 7, 8)),
        (lambda: nn.Conv3d(4, 6, 3, (1, 2, 1), 1), (1, 4, 4, 5, 6)),
        (lambda: nn.ConvTranspose1d(4, 6, 4, 2, 1), (2, 4, 9)),
        (lambda: nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), norm(6)), (2, 4, 5, 6)),
        (lambda: nn.ConvTranspose3d(4, 6, 2, 2), (4, 3, 3, 3)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)), (2, 4, 9)),
        (
            lambda: nn.Sequential(nn.Conv1d(4, 6, 3), norm(6, nn.BatchNorm1d), nn.GELU(), nn.Conv1d(6, 2, 1)),
            (2, 4, 9),
        ),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_every_kind_of_layer(make, shape, training):
    model, x = make().train(training), torch.randn(shape)
    fast = optimize(model)
    ours, theirs = assert_same_results(fast, model, x)
    assert ours.is_contiguous() == theirs.is_contiguous()
    assert all(layer.solver for layer in fast.report())
    assert all(layer.problem.constant_weights != training for layer in fast.report())


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU6(True), "clippedrelu"),
        (nn.LeakyReLU(0.3), "leakyrelu"),
        (nn.ELU(0.5, True), "elu"),
        (nn.SiLU(), "silu"),
        (nn.Hardswish(), "hardswish"),
        (nn.Sigmoid(), "logistic"),
        (nn.Tanh(), "tanh"),
        (nn.GELU("tanh"), None),
        (nn.Hardtanh(), None),
    ],
    ids=str,
)
def test_activations_fuse_only_when_they_are_ours(activation, name):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), activation).eval()
    assert_same_results(fast := optimize(model), model, 10 * image())
    assert fast.report()[0].problem.fusion.activation == name


class Scaled(nn.Module):
    def __init__(self, then, transposed):
        super().__init__()
        self.layer = (nn.ConvTranspose2d if transposed else nn.Conv2d)(3, 12, 1, groups=3, bias=False)
        self.then, self.gain, self.norm = then, nn.Parameter(torch.randn(12, 1, 1)), norm(12)
        self.eval()

    def forward(self, x):
        return self.then(self, self.layer(x)).relu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("then", "steps"),
    [
        (lambda self, y: y * (self.gain.abs() + 1).rsqrt()[None] + self.gain, ("bias", "relu")),
        (lambda self, y: self.norm(0.5 + y).mul_(self.gain) * 3, ("bias", "relu")),
        (lambda self, y: self.gain * y, ("relu",)),
        (lambda self, y: y * self.gain.flatten(), None),  # along the rows, which are as long
        (lambda self, y: torch.add(y, self.gain, alpha=2), ("bias", "relu")),
        (lambda self, y: y * self.gain[None, None], None),
        (lambda self, y: y * self.gain.double(), None),
    ],
)
def test_constants_for_each_channel_fold_into_the_weights(then, steps, transposed, device):
    model = Scaled(then, transposed).to(device)
    fast = optimize(model)
    for _ in range(2):
        with torch.no_grad():
            for _ in range(3):
                assert_close(fast(x := image(device=device)), model(x), 2e-4)
            model.gain.neg_()
    assert fusions(fast) == {"layer": steps}


@pytest.mark.parametrize("device", DEVICES)
def test_memory_formats_autocast_and_to(device):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), norm(16), nn.ReLU(), nn.Conv2d(16, 16, 1)).eval()
    fast = optimize(model, capture="+convolution").to(device)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        ours, theirs = assert_same_results(fast, model, image(device=device).to(memory_format=memory_format))
        assert ours.stride() == theirs.stride()
    with torch.autocast(device, torch.bfloat16):
        assert_same_results(fast, model, image(device=device))
    assert fast.report()[0].problem.dtype == "bf16"
    model.double()
    assert_same_results(fast, model, image(device=device).double())
    assert "float64 is not supported" in fast.report()[0].reason


def step(model, optimiser):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimiser.step()


def train_once(model):
    model.train()(3 * image(seed=5))
    model.eval()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.first.weight.detach().mul_(2),
        lambda model: model.first.weight.data.mul_(2),
        lambda model: setattr(model.first.weight, "data", -model.first.weight.data),
        lambda model: setattr(model.first.weight, "data", model.first.weight.data.transpose(0, 1)),
        lambda model: setattr(model.first, "weight", nn.Parameter(-model.first.weight)),
        lambda model: setattr(model, "first", nn.Conv2d(16, 16, 1).eval()),
        lambda model: setattr(model.norm, "eps", 3.0),
        lambda model: model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()}),
        lambda model: step(model, torch.optim.Adam([model.first.weight], lr=0.1, fused=True)),
        lambda model: model.first.register_forward_hook(lambda module, x, y: -y),
        lambda model: model.norm.train(),
        lambda model: model.first.weight.data[1:].zero_(),
        lambda model: (model.share_memory(), model.first.weight.data.mul_(2)),
        lambda model: nn.utils.parametrize.register_parametrization(
            model.first, "weight", nn.ReLU().eval()
        ).eval(),
        lambda model: model.first.weight.detach()[5, 5].add_(9),
        lambda model: torch.utils.swap_tensors(model.first.weight, nn.Parameter(-model.first.weight.data)),
        train_once,
        lambda model: model.norm.weight.data[10:].zero_(),
        lambda model: model.first.bias.data[12].add_(5),
    ],
)
def test_later_changes_are_noticed(change):
    model = Net()
    before, _ = assert_same_results(fast := optimize(model, capture="+convolution"), model, image())
    change(model)
    after, _ = assert_same_results(fast, model, image())
    assert not torch.allclose(before, after, atol=1e-3)


@pytest.mark.parametrize("announce", [lambda fast: fast.refresh(), lambda fast: fast.train().eval()])
def test_a_hidden_write_needs_refresh_or_a_switch_of_mode(announce):
    model = nn.Conv2d(3, 64, 7).eval()
    before, _ = assert_same_results(fast := optimize(model), model, image())
    model.weight.data[3, 1] += 50
    announce(fast)
    assert not torch.allclose(before, assert_same_results(fast, model, image())[0], atol=1e-3)


class Wrapper(Net):
    def __init__(self, then):
        super().__init__()
        self.then, self.log, self.calls = then, [], 0
        self.recent, self.settings = deque(maxlen=2), SimpleNamespace(scale=1)

    def forward(self, x):
        return self.then(self, x, self.stem(x))


def counts(self, x, y):
    self.calls += 1
    return y * self.calls


kept = []


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        (lambda self, x, y: y * x.sum().item(), "contents"),
        (lambda self, x, y: y[y > 2].sum(), "contents"),
        (lambda self, x, y: self.log.append(y) or y, "changes"),
        (lambda self, x, y: kept.append(y) or y, "changes"),
        (lambda self, x, y: y + x.relu_().sum(), "overwrites an input"),
        (lambda self, x, y: y * (random.random() < 2), "Random"),
        (lambda self, x, y: self.recent.append(y) or sum(self.recent), "changes"),
        (counts, "changes its own attributes"),
    ],
)
def test_what_cannot_be_traced_runs_as_before_around_fused_children(then, reason):
    model, twin = Wrapper(then), Wrapper(then)
    fast = optimize(model)
    for seed in range(4):
        with torch.no_grad():
            assert_close(fast(image(seed=seed)), twin(image(seed=seed)))
    assert (model.calls, len(model.log)) == (twin.calls, len(twin.log))
    assert reason in fast.report().untraced[""]
    assert fusions(fast)["stem.0"] == ("bias", "relu")


@torch.no_grad()
def test_values_with_several_readers_and_structured_results():
    def then(self, x, y):
        shared = self.first(y)
        up = F.interpolate(torch.cat([shared.relu(), self.second(shared) + shared], 1), scale_factor=2)
        return {
            "up": up,
            "both": [shared, shared.flatten(1)],
            "nothing": None,
            "weight": self.first.weight * 2,
        }

    model = Wrapper(then)
    fast = optimize(model, capture="+convolution")
    for seed in range(3):
        torch.testing.assert_close(fast(image(seed=seed)), model(image(seed=seed)), atol=1e-3, rtol=1e-3)
    assert not fast.report().untraced


def test_bad_input_gets_the_models_own_error():
    fast = optimize(Net())
    with pytest.raises(ValueError, match="needs three channels"), torch.no_grad():
        fast(torch.ones(1, 4, 8, 8))
    with pytest.raises(RuntimeError, match="channels"):
        optimize(nn.Conv2d(3, 4, 1).eval())(torch.ones(1, 4, 8, 8))
    with pytest.raises(mi.BadSetting, match="convolutoin"):
        optimize(Net(), capture="+convolutoin")
    assert_same_results(fast, fast._model, image())
    assert not fast.report().untraced


def test_new_sizes_cost_no_timing_and_buffers_stay_bounded():
    model, handle = Net(), mi.Handle(db=":memory:")
    fast = optimize(model, handle)
    for side in range(8, 8 + 2 * executor.KEPT_REPLAYS):
        assert_same_results(fast, model, image(side), calls=2)
    assert sum(entry.replay is not None for entry in entries_of(fast)) == executor.KEPT_REPLAYS
    assert handle.stats.measurements == 0 < handle.stats.db_misses


@pytest.mark.parametrize(
    ("then", "traces"),
    [
        (lambda self, x, y: self.first(y) + y, 2),
        (lambda self, x, y: y * x.shape[-1], 4),
        # At batch 1 the sum is fused; at others it broadcasts.
        (lambda self, x, y: self.first(y) + y.mean(0, keepdim=True), 2),
        (lambda self, x, y: y.view(x.shape[0], y.size(1), -1), 3),
    ],
)
def test_one_trace_serves_other_sizes_unless_the_model_asks_for_them(then, traces):
    model = Wrapper(then)
    fast = optimize(model)
    for side, batch in ((12, 1), (9, 1), (20, 3), (7, 2)):
        ours, theirs = assert_same_results(fast, model, image(side, batch), calls=1)
        assert ours.stride() == theirs.stride()
    assert recordings_of(fast) == traces


@pytest.mark.parametrize("device", DEVICES)
def test_eight_threads_each_get_their_own_answer(device):
    model = Net().to(device)
    fast = optimize(model, capture="+convolution")

    def work(seed):
        assert_same_results(fast, model, image(12 + seed % 2, seed=seed, device=device), calls=10)

    work(0), work(1)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))


@pytest.mark.parametrize("training", [False, True])
def test_tuning_covers_exactly_what_is_then_looked_up(training, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), norm(8), nn.Dropout(), nn.Conv2d(8, 8, 1, bias=False)).train(
        training
    )
    state, random = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    listed = problems_of(model, image())
    assert sorted(p.direction for p in listed) == (
        ["bwd", "fwd", "fwd", "wrw", "wrw"] if training else ["fwd"] * 2
    )
    torch.testing.assert_close(dict(model.state_dict()), state)
    assert torch.equal(random, torch.get_rng_state())

    handle = mi.Handle(db=tmp_path / "find.db", mode="frozen")
    fast = optimize(model, handle)
    assert [report.problem for report in fast.tune(image())] == listed
    assert "CpuVendor" in {
        trial.solver for problem in listed for trial in handle.engine.store.trials(problem.key).values()
    }
    with torch.set_grad_enabled(training):
        y = fast(image())
    if training:
        y.sum().backward()
    assert {layer.source for layer in fast.report()} == {"find-db"}
    assert handle.stats.db_misses == 0


@pytest.mark.parametrize("is_old", [True, False])
@torch.no_grad()
def test_a_frozen_handle_serves_what_an_earlier_release_tuned_in_another_form(is_old, tmp_path, monkeypatch):
    model = nn.Sequential(
        *[nn.Conv2d(3, 3, 3, padding=1), norm(3), nn.ReLU()] * 2
    ).eval()  # now channels last
    unfused = mi.ConvProblem(n=2, c=3, k=3, size=(12, 12), filter=3, pad=1, layout="NCHW")
    with monkeypatch.context() as patch:
        if is_old:
            patch.setattr("miopen_py.storage.provenance.__version__", "0.1.0")
        mi.tune(unfused, mi.Handle(db=tmp_path / "find.db"), budget_s=0)
    fast = optimize(model, mi.Handle(db=tmp_path / "find.db", mode="frozen"))
    with (
        pytest.warns(mi.PerformanceWarning, match="tune it again") if is_old else pytest.raises(mi.NoSolution)
    ):
        assert_same_results(fast, model, image())


def test_a_running_model_takes_up_new_picks():
    import toys

    model, handle = nn.Conv2d(3, 8, 1, bias=False).eval(), mi.Handle(db=":memory:")
    assert_same_results(fast := optimize(model, handle), model, image())
    toys.record(handle, fast.report()[0].problem, ("CpuVendor", 1.0))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, torch.no_grad():
        y = fast(image())
    assert "aten::convolution" in {event.name for event in profile.events()}
    assert_close(y, model(image()))


@torch.no_grad()
def test_settings_reach_the_model_however_they_are_made():
    model = Wrapper(lambda self, x, y: y * self.settings.scale + self.calls)
    assert_same_results(fast := optimize(model), model, image())
    model.settings.scale = 3
    assert_same_results(fast, model, image())
    fast.calls = 2
    assert_same_results(fast, model, image())
    assert model.calls == 2


@torch.no_grad()
def test_arguments_behave_as_the_model_expects():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(3, 3, 1)

        def forward(self, x, other, rows=None):
            if isinstance(other, list):
                return self.layer(x) + other.pop()
            return (self.layer(x) if rows is None else self.layer(x).narrow(2, 0, rows)) * (
                2 if x is other else 1
            ), x

    model = Block().eval()
    fast, x = optimize(model), image()
    for other in (x, x, image(seed=1), x):
        y, returned = fast(x, other)
        assert_close(y, model(x, other)[0])
        assert returned is x
    for rows in (3, 1, 5):
        assert fast(x, x, torch.tensor(rows))[0].shape[2] == rows
    fast.refresh()
    assert_close(fast(x, skips := [x, 2 * x]), model(x, [2 * x]))
    assert len(skips) == 1
    x.resize_(10_000)


@torch.no_grad()
def test_hooks_know_their_modules_and_fusion_returns_when_they_go():
    model, seen = Net(), {}
    fast = optimize(model)
    hook = model.first.register_forward_hook(lambda module, x, y: seen.update({module: y}))
    fast(image())
    assert model.first in seen
    hook.remove()
    fast(image())
    assert not fast.report().untraced


@pytest.mark.parametrize("training", [False, True])
def test_code_that_asks_for_a_childs_type_or_calls_conv2d_itself(training):
    class Picky(Net):
        def forward(self, x):
            y = F.conv2d(self.stem(x), self.second.weight) * (x.sum() < 1e9)
            return self.first(y) if type(self.first) is nn.Conv2d else y

    model = Picky().train(training)
    assert_same_results(optimize(model), model, image())
    assert sum(p.direction == "fwd" for p in problems_of(model, image())) == 3


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, 3, 5, 6), (1, 3, 5, 6), (2, 1, 5, 6), (1, 3, 1, 6), (3, 5, 6)])
def test_an_input_in_any_order_gives_pytorchs_format(shape, memory_format, training):
    model = nn.Conv2d(shape[-3], 4, 1).train(training).to(memory_format=memory_format)
    fast = optimize(model)
    for order in itertools.permutations(range(len(shape))):
        x = torch.empty_permuted(shape, order).normal_()
        ours, theirs = assert_same_results(fast, model, x, calls=1)
        assert ours.is_contiguous() == theirs.is_contiguous(), x.stride()


def test_what_no_fused_problem_can_describe_runs_unfused():
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 4, 1)).eval()
    assert_same_results(optimize(model), model, torch.ones(1, 3, 0, 4))
