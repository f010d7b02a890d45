"""Runs one module's forward pass in eval mode as fused steps, traced once for each kind of input."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import attrs
import torch

from miopen_py.errors import BadOperand, BadProblem
from miopen_py.torch import devices, tracing
from miopen_py.torch.blind_spots import MaybeUntraceable
from miopen_py.torch.graph import Graph, Untraceable, mapped
from miopen_py.torch.lowering import Unsupported
from miopen_py.torch.obstacles import Obstacles
from miopen_py.torch.replaying import Replayer
from miopen_py.torch.running import Folded, Runner, Schedule
from miopen_py.torch.session import Session, surveyed
from miopen_py.torch.signature import Call
from miopen_py.torch.watching import GLOBAL_HOOKS, Attributes, Contents

KEPT_TRACES = 16
# Signatures that have prepared weights and buffers of their own.
KEPT_REPLAYS = 3

Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class Declined(Exception):
    """This call cannot run as fused steps."""


@attrs.define(eq=False)
class _Trace:
    schedule: Schedule
    kind: Hashable
    calls: int
    straight: Runner | None = None  # on the folded filters
    prepared: Runner | None = None
    replay: Run | None = None  # set together with `prepared`


class Region:
    """`modules` lists those that the pass depends on; `names` has each parameter's layer, by id."""

    def __init__(
        self,
        session: Session,
        forward: Callable[..., Any],
        modules: Callable[[], list[torch.nn.Module]],
        names: Callable[[], Mapping[int, str]],
    ) -> None:
        self._session, self._forward, self._modules, self._names = session, forward, modules, names
        self._lock = threading.RLock()
        self.obstacles = Obstacles()
        self._reset()

    def _reset(self) -> None:
        self._traces: OrderedDict[Hashable, _Trace] = OrderedDict()
        self._folded: Folded = {}
        self._attributes: Attributes | None = None
        self._contents = Contents()
        self._named: Mapping[int, str] = {}
        self._passed_by: dict[Hashable, bool] = {}
        self._latest: Hashable = None

    def __call__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Raises `Declined` before anything has run."""
        if reason := self.obstacles.to_every_call():
            raise Declined(reason)
        try:
            call = Call(self._session, arguments, keywords)
        except Unsupported as error:
            raise Declined(str(error)) from None
        if reason := self.obstacles.to(call):
            raise Declined(reason)
        inputs, found = call.inputs, surveyed.get()
        with self._lock:
            if self._attributes is not None and (self._attributes.changed() or self._contents.changed()):
                self._reset()
            is_new = call.signature not in self._traces and call.signature not in self._passed_by
            stand_in = self._stand_in(call) if is_new and found is None else None
        if stand_in is not None:
            with suppress(BadProblem, BadOperand, RuntimeError, ValueError):  # a trace of its own will tell
                self._session.accounts.update(stand_in.schedule.accounts)
                return stand_in.schedule.graph.result(stand_in(inputs, self._session.accounts), inputs)
        with self._lock:
            trace = self._traces.get(call.signature) or self._add_trace(call)
            schedule, graph = trace.schedule, trace.schedule.graph
            if found is not None:
                found += [(schedule.handle, layer.problem) for layer in schedule.layers]
                return graph.result(graph.evaluate(inputs), inputs)
            self._traces.move_to_end(call.signature)
            self._session.accounts.update(schedule.accounts)
            run = self._ready(trace, repeated=call.signature == self._latest)
            self._latest = call.signature
        return graph.result(run(inputs), inputs)

    def _stand_in(self, call: Call) -> Runner | None:
        """A trace of other sizes can serve a size at its first appearance, which saves tracing it."""
        kind = call.kind()
        similar = [t for t in self._traces.values() if t.kind == kind and t.schedule.graph.any_size]
        used = [trace for trace in similar if trace.schedule.solutions]
        if not used or call.handle.target.runtime.capturing():
            return None
        self._passed_by[call.signature], self._latest = True, call.signature
        if len(self._passed_by) > KEPT_TRACES:
            del self._passed_by[next(iter(self._passed_by))]
        return self._straight(used[0])

    def _add_trace(self, call: Call) -> _Trace:
        # After the first trace the modules are known to be unchanged, and need no second look.
        modules = self._modules() if self._attributes is None else []
        if reason := self.obstacles.find_in(modules):
            raise Declined(reason)
        attributes = self._attributes or Attributes([*modules, *GLOBAL_HOOKS])
        self._named = self._names() if self._attributes is None else self._named
        try:
            graph = self._graph(call, attributes)
            schedule = Schedule(call.handle, graph)
        except (Untraceable, Exception) as error:
            may_settle = attributes.changed() or isinstance(error, MaybeUntraceable)
            attributes.restore()
            # Any other error most likely comes from a bad input, which the model will report itself.
            reason = (
                str(error) if isinstance(error, Untraceable) else f"tracing raised {type(error).__name__}"
            )
            self.obstacles.add(call, reason, may_settle)
            raise Declined(reason) from None
        self._attributes = attributes
        # Training changes a batch norm's statistics unversioned, but counts the batch in another buffer.
        buffers = [buffer for module in modules for buffer in module._buffers.values() if buffer is not None]
        self._contents.add([*(v.constant for v in graph.parameters if v.constant is not None), *buffers])
        calls = int(self._passed_by.pop(call.signature, False))
        trace = self._traces[call.signature] = _Trace(schedule, call.kind(), calls)
        if len(self._traces) > KEPT_TRACES:
            self._traces.popitem(last=False)
        return trace

    def _graph(self, call: Call, attributes: Attributes) -> Graph:
        def forward(stand_ins: list[torch.Tensor]) -> Any:
            standing = dict(zip(map(id, call.inputs), stand_ins, strict=True))
            positional, named = mapped(
                (call.arguments, call.keywords), torch.Tensor, lambda t: standing[id(t)]
            )
            given = Attributes([positional, named])
            result = self._forward(*positional, **named)
            if given.touched():
                raise Untraceable("it changes its arguments")
            return result

        return tracing.trace(forward, call.inputs, self._named, attributes.changed)

    def _ready(self, trace: _Trace, repeated: bool) -> Run:
        """A signature that comes again gets prepared weights and buffers; one that passes by does not."""
        if trace.schedule.pick():
            trace.straight = trace.prepared = trace.replay = None
        trace.calls += 1
        if trace.schedule.handle.target.runtime.capturing():
            # Filters folded now would be computed only when the caller's graph runs, so none are shared.
            runner = trace.prepared or trace.straight or self._on_folded(trace, dict(self._folded))
            self._session.pinned.add(runner)
            return runner
        if trace.replay is None and trace.calls > 1 and self._make_room(evict=repeated):
            self._prepare(trace)
        return trace.replay or self._straight(trace)

    def _straight(self, trace: _Trace) -> Runner:
        trace.straight = trace.straight or self._on_folded(trace, self._folded)
        return trace.straight

    @staticmethod
    def _on_folded(trace: _Trace, folded: Folded) -> Runner:
        with torch.no_grad():
            return Runner.on_folded(trace.schedule, folded)

    def _prepare(self, trace: _Trace) -> None:
        if len(self._traces) + len(self._passed_by) == 1:
            trace.straight, self._folded = None, {}  # only other sizes need the folded filters
        layers = trace.schedule.layers
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            runner = Runner.on_prepared(trace.schedule, self._folded)
            devices.give_back(trace.schedule.handle, sum(layer.weight.nbytes for layer in layers))
            is_lone = len(layers) < 2  # copying in and out would cost more than it saves
            trace.prepared, trace.replay = (
                runner,
                runner if is_lone else Replayer(runner, self._session.capture),
            )

    def _make_room(self, evict: bool) -> bool:
        holders = [trace for trace in self._traces.values() if trace.replay is not None]
        if len(holders) >= KEPT_REPLAYS and evict:
            holders[0].prepared = holders[0].replay = None
        return len(holders) < KEPT_REPLAYS or evict
