"""Chooses the layers whose filters are kept as kernels read them. The others prepare theirs in each call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from miopen_py import huge_pages
from miopen_py.contracts.host import HostRuntime
from miopen_py.graph import weights
from miopen_py.graph.program import Program
from miopen_py.graph.steps import Solve

# On the host, all copies of a model's weights may take this much, and this share of the weights' own size.
ALLOWANCE_BYTES, _ALLOWED_SHARE = 96 << 20, 0.3
_LEAST_SHARE_OF_ALLOWANCE = 0.2  # is left for preparing, whatever the plain copies take


class Sizes(NamedTuple):
    """Of one layer's filters, in bytes."""

    own: int
    plain: int  # of the copy that it needs anyway; 0 if it can read the model's
    prepared: int  # 0 if its kernel reads them as they are
    calls: int


def chosen(layers: Sequence[Sizes], other_bytes: int) -> list[bool]:
    """Preparing takes time by the byte, so those go first that spare the most bytes for each that they add.

    `other_bytes` are those of the copies that are not for these layers.
    """
    allowed = ALLOWANCE_BYTES + _ALLOWED_SHARE * (other_bytes + sum(layer.own for layer in layers))
    taken = other_bytes + sum(layer.plain for layer in layers)
    room, keeps = max(allowed - taken, ALLOWANCE_BYTES * _LEAST_SHARE_OF_ALLOWANCE), [False] * len(layers)

    def price(index: int) -> tuple[float, int]:
        _, plain, prepared, calls = layers[index]
        return round((prepared - plain) / max(prepared * calls, 1), 1), prepared

    for index in sorted(range(len(layers)), key=price):
        added = max(layers[index].prepared - layers[index].plain, 0)
        if layers[index].prepared and added <= room:
            keeps[index], room = True, room - added
    return keeps


def prepare_filters(program: Program) -> None:
    alike: dict[Hashable, list[Solve]] = defaultdict(list)  # a loop may run one layer many times
    for step in program.solves:
        if step.convolution is not None and step.bound is None and step.folded is None:
            filters = weights.identity(step.convolution.filters, step.layer)
            alike[step.handle, step.problem, filters].append(step)
    groups = list(alike.values())
    keeps, nbytes = [True] * len(groups), list[int]()
    if isinstance(program.handle.target.runtime, HostRuntime):
        constants = {b for step in program.solves for b in step.buffers if b.constant is not None}
        sizes = list(map(_sizes, groups))
        keeps = chosen(sizes, sum(buffer.nbytes for buffer in constants))
        nbytes = [layer.prepared for layer, is_kept in zip(sizes, keeps, strict=True) if is_kept]
    with huge_pages.together(nbytes):
        for steps, is_kept in zip(groups, keeps, strict=True):
            filters = steps[0].filters()
            bound, folded = (steps[0].solution.bind(filters), None) if is_kept else (None, filters)
            for step in steps:
                step.bound, step.folded = bound, folded


def _sizes(steps: Sequence[Solve]) -> Sizes:
    """A solver that does not say what it keeps is taken to keep a copy."""
    step, problem = steps[0], steps[0].solution.problem
    assert step.convolution is not None
    own = next(operand.nbytes for operand in problem.operands if operand.name == problem.bindable)
    plan, is_usable = step.solution._built(), step.weights.is_usable(step.convolution.filters, problem)  # type: ignore[arg-type]
    prepared = 0 if plan.prepare is None else plan.prepared_bytes or own
    return Sizes(own, 0 if is_usable else own, prepared, len(steps))
