"""Applies a small constant matrix along one axis of some data, a vector of channels at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from solvers.cpu.jit.builder import Builder, Index
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Vec

Matrix = tuple[tuple[float, ...], ...]

SLAB = 64  # elements that pass through both axes together, while they are in the L1 cache


class Transform(NamedTuple):
    """target[line, i, :] = sum over j of matrix[i][j] * source[line, j, :], in whole vectors."""

    source: Pointer
    source_step: Index
    source_line: Index
    target: Pointer
    target_step: Index
    target_line: Index
    lines: Index
    length: Index


class AxisMap(NamedTuple):
    """A matrix's routine and its shape. A 1 x 1 matrix must be the identity, and is skipped."""

    apply: Routine
    rows: int
    columns: int


class Grid(NamedTuple):
    """Runs of elements, at strides along two axes."""

    start: Pointer
    h: Index
    w: Index


def axis_maps(
    first: Matrix, second: Matrix, third: Matrix, stride: int = 1, divisor: int | None = None
) -> tuple[AxisMap, AxisMap, AxisMap]:
    """The three matrices of one bilinear algorithm, which are compiled together.

    The first takes the input, in which the samples of one signal lie `stride` apart.
    With a `divisor`, all are of integers: the first two take pairs of int16, and the third takes int32
    and divides its results, which must be multiples of the divisor.
    """
    matrices = (first, second, third)
    compiled = routines([_first, _second, _third], matrices, stride, divisor)
    a, b, c = (AxisMap(apply, len(m), len(m[0])) for apply, m in zip(compiled, matrices, strict=True))
    return a, b, c


def spare_elements(h: AxisMap, w: AxisMap) -> int:
    """The scratch that `transform_grid` needs."""
    return h.rows * (w.columns * SLAB + 16)


def transform_grid(
    k: Builder, h: AxisMap, w: AxisMap, source: Grid, target: Grid, length: Index, spare: Pointer
) -> None:
    """Emit target = h @ source @ w.T, for each of `length` elements. One map may be the identity."""
    has_h, has_w = h.rows * h.columns > 1, w.rows * w.columns > 1
    with k.when(k.truth(has_h) & has_w), k.loop(length, step=SLAB) as first:
        slab, row = k.min(length - first, SLAB), w.columns * SLAB + 16
        k.call(
            h.apply, Transform(source.start + first, source.h, source.w, spare, row, SLAB, w.columns, slab)
        )
        k.call(w.apply, Transform(spare, SLAB, row, target.start + first, target.w, target.h, h.rows, slab))
    with k.when(~k.truth(has_w)):
        k.call(h.apply, Transform(source.start, source.h, 0, target.start, target.h, 0, 1, length))
    with k.when(~k.truth(has_h)):
        k.call(w.apply, Transform(source.start, source.w, 0, target.start, target.w, 0, 1, length))


def _first(k: Builder, matrices: tuple[Matrix, ...], stride: int, divisor: int | None) -> None:
    is_plain = divisor or len(matrices[0][0]) <= stride
    _transform(k, matrices[0], "i16" if divisor else "float", stride=0 if is_plain else stride)


def _second(k: Builder, matrices: tuple[Matrix, ...], stride: int, divisor: int | None) -> None:
    _transform(k, matrices[1], "i16" if divisor else "float")


def _third(k: Builder, matrices: tuple[Matrix, ...], stride: int, divisor: int | None) -> None:
    _transform(k, matrices[2], "i32" if divisor else "float", divisor)


def _transform(k: Builder, matrix: Matrix, kind: str, divisor: int | None = None, stride: int = 0) -> None:
    t, lanes = k.arguments(Transform), k.lanes * (2 if kind == "i16" else 1)
    with k.loop(t.lines) as line, k.loop(t.length, step=k.lanes) as element:
        source = t.source + (line * t.source_line + element)
        target = t.target + (line * t.target_line + element)
        values = [source[j * t.source_step].convert("bitcast", kind, lanes) for j in range(len(matrix[0]))]
        if stride:
            results = _times_differences(matrix, values, stride)
        else:
            results = _times(*_with_paired_columns(matrix, values))
        for i, value in results:
            value = _divided(value, divisor) if divisor else value
            target[i * t.target_step] = value.convert("bitcast", "float", k.lanes)


