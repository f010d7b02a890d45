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
from miopen_py.handle import Handle
from miopen_py.torch import devices, fusing, tracing
from miopen_py.torch.graph import Graph, leaves, mapped
from miopen_py.torch.lowering import Unsupported
from miopen_py.torch.running import Replayer, Runner, Weights
from miopen_py.torch.session import Account, Session, surveyed
from miopen_py.torch.tracing import PLAIN, Untraceable
from miopen_py.torch.watching import Attributes, Contents

KEPT_TRACES = 16
# Kinds of input that have prepared weights and buffers of their own.
KEPT_REPLAYS = 3


class Declined(Exception):
    """This call cannot run as fused steps."""


@attrs.define(eq=False)
class _Trace:
    graph: Graph
    steps: list[fusing.Step]
    handle: Handle
    kind: Hashable  # of its inputs, sizes aside
    accounts: dict[str, Account]
    runner: Runner | None = None
    replay: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]] | None = None
    picked_at: Hashable = None
    calls: int = 0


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
        self._pinned: set[Runner] = set()  # a caller's own graph points into their weights
        self._reset()

    def _reset(self) -> None:
        self._traces: OrderedDict[Hashable, _Trace] = OrderedDict()
        self._weights: Weights = {}
        self._attributes: Attributes | None = None
        self._contents = Contents()
        self._named: Mapping[int, str] = {}
        self._passed_by: dict[Hashable, bool] = {}
        self._latest: Hashable = None
        self._obstacle: str | None = None

    def __call__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Raises `Declined` before anything has run."""
        if self._obstacle is not None and not self._is_stale():
            raise Declined(self._obstacle)
        inputs = list({id(tensor): tensor for tensor in leaves((arguments, keywords), torch.Tensor)}.values())
        try:
            key = _signature(self._session, inputs, arguments, keywords)
        except Unsupported as reason:
            raise Declined(str(reason)) from None
        with self._lock:
            if self._is_stale():
                self._reset()
            similar = self._stand_in(key, arguments, keywords)
        if similar is not None and similar.runner is not None and not key[0].target.runtime.capturing():
            with suppress(BadProblem, BadOperand, RuntimeError, ValueError):  # a trace of its own will tell
                return similar.graph.result(similar.runner(inputs), inputs)
        with self._lock:
            if (trace := self._traces.get(key)) is None:
                trace = self._traces[key] = self._trace(key, inputs, arguments, keywords)
                trace.calls = int(self._passed_by.pop(key, False))
                if len(self._traces) > KEPT_TRACES:
                    self._traces.popitem(last=False)
            if (found := surveyed.get()) is not None:
                layers = [step for step in trace.steps if isinstance(step, fusing.Layer)]
                found += [(trace.handle, layer.problem) for layer in layers]
                return trace.graph.result(trace.graph.evaluate(inputs), inputs)
            self._traces.move_to_end(key)
            run = self._ready(key, trace, inputs[0].device)
        return trace.graph.result(run(inputs), inputs)

    def _is_stale(self) -> bool:
        return self._attributes is not None and (self._attributes.changed() or self._contents.changed())

    def _stand_in(self, key: Any, arguments: Any, keywords: Any) -> _Trace | None:
        """A trace of other sizes that can serve a size at its first appearance, which saves tracing it."""
        if key in self._traces or key in self._passed_by or surveyed.get() is not None:
            return None
        kind = _kind(key, arguments, keywords)
        similar = next(
            (t for t in self._traces.values() if t.kind == kind and t.graph.any_size and t.runner), None
        )
        if similar is not None:
            self._passed_by[key], self._latest = True, key
            if len(self._passed_by) > KEPT_TRACES:
                del self._passed_by[next(iter(self._passed_by))]
        return similar

    def _trace(self, key: Any, inputs: list[torch.Tensor], arguments: Any, keywords: Any) -> _Trace:
        # After the first trace the modules are known to be unchanged, and need no second look.
        modules = self._modules() if self._attributes is None else []
        attributes = self._attributes or Attributes([*modules, *_global_hooks()])
        self._named = self._names() if self._attributes is None else self._named

        def call(stand_ins: list[torch.Tensor]) -> Any:
            standing = dict(zip(map(id, inputs), stand_ins, strict=True))
            positional, named = mapped(
                (arguments, keywords), torch.Tensor, lambda tensor: standing[id(tensor)]
            )
            given = Attributes([positional, named])
            result = self._forward(*positional, **named)
            if given.touched():
                raise Untraceable("it changes its arguments")
            return result

        if modules and (obstacle := _obstacle_in(modules)):  # it lasts only while they stay as they are
            self._attributes, self._obstacle = attributes, obstacle
            raise Declined(obstacle)
        try:
            graph = tracing.trace(call, inputs, self._named)
            if attributes.changed():
                raise Untraceable("it changes its own attributes")
        except Untraceable as reason:
            attributes.restore()
            self._reset()
            self._obstacle = str(reason)
            raise Declined(self._obstacle) from None
        except Exception as error:  # most likely a bad input, which the model will report itself
            attributes.restore()
            raise Declined(f"tracing raised {type(error).__name__}") from None
        self._attributes = attributes
        # Training changes a batch norm's statistics unversioned, but counts the batch in another buffer.
        buffers = [buffer for module in modules for buffer in module._buffers.values() if buffer is not None]
        self._contents.add([*(v.constant for v in graph.parameters if v.constant is not None), *buffers])
        steps = fusing.steps_of(graph)
        layers = [step for step in steps if isinstance(step, fusing.Layer)]
        accounts = {layer.weight.name: Account(key[0], layer.problem) for layer in layers}
        return _Trace(graph, steps, key[0], _kind(key, arguments, keywords), accounts)

    def _ready(
        self, key: Any, trace: _Trace, device: torch.device
    ) -> Callable[[Sequence[torch.Tensor]], Any]:
        """A kind of input that comes again gets prepared weights and buffers; one that passes by does not."""
        repeated, dispatcher = key == self._latest, trace.handle._dispatcher
        if not repeated or trace.runner is None:
            self._session.accounts.update(trace.accounts)
        self._latest, trace.calls = key, trace.calls + 1
        if trace.picked_at != (state := dispatcher.state()):
            if trace.runner is not None and trace.handle.mode != "normal" and not trace.runner.is_current():
                trace.runner = trace.replay = None
            trace.picked_at = state
        if trace.runner is None or trace.replay is None:
            # Tensors made in inference mode could not be written outside it.
            with torch.inference_mode(False), torch.no_grad():
                if trace.runner is None:
                    trace.runner = Runner(trace.handle, trace.graph, trace.steps, self._weights)
                if (
                    trace.calls > 1
                    and not trace.handle.target.runtime.capturing()
                    and self._make_room(repeated)
                ):
                    trace.runner.bind()
                    lone = len(trace.runner.layers) < 2  # copying in and out would cost more than it saves
                    trace.replay = (
                        trace.runner if lone else Replayer(trace.runner, self._session.capture, device)
                    )
        if trace.handle.target.runtime.capturing():
            self._pinned.add(trace.runner)
        return trace.replay or trace.runner

    def _make_room(self, evict: bool) -> bool:
        holders = [trace for trace in self._traces.values() if trace.replay is not None]
        if len(holders) >= KEPT_REPLAYS and evict:
            holders[0].runner = holders[0].replay = None
        return len(holders) < KEPT_REPLAYS or evict


def _signature(
    session: Session, inputs: list[torch.Tensor], arguments: Any, keywords: Any
) -> tuple[Any, ...]:
    if not inputs or any(
        type(tensor) is not torch.Tensor or tensor.layout != torch.strided for tensor in inputs
    ):
        raise Unsupported("its arguments are not plain dense tensors")
    device = inputs[0].device
    handle = session.handle_for(device)
    modes: tuple[Any, ...] = (devices.autocast_type(device), torch.is_grad_enabled())
    if len(given := leaves((arguments, keywords), torch.Tensor)) > len(inputs):  # one tensor, passed twice
        modes += tuple(list(map(id, inputs)).index(id(tensor)) for tensor in given)
    return (
        handle,
        modes,
        _described((arguments, keywords), lambda t: (t.shape, t.stride(), t.dtype, t.device)),
    )


def _kind(key: Any, arguments: Any, keywords: Any) -> Hashable:
    def sizeless(tensor: torch.Tensor) -> Hashable:
        return (
            tensor.dim(),
            tensor.is_contiguous(),
            devices.is_channels_last(tensor),
            tensor.dtype,
            tensor.device,
        )

    return *key[:2], _described((arguments, keywords), sizeless)


def _described(given: Any, describe: Callable[[torch.Tensor], Hashable]) -> Any:
    if isinstance(given, torch.Tensor):
        return describe(given)
    if type(given) in (tuple, list):
        return type(given), *[_described(item, describe) for item in given]
    if type(given) is dict:
        return tuple([(name, _described(value, describe)) for name, value in given.items()])
    if type(given) not in PLAIN:
        raise Unsupported(f"an argument is a {type(given).__name__}")
    return type(given), given


def _global_hooks() -> list[Any]:
    return [torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks]


def _obstacle_in(modules: list[torch.nn.Module]) -> str | None:
    """The first is the region's own, whose forward hooks run outside it."""
    if any(module.training for module in modules):
        return "part of it is in training mode"
    hooks = [
        *(m._forward_pre_hooks for m in modules),
        *(m._forward_hooks for m in modules[1:]),
        *_global_hooks(),
    ]
    return "a hook must run" if any(hooks) else None
