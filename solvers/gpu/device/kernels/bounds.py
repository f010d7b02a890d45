"""The test of indices and offsets that comes before every embedding call."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from solvers.gpu.device.kernels.search import entries_between, last_at_most


@triton.jit
def flag_strays(
    values: tl.tensor,
    offsets: tl.tensor,
    limits: tl.tensor,
    flag: tl.tensor,
    value_count: tl.tensor,
    limit_count: tl.tensor,
    segments: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sets the flag on a fault. No address depends on what an unchecked value or offset holds."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    step = tl.num_programs(0).to(tl.int64) * BLOCK
    lanes = tl.arange(0, BLOCK)
    segment_count = limit_count * segments
    if OVERLAP:
        gdc_wait()
    lead = tl.load(offsets)
    faults = tl.full((BLOCK,), 0, tl.int1) | (lead < 0) | (tl.load(offsets + segment_count) != value_count)
    for start in range(first, segment_count, step):
        at = start + lanes
        faults |= tl.load(offsets + at, at < segment_count, 0) > tl.load(
            offsets + at + 1, at < segment_count, 0
        )
    share = tl.cdiv(value_count, step) * BLOCK
    begin = tl.program_id(0) * share
    end = tl.minimum(begin + share, value_count)
    first_limit, limits_met = entries_between(offsets, limit_count, segments, (begin, end))
    for start in range(begin, end, BLOCK):
        at = start + lanes
        found = tl.load(values + at, at < end, -1)
        limit = tl.load(limits + last_at_most(offsets, first_limit, limits_met, at, segments))
        faults |= (at >= lead) & ((found < -1) | (found >= limit))
    tl.store(flag, 1, tl.max(faults.to(tl.int32)) > 0)
