"""Which filters are kept prepared."""

import numpy as np

from miopen_py import huge_pages
from miopen_py.graph.preparing import ALLOWANCE_BYTES, Sizes, chosen

MB = 1 << 20


def test_a_small_model_keeps_all_that_its_kernels_prepare():
    layers = [Sizes(MB, MB, 9 * MB, 1), Sizes(MB, 0, MB, 1), Sizes(MB, MB, 0, 1)]
    assert chosen(layers, 20 * MB) == [True, True, False]


def test_filters_that_grow_least_or_run_most_often_go_first():
    wide, narrow, packed = (Sizes(10 * MB, 10 * MB, times * 10 * MB, 1) for times in (4, 2, 1))
    assert chosen([wide, narrow, packed], 10 * ALLOWANCE_BYTES) == [False, True, True]
    assert chosen([narrow, narrow._replace(calls=5)], 10 * ALLOWANCE_BYTES) == [False, True]


def test_a_large_model_is_not_copied_whole():
    layers = [Sizes(10 * MB, 0, 10 * MB, 1)] * 200
    assert 0.2 < np.mean(chosen(layers, 0)) < 0.4


def test_arrays_that_last_together_are_neighbours_that_never_overlap():
    with huge_pages.together([100, 7]):
        arrays = [huge_pages.lasting_bytes(count) for count in (100, 7, 50)]
    starts = [array.ctypes.data for array in arrays]
    assert [array.size for array in arrays] == [100, 7, 50] and not any(start % 64 for start in starts)
    assert starts[1] - starts[0] == 128 and arrays[2].base is not arrays[0].base
