"""Fits a ranker with LightGBM.

Each candidate gets its own classifier, trained where it was applicable. Its label is (best time / its time)
cubed rather than 0 or 1, so that a near miss costs little and a blunder much.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from finddb import config_text
from miopen_py.contracts.solver import Refusal
from miopen_py.engine import Engine
from miopen_py.errors import import_extra
from miopen_py.tuning.learning.encoding import Encoding
from miopen_py.tuning.learning.examples import Example
from miopen_py.tuning.learning.forest import MAX_DEPTH, Forest
from miopen_py.tuning.learning.ranker import Config, Ranker, own_features

_SHARPNESS = 3
_MOST_ROWS = 60_000
_MOST_CONFIGS = 16
_HOPELESS = -20.0  # a score, in log odds
_SHIPPED_ENTRIES = 4  # AMD cuts its records to the fastest few
_FURTHEST_CORRECTION = 3.0  # a logarithm
_DEFAULT = config_text(None)


def fit(engine: Engine, examples: Sequence[Example]) -> Ranker:
    estimated = all(example.estimates or not example.wtis for example in examples)
    if estimated:  # a lone entry of MIOpen's is no winner: the others were never run
        examples = [example for example in examples if len(example.times) > 1] or examples
    features = [example.problem.features() for example in examples]
    encoding = Encoding.fitted(features)
    common = np.array([encoding.row(of_one) for of_one in features], np.float32)
    del features
    applicable: dict[str, list[tuple[int, tuple[float, ...]]]] = {}
    for index, example in enumerate(examples):
        for solver, pair in own_features(example.wtis, example.estimates if estimated else {}).items():
            applicable.setdefault(solver, []).append((index, pair))
    merits = [_merits(example.solver_times()) for example in examples]
    solvers, configs, corrections = {}, {}, {}
    # A thread to each forest: LightGBM's own threads wait for one another, and crawl on a busy machine.
    pool = ThreadPoolExecutor(engine.threads)
    try:
        for solver, cases in applicable.items():
            indices = [index for index, _ in cases]
            rows = np.hstack([common[indices], np.array([pair for _, pair in cases], np.float32)])
            solvers[solver] = pool.submit(
                _forest, rows, [merits[index].get(solver, 0.0) for index in indices]
            )
            own = [examples[index] for index in indices]
            if listed := _config_forests(engine, solver, own, rows):
                configs[solver] = listed
            if estimated:
                corrections[solver] = pool.submit(_correction, solver, own, rows)
        return Ranker(encoding, _finished(solvers), configs, _finished(corrections))
    finally:
        pool.shutdown(cancel_futures=True)


def _finished(forests: Mapping[str, Future[Forest]]) -> dict[str, Forest]:
    return {solver: forest.result() for solver, forest in forests.items()}


def _correction(solver: str, examples: Sequence[Example], rows: np.ndarray) -> Forest:
    """One that a full record lacks was slower than its slowest; one that a short record lacks never ran."""
    errors = {}
    for index, example in enumerate(examples):
        times, estimate = example.solver_times(), example.estimates[solver]
        if solver in times:
            errors[index] = math.log(times[solver]) - estimate
        elif len(times) >= _SHIPPED_ENTRIES:
            errors[index] = max(math.log(max(times.values())) - estimate, 0)
    if not errors:
        return Forest.constant(_FURTHEST_CORRECTION)
    labels = np.clip(list(errors.values()), -_FURTHEST_CORRECTION, _FURTHEST_CORRECTION)
    # Some recorded times are ten times too long, which this loss all but ignores.
    return _boosted(rows[list(errors)], labels, objective="huber", alpha=0.3, learning_rate=0.25)


def _merits(times: Mapping[str, float]) -> dict[str, float]:
    best = min(times.values(), default=1.0)
    return {name: (best / time_ms) ** _SHARPNESS for name, time_ms in times.items()}


def default_config_text(engine: Engine, solver: str, example: Example) -> str:
    registered = engine.registry._solvers_for(engine.target.family, type(example.problem))[solver]
    default = next(engine.filters.configs(registered, example.problem), None)
    return config_text(None if isinstance(default, Refusal) else default)


def _config_forests(
    engine: Engine, solver: str, examples: Sequence[Example], rows: np.ndarray
) -> list[tuple[Config, Forest]]:
    """For the solver's default, which varies with the problem, and the configs that most often beat it."""
    merits, wins = {}, Counter[str]()
    for index, example in enumerate(examples):
        if len(times := example.times.get(solver, {})) > 1:
            merits[index] = of_configs = _merits(times)
            of_configs[_DEFAULT] = of_configs.get(default_config_text(engine, solver, example), 0.0)
            if of_configs[_DEFAULT] < 1:
                wins[min(times, key=times.__getitem__)] += 1
    listed = []
    for config in [_DEFAULT, *(text for text, _ in wins.most_common(_MOST_CONFIGS))] if wins else []:
        tried = [index for index, of_configs in merits.items() if config in of_configs]
        labels = [merits[index][config] for index in tried]
        listed.append((json.loads(config), _forest(rows[tried], labels)))
    return listed


def _forest(rows: np.ndarray, merits: Sequence[float]) -> Forest:
    labels = np.array(merits)
    if labels.max() < 0.5:
        return Forest.constant(_HOPELESS + labels.mean())
    if labels.min() == labels.max():
        return Forest.constant(np.log(labels[0] / max(1 - labels[0], 0.1 / len(labels))))
    return _boosted(rows, labels, objective="cross_entropy")


def _boosted(rows: np.ndarray, labels: np.ndarray, **chosen: Any) -> Forest:
    lightgbm = import_extra("lightgbm", "learn", "learning a ranker")
    kept = np.random.default_rng(0).permutation(len(labels))[:_MOST_ROWS]
    large, tiny = len(kept) > 10_000, len(kept) < 200
    parameters: dict[str, Any] = {
        "learning_rate": 0.12 if large else 0.08,
        "num_leaves": 63 if large else 31,
        "max_depth": MAX_DEPTH,
        "min_data_in_leaf": 2 if tiny else 5,
        "min_data_in_bin": 1,
        "max_bin": 127,
        "feature_fraction": 0.5,
        "feature_pre_filter": False,
        "lambda_l2": 0.3 if tiny else 1.0,
        "use_missing": False,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,
        "verbose": -1,
        **chosen,
    }
    booster = lightgbm.train(parameters, lightgbm.Dataset(rows[kept], labels[kept]), 60 if tiny else 180)
    return Forest.from_lightgbm(booster.dump_model())
