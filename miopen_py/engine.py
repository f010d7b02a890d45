"""The working parts behind a handle. Internal: none of this is promised to users."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

if TYPE_CHECKING:
    from miopen_py.contracts.solver import Context
    from miopen_py.selection.dispatcher import Dispatcher
    from miopen_py.selection.filters import Filters
    from miopen_py.storage.store import Store
    from miopen_py.tuning.worker import Worker


@attrs.define
class Counters:
    db_hits: int = 0
    db_misses: int = 0
    measurements: int = 0
    compiles: int = 0


@attrs.define(eq=False, repr=False)
class Engine:
    arguments: dict[str, Any]  # those that make another handle like its own
    store: Store
    counters: Counters = attrs.Factory(Counters)
    dispatcher: Dispatcher = attrs.field(init=False)
    worker: Worker = attrs.field(init=False)

    @property
    def filters(self) -> Filters:
        return self.dispatcher.filters

    @property
    def context(self) -> Context:
        return self.filters.ctx
