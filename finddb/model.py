"""The values that a find-db stores."""

from __future__ import annotations

import enum
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from finddb.location import Location

FORMAT_VERSION = 1
LONGEST_SLOT = 2600  # on PostgreSQL, where a row of an index has 2,704 bytes at most


class Error(Exception):
    """The database cannot be used. The message names it and never holds a password."""


class Busy(Error):
    """Someone else holds the database's lock."""


class DamagedRow(Error):
    """One record or trial is unreadable; the rest of the database may be sound."""


class Outcome(enum.StrEnum):
    PASSED = "passed"
    WRONG = "wrong"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"


def config_text(config: Mapping[str, Any] | None) -> str:
    """The one spelling of a config, by which configs are compared."""
    return json.dumps(config, sort_keys=True, separators=(",", ":"))


@attrs.frozen
class Hardware:
    """What measurements belong to. An empty `architecture` neither lends nor borrows records."""

    name: str
    architecture: str = ""
    model: str = ""
    units: int = 1

    def can_use(self, other: Hardware) -> bool:
        return other.name == self.name or bool(self.architecture and other.architecture == self.architecture)

    def distance(self, other: Hardware) -> tuple[bool, bool, float, str]:
        """Sorts lenders, nearest first."""
        ratio = abs(math.log(max(other.units, 1) / max(self.units, 1)))
        return other.name != self.name, other.model != self.model, ratio, other.name


@attrs.frozen
class Entry:
    """One ranked choice of a record. An imported one may lack a config or a time."""

    solver: str
    config: Mapping[str, Any] | None = None
    time_ms: float | None = None
    workspace: int = 0
    stamp: str = ""  # a digest of the versions that it was measured with
    algorithm: str = ""

    @property
    def order(self) -> tuple[bool, float]:
        """Sorts the fastest first, and those with a negative time or none last."""
        return self.time_ms is None or self.time_ms < 0, self.time_ms or 0.0


@attrs.frozen
class Record:
    """The published result of a search: entries, best first."""

    hardware: Hardware
    key: str
    entries: Sequence[Entry]
    # Applicable solvers whose default config was never tried, each with the configs that were.
    skipped: Mapping[str, Sequence[Mapping[str, Any]]] = attrs.field(factory=dict)
    complete: bool = True  # false when a budget ended the search
    basis: str = ""  # a digest of the trials behind it
    origin: str = "tuned"
    published_at: float = 0.0
    source_file: str = ""  # of a record read straight from a foreign file; never stored

    @property
    def slot(self) -> tuple[str, ...]:
        """A database holds one item of a kind in each slot."""
        return self.hardware.name, self.key


@attrs.frozen
class Trial:
    """One solver and config, checked and timed on one problem."""

    hardware: Hardware
    key: str
    solver: str
    config: Mapping[str, Any]
    outcome: Outcome
    time_ms: float | None = None
    workspace: int = 0
    versions: Mapping[str, str] = attrs.field(factory=dict)
    detail: str = ""
    measured_at: float = 0.0

    @property
    def slot(self) -> tuple[str, ...]:
        return self.hardware.name, self.key, self.solver, config_text(self.config)


@attrs.frozen
class Parameters:
    """A solver's tuning parameters as opaque text. They come with no time, and rank nothing."""

    hardware: Hardware
    key: str
    solver: str
    value: str
    origin: str

    @property
    def slot(self) -> tuple[str, ...]:
        return self.hardware.name, self.key, self.solver


@attrs.frozen
class Model:
    """A learned ranker, as JSON text."""

    hardware: Hardware
    kind: str
    body: str
    fitted_at: float

    @property
    def slot(self) -> tuple[str, ...]:
        return self.hardware.name, self.kind


def unstorable(result: Trial | Record, location: Location) -> str | None:
    """Why that database should not be given this."""
    name = "".join(result.slot[1:])
    if not name.isprintable():  # PostgreSQL refuses NUL, and every database a lone surrogate
        return "its key or solver has a character that is not printable"
    if location.url and len(name.encode()) > LONGEST_SLOT:
        return f"its key, solver and config take more than {LONGEST_SLOT} bytes"
    return None
