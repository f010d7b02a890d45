"""The padding before and after each axis, from numbers or from a name."""

from __future__ import annotations

from typing import Any

from miopen_py.contracts import fields
from miopen_py.errors import BadProblem

NAMES = ("same", "valid", "causal")

Sides = tuple[int, ...]


def resolve(
    pad: Any, pad_end: Any, *, size: Sides, filter: Sides, stride: Sides, dilation: Sides, transposed: bool
) -> tuple[Sides, Sides | None]:
    """`pad` and `pad_end` as a problem stores them."""
    if isinstance(pad, str):
        if pad.lower() not in NAMES:
            raise BadProblem(f"pad must be integers or one of {', '.join(NAMES)}, not {pad[:40]!r}")
        if pad_end is not None:
            raise BadProblem(f"pad={pad!r} decides pad_end too; give numbers for both, or leave pad_end out")
        spans = tuple(d * (f - 1) + 1 for f, d in zip(filter, dilation, strict=True))
        pad, pad_end = _named(pad.lower(), size, spans, stride, transposed)
    before = fields.axes("pad", pad, len(size), 0)
    if pad_end is None:
        return before, None
    after = fields.axes("pad_end", pad_end, len(size), -fields.LARGEST_NUMBER)
    return before, None if after == before else after


def _named(name: str, size: Sides, spans: Sides, stride: Sides, transposed: bool) -> tuple[Any, Any]:
    if name == "valid":
        return 0, 0
    ends = [_same(*axis, transposed) for axis in zip(size, spans, stride, strict=True)]
    if name == "causal":
        if transposed:
            raise BadProblem(
                "pad='causal' is ambiguous with transposed=True, where padding crops the result; "
                "give pad and pad_end as numbers"
            )
        ends[0] = (spans[0] - 1, 0)
    before, after = zip(*ends, strict=True)
    return before, after


def _same(side: int, span: int, stride: int, transposed: bool) -> tuple[int, int]:
    """TensorFlow's: side / stride results, rounded up, or side * stride. The end gets the odd one."""
    total = span - stride if transposed else max(span - (side % stride or stride), 0)
    before = max(total, 0) // 2
    return before, total - before
