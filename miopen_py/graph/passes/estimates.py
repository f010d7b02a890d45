"""How long a problem should take, for the passes that choose between two forms of the same work."""

from __future__ import annotations

import math

from miopen_py.contracts.problem import Problem
from miopen_py.handle import Handle


def estimated_ms(handle: Handle, problem: Problem) -> float:
    """By WTI alone, so that a model has the same problems before and after it is tuned."""
    ranking = handle.engine.dispatcher.ranking(problem)
    wti = ranking.wti(best.option.solver) if (best := next(ranking.by_wti(), None)) else 0
    return handle.target.ideal_ms(ranking.canonical) / wti if wti > 0 else math.inf
