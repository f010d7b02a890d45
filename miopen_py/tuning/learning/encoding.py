"""Turns a problem's features into a row of numbers, and knows which problems are too unlike its data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

Features = Mapping[str, float | str]

# A problem is declined when a size is this many times outside the range that was seen.
FURTHEST = 8


@attrs.frozen
class Encoding:
    categories: dict[str, list[str]]
    ranges: dict[str, list[float]]  # the least and the most

    @classmethod
    def fitted(cls, examples: Iterable[Features]) -> Encoding:
        seen: dict[str, set[Any]] = {}
        for features in examples:
            for name, value in features.items():
                seen.setdefault(name, set()).add(value)
        words = {name for name, values in seen.items() if isinstance(next(iter(values)), str)}
        return cls(
            {name: sorted(values) for name, values in seen.items() if name in words},
            {name: [min(values), max(values)] for name, values in seen.items() if name not in words},
        )

    @property
    def width(self) -> int:
        return len(self.categories) + len(self.ranges)

    def objection(self, features: Mapping[str, Any], extrapolates: bool) -> str | None:
        if features.keys() != self.categories.keys() | self.ranges.keys():
            return "it was fitted to other features; run `learn` again"
        for name, known in self.categories.items():
            if features[name] not in known:
                return f"it has seen no problem whose {name} is {features[name]}"
        for name, (least, most) in () if extrapolates else self.ranges.items():
            if not (least + 1) / FURTHEST <= features[name] + 1 <= (most + 1) * FURTHEST:
                return f"{name} is {features[name]:g}, far outside the {least:g} to {most:g} that it has seen"
        return None

    def row(self, features: Mapping[str, Any]) -> list[float]:
        """Logarithms, so that a threshold between two sizes lies at their geometric mean."""
        codes: list[float] = [known.index(features[name]) for name, known in self.categories.items()]
        return codes + [math.log2(features[name] + 1e-3) for name in self.ranges]
