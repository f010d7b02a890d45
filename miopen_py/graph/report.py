"""What became of each convolution of a model, and what the model has gained."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from miopen_py.errors import NoSolution
from miopen_py.graph.program import Account
from miopen_py.io import tables
from miopen_py.problems.conv.problem import ConvProblem

_MOST_NAMED = 3


@attrs.frozen
class LayerReport:
    """`solver` is None for a layer that was left to PyTorch or has not run; `reason` then says which."""

    name: str
    problem: ConvProblem | None
    solver: str | None
    source: str | None
    reason: str


class ModelReport(list[LayerReport]):
    """A list of layers that prints as a table. `untraced` says why a module was not fused as a whole."""

    def __init__(
        self,
        names: Sequence[str],
        ran: dict[str, Account],
        broken: Mapping[str, str],
        bypassed: dict[str, str],
    ) -> None:
        """`broken` and `bypassed` say why a module runs its own Python, or is left alone whole."""
        accounts = {name: Account(None, None, _why_unused(name, bypassed)) for name in names} | ran
        super().__init__(_layer(name, account) for name, account in accounts.items())
        self.untraced = {name: why for name, why in broken.items() if name not in names} | bypassed

    def __str__(self) -> str:
        rows = [
            (r.name or "(model)", r.problem and r.problem.label(), r.solver, r.source, r.reason) for r in self
        ]
        table = tables.render(rows, ["layer", "problem", "solver", "source", "note"])
        return "\n".join([table, *map(tables.printable, self._notes())])

    __repr__ = __str__

    def _notes(self) -> Iterator[str]:
        modules = defaultdict(list)
        for name, why in self.untraced.items():
            modules[why].append(name or "the model")
        for why, names in modules.items():
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            yield f"Not fused as a whole, since {why}: {', '.join(names[:_MOST_NAMED])}{more}."


@attrs.frozen(repr=False)
class Benchmark:
    """It prints as a table. `error` is the results' largest difference, over their largest value."""

    original_ms: float
    optimized_ms: float
    error: float
    _steps: Sequence[tuple[str, str, float]]
    _notes: Sequence[str]

    @property
    def speedup(self) -> float:
        return self.original_ms / self.optimized_ms

    def __repr__(self) -> str:
        times = f"{self.original_ms:.3f} ms before, {self.optimized_ms:.3f} ms now"
        rows = [(name or "(model)", solver, tables.milliseconds(ms)) for name, solver, ms in self._steps]
        table = tables.render(rows, ["step", "run by", "ms, timed alone"])
        return "\n".join(
            [f"{self.speedup:.2f} times as fast: {times}; error {self.error:.1e}", table, *self._notes]
        )


def _why_unused(name: str, bypassed: Mapping[str, str]) -> str:
    for outer, why in bypassed.items():
        if not outer or f"{name}.".startswith(f"{outer}."):
            return f"left alone with {outer or 'the model'}, since {why}"
    return (
        "it has not run; only calls of the optimised model and its methods count, not those of its children"
    )


def _layer(name: str, account: Account) -> LayerReport:
    pick: Any = None
    if account.handle is not None and account.problem is not None:
        try:
            pick = account.handle.engine.dispatcher.find_unmeasured(
                account.chain or account.problem, solver=account.solver
            )
        except NoSolution as error:
            return LayerReport(name, account.problem, None, None, str(error))
    if pick is None:
        return LayerReport(name, None, None, None, account.note)
    inner = f"runs {pick.config['solver']}" if pick.algorithm == "unfused" else ""
    return LayerReport(name, account.problem, pick.solver, pick.source, account.note or inner)
