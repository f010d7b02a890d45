"""Which layers the bridge reaches, and what it says of them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from miopen_py.torch import optimize
from torch_models import Net, assert_close, assert_same_results, image


def notes(fast):
    return {layer.reason for layer in fast.report()}


class Stack(nn.Module):
    """It reads its input's contents, so it cannot be traced as a whole."""

    def __init__(self):
        super().__init__()
        self.listed = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(2))
        self.named = nn.ModuleDict({"last": nn.Conv2d(3, 3, 1)})

    def forward(self, x, grow=False):
        if grow:
            self.listed.append(self.named["last"])
        for layer in self.listed[:1] if x.isnan().sum().item() else self.listed:
            x = layer(x)
        return self.named["last"](self.listed[-1](x))


@pytest.mark.parametrize("training", [False, True])
def test_layers_in_lists_and_dictionaries_are_reached_and_can_be_added(training):
    model = Stack().train(training)
    assert_same_results(fast := optimize(model), model, image())
    assert [layer.name for layer in fast.report() if layer.solver] == ["listed.0", "listed.1", "named.last"]
    fast(image(), grow=True)
    assert model.listed[2] is model.named["last"]


def test_forgetting_no_grad_gives_right_results_and_says_what_to_do():
    model = Net()
    fast = optimize(model, capture="+convolution")
    for _ in range(2):
        assert_close(y := fast(image()), model(image()))
        assert y.requires_grad
        assert all("torch.no_grad()" in note for note in notes(fast))
        assert_same_results(fast, model, image())
        assert notes(fast) == {""}


def test_the_report_is_of_the_last_call_also_at_a_new_size():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)).eval()
    fast = optimize(model)
    for side in (12, 12, 9, 12):
        assert_same_results(fast, model, image(side), calls=1)
        assert {layer.problem.size for layer in fast.report()} == {(side, side)}


@torch.no_grad()
def test_a_bad_input_or_an_untraceable_call_leaves_other_calls_fused():
    class Scored(nn.Sequential):
        def forward(self, x, labels=None):
            y = super().forward(x)
            return y if labels is None else F.cross_entropy(y.mean((2, 3)), labels) / labels.sum().item()

    model = Scored(nn.Conv2d(3, 4, 1), nn.ReLU()).eval()
    fast = optimize(model)
    with pytest.raises(RuntimeError, match="channels"):
        fast(torch.ones(2, 5, 12, 12))
    assert_same_results(fast, model, image(), torch.tensor([0, 1]))
    assert "contents: the model" in str(fast.report())
    assert_same_results(fast, model, image())
    assert (fast.report().untraced, fast.report()[0].problem.fusion.activation) == ({}, "relu")


def test_a_model_that_fills_a_cache_at_its_first_call_is_fused_from_the_second():
    class Lazy(nn.Sequential):
        def forward(self, x):
            if not hasattr(self, "gain"):
                self.gain = 2.0
            return super().forward(x) * self.gain

    model = Lazy(nn.Conv2d(3, 4, 1)).eval()
    fast = optimize(model)
    with torch.no_grad():
        fast(image())
    assert_same_results(fast, model, image())
    assert not fast.report().untraced


def test_a_norm_without_statistics_is_traced_but_not_folded():
    model = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.BatchNorm2d(4, track_running_stats=False)).eval()
    fast = optimize(model)
    for seed in range(2):
        assert_same_results(fast, model, image(seed=seed))
    assert (fast.report().untraced, fast.report()[0].problem.fusion) == ({}, None)


def test_a_module_that_is_left_whole_says_why():
    model = Stack().eval()
    model.named["last"] = optimize(model.named["last"])
    assert_same_results(fast := optimize(model), model, image())
    assert "optimised already" in fast.report().untraced["named.last"]


def test_every_way_of_setting_an_attribute_is_noticed():
    """CPython has quicker ways for code that has run often."""

    class Scaled(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * self.settings.scale * self.table["scale"] * self.factors[0]

    class Settings:
        def set(self, scale):
            self.scale = scale

    model = Scaled(3, 4, 1).eval()
    model.settings, model.table, model.factors = Settings(), {"scale": 1}, [1]
    model.settings.set(1)
    fast = optimize(model)
    for change in (
        model.settings.set,
        lambda v: model.table.update(scale=v),
        lambda v: model.factors.insert(0, v),
    ):
        for value in range(2, 22):
            change(value)
            assert_same_results(fast, model, image(), calls=1)


class Littering(nn.Sequential):
    def forward(self, x):
        cycle = [y := super().forward(x)]
        cycle.append(cycle)
        return y.relu()


def test_a_tensor_that_only_garbage_holds_is_not_taken_for_kept():
    model = Littering(nn.Conv2d(3, 4, 1)).eval()
    assert_same_results(fast := optimize(model), model, image())
    assert fast.report().untraced == {}
