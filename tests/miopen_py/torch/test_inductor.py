"""Training through `torch.compile(backend=...)`, which hands all but the convolutions to Inductor."""

import copy
import shutil

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import miopen_py as mi
import processes
from miopen_py.inductor import convolutions
from miopen_py.inductor.backend import backend
from miopen_py.torch import optimize, problems_of
from torch_models import DEVICES, assert_close, image, norm

pytestmark = pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")

OURS = {f"miopen_py::convolution{way}" for way in ("", "_backward_data", "_backward_weights")}


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # saves a minute of g++
        yield


class Block(nn.Module):
    """A frozen layer, a checkpoint, a transposed layer, and a `view` that depends on the layout."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Conv2d(3, 8, 3, padding=1).requires_grad_(False)
        self.down, self.norm = nn.Conv2d(8, 8, 3, 2, 1, groups=2, bias=False), norm(8)
        self.up, self.line = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv1d(4, 2, 2, padding="same")

    def forward(self, x):
        x = self.norm(self.down(self.frozen(x))).relu()
        x = checkpoint(self.up, x, use_reentrant=False)
        return self.line(x.view(len(x), 4, -1))


def operators_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events()}


def trained(network, batches):
    """The gradients add up."""
    for x in batches:
        network(x).square().mean().backward()


def assert_within_twice_eagers_error(model, twin, wide):
    def state(one):
        return [*(p.grad for p in one.parameters() if p.requires_grad), *one.buffers()]

    for ours, theirs, exact in zip(state(model), state(twin), state(wide), strict=True):
        errors = [float((one - exact).abs().max()) for one in (ours, theirs)]
        assert errors[0] <= max(2 * errors[1], 1e-5 * float(exact.abs().max()))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.filterwarnings("error::miopen_py.PerformanceWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_gradients_and_statistics_with_accumulation_and_a_short_last_batch(device, monkeypatch):
    monkeypatch.setattr(convolutions, "_CHANNELS_LAST_DEVICES", (device,))  # the harder way
    model = Block().to(device)
    twin, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    compiled = torch.compile(model, backend=backend, dynamic=True)
    batches = [image(side, batch, device, seed=batch) for side, batch in ((12, 4), (10, 5), (12, 2))]
    trained(compiled, batches[:1])
    with torch.compiler.set_stance("fail_on_recompile"):
        ran = operators_of(lambda: trained(compiled, batches[1:]))
    assert ran >= OURS and not ran & {"aten::convolution", "aten::convolution_backward", "aten::relu"}
    trained(twin, batches)
    trained(wide, [x.double() for x in batches])
    assert_within_twice_eagers_error(model, twin, wide)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_a_mode_and_a_compiled_twin(device):
    model = nn.Conv2d(3, 8, 3, bias=False).to(device, memory_format=torch.channels_last)
    twin, x = copy.deepcopy(model), image(device=device)

    def step(network):
        torch.compiler.cudagraph_mark_step_begin()
        network.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            y = network(x)
        y.backward(torch.ones_like(y))
        return y.stride(), y.detach().clone(), network.weight.grad.clone()

    for network, chosen in ((twin, "inductor"), (model, backend)):
        compiled = torch.compile(network, backend=chosen, mode="reduce-overhead")
        step(compiled)
        assert device == "cuda" or bool(OURS & operators_of(lambda c=compiled: step(c))) == (network is model)
    for _ in range(3):
        (strides, y, gradient), expected = step(compiled), step(twin)
        assert strides == expected[0]
        assert_close(y, expected[1])
        assert_close(gradient, expected[2], 4e-2)


def test_a_mask_keeps_its_exact_zeros_and_other_types_are_left_to_pytorch():
    def partial_convolution(mask, scale):
        covered = F.conv2d(mask, torch.ones(32, 32, 3, 3), padding=1)
        return covered * scale, F.conv2d(mask.double(), torch.ones(1, 32, 1, 1).double())

    mask, scale = torch.ones(1, 32, 32, 32), torch.ones((), requires_grad=True)
    mask[:, :, 5:20, 7:21] = 0
    handle = mi.Handle()
    compiled = torch.compile(
        partial_convolution, backend=backend, options={"handle": handle, "size_asserts": False}
    )
    torch.testing.assert_close(compiled(mask, scale), partial_convolution(mask, scale), rtol=0, atol=0)
    assert handle.stats.db_misses == 1


def test_a_wrong_option_or_mode_is_named():
    for keywords, message in (
        ({"options": {"cudagraph": True}}, "cudagraph is no option"),
        ({"mode": "fast"}, "mode"),
    ):
        with pytest.raises(Exception, match=f"BadSetting: {message}"):
            torch.compile(Block(), backend=backend, **keywords)(image())


def test_without_a_compiler_the_convolutions_are_still_ours():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1))
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        ran = operators_of(lambda: trained(torch.compile(model, backend=backend), [image()]))
    assert {"aten::relu", "miopen_py::convolution_backward_data"} <= ran


def test_distributed_data_parallel(tmp_path):
    script = """
        import copy, sys, torch
        from miopen_py.inductor.backend import backend
        from torch_models import assert_close, image

        rank = int(sys.argv[2])
        torch.distributed.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 3, bias=False) for _ in range(3)))
        model[1].requires_grad_(False)
        twin = copy.deepcopy(model)
        torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 64  # so that Dynamo splits the graph
        parallel = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
        compiled = torch.compile(parallel, backend=backend)
        compiled(image(seed=rank)).square().sum().backward()
        for seed in range(2):
            (twin(image(seed=seed)).square().sum() / 2).backward()
        for ours, theirs in zip(model[::2].parameters(), twin[::2].parameters()):
            assert_close(ours.grad, theirs.grad)
        torch.distributed.destroy_process_group()
    """
    environ = processes.environment(
        GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="0"
    )
    ranks = [
        processes.start(script, arguments=[tmp_path / "meeting", rank], env=environ) for rank in range(2)
    ]
    errors = [process.communicate(timeout=400)[1] for process in ranks]
    assert [process.returncode for process in ranks] == [0, 0], errors
    assert not any("Inductor failed" in str(error) for error in errors)


def test_problems_of_and_tune_take_the_compiled_model_at_its_present_sizes():
    model, handle = (
        nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1, bias=False)),
        mi.Handle(db=":memory:"),
    )
    compiled = torch.compile(model, backend=backend, dynamic=True, options={"handle": handle})
    for batch in (2, 5):
        assert set(problems_of(compiled, image(batch=batch))) == set(problems_of(model, image(batch=batch)))
    optimize(compiled).tune(image(batch=5), budget_s=0.05)
    assert {mi.find_convolution(one, handle).source for one in problems_of(model, image(batch=5))} == {
        "find-db"
    }
