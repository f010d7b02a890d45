"""The vendor's library through PyTorch, whose CPU operators stand in for it here."""

import pytest

import gpu_cases
import miopen_py as mi
import processes
from gpu_cards import CARDS


def test_it_leaves_the_settings_of_pytorch_as_they_were():
    """Each state is compared with a twin that made no call, also after the settings above it change."""
    script = """
        import itertools, os, torch, gpu_cases, miopen_py as mi
        torch.set_num_threads(1)
        backends, cudnn = torch.backends, torch.backends.cudnn
        problem = mi.ConvProblem(n=1, c=2, k=3, size=(4, 4), filter=1, direction="wrw", layout="NHWC")
        solution = mi.find_convolution(problem, gpu_cases.imaginary(), solver="GpuVendor").compile()
        levels = [("generic", "all"), ("cuda", "all"), ("cuda", "conv")]
        seen = []

        class Spy(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, arguments=(), keywords=None):
                if function is torch.ops.aten.convolution_backward:
                    seen.append(cudnn.conv.fp32_precision)
                return function(*arguments, **(keywords or {}))

        def observe(state, calls):
            for level, value in zip(levels, state):
                if value:
                    torch._C._set_fp32_precision_setter(*level, value)
            backends.disable_global_flags()
            if calls:
                with Spy():
                    dw = solution(torch.ones(problem.y_shape), torch.ones(problem.x_shape))
                assert seen == ["ieee"] and dw.eq(16).all()
            readings = [cudnn.enabled, cudnn.benchmark, cudnn.deterministic]
            for level, value in [(levels[0], None), *itertools.product(levels[:2], ["ieee", "tf32"])]:
                if value:
                    torch._C._set_fp32_precision_setter(*level, value)
                readings += [each.fp32_precision for each in (backends, cudnn, cudnn.conv)]
            return readings

        for state in itertools.product([None, "ieee", "tf32"], [None, "tf32"], [None, "none", "tf32"]):
            for calls in (False, True):
                if not os.fork():
                    print(state, observe(state, calls), flush=True)
                    os._exit(0)
                os.wait()
    """
    lines = processes.run(script).splitlines()
    assert len(lines) == 36 and lines[1::2] == lines[::2]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize(
    "geometry",
    [{"pad": (2, 1), "pad_end": (0, -2)}, {"transposed": True, "dilation": 3, "output_pad": 2, "pad": 1}],
    ids=["uneven", "output_pad"],
)
def test_padding_that_the_library_lacks(geometry, direction, layout):
    fields = {"n": 2, "c": 4, "k": 6, "size": (7, 9), "filter": 3, "stride": 2}
    problem = mi.ConvProblem(**fields, **geometry, direction=direction, layout=layout)
    handle = gpu_cases.imaginary()
    assert problem.needs
    assert gpu_cases.faults(handle, [(problem, gpu_cases.options(handle, "GpuVendor", problem)[0])]) == []


@pytest.mark.parametrize("architecture", CARDS)
def test_it_is_the_untuned_pick_only_where_our_kernels_cannot_use_the_matrix_units(architecture):
    problem = mi.ConvProblem(n=32, c=256, k=256, size=(28, 28), filter=3, pad=1, dtype="fp16", layout="NHWC")
    picked = mi.find_convolution(problem, gpu_cases.imaginary(CARDS[architecture])).solver
    assert (picked == "GpuVendor") == (architecture == "sm_75")
