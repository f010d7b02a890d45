"""Boosted trees as flat arrays, which are walked all at once and stored as text."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

MAX_DEPTH = 10

_TYPES = {"roots": "<i4", "feature": "<i2", "threshold": "<f4", "left": "<i4", "value": "<f4"}


@attrs.frozen(eq=False)
class Forest:
    """A node's right child follows its left one. A leaf is its own left child, with an infinite threshold."""

    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    value: np.ndarray

    @classmethod
    def from_lightgbm(cls, dump: dict[str, Any]) -> Forest:
        nodes = [tree["tree_structure"] for tree in dump["tree_info"]]
        roots, rows = range(len(nodes)), []
        for index, node in enumerate(nodes):  # breadth first: the list grows as it is read
            if "leaf_value" in node:
                rows.append((0, np.inf, index, node["leaf_value"]))
            else:
                rows.append((node["split_feature"], _rounded_down(node["threshold"]), len(nodes), 0.0))
                nodes += [node["left_child"], node["right_child"]]
        columns = [roots, *zip(*rows, strict=True)]
        return cls(*(np.array(column, kind) for column, kind in zip(columns, _TYPES.values(), strict=True)))

    @classmethod
    def constant(cls, score: float) -> Forest:
        return cls.from_lightgbm({"tree_info": [{"tree_structure": {"leaf_value": score}}]})

    def to_json(self) -> dict[str, str]:
        return {name: base64.b64encode(getattr(self, name).tobytes()).decode() for name in _TYPES}

    @classmethod
    def from_json(cls, stored: dict[str, str], feature_count: int) -> Forest:
        forest = cls(*(np.frombuffer(base64.b64decode(stored[name]), kind) for name, kind in _TYPES.items()))
        size = len(forest.left)
        furthest_child = forest.left + (forest.threshold < np.inf)
        bounded = [
            (forest.roots, size),
            (forest.left, size),
            (furthest_child, size),
            (forest.feature, feature_count),
        ]
        if not (len(forest.feature) == len(forest.value) == size and len(forest.roots)) or any(
            indices.min() < 0 or indices.max() >= limit for indices, limit in bounded
        ):
            raise ValueError("a tree points outside itself")
        return forest


def _rounded_down(threshold: float) -> float:
    """LightGBM's thresholds are doubles. One rounded up could land on a value that belongs to its right."""
    single = np.float32(min(threshold, float(np.finfo(np.float32).max)))
    return float(single if float(single) <= threshold else np.nextafter(single, np.float32(-np.inf)))


class Forests:
    """Several forests, of which any few are evaluated in one pass, each on its own row of features."""

    def __init__(self, forests: Sequence[Forest]) -> None:
        starts = np.cumsum([0, *(len(forest.left) for forest in forests)])
        self._roots = [forest.roots + start for forest, start in zip(forests, starts, strict=False)]
        self._left = np.concatenate(
            [forest.left + start for forest, start in zip(forests, starts, strict=False)]
        )
        self._feature, self._threshold, self._value = (
            np.concatenate([getattr(forest, name) for forest in forests])
            for name in ("feature", "threshold", "value")
        )

    def scores(self, chosen: Sequence[int], rows: np.ndarray) -> np.ndarray:
        roots = [self._roots[index] for index in chosen]
        owner = np.repeat(np.arange(len(roots)), [len(of_one) for of_one in roots])
        nodes, offsets, values = np.concatenate(roots), owner * rows.shape[1], rows.reshape(-1)
        for _ in range(MAX_DEPTH):
            goes_right = values.take(offsets + self._feature.take(nodes)) > self._threshold.take(nodes)
            nodes = self._left.take(nodes) + goes_right
        return np.bincount(owner, self._value.take(nodes), len(roots))
