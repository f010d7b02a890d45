"""Slips in a solver class that Python accepts, and that would leave part of it unused."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Iterator
from typing import Any

from miopen_py.contracts.solver import Solver
from miopen_py.contracts.target import Target
from miopen_py.registry import families
from miopen_py.storage import provenance


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


_HOOKS = {_plain(name): name for name in vars(Solver) if name[0].isupper()}
_HOOKS |= {
    "wti": "GetWti",
    "getdefaultperformanceconfig": "GetConfigs",  # MIOpen's names
    "isvalidperformanceconfig": "IsValidConfig",
}
_SETTINGS = {_plain(name): name for name in Solver.__annotations__ if name[0] != "_"}
_CARD_WORDS = ("gfx", "cuda", "hip", "sm", "nvidia", "amd", "triton")


def mistakes(cls: type[Solver]) -> list[str]:
    """A sentence on each."""
    return [] if provenance.is_built_in(cls) else [*_near_misses(cls), *_unknown_target(cls)]


def _near_misses(cls: type[Solver]) -> Iterator[str]:
    bases = [base for base in cls.__mro__ if base not in Solver.__mro__]
    # A helper is told from a misspelt hook by being used.
    used = {name for base in bases for member in vars(base).values() for name in _names_in(member)}
    for base in bases:
        for name, member in vars(base).items():
            if name.startswith("_") or name in used or hasattr(Solver, name) or name == "name":
                continue
            meant = _closest(name, _HOOKS, 0.8)
            if meant is None and not inspect.isroutine(member):
                meant = _closest(name, _SETTINGS, 0.9)
            # Every class is given its own `name` and `supports`.
            if meant is not None and (meant in ("name", "supports") or meant not in vars(base)):
                yield f"{cls.__name__}.{name} is never used: did you mean {meant}?"


def _names_in(member: Any) -> Iterator[str]:
    for holder in ("__func__", "fget", "func"):
        member = getattr(member, holder, member)
    if inspect.isroutine(member) and (code := getattr(inspect.unwrap(member), "__code__", None)):
        yield from provenance.all_names(code)


def _closest(name: str, known: dict[str, str], cutoff: float) -> str | None:
    close = difflib.get_close_matches(_plain(name), known, n=1, cutoff=cutoff)
    return known[close[0]] if close else None


def _unknown_target(cls: type[Solver]) -> Iterator[str]:
    known = list(dict.fromkeys([*families.names(), *_families_of(Target)]))
    if cls.target in known:
        return
    if families.family_of(cls.target) == "rocm" or cls.target.startswith(_CARD_WORDS):
        advice = "use 'gpu' to run on any card, or 'rocm' to join the model of MIOpen's choices"
    elif close := difflib.get_close_matches(cls.target, known, cutoff=0.75):
        advice = f"did you mean {' or '.join(map(repr, close))}?"
    else:
        advice = f"there are {', '.join(map(repr, known))}"
    yield f"{cls.__name__}.target is {cls.target!r}, which is no family of targets: {advice}"


def _families_of(kind: type[object]) -> Iterator[str]:
    for subclass in kind.__subclasses__():
        if isinstance(family := getattr(subclass, "family", None), str):
            yield family
        yield from _families_of(subclass)
