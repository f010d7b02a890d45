import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import miopen_py as mi
from miopen_py.torch import EmbeddingTables

TABLES = [(30, 8), (11, 64)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a card")
    torch.manual_seed(0)
    return request.param


def bags(batch, device="cpu"):
    lengths = torch.randint(0, 6, (2 * batch,))
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    return torch.randint(0, 11, (int(offsets[-1]),)).to(device), offsets.to(device)


def by_pytorch(tables, indices, offsets, scales):
    batch, pooled = (len(offsets) - 1) // len(tables), []
    for feature, table in enumerate(tables):
        starts = offsets[feature * batch : (feature + 1) * batch + 1]
        own = slice(int(starts[0]), int(starts[-1]))
        pooled.append(
            F.embedding_bag(
                indices[own], table, starts[:-1] - starts[0], mode="sum", per_sample_weights=scales[own]
            )
        )
    return torch.cat(pooled, 1)


@pytest.mark.parametrize(("name", "optimizer"), [("sgd", torch.optim.SGD), ("adagrad", torch.optim.Adagrad)])
def test_training_matches_pytorch(device, name, optimizer):
    module = EmbeddingTables(TABLES, optimizer=name, lr=0.1, eps=1e-3, device=device)
    tables = [table.detach().clone().requires_grad_() for table in module.weights]
    theirs = optimizer(tables, lr=0.1, **({"eps": 1e-3} if name == "adagrad" else {}))
    outer = torch.optim.AdamW(module.parameters(), lr=1.0)  # it must find nothing to do
    for batch in (4, 9, 1):
        indices, offsets = bags(batch, device)
        scales = [torch.linspace(-1, 2, len(indices), device=device).requires_grad_() for _ in range(2)]
        pooled = module(indices, offsets, scales[0]), by_pytorch(tables, indices, offsets, scales[1])
        torch.testing.assert_close(*pooled)
        theirs.zero_grad()
        (pooled[0].sin().sum() + pooled[1].sin().sum()).backward()
        theirs.step()
        outer.step()
        torch.testing.assert_close(scales[0].grad, scales[1].grad)
        torch.testing.assert_close(list(module.weights), tables)


def trained(module, device="cpu"):
    torch.manual_seed(1)
    module(*bags(6, device)).sum().backward()
    return module.state_dict()


def test_weights_and_state_survive_every_way_of_saving(device):
    handle = mi.Handle("cpu" if device == "cpu" else "gpu", ":memory:")
    options = {"weights_dtype": "fp16", "stochastic_rounding": True, "handle": handle}
    module, fresh, file = EmbeddingTables(TABLES, **options), EmbeddingTables(TABLES, **options), io.BytesIO()
    assert list(trained(module, device)) == ["weights.0", "weights.1", "state.0", "state.1"]
    assert module.state[1].any()
    fresh.load_state_dict(module.state_dict())
    torch.save(module, file)
    twins = [fresh, copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    expected = trained(module, device)
    for twin in twins:
        torch.testing.assert_close(trained(twin, device), expected, rtol=0, atol=0)


def test_half_keeps_the_state_in_fp32():
    module = EmbeddingTables(TABLES)
    state = trained(module)["state.0"].clone()
    assert module.half().weights[0].dtype == torch.float16
    assert torch.equal(module.state[0], state)
    indices, offsets = bags(2)
    assert module(indices, offsets, torch.ones(len(indices)).bfloat16()).dtype == torch.float16
    assert not torch.equal(trained(module)["state.0"], state)


def test_frozen_tables_stay_as_they_are():
    module = EmbeddingTables(TABLES).requires_grad_(False)
    indices, offsets = bags(3)
    assert not module(indices, offsets).requires_grad
    before = copy.deepcopy(module.state_dict())
    ours, theirs = (torch.ones(len(indices), requires_grad=True) for _ in range(2))
    (module(indices, offsets, ours) + by_pytorch(module.weights, indices, offsets, theirs)).sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad)
    module.weights[0].requires_grad_()
    with pytest.raises(mi.BadOperand, match="frozen"):
        trained(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap",
    [mi.torch.optimize, lambda model: torch.compile(model, backend="eager")],
    ids=["optimize", "compile"],
)
def test_inside_a_wrapped_model(wrap):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables, self.mix = EmbeddingTables(TABLES), torch.nn.Conv1d(72, 2, 1)

        def forward(self, indices, offsets):
            return self.mix(self.tables(indices, offsets)[..., None]).relu()

    model = Model()
    twin = copy.deepcopy(model)
    fast = wrap(twin)
    trained(fast)
    torch.testing.assert_close(twin.state_dict(), trained(model))
    with torch.no_grad():
        for given in (bags(6), bags(6), bags(2)):
            torch.testing.assert_close(fast.eval()(*given), model.eval()(*given))


def test_bad_input_is_named():
    module, (indices, offsets) = EmbeddingTables(TABLES), bags(3)
    with pytest.raises(mi.BadOperand, match="offsets has 6 entries, but 2 features need"):
        module(indices, offsets[:-1])
    with pytest.raises(mi.BadOperand, match="indices must be int32 or int64"):
        module(indices.float(), offsets)
    with pytest.raises(mi.BadOperand, match=r"feature 0, bag \d: indices\[0\] is 30"):
        module(torch.full_like(indices, 30), offsets)
    with pytest.raises(mi.BadProblem, match="weight_decay needs"):
        EmbeddingTables(TABLES, weight_decay=0.1)


def test_several_calls_make_one_exact_step(device):
    module = EmbeddingTables(TABLES, optimizer="adagrad", lr=0.1, eps=1e-3, device=device)
    tables = [table.detach().clone().requires_grad_() for table in module.weights]
    first, second = bags(5, device), bags(8, device)
    ours, theirs = (torch.full((len(first[0]),), 3.0, device=device, requires_grad=True) for _ in range(2))
    ones = torch.ones(len(second[0]), device=device)
    (module(*first, ours).sin().sum() - module(second[0].int(), second[1]).sum()).backward()
    (by_pytorch(tables, *first, theirs).sin().sum() - by_pytorch(tables, *second, ones).sum()).backward()
    torch.optim.Adagrad(tables, lr=0.1, eps=1e-3).step()
    torch.testing.assert_close(ours.grad, theirs.grad)
    torch.testing.assert_close(list(module.weights), tables)


def test_several_calls_are_repaired_as_one_is():
    indices, offsets = torch.tensor([5, 99, -1, -7, 3, 11]), torch.tensor([1, 4, 2, 9, 3])
    once = EmbeddingTables(TABLES, bounds="ignore", optimizer="sgd")
    twice, scales = copy.deepcopy(once), [torch.ones(6, requires_grad=True) for _ in range(2)]
    (2 * once(indices, offsets, scales[0])).sum().backward()
    (twice(indices, offsets, scales[1]) + twice(indices, offsets, scales[1])).sum().backward()
    torch.testing.assert_close((twice.state_dict(), scales[1].grad), (once.state_dict(), scales[0].grad))


def test_the_tables_of_the_forward_pass_are_the_ones_updated():
    module, other = EmbeddingTables(TABLES), torch.zeros(TABLES[0], requires_grad=True)
    before = module.weights[0].clone()
    torch.func.functional_call(module, {"weights.0": other}, bags(6)).sum().backward()
    assert other.any() and torch.equal(module.weights[0], before)


def test_problems_of_lists_its_lookups():
    module = EmbeddingTables(TABLES)
    assert mi.torch.problems_of(module, *bags(6)) == module.problems(6)
    assert mi.torch.problems_of(module.eval(), *bags(6)) == module.problems(6)[:1]


def reentrant(function):
    return lambda *inputs: checkpoint(function, *inputs, use_reentrant=True)


WRAPS = {
    "plain": lambda function: function,
    "reentrant": reentrant,
    "nested": lambda function: reentrant(lambda z: reentrant(function)(z * 1)),
    "recorded": lambda function: lambda z: checkpoint(function, z, use_reentrant=False),
}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("first", "second"), list(itertools.product(WRAPS, repeat=2))[1:])
def test_checkpoints_change_neither_the_step_nor_the_gradients(first, second, weighted):
    def step(*wraps):
        torch.manual_seed(0)
        module, z, (indices, offsets) = (
            EmbeddingTables(TABLES, lr=0.5),
            torch.ones(1, requires_grad=True),
            bags(4),
        )

        def tower(z):
            return (module(indices, offsets, z.expand(len(indices)) if weighted else None) * z).square()

        for _ in range(2):
            (WRAPS[wraps[0]](tower)(z) + WRAPS[wraps[1]](tower)(z * 2)).sum().backward()
        return z.grad, module.state_dict()

    torch.testing.assert_close(step(first, second), step("plain", "plain"))


