"""Remembers why a module cannot be traced, so that later calls find out for next to nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch

from miopen_py.torch.session import Session
from miopen_py.torch.signature import Call
from miopen_py.torch.watching import GLOBAL_HOOKS

# After this many kinds of call have failed, no other is tried.
_MOST_FAILURES = 8


class Obstacles:
    def __init__(self) -> None:
        self._standing: tuple[str, Callable[[], object]] | None = None  # a reason, and whether it still holds
        self._failures: dict[Hashable, str] = {}  # by the kind of call
        self._has_retried = False

    def to_every_call(self) -> str | None:
        standing = self._standing
        return standing[0] if standing is not None and standing[1]() else None

    def to(self, call: Call) -> str | None:
        return self._failures.get(call.kind()) if self._failures else None

    def find_in(self, modules: Sequence[torch.nn.Module]) -> str | None:
        """Looks before a trace. The first module is the traced one, whose forward hooks run outside it."""
        if len(self._failures) >= _MOST_FAILURES:
            return next(iter(self._failures.values()))
        self._standing = _first_obstacle(modules)
        return self.to_every_call()

    def add(self, call: Call, reason: str, may_settle: bool) -> None:
        """What may settle, as a module that changes itself only to fill a cache, gets a second try."""
        if may_settle and not self._has_retried:
            self._has_retried = True
        else:
            self._failures[call.kind()] = reason

    def forget(self, reason: str) -> None:
        """For a call that the model itself refused: the fault was the input's."""
        self._failures = {kind: known for kind, known in self._failures.items() if known != reason}


def opaque_state(module: torch.nn.Module) -> str | None:
    """What makes a module run something other than its own Python."""
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript"
    if module._compiled_call_impl or "_orig_mod" in module._modules:
        return "compiled"
    return "optimised already" if isinstance(vars(module).get("_session"), Session) else None


def _first_obstacle(modules: Sequence[torch.nn.Module]) -> tuple[str, Callable[[], object]] | None:
    if training := next(([module] for module in modules if module.training), None):
        return "part of it is in training mode", lambda: training[0].training
    if state := next(filter(None, map(opaque_state, modules[1:])), None):
        return f"part of it is {state}", lambda: True
    hooks = [(module, "_forward_pre_hooks") for module in modules]
    hooks += [(module, "_forward_hooks") for module in modules[1:]]
    if hooked := next((place for place in hooks if getattr(*place)), None):
        return "a hook must run", lambda: getattr(*hooked)
    return ("a hook must run", lambda: any(GLOBAL_HOOKS)) if modules and any(GLOBAL_HOOKS) else None
