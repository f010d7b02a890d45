"""What became of each convolution of a model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from miopen_py.errors import NoSolution
from miopen_py.io import tables
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.torch import compat
from miopen_py.torch.layers import Account
from miopen_py.torch.session import Session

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

    def __init__(self, model: torch.nn.Module, session: Session) -> None:
        names = [name for name, module in model.named_modules() if isinstance(module, compat.ConvNd)]
        accounts = {
            name: Account(None, None, _why_unused(name, session)) for name in names
        } | session.layers.accounts
        super().__init__(_layer(name, account) for name, account in accounts.items())
        self.untraced = {name: why for name, why in session.obstacles.copy().items() if name not in names}
        self.untraced |= session.bypassed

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


def _why_unused(name: str, session: Session) -> str:
    for outer, why in session.bypassed.items():
        if not outer or f"{name}.".startswith(f"{outer}."):
            return f"left alone with {outer or 'the model'}, since {why}"
    return (
        "it has not run; only calls of the optimised model and its methods count, not those of its children"
    )


def _layer(name: str, account: Account) -> LayerReport:
    pick: Any = None
    if account.handle is not None and account.problem is not None:
        try:
            pick = account.handle.engine.dispatcher.find_unmeasured(account.chain or account.problem)
        except NoSolution as error:
            return LayerReport(name, account.problem, None, None, str(error))
    if pick is None:
        return LayerReport(name, None, None, None, account.note)
    inner = f"runs {pick.config['solver']}" if pick.algorithm == "unfused" else ""
    return LayerReport(name, account.problem, pick.solver, pick.source, account.note or inner)
