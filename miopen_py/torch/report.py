"""What became of each convolution of a model."""

from __future__ import annotations

from typing import Any

import attrs
import torch
from torch.nn.modules.conv import _ConvNd

from miopen_py import tables
from miopen_py.conv.problem import ConvProblem
from miopen_py.errors import NoSolution
from miopen_py.torch.session import Account, Session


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
        names = [name for name, module in model.named_modules() if isinstance(module, _ConvNd)]
        unused = Account(
            None, None, "it has not run, or was called in a way that bypasses the optimised model"
        )
        accounts = {**dict.fromkeys(names, unused), **session.accounts}
        super().__init__(_layer(name, account) for name, account in accounts.items())
        self.untraced = {name: why for name, why in session.obstacles.items() if name not in names}

    def __str__(self) -> str:
        rows = [
            (r.name or "(model)", r.problem and r.problem.label(), r.solver, r.source, r.reason) for r in self
        ]
        notes = [
            f"{name or 'The model'} runs its own Python, since {why}." for name, why in self.untraced.items()
        ]
        table = tables.render(rows, ["layer", "problem", "solver", "source", "note"])
        return "\n".join([table, *map(tables.printable, notes)])

    __repr__ = __str__


def _layer(name: str, account: Account) -> LayerReport:
    pick: Any = None
    if account.handle is not None and account.problem is not None:
        try:
            pick = account.handle._dispatcher.find_unmeasured(account.problem)
        except NoSolution as error:
            return LayerReport(name, account.problem, None, None, str(error))
    if pick is None:
        return LayerReport(name, None, None, None, account.note)
    inner = f"runs {pick.config['solver']}" if pick.algorithm == "unfused" else ""
    return LayerReport(name, account.problem, pick.solver, pick.source, account.note or inner)
