"""Searches in ascending arrays."""

import triton
import triton.language as tl

_PROBES = tl.constexpr(32)


@triton.jit
def last_at_most(
    array: tl.tensor, first: tl.tensor, count: tl.tensor, values: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """Bisects `count` ascending entries, `stride` apart, from entry `first`. It stays among them."""
    found = tl.zeros_like(values).to(tl.int32) + first
    count = tl.cast(count, tl.int32)
    while count > 1:
        half = count // 2
        found += tl.where(tl.load(array + (found + half) * stride) <= values, half, 0)
        count -= half
    return found


@triton.jit
def entries_between(array: tl.tensor, count: tl.tensor, stride: tl.tensor, bounds: tl.tuple) -> tl.tuple:
    """The `first` and `count` that `last_at_most` needs for values between two bounds."""
    targets = tl.where(tl.arange(0, 2) == 0, bounds[0], bounds[1])[None, :]
    ends, span = tl.zeros((1, 2), tl.int32), tl.cast(count, tl.int32)
    while span > 1:  # with many probes at once, since each round waits for memory
        span = (span - 1) // _PROBES + 1
        steps = (tl.arange(0, _PROBES)[:, None] + 1).to(tl.int64) * span
        present = ends + steps < count
        passed = present & (tl.load(array + (ends + steps) * stride, present, 0) <= targets)
        ends += tl.sum(passed.to(tl.int32), 0, keep_dims=True) * span
    first = tl.min(ends)
    return first, tl.max(ends) - first + 1
