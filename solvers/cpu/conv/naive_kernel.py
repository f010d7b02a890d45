"""One output element at a time, for any direction and any strides."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.jit import program
from solvers.cpu.jit.builder import Builder, Index, Variable
from solvers.cpu.jit.elements import accumulator_of
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro.epilogue import Epilogue, as_compiled


class Loop(NamedTuple):
    """An index, and its stride in each tensor. The sliding operand is the one whose position is computed."""

    length: int
    sliding: int
    fixed: int
    out: int = 0
    bias: int = 0


class Slide(NamedTuple):
    """Output p and summed index q meet position (p * out_step + q * sum_step + shift) / divisor."""

    outputs: Loop
    summed: Loop
    out_step: int
    sum_step: int
    shift: int
    divisor: int
    size: int
    stride: int


class Naive(NamedTuple):
    sliding_slot: int
    fixed_slot: int
    group: Loop
    outer: Loop
    inner: Loop
    d: Slide
    h: Slide
    w: Slide
    reduced: Loop
    outputs: int
    outputs_per_task: int


def naive_routine(dtype: str, fusion: mi.Fusion | None) -> Routine:
    return routine(_naive, dtype, as_compiled(fusion))


def _naive(k: Builder, dtype: str, fusion: mi.Fusion | None) -> None:
    task, p = k.task(Naive)
    out_dtype = "int32" if dtype == "int8" else dtype
    sliding, fixed = task.buffer(p.sliding_slot, dtype), task.buffer(p.fixed_slot, dtype)
    epilogue = Epilogue(task.buffers, out_dtype, fusion)
    loops = (p.w.outputs, p.h.outputs, p.d.outputs, p.inner, p.outer, p.group)

    def total(slides: list[tuple[Slide, Int]], sliding_at: Index, fixed_at: Index) -> Vec:
        """Each level has a sum of its own, which keeps the rounding error of long sums small."""
        partial = Variable(k.zero(accumulator_of(dtype), 1))
        if not slides:
            with k.loop(p.reduced.length) as i:
                left, right = (
                    sliding + (sliding_at + i * p.reduced.sliding),
                    fixed + (fixed_at + i * p.reduced.fixed),
                )
                partial.value += left.load(1) * right.load(1)
            return partial.value
        (slide, output), *rest = slides
        with k.loop(slide.summed.length) as q:
            scaled = output * slide.out_step + q * slide.sum_step + slide.shift
            position, remainder = divmod(k.max(scaled, 0), slide.divisor)
            with k.when((scaled >= 0) & (remainder < 1) & (position < slide.size)):
                partial.value += total(
                    rest, sliding_at + position * slide.stride, fixed_at + q * slide.summed.fixed
                )
        return partial.value

    first = task.number * p.outputs_per_task
    with k.loop(k.min(first + p.outputs_per_task, p.outputs), start=first) as number:
        indices = []
        for loop in loops:
            number, index = divmod(number, loop.length)
            indices.append(index)

        def offset(stride: Callable[[Loop], int]) -> Index:
            return sum(index * stride(loop) for index, loop in zip(indices, loops, strict=True))

        slides = list(zip((p.d, p.h, p.w), reversed(indices[:3]), strict=True))
        result = total(slides, offset(lambda loop: loop.sliding), offset(lambda loop: loop.fixed))
        out_at, bias_at = offset(lambda loop: loop.out), offset(lambda loop: loop.bias)
        value = epilogue(result, lambda bias: (bias + bias_at).load(1), lambda z: (z + out_at).load(1))
        (task.buffer(program.OUT, out_dtype) + out_at).store(value)
