"""What a target that mirrors MIOpen provides, beyond what every target does."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

from miopen_py.contracts.heuristic import Heuristic
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.target import Target
from miopen_py.miopen.answers import Card, ChosenRelease, Find, Pick
from miopen_py.miopen.names import MiopenDevice
from miopen_py.miopen.releases import ReleaseName

if TYPE_CHECKING:
    from miopen_py.selection.ranking import Ranking


class MirroredTarget(Target):
    """`Mirror` documents these questions, and puts them for a handle."""

    miopen_device: MiopenDevice
    release: ChosenRelease
    card: Card
    modelled: bool
    find_mode: str
    environ: Mapping[str, str]

    @abstractmethod
    def varied(self, environ: Mapping[str, str], release: ReleaseName | None, logged: bool) -> MirroredTarget:
        """The same card with other variables and, if one is given, under another release."""

    @abstractmethod
    def later_releases(self) -> list[str]: ...

    @abstractmethod
    def first_release_with_find_db(self) -> str | None: ...

    @abstractmethod
    def keyed(self, problem: Problem) -> Problem: ...

    @abstractmethod
    def immediate(self, ranking: Ranking) -> Pick | None: ...

    @abstractmethod
    def find(self, ranking: Ranking, times: Mapping[str, float], learned: Heuristic | None) -> Find: ...

    @abstractmethod
    def search_ms(self, times: Mapping[str, float]) -> float: ...

    @abstractmethod
    def estimate_ms(self, problem: Problem, solver: str) -> float: ...

    @abstractmethod
    def peak_tflops(self, problem: Problem) -> float: ...

    @abstractmethod
    def gemm_workspace(self, problem: Problem) -> tuple[int, int] | None: ...

    @abstractmethod
    def solver_name(self, number: int) -> str | None: ...

    @abstractmethod
    def algorithm(self, solver: str) -> str: ...

    @abstractmethod
    def switch(self, solver: str) -> str | None: ...
