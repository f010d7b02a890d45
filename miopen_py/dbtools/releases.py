"""Reads a card's items across releases, which a database keeps under several names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from finddb import Parameters, Record
from finddb.database import FindDb
from miopen_py.miopen import serving

Item = TypeVar("Item", Record, Parameters)


def names_by_card(database: FindDb, target: str | None) -> dict[str, list[str]]:
    """The stored names that a target covers. Hardware other than AMD's has a single one."""
    cards: dict[str, list[str]] = {}
    for summary in database.summary():
        if serving.covers(target, summary.target):
            parsed = serving.parse_stored_name(summary.target)
            cards.setdefault(parsed[0].base_name if parsed else summary.target, []).append(summary.target)
    return cards


def merged(
    database: FindDb, kind: type[Item], names: Sequence[str], key: str | None = None
) -> Iterable[Item]:
    """For each key the item that would serve, by key."""
    if len(names) == 1:
        return database.scan(kind, names[0], key=key)
    items: Iterator[Item] = (item for name in names for item in database.scan(kind, name, key=key))
    best = {item.slot[1:]: item for item in sorted(items, key=serving.precedence)}
    return [best[slot] for slot in sorted(best)]
