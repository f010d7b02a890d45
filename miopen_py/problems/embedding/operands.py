"""The arrays of an embedding call."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from miopen_py.contracts.problem import Operand
from miopen_py.errors import BadOperand

if TYPE_CHECKING:
    from miopen_py.problems.embedding.problem import EmbeddingProblem

WEIGHTS_GRADIENT = "grad_per_sample_weights"


class CallShape(NamedTuple):
    """What a call decides, and its problem leaves open."""

    index_count: int
    indices_dtype: str = "int64"
    offsets_dtype: str = "int64"

    @classmethod
    def of(cls, problem: EmbeddingProblem, arguments: Mapping[str, Any]) -> CallShape:
        if ("per_sample_weights" in arguments) != problem.weighted:
            verb = "needs" if problem.weighted else "takes no"
            raise BadOperand(f"a problem with weighted={problem.weighted} {verb} per_sample_weights")
        indices = arguments.get("indices")
        shape = getattr(indices, "shape", (0,))
        if len(shape) != 1:
            raise BadOperand(f"indices must have one axis, not the shape {tuple(shape)}")
        return cls(
            shape[0], _index_type("indices", indices), _index_type("offsets", arguments.get("offsets"))
        )


def _index_type(name: str, array: Any) -> str:
    """Anything that is no array is left for the runtime to refuse."""
    dtype = _type_name(getattr(array, "dtype", "int64"))
    if dtype not in ("int32", "int64"):
        raise BadOperand(f"{name} must be int32 or int64, not {dtype}")
    return dtype


@lru_cache(maxsize=32)
def _type_name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def state_shape(optimizer: str, table: tuple[int, int]) -> tuple[int, ...]:
    return {"sgd": (0,), "adagrad": table, "rowwise_adagrad": table[:1]}[optimizer]


def operands_of(problem: EmbeddingProblem, call: CallShape) -> tuple[Operand, ...]:
    backward, each_index = problem.direction == "bwd", (call.index_count,)
    weights, state = _tables(problem.tables, problem.weights_dtype, problem.optimizer if backward else None)
    listed = [
        *weights,
        Operand("indices", each_index, call.indices_dtype),
        Operand("offsets", (problem.feature_count * problem.batch + 1,), call.offsets_dtype),
    ]
    if problem.weighted:
        listed.append(Operand("per_sample_weights", each_index, "fp32", keyword=True))
    if not backward:
        return (*listed, Operand("out", problem.output_shape, problem.grad_dtype, "write"))
    if problem.weighted:
        listed.append(Operand(WEIGHTS_GRADIENT, each_index, "fp32", "write"))
    return (*listed, Operand("grad_output", problem.output_shape, problem.grad_dtype, keyword=True), *state)


# A training loop brings a new index count, and so a new fitted problem, at every step.
@lru_cache(maxsize=32)
def _tables(
    tables: tuple[tuple[int, int], ...], dtype: str, optimizer: str | None
) -> tuple[list[Operand], list[Operand]]:
    weights = [
        Operand(f"weights[{number}]", table, dtype, "update" if optimizer else "read", group="weights")
        for number, table in enumerate(tables)
    ]
    if optimizer is None or optimizer == "sgd":
        return weights, []
    return weights, [
        Operand(f"state[{number}]", state_shape(optimizer, table), "fp32", "update", True, "state")
        for number, table in enumerate(tables)
    ]