def _divided(multiple: Vec, divisor: int) -> Vec:
    """Right even if the multiple has wrapped, as long as the quotient times the divisor's twos would not."""
    twos = (divisor & -divisor).bit_length() - 1
    return (multiple * pow(divisor >> twos, -1, 1 << 32)).binary("ashr", twos)


def _mirrored(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether they differ only in some signs, as the rows and columns of points p and -p do."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a or b]
    if not all(math.isclose(abs(a), abs(b), rel_tol=1e-12) for a, b in pairs):
        return False
    return len(pairs) > 2 and len({a * b > 0 for a, b in pairs}) == 2


def _times_differences(matrix: Matrix, values: list[Vec], stride: int) -> Iterator[tuple[int, Vec]]:
    """Each row's result, from the middle value of each signal and from differences of its others.

    A row that cancels a constant never meets one, and the others round it once. So a large mean costs
    no accuracy. Differences skip a value, which keeps the rows of points p and -p mirrored.
    """
    rows, count, differences = [list(row) for row in matrix], len(values), list(values)
    middle = max(count // 2 - stride, 0)
    inward = [(j, j + 2 * stride) for j in range(middle)]
    inward += [(j, j - 2 * stride) for j in reversed(range(middle + 2 * stride, count))]
    inward += [(j, j - stride) for j in range(middle + stride, min(middle + 2 * stride, count))]
    for outer, inner in inward:
        differences[outer] = values[outer] - values[inner]
        for row in rows:
            cancels = math.isclose(row[inner], -row[outer], rel_tol=1e-9)
            row[inner] = 0.0 if cancels else row[inner] + row[outer]
    kept = slice(middle, middle + stride)
    others = tuple((*row[: kept.start], *row[kept.stop :]) for row in rows)
    for i, total in _times(others, differences[: kept.start] + differences[kept.stop :]):
        if sum(map(bool, matrix[i])) == 1:  # a plain copy
            yield i, _combination(matrix[i], values)
        else:
            yield i, _combination((1, *rows[i][kept]), [total, *values[kept]])


def _with_paired_columns(matrix: Matrix, values: list[Vec]) -> tuple[Matrix, list[Vec]]:
    """The same product, with each mirrored pair of values replaced by its sum and its difference."""
    columns = list(zip(*matrix, strict=True))
    for i, j in itertools.pairwise(range(len(columns))):
        if _mirrored(columns[i], columns[j]):
            columns[i], columns[j] = _split(columns[i], columns[j])
            values[i], values[j] = values[i] + values[j], values[i] - values[j]
    return tuple(zip(*columns, strict=True)), values


def _split(first: Sequence[float], second: Sequence[float]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The entries of `first` in which the two agree, and those in which they are opposite."""
    pairs = list(zip(first, second, strict=True))
    return tuple(a * (a * b > 0) for a, b in pairs), tuple(a * (a * b < 0) for a, b in pairs)


def _times(matrix: Matrix, values: list[Vec]) -> Iterator[tuple[int, Vec]]:
    """Each row's result. Mirrored rows share their two halves."""
    row = 0
    while row < len(matrix):
        if row + 1 < len(matrix) and _mirrored(matrix[row], matrix[row + 1]):
            common, opposite = (_combination(half, values) for half in _split(matrix[row], matrix[row + 1]))
            yield from ((row, common + opposite), (row + 1, common - opposite))
            row += 2
        else:
            yield row, _combination(matrix[row], values)
            row += 1


def _combination(weights: Sequence[float], values: list[Vec]) -> Vec:
    # Starting from a term of weight 1 makes every later one a single FMA.
    terms = sorted(((w, v) for w, v in zip(weights, values, strict=True) if w), key=lambda term: term[0] != 1)
    if not terms:
        return values[0].constant(0)
    total, *rest = (value if weight == 1 else weight * value for weight, value in terms)
    return sum(rest, total)
