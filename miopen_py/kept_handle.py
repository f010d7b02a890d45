"""How a module's handle is copied and saved with it."""

from __future__ import annotations

from typing import Any

import attrs

from miopen_py.handle import Handle

_SAVED = ("target", "mode", "heuristic", "exclude", "workspace_limit", "deterministic", "accuracy", "threads")


@attrs.frozen(eq=False)
class KeptHandle:
    """Copies share the handle. A saved one keeps its target and filters, but no path, URL or plug-in."""

    handle: Handle | None

    def __deepcopy__(self, memo: dict[int, Any]) -> KeptHandle:
        return self

    def __reduce__(self) -> Any:
        return _loaded, (self.handle and {name: self.handle.engine.arguments[name] for name in _SAVED},)


def _loaded(settings: dict[str, Any] | None) -> KeptHandle:
    return KeptHandle(Handle(**settings) if settings else None)
