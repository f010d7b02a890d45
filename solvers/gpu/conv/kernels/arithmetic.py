"""Matrix products that accumulate in fp32, or in int32 for int8."""

import triton
import triton.language as tl

# Triton's interpreter mistakes bf16 for integers unless it is widened first.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def zero_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr, OPERAND_TYPE: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COLUMNS), tl.int32 if tl.int8 == OPERAND_TYPE else tl.float32)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if _INTERPRETED and left.dtype == tl.bfloat16:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums, input_precision=PRECISION, out_dtype=sums.dtype)
