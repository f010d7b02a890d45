"""Cuts a call into stages and tasks, and sizes its workspace.

The number of indices changes from call to call, so a plan keeps one program for each power of two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import miopen_py as mi
from solvers.cpu.embedding import costs, sorting
from solvers.cpu.embedding.arguments import Sizes, call_words, scaling_of
from solvers.cpu.embedding.entries import Format
from solvers.cpu.embedding.optimizers import Optimizer
from solvers.cpu.embedding.pooling import Pooling, pooling_routine
from solvers.cpu.embedding.rows import Style
from solvers.cpu.embedding.updating import Updating, Variant, updating_routines, updating_scratch_bytes
from solvers.cpu.jit.elements import ITEMSIZE
from solvers.cpu.jit.program import Program, Stage
from solvers.cpu.jit.records import Table
from solvers.cpu.sizing import LINE, ceil_div, round_up, useful_threads, wanted_tasks

_MOST_DIGIT_BITS = 11
_SHORTEST_PIECE = 4096
_PIECES_PER_THREAD = 2
_SLICE_LENGTH = 256
_ROWS_AHEAD = {"fwd": 16, "bwd": 8}
_NARROW_ROW_BYTES = 128


def prefetch_depth(problem: mi.EmbeddingProblem, dim: int) -> int:
    """How many rows keep the memory system busy."""
    is_narrow = dim * ITEMSIZE[problem.weights_dtype] <= _NARROW_ROW_BYTES
    return _ROWS_AHEAD[problem.direction] * (2 if is_narrow else 1)


def workspace_bytes(ctx: mi.Context, problem: mi.EmbeddingProblem) -> int:
    """Histograms, two arrays of entries, and a sum for the head of each slice but the first."""
    count = problem.index_count
    if problem.direction == "fwd" or not count:
        return 0
    pieces, digit_bits = _sort_bounds(ctx, count.bit_length())
    pitch = _pitch(problem)
    words = (pieces << digit_bits) + 2 * count * Format.of(problem).words
    return 8 * words + 4 * pitch * ((count - 1) // _slice_length(pitch))


def forward_plan(ctx: mi.Context, problem: mi.EmbeddingProblem, style: Style) -> mi.Plan:
    sizes = Sizes.of(problem)
    pool = pooling_routine(style, problem.weights_dtype, problem.grad_dtype, scaling_of(problem))
    depths = Table(prefetch_depth(problem, dim) for _, dim in problem.tables)

    def program(count_bits: int) -> Program:
        cycles = costs.cycles(ctx, problem, style, 1 << count_bits)
        threads = useful_threads(ctx, cycles)
        tasks = wanted_tasks(threads, cycles)
        stage = Stage(pool, Pooling(sizes, tasks, depths), tasks)
        return Program(ctx.target.runtime, [stage], 8 * _pitch(problem), parallel=threads > 1)

    return _plan(program)


def backward_plan(ctx: mi.Context, problem: mi.EmbeddingProblem, style: Style, prefetch: int) -> mi.Plan:
    sizes, format, pitch = Sizes.of(problem), Format.of(problem), _pitch(problem)
    decay = problem.weight_decay_mode if problem.optimizer == "rowwise_adagrad" else "none"
    optimizer = Optimizer(problem.optimizer, decay, problem.rounds_stochastically)
    updating = updating_routines(Variant(style, problem.weights_dtype, problem.grad_dtype, format, optimizer))
    list_entries, count_digits, scatter = sorting.sorting_routines(format)
    key_bits, length = sizes.pruned_key.bit_length(), _slice_length(pitch)

    def program(count_bits: int) -> Program:
        pieces, most_bits = _sort_bounds(ctx, count_bits)
        passes = ceil_div(key_bits, most_bits)
        bits = max(ceil_div(key_bits, passes), sorting.LEAST_DIGIT_BITS)
        stages = [
            Stage(step, sorting.Pass(sizes, pieces, 1 << bits, number * bits, number % 2), pieces)
            for number in range(passes)
            for step in (count_digits if number else list_entries, scatter)
        ]
        cycles = costs.cycles(ctx, problem, style, 1 << count_bits)
        threads = useful_threads(ctx, cycles)
        tasks = min(wanted_tasks(threads, cycles), ceil_div(1 << count_bits, length))
        slices = Updating(sizes, tasks, pieces << bits, passes % 2, length, pitch, prefetch)
        stages += [Stage(step, slices, tasks) for step in updating]
        scratch_bytes = max(16 << bits, updating_scratch_bytes(slices))
        # With no indices there is no workspace, and nothing to do.
        return Program(ctx.target.runtime, stages if count_bits else [], scratch_bytes, parallel=tasks > 1)

    return _plan(program)


def _plan(program: Callable[[int], Program]) -> mi.Plan:
    programs = functools.cache(program)

    def run(weights: list[np.ndarray], indices: np.ndarray, *operands: Any, **keywords: Any) -> None:
        programs(len(indices).bit_length()).run(call_words(weights, indices, *operands, **keywords))

    return mi.Plan(run, programs(1).kernels)


def _sort_bounds(ctx: mi.Context, count_bits: int) -> tuple[int, int]:
    """The number of pieces and the widest digit. A histogram is never much longer than its piece."""
    most_pieces = _PIECES_PER_THREAD * ctx.threads if ctx.threads > 1 else 1
    pieces = min(ceil_div(1 << count_bits, 2 * _SHORTEST_PIECE), most_pieces)
    return pieces, min(max(count_bits - 1, sorting.LEAST_DIGIT_BITS), _MOST_DIGIT_BITS)


def _pitch(problem: mi.EmbeddingProblem) -> int:
    return round_up(max(problem.dims), LINE)


def _slice_length(pitch: int) -> int:
    """It fixes the order of the sums, so it ignores the threads. Heads take at most 32 bytes an index."""
    return max(_SLICE_LENGTH, pitch // 8)
