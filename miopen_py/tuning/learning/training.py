"""Fits a ranker, scores it on layers that it has not seen, and stores it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import attrs

from finddb import Model, config_text
from miopen_py.contracts.solver import Refusal
from miopen_py.engine import Engine
from miopen_py.errors import Error, import_extra
from miopen_py.io import tables
from miopen_py.selection.ranking import Choice, Ranking
from miopen_py.tuning.learning import fitting
from miopen_py.tuning.learning.examples import Example, examples, split
from miopen_py.tuning.learning.heuristic import Learned
from miopen_py.tuning.learning.ranker import KIND

FEWEST_LAYERS = 5


@attrs.frozen
class Quality:
    best_solver: float  # the share of problems whose fastest solver is picked
    slowdown: float  # the geometric mean of the pick's time over the best


@attrs.frozen(repr=False)
class LearningReport:
    """The qualities are of a ranker fitted without the held-out records; the stored one has them all."""

    target: str
    records: int
    held_out: int
    declined: int
    learned: Quality
    wti: Quality

    def __str__(self) -> str:
        qualities = (("learned", self.learned), ("WTI", self.wti))
        rows = [(name, f"{100 * q.best_solver:.1f}", f"{q.slowdown:.3f}x") for name, q in qualities]
        summary = (
            f"Scored on {tables.counted(self.held_out, 'record')} of held-out layers, of which it declined "
            f"{self.declined}.\nStored a ranker for {self.target}, fitted to all {self.records}; "
            "--heuristic learned uses it."
        )
        if self.learned.slowdown >= self.wti.slowdown:
            summary += "\nIt is no better than WTI: tune more layers before relying on it."
        return f"{tables.render(rows, ['heuristic', 'best solver, %', 'mean slowdown'])}\n\n{summary}"

    __repr__ = __str__


def learn(engine: Engine) -> LearningReport:
    import_extra("lightgbm", "learn", "learning a ranker")
    listed, target = list(examples(engine)), engine.target.identity.name
    if (layers := len({example.problem._layer for example in listed})) < FEWEST_LAYERS:
        raise Error(
            f"learning needs timed records of at least {FEWEST_LAYERS} different layers, but {target} has "
            f"{layers}: tune or import some first"
        )
    with engine.store.user_database() as database:
        database.check_writable()
        seen, held_out = split(listed)
        heuristic = Learned(engine.filters, engine.registry, fitting.fit(engine, seen))
        learned, by_wti = [], []
        for example in held_out:
            ranking = engine.dispatcher.ranking(example.problem)
            learned.append(_pick(ranking, heuristic))
            by_wti.append(next(ranking.by_wti(), None))
        model = Model(engine.store.hardware, KIND, fitting.fit(engine, listed).to_json(), time.time())
        with database.transaction() as transaction:
            transaction.put(Model, [model])
    declined = sum(choice is None or choice.source != KIND for choice in learned)
    qualities = (_quality(held_out, learned), _quality(held_out, by_wti))
    return LearningReport(target, len(listed), len(held_out), declined, *qualities)


def _pick(ranking: Ranking, heuristic: Learned) -> Choice | None:
    suggested = ranking.suggested(heuristic)
    return next(ranking.by_wti() if isinstance(suggested, Refusal) else suggested, None)


def _quality(held_out: Sequence[Example], picks: Sequence[Choice | None]) -> Quality:
    """A pick with no recorded time is charged its record's slowest."""
    right, slowdowns = 0, []
    for example, pick in zip(held_out, picks, strict=True):
        of_solvers = example.solver_times()
        best, time_ms = min(of_solvers.values()), max(max(times.values()) for times in example.times.values())
        if pick is not None and (times := example.times.get(pick.option.solver.name)):
            # MIOpen's records name no config.
            time_ms = times.get(config_text(pick.option.config)) or times.get(config_text(None), time_ms)
            right += min(times.values()) == best
        slowdowns.append(time_ms / best)
    return Quality(right / len(held_out), statistics.geometric_mean(slowdowns))
