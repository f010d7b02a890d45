"""Embedding layers of the kind that recommendation models have."""

from __future__ import annotations

from collections.abc import Iterator

from miopen_py.problems.embedding.problem import EmbeddingProblem

_BATCH = 2048


def dlrm() -> Iterator[EmbeddingProblem]:
    """After DLRM, with tables small enough to tune on a laptop."""
    yield EmbeddingProblem(tables=[(50_000, 128)] * 8, batch=_BATCH, bag_length=20)
    # Criteo's 26 categorical features take one value each, from a few to very many.
    categories = [(rows, 64) for rows in (10, 100, 1_000, 10_000, 50_000) for _ in range(5)]
    yield EmbeddingProblem(tables=[*categories, (200_000, 64)], batch=_BATCH, bag_length=1)
    yield EmbeddingProblem(
        tables=[(100_000, 96), (20_000, 48), (1_000, 16)],
        feature_table_map=[0, 0, 1, 2],
        batch=_BATCH,
        bag_length=10,
        weighted=True,
    )
