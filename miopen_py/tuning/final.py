"""Times the closest candidates again, interleaved, and names the winner."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from miopen_py.tuning import timing
from miopen_py.tuning.space import Name
from miopen_py.tuning.trials import Trials
from miopen_py.tuning.worker import Failure

FINALISTS = 4
_FINALIST_RATIO = 1.25

# Each candidate's measurements; None if the budget leaves no time.
Race = Callable[[Sequence[Name]], list[list[float]] | Failure | None]


def winner(trials: Trials, incumbent: Name | None, race: Race) -> Name | None:
    """The incumbent keeps its place unless a finalist beats it by more than the noise."""
    passed = trials.passed()
    if not passed:
        return None
    noise = timing.noise([])
    close = [name for name, time_ms in passed.items() if time_ms <= _FINALIST_RATIO * trials.best_ms()]
    finalists = close[:FINALISTS]
    if incumbent in close and incumbent not in finalists:
        finalists.append(incumbent)
    measurements = race(finalists) if len(finalists) > 1 else None
    if isinstance(measurements, Failure):
        # Each runs alone, to find who spoilt the race.
        for name in finalists if measurements.kind != "skipped" else ():
            if isinstance(failure := race([name]), Failure):
                trials.enter_failure(name, failure)
        if trials.passed().keys() != passed.keys():
            return winner(trials, incumbent, race)
    elif measurements:
        noise = timing.noise(measurements)
        for name, times in zip(finalists, measurements, strict=True):
            trials.retime(name, min(times))
        passed = trials.passed()
    fastest = min(finalists, key=passed.__getitem__)
    if incumbent in finalists and passed[incumbent] <= passed[fastest] * (1 + noise):
        return incumbent
    return fastest
