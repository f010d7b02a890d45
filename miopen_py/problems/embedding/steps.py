"""Which lookups make up one step of a set of tables: those of one backward pass, however it is nested."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import attrs
import numpy as np

from miopen_py.errors import BadOperand
from miopen_py.problems.embedding.bounds import ordered_offsets
from miopen_py.problems.embedding.problem import EmbeddingProblem

NO_PASS = -1


@lru_cache(maxsize=256)
def problems_of_call(
    template: EmbeddingProblem, batch: int, weighted: bool, weights_dtype: str, grad_dtype: str
) -> tuple[EmbeddingProblem, EmbeddingProblem]:
    """Forward and backward."""
    forward = template.replace(
        batch=batch, weighted=weighted, weights_dtype=weights_dtype, grad_dtype=grad_dtype
    )
    # The forward pass has given the warning.
    bounds = "ignore" if forward.bounds == "warning" else forward.bounds
    return forward, forward.replace(direction="bwd", bounds=bounds)


def batch_of(template: EmbeddingProblem, offset_count: int) -> int:
    batch, rest = divmod(offset_count - 1, features := template.feature_count)
    if rest or not offset_count:
        raise BadOperand(
            f"offsets has {offset_count} entries, but {features} features need {features} * batch + 1"
        )
    return batch


class Lookup(NamedTuple):
    """A call that has passed its forward check, with its incoming gradient. The arrays are a framework's."""

    problem: EmbeddingProblem
    indices: Any
    offsets: Any
    per_sample_weights: Any
    grad_output: Any

    def bags(self, offsets: np.ndarray) -> tuple[np.ndarray, list[slice]]:
        """From offsets on the host: the lengths as (features, batch), and each feature's indices."""
        ordered = ordered_offsets(offsets, len(self.indices))
        starts = ordered[:: self.problem.batch].tolist()
        return np.diff(ordered).reshape(-1, self.problem.batch), list(map(slice, starts, starts[1:]))


def merged(
    lookups: Sequence[Lookup], offsets: Sequence[np.ndarray]
) -> tuple[EmbeddingProblem, np.ndarray, list[tuple[Lookup, slice]]]:
    """One call with all their bags, so that a row which several touch is still updated once.

    Gives its problem, its offsets, and the pieces of the lookups' indices that make up its own.
    """
    lengths, places = zip(*map(Lookup.bags, lookups, offsets), strict=True)
    joined, weighted = np.hstack(lengths), any(one.per_sample_weights is not None for one in lookups)
    pieces = [piece for feature in zip(*places, strict=True) for piece in zip(lookups, feature, strict=True)]
    problem = lookups[0].problem.replace(batch=joined.shape[1], weighted=weighted)
    return problem, np.append(0, joined.cumsum(dtype=np.int64)), pieces


@attrs.define(eq=False)
class Call:
    """A forward call, for as long as its graph lives. `owner` has the optimiser's settings."""

    owner: Any
    tables: list[Any]
    state: list[Any]
    recomputed_in: int = NO_PASS

    def settings(self) -> tuple[Any, ...]:
        owner = self.owner
        return [*map(id, self.tables + self.state)], owner._template, owner.lr, owner.eps, owner.weight_decay


@attrs.define(eq=False)
class _Step:
    first: Call  # a copy, which keeps no graph among the living
    backward_pass: int
    lookups: list[Lookup] = attrs.Factory(list)
    is_taken: bool = False


@attrs.define
class _Users:
    calls: weakref.WeakSet[Call] = attrs.Factory(weakref.WeakSet)
    may_recompute: bool = False  # a call since the last step kept no graph, as in a reentrant checkpoint


class Steps:
    """Gathers the lookups of each backward pass in each set of tables, and updates them at its end."""

    def __init__(
        self,
        running_pass: Callable[[], int],
        after_pass: Callable[[Callable[[], None]], None],
        update: Callable[[Call, list[Lookup], Any], None],
    ) -> None:
        """`update` also takes an array for the gradient of the per-sample weights, or None."""
        self._running_pass, self._after_pass, self._update = running_pass, after_pass, update
        # By a table's id and the backward pass. The framework holds each until that pass ends or fails.
        self._steps: weakref.WeakValueDictionary[tuple[int, int], _Step] = weakref.WeakValueDictionary()
        self._users: dict[int, _Users] = {}  # by the first table's id

    def note(self, call: Call, has_graph: bool) -> None:
        """Of a forward call on tables that train."""
        users, first = self._users_of(call), id(call.tables[0])
        users.calls.add(call)
        users.may_recompute |= not has_graph
        if self._running_pass() != NO_PASS:
            # A reentrant checkpoint runs its part of the graph as a pass of its own, inside the user's.
            call.recomputed_in = min(
                (of for table, of in list(self._steps) if table == first), default=NO_PASS
            )
            call.recomputed_in = self._step_of(call).backward_pass

    def add(self, call: Call, lookup: Lookup, gradient: Any = None) -> bool:
        """Whether the step was taken at once, which fills in `gradient`. It is if no other can come."""
        step, users = self._step_of(call), self._users_of(call)
        if call.owner is not step.first.owner and call.settings() != step.first.settings():
            raise BadOperand("modules that share a table must share all tables, their state and settings")
        if step.is_taken:
            raise BadOperand("the tables were looked up again after their step in this backward pass")
        step.lookups.append(lookup)
        is_alone = len(users.calls) == len(step.lookups) == 1 and not users.may_recompute
        if gradient is not None and is_alone and call.recomputed_in == NO_PASS:
            self._take(step, gradient)
        return step.is_taken

    def _users_of(self, call: Call) -> _Users:
        if (key := id(call.tables[0])) not in self._users:
            weakref.finalize(call.tables[0], self._users.pop, key, None)
        return self._users.setdefault(key, _Users())

    def _step_of(self, call: Call) -> _Step:
        """That of the pass which recomputed the call, if one did, else that of the running pass."""
        running = self._running_pass()
        for backward_pass in (call.recomputed_in, running):
            for table in call.tables:
                if (known := self._steps.get((id(table), backward_pass))) is not None:
                    return known
        step = _Step(attrs.evolve(call), running)
        self._steps.update({(id(table), running): step for table in call.tables})
        self._after_pass(lambda: self._end(step))
        return step

    def _end(self, step: _Step) -> None:
        for table in step.first.tables:
            self._steps.pop((id(table), step.backward_pass), None)
        if step.lookups:
            self._take(step, None)

    def _take(self, step: _Step, gradient: Any) -> None:
        lookups, step.lookups, step.is_taken = step.lookups, [], True
        self._users_of(step.first).may_recompute = False
        self._update(step.first, lookups, gradient)