def test_a_pass_that_does_not_ask_for_the_tables_moves_nothing():
    module, (indices, offsets) = EmbeddingTables(TABLES), bags(4)
    before, scales = copy.deepcopy(module.state_dict()), torch.ones(len(indices), requires_grad=True)
    (expected,) = torch.autograd.grad(by_pytorch(module.weights, indices, offsets, scales).sum(), scales)
    loss = module(indices, offsets, scales).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, scales, retain_graph=True), (expected,))
    loss.backward(inputs=[scales], retain_graph=True)
    torch.testing.assert_close(scales.grad, expected)
    with pytest.raises(mi.BadOperand, match="never formed"):
        torch.autograd.grad(loss, list(module.weights), retain_graph=True)
    with pytest.raises(mi.BadOperand, match="all of them or for none"):
        loss.backward(inputs=[module.weights[1]], retain_graph=True)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    loss.backward(inputs=list(module.weights), retain_graph=True)
    assert not torch.equal(module.weights[0], before["weights.0"])
    with pytest.raises(mi.BadOperand, match="they have changed"):
        loss.backward()


def test_a_failed_pass_moves_nothing_and_leaves_nothing_behind():
    module, given, z = EmbeddingTables(TABLES), bags(4), torch.ones(1, requires_grad=True)
    twin, hook = copy.deepcopy(module), z.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError) as kept:
        reentrant(lambda z: module(*given) * z)(z).sum().backward()
    hook.remove()
    reentrant(lambda z: module(*given) * z)(z).sum().backward()
    twin(*given).sum().backward()
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    assert kept.traceback


def test_tables_that_one_step_cannot_serve_are_refused():
    module, other, given = EmbeddingTables(TABLES), EmbeddingTables(TABLES), bags(4)
    with pytest.raises(mi.BadOperand, match="computed from other tensors"):
        torch.func.functional_call(module, {"weights.0": module.weights[0] * 2}, given)
    other.weights[1] = module.weights[1]
    with pytest.raises(mi.BadOperand, match="share a table"):
        (module(*given) + other(*given)).sum().backward()
