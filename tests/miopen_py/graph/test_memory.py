from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from miopen_py.graph.memory import ALIGNMENT, Life, plan

LIVES = st.lists(
    st.builds(
        lambda first, length, nbytes: Life(first, first + length, nbytes),
        st.integers(-1, 12),
        st.integers(0, 6),
        st.integers(0, 5000),
    ),
    max_size=30,
)


@given(LIVES)
def test_buffers_that_live_together_never_meet(lives):
    offsets, size = plan(lives)
    placed = [(life, start) for life, start in zip(lives, offsets, strict=True) if life.nbytes]
    assert all(start % ALIGNMENT == 0 and start + life.nbytes <= size for life, start in placed)
    for (a, a_start), (b, b_start) in combinations(placed, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a_start + a.nbytes <= b_start or b_start + b.nbytes <= a_start


def test_a_chain_needs_room_for_two_and_neighbouring_gaps_join():
    assert plan([Life(step, step + 1, 1024) for step in range(1000)])[1] == 2048
    assert plan([Life(0, 0, 1024), Life(0, 0, 1024), Life(0, 1, 512), Life(1, 1, 2048)])[1] == 2560


def test_a_residual_block_leaves_no_room_for_a_third_wide_tensor():
    lives = [(0, 1, 4), (1, 4, 1), (2, 3, 1), (3, 5, 1), (4, 5, 4), (5, 6, 4)]
    assert plan([Life(first, last, 1024 * size) for first, last, size in lives])[1] < 12 * 1024
