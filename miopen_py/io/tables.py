"""Formats the cells and tables that people read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_QUANTITY = re.compile(r"(-?[\d.,]+(e[-+]\d+)?( \w+|x| \(stale\))?|unknown)?")


def render(rows: Iterable[Sequence[Any]], headers: Sequence[str]) -> str:
    """Columns of quantities are right-aligned; None is blank."""
    from tabulate import tabulate

    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    numeric = [all(map(_QUANTITY.fullmatch, column)) for column in zip(*cells, strict=True)]
    alignment = ["right" if is_numeric else "left" for is_numeric in numeric]
    return tabulate(cells, headers, disable_numparse=bool(cells), colalign=alignment or None)


def printable(text: str) -> str:
    """Text from a file or database must not steer the terminal, nor be impossible to encode."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def milliseconds(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if value >= 0.1 or value == 0 else f"{value:.4f}"


def wti(value: float | None) -> str:
    if value is None:
        return ""
    return "unknown" if value < 0 else f"{value:.3f}"


def size(nbytes: int | None) -> str:
    if nbytes is None:
        return ""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 1 << power:
            return f"{nbytes / (1 << power):.1f} {unit}"
    return f"{nbytes} B" if nbytes else "0"


def config(values: Mapping[str, Any] | None) -> str:
    return " ".join(f"{name}={value}" for name, value in (values or {}).items())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
