"""Where two databases differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from finddb import Parameters, Record
from finddb.database import FindDb
from miopen_py.miopen.serving import merged, names_by_card

ONLY_FIRST, ONLY_SECOND = "only in the first", "only in the second"
WINNER, ENTRIES, PARAMETERS = "another winner", "other entries", "other parameters"


@attrs.frozen
class Difference:
    """`first` and `second` are each side's entries, best first; a perf-db's have `parameters` and no time."""

    target: str
    key: str
    change: str
    first: list[dict[str, Any]]
    second: list[dict[str, Any]]


def differences(first: FindDb, second: FindDb, target: str | None = None) -> Iterator[Difference]:
    """Databases of one target each are compared by key, even if the two targets differ."""
    cards = [names_by_card(side, target) for side in (first, second)]
    pairs = [(name, name) for name in sorted({*cards[0], *cards[1]})]
    if len(cards[0]) == len(cards[1]) == 1:
        pairs = [(*cards[0], *cards[1])]  # type: ignore[list-item]
    for one, other in pairs:
        ours, theirs = cards[0].get(one, []), cards[1].get(other, [])
        groups = {one if one == other else f"{one} / {other}": (ours, theirs)}
        if len(ours) > 1 and len(theirs) > 1:  # both keep releases apart; else what would serve is compared
            groups = {name: ([name], [name]) for name in sorted({*ours, *theirs})}
        for label, (ours, theirs) in groups.items():
            yield from _compared(label, merged(first, Record, ours), merged(second, Record, theirs))
            yield from _compared(label, merged(first, Parameters, ours), merged(second, Parameters, theirs))


def _compared(target: str, first: Iterable[Any], second: Iterable[Any]) -> Iterator[Difference]:
    unmatched = {item.slot[1:]: item for item in first}
    for item in second:
        if (found := _difference(target, unmatched.pop(item.slot[1:], None), item)) is not None:
            yield found
    yield from (Difference(target, item.key, ONLY_FIRST, _listed(item), []) for item in unmatched.values())


def _difference(
    target: str, ours: Record | Parameters | None, theirs: Record | Parameters
) -> Difference | None:
    second = _listed(theirs)
    if ours is None:
        return Difference(target, theirs.key, ONLY_SECOND, [], second)
    if (first := _listed(ours)) == second:
        return None
    winners = [[(entry["solver"], entry.get("config")) for entry in side[:1]] for side in (first, second)]
    change = PARAMETERS if isinstance(ours, Parameters) else ENTRIES if winners[0] == winners[1] else WINNER
    return Difference(target, ours.key, change, first, second)


def _listed(item: Record | Parameters) -> list[dict[str, Any]]:
    if isinstance(item, Parameters):
        return [{"solver": item.solver, "parameters": item.value}]
    return [
        {
            "solver": entry.solver,
            "config": entry.config,
            "time_ms": entry.time_ms,
            "workspace": entry.workspace,
        }
        for entry in item.entries
    ]
