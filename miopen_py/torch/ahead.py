"""Compiling the kernels of a whole backward pass at once, on targets that can do so in parallel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from miopen_py.contracts.problem import Problem
from miopen_py.execution.compiling import compile_together
from miopen_py.torch.lowering import problem_of


def compile_backward_pass(node: Any) -> None:
    """If a convolution's autograd node lacks kernels, so will those that follow it."""
    handle = node.handle
    # The other modes compile as they measure, or may refuse a layer that is never reached.
    if handle.target.runtime.parallel_compiles > 1 and handle.mode == "fast":
        find = handle.engine.dispatcher.find
        if any(find(problem)._call is None for problem in _gradient_problems(node)):
            alike = [one for one in _reachable(node) if type(one) is type(node) and one.handle is handle]
            compile_together(
                handle.target.runtime, [find(problem) for one in alike for problem in _gradient_problems(one)]
            )


def _gradient_problems(node: Any) -> list[Problem]:
    needs = zip(("bwd", "wrw"), node.needs_input_grad, strict=False)
    return [problem_of(*node.description, direction) for direction, needed in needs if needed]


def _reachable(node: Any) -> Iterator[Any]:
    waiting, seen = [node], {None, node}
    while waiting:
        yield (current := waiting.pop())
        following = {one for one, _ in current.next_functions} - seen
        seen |= following
        waiting += following
