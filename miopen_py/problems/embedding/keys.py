"""The find-db key of an embedding problem, such as `emb-8x200000x64-b2048-l20-sum-fp32-fp32-fwd`."""

from __future__ import annotations

import hashlib
import itertools
import re
import reprlib
from typing import TYPE_CHECKING, Any

from miopen_py.errors import BadProblem

if TYPE_CHECKING:
    from miopen_py.problems.embedding.problem import EmbeddingProblem

PREFIX = "emb-"
EXAMPLE = "emb-8x200000x64-b2048-l20-sum-fp32-fp32-fwd"
MOST_TABLES = 65_536
# Past this many characters the tables are named by a digest, to stay inside PostgreSQL's index limit.
_LONGEST_TABLES = 1_800

_RUN = r"\d{1,6}x\d{1,13}x\d{1,6}"
_KEY = re.compile(
    rf"{PREFIX}(?P<tables>{_RUN}(\+{_RUN})*)(-map(?P<map>\d{{1,6}}(\.\d{{1,6}})*))?"
    r"-b(?P<batch>\d{1,10})-l(?P<bag_length>\d{1,10})-(?P<pooling>[a-z]+)(?P<weighted>-weighted)?"
    r"-(?P<weights_dtype>\w+)-(?P<grad_dtype>\w+)"
    r"-(fwd|bwd-(?P<optimizer>\w+)(-(?P<weight_decay_mode>l2|decouple))?(?P<stochastic>-stochastic)?)",
    re.ASCII,
)


def key_of(problem: EmbeddingProblem) -> str:
    """What cannot change the work is left out: `bounds`, and the optimiser of a forward problem."""
    tables = "+".join(f"{len(list(run))}x{r}x{d}" for (r, d), run in itertools.groupby(problem.tables))
    if problem.feature_table_map != tuple(range(len(problem.tables))):
        tables += "-map" + ".".join(map(str, problem.feature_table_map))
    if len(tables) > _LONGEST_TABLES:
        tables = f"{len(problem.tables)}tables.{hashlib.sha256(tables.encode()).hexdigest()[:32]}"
    words = [tables, f"b{problem.batch}", f"l{problem.bag_length}", problem.pooling]
    words += ["weighted"] * problem.weighted
    words += [problem.weights_dtype, problem.grad_dtype, problem.direction]
    if problem.direction == "bwd":
        words.append(problem.optimizer)
        decays = problem.optimizer == "rowwise_adagrad" and problem.weight_decay_mode != "none"
        words += [problem.weight_decay_mode] * decays
        words += ["stochastic"] * problem.rounds_stochastically
    return PREFIX + "-".join(words)


def fields_of(key: Any) -> dict[str, Any]:
    readable = isinstance(key, str) and len(key) < 2 * _LONGEST_TABLES
    match = _KEY.fullmatch(key.strip().lower()) if readable else None
    if match is None:
        if readable and re.match(rf"{PREFIX}\d+tables\.", key):
            raise BadProblem("this embedding key names its tables by a digest, so it cannot give them back")
        raise BadProblem(f"{reprlib.repr(key)} is not an embedding key such as {EXAMPLE}")
    runs = [[int(number) for number in run.split("x")] for run in match["tables"].split("+")]
    if sum(count for count, _, _ in runs) > MOST_TABLES:
        raise BadProblem(f"an embedding problem has at most {MOST_TABLES} tables")
    words = ("pooling", "weights_dtype", "grad_dtype", "optimizer", "weight_decay_mode")
    return {
        "tables": [(rows, dim) for count, rows, dim in runs for _ in range(count)],
        "feature_table_map": match["map"] and [int(table) for table in match["map"].split(".")],
        "batch": int(match["batch"]),
        "bag_length": int(match["bag_length"]),
        "weighted": bool(match["weighted"]),
        "direction": "bwd" if match["optimizer"] else "fwd",
        "stochastic_rounding": bool(match["stochastic"]),
        **{name: match[name] for name in words if match[name]},
    }
