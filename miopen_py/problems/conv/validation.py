"""What makes a convolution possible."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from miopen_py.contracts import fields
from miopen_py.errors import BadProblem

if TYPE_CHECKING:
    from miopen_py.problems.conv.problem import ConvProblem


def rank(layout: str, **axes: Any) -> int:
    """The first field that lists its axes decides; with integers alone, the layout's name does."""
    for field, value in axes.items():
        count = fields.axis_count(value)
        if count is not None:
            if not 1 <= count <= 3:
                raise BadProblem(f"{field} must have 1 to 3 numbers, not {count}")
            return count
    return len(layout) - 2


def check(problem: ConvProblem) -> None:
    """Raises `BadProblem` for fields that are each valid, but do not fit together."""
    if problem.c % problem.groups or problem.k % problem.groups:
        raise BadProblem(f"groups ({problem.groups}) must divide both c ({problem.c}) and k ({problem.k})")
    if problem.dtype == "int8" and problem.direction != "fwd":
        raise BadProblem(f"dtype int8 is for direction fwd only, not {problem.direction}")
    if problem.dtype == "int8" and problem.transposed:
        raise BadProblem("dtype int8 cannot be transposed, which is the backward-data computation")
    if problem.constant_weights and problem.direction == "wrw":
        raise BadProblem("constant_weights has no meaning for direction wrw, which reads no weights")
    if any(problem.output_pad) and not problem.transposed:
        raise BadProblem(f"output_pad {problem.output_pad} needs transposed=True")
    if any(map(operator.ge, problem.output_pad, map(max, problem.stride, problem.dilation))):
        raise BadProblem(
            f"output_pad {problem.output_pad} must be smaller than stride {problem.stride} "
            f"or dilation {problem.dilation}"
        )
    if min(problem.out_size) < 1:
        padding = f"pad {problem.pad}" + (f" and pad_end {problem.pad_end}" if problem.pad_end else "")
        if problem.transposed:
            raise BadProblem(f"{padding} removes the whole output of size {problem.size}")
        raise BadProblem(
            f"filter {problem.filter} with dilation {problem.dilation} is larger than "
            f"size {problem.size} with {padding}"
        )
    if max(problem.out_size) > fields.LARGEST_NUMBER:
        raise BadProblem(f"size, pad and stride give an output side above {fields.LARGEST_NUMBER}")
    for tensor, shape in (("x", problem.x_shape), ("w", problem.w_shape), ("y", problem.y_shape)):
        fields.check_elements(tensor, shape)
