"""What there is to try for one problem, and in which order."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from finddb import config_text
from miopen_py.contracts.choice import Option
from miopen_py.contracts.solver import Refusal
from miopen_py.selection.ranking import Ranking

Name = tuple[str, str]  # a solver's name and a config's text


def name_of(solver: str, config: Mapping[str, Any] | None) -> Name:
    return solver, config_text(config)


class Space:
    """`options` are those that pass the filters; `defaults` has every applicable solver, filtered or not."""

    def __init__(self, ranking: Ranking, requested: Collection[str] = ()) -> None:
        filters, problem = ranking.filters, ranking.canonical
        unfiltered = filters.unfiltered()
        self.options: dict[Name, Option] = {}
        self.defaults: dict[str, Name] = {}
        self.wtis: dict[str, float] = {}
        self._positions: dict[Name, int] = {}
        for solver in ranking.solvers.values():
            if solver._library and solver.name not in requested:
                continue
            applicable = filters.applicability(solver, problem) is None
            # A solver may read the filters itself, and so refuse here what it offers to other handles.
            if applicable or unfiltered.applicability(solver, problem) is None:
                default = next(unfiltered.configs(solver, problem), None)
                if default is not None and not isinstance(default, Refusal):
                    self.defaults[solver.name] = name_of(solver.name, default)
            if applicable and filters.exclusion(solver) is None:
                self.wtis[solver.name] = ranking.wti(solver)
                admitted = [
                    option for option in filters.options(solver, problem) if isinstance(option, Option)
                ]
                for position, option in enumerate(admitted):
                    self.options.setdefault(name := name_of(solver.name, option.config), option)
                    self._positions.setdefault(name, position)
        pick = next(ranking.by_wti(), None)
        self.untuned = name_of(pick.option.solver.name, pick.option.config) if pick else None

    def ordered(self, favourites: Iterable[Name]) -> list[Name]:
        """The untuned pick, then the favourites, then all solvers' first configs, their second, and so on."""
        rest = sorted(self.options, key=lambda name: (self._positions[name], -self.wtis[name[0]]))
        names = dict.fromkeys([self.untuned, *favourites, *rest])
        return [name for name in names if name in self.options and name is not None]
