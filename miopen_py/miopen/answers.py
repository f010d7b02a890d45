"""What a gfx target says about MIOpen."""

from __future__ import annotations

from typing import Literal

import attrs

from miopen_py.miopen.releases import ReleaseName

NOT_MODELLED = "not modelled"


@attrs.frozen
class ChosenRelease:
    """Prints as a sentence: which release, why, and how well its rules are known."""

    name: ReleaseName
    source: Literal["given", "log", "database", "default"]
    why: str
    rules: str  # the release whose rules stand for it
    exact: bool

    @property
    def rocm(self) -> str:
        return str(self.name)

    @property
    def miopen(self) -> str:
        return self.name.miopen_text

    def __str__(self) -> str:
        if self.exact:
            quality = "its rules are exact"
        elif self.rules == self.rocm:
            quality = "its rules are approximate: they were read in its source, never run"
        else:
            quality = f"approximate: it takes the nearest rules, those of ROCm {self.rules}"
        return f"{self.name.label()}, {self.why}; {quality}"


@attrs.frozen
class Card:
    """Vendors' figures at boost clock. `units` is HIP's count: CUs, but pairs of them on RDNA."""

    name: str
    architecture: str
    units: int
    gigahertz: float
    gigabytes_per_second: int
    gigabytes: int
    named: bool = False  # whether the target named it, or only its architecture
    known: bool = True  # if not, the figures are made up


@attrs.frozen
class Pick:
    solver: str
    algorithm: str
    source: str  # "find-db", "search", or the heuristic's name
    workspace: int
    time_ms: float
    estimated: bool
    caveat: str = ""

    @property
    def naive(self) -> bool:
        return "Naive" in self.solver


@attrs.frozen(kw_only=True)
class Find:
    """What one Find call does."""

    winner: Pick | None  # None is MIOpen's "No suitable algorithm"
    workspace: int  # what the workspace query offers it
    timed: tuple[Pick, ...] = ()  # the likely winner first
    refused: tuple[Pick, ...] = ()  # for lack of workspace
    search_ms: float = 0.0  # an estimate of the timing, without compiling or tuning
    searches: bool = False
    tunes: bool = False  # whether it also tunes each solver's parameters, which takes far longer

    @property
    def stores_record(self) -> bool:
        """MIOpen keeps no record of a search that passed a solver over."""
        return self.searches and self.winner is not None and not self.refused
