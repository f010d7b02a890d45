"""What a training step leaves to the framework: small layers, and others while their kernels compile."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from statistics import fmean

from miopen_py.contracts.problem import Problem
from miopen_py.errors import BadSetting, NoSolution
from miopen_py.execution.compiling import compile_together
from miopen_py.graph.program import Account
from miopen_py.handle import Handle
from miopen_py.problems.conv.problem import ConvProblem

_MOST_SEEN = 4096
_SMALL = "too small to repay a call of ours in training"
# Of ideal time. Our kernels save a shorter layer less than our Python costs it.
_SHORTEST_LAYER_MS = 0.01
_SHORTEST_MEAN_MS = (
    0.015  # of a model's layers: below it the host is the limit, and we would only add to that
)


def compile_all(found: Sequence[tuple[Handle, Problem]]) -> None:
    for handle in dict.fromkeys(handle for handle, _ in found):
        if _compiles_ahead(handle):
            solutions = [handle.engine.dispatcher.find(problem) for one, problem in found if one is handle]
            compile_together(handle.target.runtime, solutions)


def _compiles_ahead(handle: Handle) -> bool:
    """The other modes compile as they measure, or may refuse a layer that is never reached."""
    return handle.target.runtime.parallel_compiles > 1 and handle.mode == "fast"


def _vendor(handle: Handle, problem: ConvProblem) -> Account | None:
    """A call of the framework's own, if the handle allows that under any of the framework's settings."""
    family, plain = handle.target.family, getattr(problem, "plain", problem)
    may_round = family == "gpu" and problem.dtype == "fp32"  # to tf32
    if handle.deterministic or handle.accuracy == "strict" or (may_round and handle.accuracy != "tf32"):
        return None
    try:
        solution = handle.engine.dispatcher.find_named(plain, f"{family.title()}Vendor", None)
    except (NoSolution, BadSetting):
        return None
    return Account(handle, plain, solver=solution.solver)


def if_small(handle: Handle, problem: ConvProblem) -> Account | None:
    """The framework's call, for a layer that a card would finish before we had prepared the next."""
    is_small = handle.target.family == "gpu" and handle.target.ideal_ms(problem) < _SHORTEST_LAYER_MS
    account = _vendor(handle, problem) if is_small else None
    return account and account._replace(note=_SMALL)


class LeftModels:
    """By the sizes of a model's inputs: its layers' accounts if all are left to the framework, else none."""

    def __init__(self) -> None:
        self._verdicts: dict[Hashable, dict[str, Account]] = {}

    def recall(self, inputs: Hashable, accounts: dict[str, Account]) -> bool:
        accounts.update(left := self._verdicts.get(inputs, {}))
        return bool(left)

    def judge(self, inputs: Hashable, accounts: dict[str, Account]) -> None:
        """After a call that has filled in the accounts."""
        if inputs is None or inputs in self._verdicts or len(self._verdicts) >= _MOST_SEEN:
            return
        self._verdicts[inputs] = {}
        layers = {
            name: (one.handle, one.problem) for name, one in accounts.items() if one.handle and one.problem
        }
        if not layers or any(handle.target.family != "gpu" for handle, _ in layers.values()):
            return
        if fmean(handle.target.ideal_ms(problem) for handle, problem in layers.values()) < _SHORTEST_MEAN_MS:
            left = {
                name: one._replace(note=_SMALL) for name, layer in layers.items() if (one := _vendor(*layer))
            }
            self._verdicts[inputs] = left if len(left) == len(layers) else {}


class CompileQueue:
    """Until it is first emptied, the framework may compute the layers whose kernels are waiting in it."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Handle, Problem]] = []
        self._seen: set[Hashable] = set()
        self._left: set[str] | None = set()  # the layers that the framework has computed

    def is_new(self, layer: Hashable) -> bool:
        return self._left is not None or layer not in self._seen

    def add(
        self, name: str, layer: Hashable, handle: Handle, forward: ConvProblem, *gradients: Problem
    ) -> bool:
        """Whether to leave this forward call to the framework."""
        if len(self._seen) >= _MOST_SEEN:
            self._seen, self._waiting = set(), []
        if layer not in self._seen:
            self._seen.add(layer)
            self._waiting += [(handle, problem) for problem in (forward, *gradients)]
        if (left := self._left) is None or not _compiles_ahead(handle):
            self._left = None
            return False
        if name in left:  # a second pass, with no backward pass between
            self.compile()
            return False
        left.add(name)
        return handle.engine.dispatcher.find(forward)._call is None and _vendor(handle, forward) is not None

    def compile(self) -> None:
        self._left = None
        if self._waiting:
            waiting, self._waiting = self._waiting, []
            compile_all(waiting)
