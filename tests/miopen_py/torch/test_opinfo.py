"""PyTorch's own samples for its six convolution functions, forward and backward."""

import pytest
import torch

import miopen_py as mi
from miopen_py.torch import optimize

NAMES = [f"nn.functional.conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


@pytest.fixture(scope="module")
def opinfos():
    # The import would freeze PyTorch's flags and seed its generator, for every later test.
    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name: info for info in op_db if info.name in NAMES}


class Calling(torch.nn.Module):
    def __init__(self, function, keywords):
        super().__init__()
        self.function, self.keywords, self.training = function, keywords, False

    def forward(self, *operands):
        return self.function(*operands, **self.keywords)


def with_gradients(module, operands, dtype):
    given = [None if t is None else t.detach().to(dtype).requires_grad_() for t in operands]
    y = module(*given)
    dy = torch.arange(y.numel()).remainder(7).sub(3).to(dtype).view(y.shape)
    return [y, *torch.autograd.grad(y, [t for t in given if t is not None], dy)]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)], ids=str)
def test_every_sample_runs_on_our_kernels(opinfos, name, dtype, tolerance):
    info, handle = opinfos[name], mi.Handle(exclude=["vendor"])
    samples = [*info.sample_inputs("cpu", dtype)]
    assert len(samples) >= 8
    if dtype == torch.float32:
        samples += [sample.noncontiguous() for sample in samples]
    for sample in samples:
        module, operands = Calling(info.op, sample.kwargs), (sample.input, *sample.args)
        exact, fast = with_gradients(module, operands, torch.float64), optimize(module, handle)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            results = with_gradients(fast, operands, dtype)
            with torch.no_grad():
                results += [fast(*operands) for _ in range(3)]
        assert not {"aten::convolution", "aten::convolution_backward"} & {e.name for e in profile.events()}, (
            sample
        )
        for result, expected in zip(results, [*exact, *exact[:1] * 3], strict=True):
            assert result.dtype == dtype
            bound = tolerance * float(expected.detach().abs().max())
            torch.testing.assert_close(
                result.double(), expected, rtol=0, atol=bound, msg=lambda text, s=sample: f"{s}\n{text}"
            )


@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.filterwarnings("ignore::miopen_py.PerformanceWarning")
def test_bad_calls_get_pytorchs_own_errors(opinfos, name):
    cases = list(opinfos[name].error_inputs("cpu"))
    assert cases
    for case in cases:
        sample = case.sample_input
        with pytest.raises(case.error_type, match=case.error_regex), torch.no_grad():
            optimize(Calling(opinfos[name].op, sample.kwargs))(sample.input, *sample.args)
