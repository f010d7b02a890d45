"""`convolve`, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import miopen_py as mi


def tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_give_a_tensor(dtype):
    x, w, bias = (each.to(dtype) for each in tensors((2, 6, 9, 8), (4, 3, 3, 2), (4,)))
    result = mi.convolve(
        x.permute(0, 1, 3, 2).contiguous().mT, w, bias, pad="same", groups=2, activation="relu"
    )
    expected = F.relu(F.conv2d(F.pad(x.float(), (0, 1, 1, 1)), w.float(), bias.float(), groups=2))
    torch.testing.assert_close(result, expected.to(dtype))
    x.resize_(10_000)


def test_a_transposed_signal_with_channels_last():
    x, w = tensors((2, 4, 11), (4, 3, 3))
    options = {"dilation": 3, "groups": 2}
    arrays = (each.mT.numpy() for each in (x, w))
    result = mi.convolve(*arrays, transposed=True, output_pad=2, layout="NHWC", **options)
    assert type(result) is np.ndarray
    np.testing.assert_allclose(result, F.conv_transpose1d(x, w, output_padding=2, **options).mT, atol=1e-5)


def test_any_dlpack_array_gives_a_numpy_one():
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x, w = (each.mul(30).to(torch.int8) for each in tensors((1, 2, 4, 5, 6), (3, 2, 2, 2, 2)))
    result = mi.convolve(Foreign(x), Foreign(w), pad="causal")
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, F.conv3d(F.pad(x.double(), (0, 1, 0, 1, 1, 0)), w.double()))


def test_parameters_convolve_but_give_no_gradient():
    layer, (x,) = torch.nn.Conv1d(2, 3, 3), tensors((1, 2, 9))
    result = mi.convolve(x, layer.weight, layer.bias).relu_()
    torch.testing.assert_close(result, layer(x).relu())
    with pytest.raises(mi.BadOperand, match="no gradients"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (np.zeros((1, 2, 5)), "not float64"),
        (np.zeros((2, 5), np.float32), "3, 4 or 5 axes"),
        (np.zeros((1, 5, 2), np.float32), "has 5 channels in layout NCHW"),
        (np.zeros((1, 2, 5), np.float16), "w must have dtype float16"),
        ([[[1.0]]], "not list"),
        (torch.zeros(1, 2, 5, device="meta"), "on meta"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(x, words):
    with pytest.raises(mi.BadOperand, match=words):
        mi.convolve(x, np.zeros((3, 2, 1), np.float32))
