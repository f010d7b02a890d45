"""How layers are cut into tasks."""

import pytest

import miopen_py as mi
from solvers.cpu.conv.gemm import implicit_gemm
from solvers.cpu.conv.layer import layer_of
from solvers.cpu.micro.product import TileShape


def blocking(bench, **shape):
    layer = layer_of(mi.ConvProblem(**shape, filter=1, layout="NHWC"))
    return implicit_gemm.blocking_of(bench.ctx, layer, "none", TileShape(6, 2))


@pytest.mark.parametrize("filters", [24, 81, 88, 96, 200])
def test_filters_that_fit_stay_in_one_block_so_that_threads_share_no_output_lines(make_bench, filters):
    assert blocking(make_bench(threads=2, lanes=8), n=2, c=16, k=filters, size=(50, 50)).blocks == 1


@pytest.mark.parametrize(("c", "k", "side"), [(64, 384, 14), (384, 64, 14), (192, 32, 28), (144, 32, 28)])
def test_a_small_layer_gives_both_threads_as_many_tasks(make_bench, c, k, side):
    cut = blocking(make_bench(threads=2, lanes=8), n=1, c=c, k=k, size=(side, side))
    assert cut.boxes * cut.blocks % 2 == 0
