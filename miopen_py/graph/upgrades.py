"""A frozen handle refuses untuned layers. But an earlier release may have tuned one in another form."""

from __future__ import annotations

import itertools
import warnings
from typing import Any

from miopen_py.contracts.problem import Problem
from miopen_py.errors import NoSolution, PerformanceWarning
from miopen_py.execution.solution import Solution
from miopen_py.graph.operations import Convolution
from miopen_py.handle import Handle


def find_layer(handle: Handle, problem: Problem, layer: Convolution) -> Solution:
    dispatcher = handle.engine.dispatcher
    try:
        return dispatcher.find(problem)
    except NoSolution:
        if handle.mode != "frozen" or not _has_stale_form(handle, layer):
            raise
    warnings.warn(
        "an earlier release tuned this model with other fusions, so some layers run untuned; tune it again",
        PerformanceWarning,
        stacklevel=2,
    )
    return dispatcher.find_unmeasured(problem)


def _has_stale_form(handle: Handle, layer: Convolution) -> bool:
    """As the model wrote it, in either layout, and with any part of its epilogue."""
    activations: list[Any] = [(), *([(term.op, *term.constants)] if (term := layer.activation) else [])]
    for layout, constant, bias, residual, activation in itertools.product(
        ("NHWC", "NCHW"), (True, False), (True, False), (False, True), activations
    ):
        plain = layer.written.replace(layout=layout, constant_weights=constant)
        form = plain.fuse(bias, residual, *activation) if bias or residual or activation else plain
        ranking = handle.engine.dispatcher.ranking(form)
        if any(choice.entry and ranking.is_stale(choice.entry) for choice in ranking.recorded()):
            return True
    return False
