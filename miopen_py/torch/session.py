"""What the parts of one optimised model share: its settings, and the account of each layer."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import attrs
import torch
from torch.overrides import TorchFunctionMode

from miopen_py.contracts.problem import Problem
from miopen_py.handle import Handle
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.torch import devices, layouts, lowering, operators
from miopen_py.torch.lowering import Geometry, Unsupported

NEEDS_NO_GRAD = "unfused, since gradients are on: call the model under torch.no_grad()"

# While problems are being listed: where they go. Nothing is looked up then, and PyTorch computes.
surveyed: contextvars.ContextVar[list[tuple[Handle, Problem]] | None] = contextvars.ContextVar(
    "surveyed", default=None
)


@contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Account(NamedTuple):
    """How a layer last ran: as this problem, or by PyTorch. `note` says why not, or why not fused."""

    handle: Handle | None
    problem: ConvProblem | None
    note: str = ""


@attrs.define(eq=False)
class Session:
    handle: Handle | None
    capture: str | None
    accounts: dict[str, Account] = attrs.field(factory=dict)  # by the layer's name
    obstacles: dict[str, str] = attrs.field(factory=dict)  # why a module runs its own Python, by name
    bypassed: dict[str, str] = attrs.field(factory=dict)  # why a module is left to PyTorch whole, by name
    # By their module's id and class. Weak, so that prepared weights go with the model, without a collection.
    shadows: MutableMapping[tuple[int, type], Any] = attrs.field(factory=weakref.WeakValueDictionary)
    pinned: set[Any] = attrs.field(factory=set)  # runners whose weights a caller's own graph points into

    def handle_for(self, device: torch.device) -> Handle:
        if (handle := devices.handle_for(self.handle, device)) is None:
            raise Unsupported(devices.why_unserved(self.handle, device))
        return handle

    def convolve(self, name: str, note: str, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """One convolution by itself, differentiable, in the layout that PyTorch would give."""

        def core(
            x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry
        ) -> torch.Tensor:
            handle = self.handle_for(x.device)
            last = layouts.convolves_channels_last(x, w, bias, geometry)
            shapes = (x.shape, w.shape, x.dtype, geometry, last)
            problem = lowering.problem_of(*shapes, "fwd", bias is not None)
            if (found := surveyed.get()) is None:
                self.accounts[name] = Account(handle, problem, note)
                return operators.convolve(handle, problem, geometry, x, w, bias)
            backward = [
                way for way, t in (("bwd", x), ("wrw", w)) if t.requires_grad and torch.is_grad_enabled()
            ]
            found += [(handle, problem), *((handle, lowering.problem_of(*shapes, way)) for way in backward)]
            y = torch.convolution(x, w, bias, *geometry)
            return layouts.empty(y.shape, y, last).copy_(y)

        try:
            return lowering.lower(function, lowering.named_arguments(function, arguments, keywords), core)
        except Unsupported as reason:
            self.accounts[name] = Account(None, None, f"left to PyTorch: {reason}")
            return function(*arguments, **keywords)


class Convolving(TorchFunctionMode):
    """Sends the convolutions of a module's `forward` to a session. `names` has layers, by weights' ids."""

    def __init__(self, session: Session, name: str, note: str, names: Mapping[int, str]) -> None:
        super().__init__()
        self._session, self._name, self._note, self._names = session, name, note, names

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in lowering.FUNCTIONS:
            name = self._names.get(id(arguments[1]), self._name) if len(arguments) > 1 else self._name
            return self._session.convolve(name, self._note, function, arguments, keywords or {})
        return function(*arguments, **(keywords or {}))
