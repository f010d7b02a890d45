"""The fitted model: a forest that scores each solver, and others that score its configs.

Where the target can estimate times, a second forest for each solver corrects its estimate. That carries the
ranking to problems larger than any seen, where a tree can only repeat its last leaf.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.cached import cached
from miopen_py.contracts.heuristic import Suggestion
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import Refusal, Solver
from miopen_py.selection.filters import Filters
from miopen_py.tuning.learning.encoding import Encoding
from miopen_py.tuning.learning.forest import Forest, Forests

KIND = "learned"
FORMAT = 1
# Each forest also sees its solver's WTI, alone and over the best.
WTI_FEATURES = 2
# With estimates, also its own, and how that compares with the others.
ESTIMATE_FEATURES = 4

Config = dict[str, Any] | None  # None stands for whichever is the solver's default


def applicable_wtis(filters: Filters, solvers: Mapping[str, Solver], problem: Problem) -> dict[str, float]:
    """Whatever the handle's filters, so that a solver's features never depend on its rivals' exclusion."""
    applicable = (solver for solver in solvers.values() if filters.applicability(solver, problem) is None)
    wtis = {solver.name: filters.wti(solver, problem) for solver in applicable}
    return {name: max(wti, 0.0) for name, wti in wtis.items() if not isinstance(wti, Refusal)}


def estimates(
    filters: Filters, solvers: Mapping[str, Solver], problem: Problem, names: Iterable[str]
) -> dict[str, float]:
    """The logarithm of each one's time; empty unless the target can estimate them all."""
    times = {name: filters.rules._estimated_ms(solvers[name], problem) or 0.0 for name in names}
    return {name: math.log(ms) for name, ms in times.items()} if all(times.values()) else {}


def own_features(wtis: Mapping[str, float], logs: Mapping[str, float]) -> dict[str, tuple[float, ...]]:
    """What each applicable solver's forests see, besides the problem."""
    best = max(wtis.values(), default=0) or 1.0
    if not logs:
        return {name: (wti, wti / best) for name, wti in wtis.items()}
    first, second, *_ = ordered = sorted(logs.values()) * (2 if len(logs) == 1 else 1)
    rivals = {name: second if log == first else first for name, log in logs.items()}
    return {
        name: (
            wti,
            wti / best,
            logs[name],
            logs[name] - rivals[name],
            logs[name] - second,
            ordered[-1] - first,
        )
        for name, wti in wtis.items()
    }


@attrs.frozen(eq=False)
class Ranker:
    encoding: Encoding
    solvers: dict[str, Forest]  # every solver that was ever applicable
    configs: dict[str, list[tuple[Config, Forest]]]
    corrections: dict[str, Forest]  # to the logarithm of the estimate: for all those solvers, or for none

    def to_json(self) -> str:
        stored = {
            "format": FORMAT,
            "encoding": attrs.asdict(self.encoding),
            "solvers": {name: forest.to_json() for name, forest in self.solvers.items()},
            "configs": {name: [[c, f.to_json()] for c, f in listed] for name, listed in self.configs.items()},
            "corrections": {name: forest.to_json() for name, forest in self.corrections.items()},
        }
        return json.dumps(stored)

    @classmethod
    def from_json(cls, text: str) -> Ranker:
        """Raises ValueError for anything but a sound model."""
        try:
            stored = json.loads(text)
            if stored["format"] != FORMAT:
                raise ValueError(f"it has format {stored['format']}, not {FORMAT}")
            described = stored["encoding"]
            encoding = Encoding(
                {name: [str(word) for word in words] for name, words in described["categories"].items()},
                {name: [float(least), float(most)] for name, (least, most) in described["ranges"].items()},
            )
            corrections = stored.get("corrections", {})
            width = encoding.width + WTI_FEATURES + ESTIMATE_FEATURES * bool(corrections)
            ranker = cls(
                encoding,
                {name: Forest.from_json(forest, width) for name, forest in stored["solvers"].items()},
                {
                    name: [(None if c is None else dict(c), Forest.from_json(f, width)) for c, f in listed]
                    for name, listed in stored["configs"].items()
                },
                {
                    name: Forest.from_json(corrections[name], width)
                    for name in stored["solvers"]
                    if corrections
                },
            )
            ranker._forests  # noqa: B018
        except (KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
            raise ValueError(f"it is damaged ({error!r})") from None
        return ranker

    @cached
    def _forests(self) -> tuple[Forests, dict[str, int], dict[str, Forests]]:
        positions = {name: position for position, name in enumerate(self.solvers)}
        of_configs = {
            name: Forests([forest for _, forest in listed]) for name, listed in self.configs.items()
        }
        return Forests([*self.solvers.values(), *self.corrections.values()]), positions, of_configs

    def rank(
        self, filters: Filters, solvers: Mapping[str, Solver], problem: Problem
    ) -> Iterator[Suggestion] | Refusal:
        features = problem.features()
        if (objection := self.encoding.objection(features, extrapolates=bool(self.corrections))) is not None:
            return Refusal(objection)
        wtis = applicable_wtis(filters, solvers, problem)
        if not wtis:
            return Refusal("no solver is applicable")
        if (favourite := max(wtis, key=wtis.__getitem__)) not in self.solvers:
            return Refusal(f"it has never seen {favourite}, which has the best WTI")
        common = self.encoding.row(features)
        logs = estimates(filters, solvers, problem, wtis) if self.corrections else {}
        if self.corrections and not logs:
            return Refusal("the target cannot estimate the time of every applicable solver")
        own = {name: pair for name, pair in own_features(wtis, logs).items() if name in self.solvers}
        rows = np.array([[*common, *pair] for pair in own.values()], np.float32)
        forests, positions, _ = self._forests
        scores, names = forests.scores([positions[name] for name in own], rows), list(own)
        if logs:
            corrected = forests.scores([len(positions) + positions[name] for name in own], rows)
            merits = (1 + np.tanh(scores / 2)) / 2
            scores = merits - corrected - [logs[name] for name in own]
        order = sorted(range(len(names)), key=lambda index: (-scores[index], -wtis[names[index]]))
        return (
            Suggestion(names[i], self._config(filters, solvers[names[i]], problem, rows[i])) for i in order
        )

    def _config(self, filters: Filters, solver: Solver, problem: Problem, row: np.ndarray) -> Config:
        if not (listed := self.configs.get(solver.name)):
            return None
        scores = self._forests[2][solver.name].scores(range(len(listed)), np.tile(row, (len(listed), 1)))
        for index in np.argsort(-scores, kind="stable"):
            config = listed[index][0]
            if config is None or filters.admit(solver, problem, config):
                return config
        return None
