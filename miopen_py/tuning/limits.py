"""What bounds a search."""

from __future__ import annotations

import attrs

# A trial that is running when the budget ends gets this long to finish.
GRACE_S = 0.5


@attrs.frozen
class Limits:
    budget_s: float
    timeout_s: float
    force: bool
    timeout_given: bool = False  # only then is a trial that timed out sooner tried again
    solvers: frozenset[str] = frozenset()  # if there are any, no others are tried
    requested: frozenset[str] = frozenset()  # solvers that are otherwise left out, for their library
