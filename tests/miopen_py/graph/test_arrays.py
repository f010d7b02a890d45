import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from miopen_py.graph.arrays import Array, Buffer, dense_strides, extent, merged

SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=5).map(tuple)


def elements(shape, strides):
    return np.ndarray(shape, int, np.arange(extent(shape, strides)), 0, [8 * step for step in strides])


@given(SHAPES, st.data())
def test_a_reshape_is_a_view_exactly_where_numpys_is(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    array = Array(Buffer(math.prod(shape), "fp32", 4), shape, dense_strides(shape, order))
    factors = [prime for side in shape for prime in {4: (2, 2), 6: (2, 3)}.get(side, (side,))]
    cuts = sorted(data.draw(st.lists(st.integers(0, len(factors)), max_size=3)))
    wanted = tuple(math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True))
    before, ours = elements(shape, array.strides), array.reshaped(wanted)
    assert (ours is not None) == np.shares_memory(before, theirs := before.reshape(wanted))
    assert ours is None or (elements(wanted, ours.strides) == theirs).all()


@given(SHAPES, st.data())
def test_merged_axes_walk_the_same_elements(shape, data):
    strides = [dense_strides(shape, data.draw(st.permutations(range(len(shape))))) for _ in range(2)]
    sides, steps = merged(shape, strides)
    for old, new in zip(strides, steps, strict=True):
        assert (elements(shape, old).ravel() == elements(sides, new).ravel()).all()
