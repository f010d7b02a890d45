"""Numbers and lists as a sentence has them."""

from __future__ import annotations

from collections.abc import Iterable

ESTIMATE = " (estimate)"

# From how many milliseconds a unit is used, and how many it has.
_UNITS = [(7_200_000, 3_600_000, "h"), (100_000, 60_000, "min"), (999.5, 1000, "s")]


def number(value: float) -> str:
    """Three significant digits, and never an exponent."""
    if value >= 10_000:
        return f"{value:,.0f}"
    return f"{value:.0f}" if value >= 100 else f"{float(f'{value:.3g}'):f}".rstrip("0").rstrip(".")


def duration(ms: float, estimated: bool = False) -> str:
    """An estimate has a ~ and two significant digits."""
    scale, unit = next(((scale, unit) for least, scale, unit in _UNITS if ms >= least), (1, "ms"))
    return f"~{number(float(f'{ms / scale:.2g}'))} {unit}" if estimated else f"{number(ms / scale)} {unit}"


def marked(ms: float, estimated: bool) -> str:
    return duration(ms, estimated) + ESTIMATE * estimated


def percent(share: float) -> str:
    """Never rounded to all or nothing."""
    if share in (0, 1) or 0.1 <= share <= 0.99 or share > 1:
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def counted(count: int, noun: str, verb: str = "") -> str:
    """Such as "1 layer runs" and "2,000 layers run"."""
    one = count == 1
    return f"{count:,} {noun}{'' if one else 's'}" + (f" {verb}{'s' * one}" if verb else "")


def listed(words: Iterable[object], most: int = 3) -> str:
    """Without repeats."""
    unique = list(dict.fromkeys(map(str, words)))
    shown = unique if len(unique) <= most else [*unique[:most], f"{len(unique) - most:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."
