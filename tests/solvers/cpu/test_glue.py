import numpy as np
import pytest

import miopen_py as mi
from solvers.cpu import glue
from solvers.cpu.jit import compiler
from solvers.cpu.jit.isa import AVX512, NEON, SSE2

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def runtime():
    return mi.Handle(db=":memory:").target.runtime


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 3, 2070), (3, 1067, 5), (2, 9, 11), (2, 130, 257), (1, 64, 128), (0, 4, 4)]
)
def test_transposing_is_exact_and_stays_inside_its_output(runtime, dtype, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(mi.numpy_dtype(dtype))
    room = np.full(x.size + 32, 7, x.dtype)
    out = room[16:-16].reshape(shape[0], shape[2], shape[1])
    runtime._glue.transpose(x, out)
    assert np.array_equal(out, x.transpose(0, 2, 1))
    assert (room[:16] == 7).all() and (room[-16:] == 7).all()


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("channels", [3, 16, 21])
@pytest.mark.parametrize("geometry", [((3, 3), (2, 2), (1, 1)), ((2, 5), (3, 1), (0, 2))])
def test_max_pooling_follows_pytorch_with_nans_and_infinities(runtime, dtype, channels, geometry):
    x = np.random.default_rng(0).normal(size=(2, 9, 12, channels)).astype(mi.numpy_dtype(dtype))
    x[0, 3, 4], x[1, :4, :4] = np.nan, -np.inf
    expected = torch.max_pool2d(torch.from_numpy(x).movedim(-1, 1), *geometry).movedim(1, -1).numpy()
    runtime._glue.max_pool(x, out := np.empty(expected.shape, x.dtype), *geometry)
    assert np.array_equal(out, expected, equal_nan=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 49, 70), (2, 5, 128), (2, 130, 3)])
def test_means_and_linear_layers(runtime, dtype, tolerance, shape):
    rng, (rows, features, inputs) = np.random.default_rng(0), shape
    x, bias = (rng.normal(size=size).astype(mi.numpy_dtype(dtype)) for size in (shape, features))
    runtime._glue.mean(x, means := np.empty((rows, inputs), x.dtype))
    np.testing.assert_allclose(means.astype(float), x.astype(float).mean(1), atol=tolerance)
    for given in (bias, None):
        runtime._glue.linear(means, x[0], given, out := np.empty((rows, features), x.dtype))
        expected = means.astype(float) @ x[0].astype(float).T + (0 if given is None else bias.astype(float))
        np.testing.assert_allclose(out.astype(float), expected, atol=tolerance * np.abs(expected).max())


def test_recorded_kernels_run_only_when_replayed(runtime):
    x, out = np.ones((1, 4, 8), np.float32), np.zeros((1, 8), np.float32)
    replay = runtime.record(
        [mi.Step(print, lambda: runtime._glue.launches_of(lambda: runtime._glue.mean(x, out)))]
    )
    assert not out.any()
    x *= 3
    replay()
    assert (out == 3).all()


@pytest.mark.parametrize("isa", [SSE2, AVX512, NEON], ids=lambda isa: isa.name)
def test_they_compile_for_other_processors(isa):
    assert b"routine3" in compiler.object_code(glue.kernel_of("fp16"), isa)


def test_a_wrong_operand_is_refused(runtime):
    with pytest.raises(mi.BadOperand, match="out must have shape"):
        runtime._glue.transpose(np.zeros((1, 4, 5), np.float32), np.zeros((1, 4, 5), np.float32))
    with pytest.raises(mi.BadOperand, match="float64"):
        runtime._glue.transpose(np.zeros((1, 4, 4)), np.zeros((1, 4, 4)))
