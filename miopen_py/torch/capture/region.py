"""Runs one function of a model as a graph, recorded once for each kind of call."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import attrs
import torch

from miopen_py.errors import NoSolution, describe, reraise_interruption, tolerating
from miopen_py.graph import passes
from miopen_py.graph.guards.natives import Unguardable
from miopen_py.graph.operations import Convolution, Unfit
from miopen_py.graph.program import Program, first_run
from miopen_py.graph.replay import Replay
from miopen_py.graph.steps import Solve
from miopen_py.graph.weights import Weights
from miopen_py.handle import Handle
from miopen_py.system import fork_safe
from miopen_py.torch import devices
from miopen_py.torch.arrays import Tensors
from miopen_py.torch.capture.events import Event, Recording
from miopen_py.torch.capture.guards import Guards
from miopen_py.torch.capture.recorder import Recorder
from miopen_py.torch.capture.signature import Call
from miopen_py.torch.capture.translation import Translation
from miopen_py.torch.layers import Account, Layers, setting, surveyed

KEPT_SIGNATURES = 16
KEPT_REPLAYS = 3  # signatures that have prepared weights and an arena of their own
_MOST_BREAKS = 8  # after so many kinds of call have broken, no other is recorded
_MOST_MISFITS = 3  # after so many, a graph is made only for a size that comes again
_CAPTURING = "the caller is capturing a CUDA graph"
NEEDS_NO_GRAD = "gradients are on: call the model under torch.no_grad()"
RECORDING = "unfused while this kind of call was recorded"


class Declined(Exception):
    """This call cannot run as a graph, and nothing of it has happened. It may name the modules to blame."""


@attrs.define(eq=False)
class _Entry:
    source: Recording | Translation
    kind: Hashable
    is_borrowed: bool = False  # from a call of other sizes
    program: Program | None = None
    replay: Replay | None = None
    accounts: dict[str, Account] = attrs.Factory(dict)


@attrs.define(eq=False)
class _State:
    """All that goes when a guard fails."""

    guards: Guards = attrs.Factory(Guards)
    entries: OrderedDict[Hashable, _Entry] = attrs.Factory(OrderedDict)
    general: dict[Hashable, Translation] = attrs.Factory(dict)  # by kind; they may take other sizes
    misfits: Counter[Hashable] = attrs.Factory(Counter)  # how often they did not
    weights: dict[torch.device, Weights] = attrs.Factory(dict)
    filters: Any = attrs.Factory(weakref.WeakValueDictionary)


def _records_on_our_kernels(handle: Handle) -> bool:
    """Not where they would be measured, or compiled one by one or past a bundle, for that call alone."""
    is_serial = handle.target.runtime.parallel_compiles == 1
    return is_serial and handle.mode == "fast" and handle.engine.arguments["system_db"] is None


class Region:
    """`before_recording` raises `Declined` for a reason that is known without a call."""

    def __init__(self, layers: Layers, categories: Collection[str], frozen: bool) -> None:
        self._layers, self._categories, self._frozen = layers, categories, frozen
        self._lock = fork_safe(threading.RLock())
        self._state: _State | None = None
        self._breaks: dict[Hashable, tuple[str, set[int]]] = {}  # by the kind of call
        self._has_retried = False
        self._latest: Hashable = None
        self._exact: set[str] | None = None  # the layers that need direct sums, once a graph has shown them
        self.pinned: set[Program] = set()  # a caller's own CUDA graph points into them
        self.unsettled = ""  # why the last recording was of no use
        self.surveyed: list[Callable[[], Program]] = []

    def __call__(self, forward: Callable[..., Any], call: Call, before_recording: Callable[[], None]) -> Any:
        if self._breaks and (known := self._breaks.get(call.kind())):
            raise Declined(*known)
        self.unsettled = ""
        with self._lock:
            state = self._checked_state(call)
            entry = state.entries.get(call.signature) if state and surveyed.get() is None else None
            if state is not None and entry is None and surveyed.get() is None:
                entry = self._borrow(state, call)
            if state is None or entry is None:
                before_recording()
                return self._record(forward, call)
        if entry.program is None and call.handle.target.runtime.capturing():
            raise Declined(_CAPTURING)
        try:
            return self._run(state, entry, call)
        except Exception as error:
            reason = self._failed(state, entry, call, error)
        if reason is None:
            with self._lock:
                return self._record(forward, call)
        raise Declined(reason)

    def _checked_state(self, call: Call) -> _State | None:
        if (state := self._state) is None:
            return None
        if not (self._frozen or state.guards.all_hold()):
            self._state = None
            return None
        if torch.is_grad_enabled() and state.guards.need_gradients():
            raise Declined(NEEDS_NO_GRAD)
        if not state.guards.tensors.keys().isdisjoint(map(id, call.inputs)):
            raise Declined("an argument is part of the model")
        return state

    def _borrow(self, state: _State, call: Call) -> _Entry | None:
        if (kind := call.kind()) not in state.general and not state.misfits[kind]:
            for other in [other for other in state.entries.values() if other.kind == kind][:1]:
                with tolerating(Unguardable):
                    self._translated(state, other, call)
        translation = state.general.get(kind)
        return None if translation is None else self._add(state, call, _Entry(translation, kind, True))

    def _add(self, state: _State, call: Call, entry: _Entry) -> _Entry:
        state.entries[call.signature] = entry
        if len(state.entries) > KEPT_SIGNATURES:
            state.entries.popitem(last=False)
        return entry

    def _failed(self, state: _State, entry: _Entry, call: Call, error: Exception) -> str | None:
        """None if a recording at these sizes may do better."""
        reraise_interruption(error)
        is_final = isinstance(error, NoSolution) and call.handle.mode == "frozen"
        if is_final or isinstance(error, Warning) or call.handle.target.runtime.is_out_of_memory(error):
            raise error
        reason = (
            str(error) if isinstance(error, Unfit | Unguardable) else f"its graph raised {describe(error)}"
        )
        if entry.is_borrowed and entry.program is None:
            state.entries.pop(call.signature, None)
            state.general.pop(entry.kind, None)
            state.misfits[entry.kind] += 1
            return None
        # Any other error most likely comes from a bad input, which the model will report itself.
        if entry.program is None or isinstance(error, Unfit):
            self._breaks[entry.kind], self._state, self.unsettled = (reason, set()), None, reason
        return reason

    def _record(self, forward: Callable[..., Any], call: Call) -> Any:
        if len(self._breaks) >= _MOST_BREAKS or call.handle.target.runtime.capturing():
            raise Declined(*next(iter(self._breaks.values()), [_CAPTURING]))
        state, self._state, listed = self._state or _State(), None, dict[Event, Any]()
        recorder = Recorder(self._layers, call, state.guards, partial(self._convolve, call.handle, listed))
        result, recording = recorder.run(forward)
        if recording is None or not any(event.layer is not None for event in recording.events):
            self.unsettled = recorder.reason or "it runs no convolution"
            if recorder.may_settle and not self._has_retried:
                self._has_retried = True
            else:
                self._breaks[call.kind()] = self.unsettled, recorder.blamed
            return result
        state.guards.watch_tensors()
        self._state, self._has_retried, self._latest = state, False, call.signature
        if not state.guards.tensors.keys().isdisjoint(map(id, call.inputs)):
            return result
        entry = self._add(state, call, _Entry(recording, call.kind()))
        try:
            if (found := surveyed.get()) is not None:
                found += self._survey(state, entry, call, listed)
            # The first result is the graph's too, so that it equals later ones and its kernels are ready.
            elif self._exact is None and not self._translated(state, entry, call).is_random:
                return self._run(state, entry, call)
            elif 0 < state.misfits[entry.kind] < _MOST_MISFITS:
                self._translated(state, entry, call)
        except Exception as error:
            self._failed(state, entry, call, error)
        return result

    def _convolve(
        self, handle: Handle, listed: dict[Event, Any], event: Event, arguments: Any, keywords: Any
    ) -> Any:
        name, layers = event.layer or "", self._layers
        convolve = partial(layers.convolve, name, RECORDING, event.function, arguments, keywords)
        if surveyed.get() is None and _records_on_our_kernels(handle):
            return convolve(self._exact is None or name in self._exact)
        with setting(surveyed, listed.setdefault(event, [])):
            result = convolve(True)
        if listed[event] and surveyed.get() is None:
            layers.accounts[name] = Account(None, None, "left to PyTorch while it was recorded")
            layers.has_served = True
        return result

    def _survey(self, state: _State, entry: _Entry, call: Call, listed: dict[Event, Any]) -> list[Any]:
        translation, handle = self._translated(state, entry, call), call.handle

        def compiled() -> Program:
            for strict, problem in (
                itertools.chain(*listed.values()) if _records_on_our_kernels(handle) else ()
            ):
                strict.engine.dispatcher.find(problem).compile()
            return self._first_run(state, entry, call)[0]

        self.surveyed.append(compiled)
        return [
            (handle._twin(accuracy="strict") if layer.exact else handle, problem)
            for node in translation.graph.nodes
            for layer, problem in node.operation.convolutions([value.shape for value in node.inputs])
        ] + [one for event in translation.opaque_layers for one in listed[event]]

    def surveyed_steps(self) -> list[Solve]:
        """Runs the graphs that were surveyed, since lowering decides what lies between their layers."""
        runs, self.surveyed = self.surveyed, []
        return [step for run in runs for step in run().solves]

    def _translated(self, state: _State, entry: _Entry, call: Call) -> Translation:
        if isinstance(translation := entry.source, Recording):
            with torch.no_grad():
                translation = Translation(translation, self._layers, state.filters)
                translation.graph = graph = passes.optimised(translation.graph, Tensors(call.handle))
            layers = [node.operation for node in graph.nodes if isinstance(node.operation, Convolution)]
            self._exact = {*(self._exact or ()), *(layer.name for layer in layers if layer.exact)}
            entry.source = translation
            if graph.any_size and state.misfits[entry.kind] < _MOST_MISFITS:
                state.general[entry.kind] = translation
        return translation

    def _first_run(self, state: _State, entry: _Entry, call: Call) -> tuple[Program, list[torch.Tensor]]:
        tensors, graph = Tensors(call.handle), self._translated(state, entry, call).graph
        weights = state.weights.setdefault(call.inputs[0].device, Weights(tensors))
        weights.keeps = len(state.entries) > 1  # only other sizes need the folded filters again
        with torch.no_grad():
            program, outputs = first_run(graph, call.handle, tensors, weights, call.inputs)
        layers = [(s, s.convolution) for s in program.solves if s.convolution and not s.convolution.linear]
        entry.accounts = {layer.name: Account(s.handle, s.problem) for s, layer in layers}  # type: ignore[arg-type]
        entry.accounts |= {
            name: Account(s.handle, problem, chain=s.problem)
            for s in program.solves
            for name, problem in s.members.items()
        }
        entry.program, entry.replay = program, None
        return program, outputs

    def _run(self, state: _State, entry: _Entry, call: Call) -> Any:
        program, layers, is_capturing = entry.program, self._layers, call.handle.target.runtime.capturing()
        if program is not None and is_capturing:
            self.pinned.add(program)
            outputs = program(call.inputs)
        elif program is None or program.is_outdated():
            outputs = self._first_run(state, entry, call)[1]
        elif layers.timer is not None:
            outputs = program(call.inputs, layers.timer)
        else:
            outputs = (entry.replay or self._prepared(state, entry, call, program))(call.inputs)
        layers.accounts.update(entry.accounts)
        layers.has_served, self._latest = True, call.signature
        assert isinstance(entry.source, Translation)
        return entry.source.result(outputs, call.inputs)

    def _prepared(self, state: _State, entry: _Entry, call: Call, program: Program) -> Replay | Program:
        """A signature that comes twice in a row displaces the oldest; one that passes by does not."""
        with self._lock:
            holders = [other for other in state.entries.values() if other.replay is not None]
            if entry.replay is None and (len(holders) < KEPT_REPLAYS or call.signature == self._latest):
                for other in (
                    holders[: len(holders) + 1 - KEPT_REPLAYS] if len(holders) >= KEPT_REPLAYS else ()
                ):
                    other.program = other.replay = None
                # Tensors made in inference mode could not be written outside it.
                with torch.inference_mode(False), torch.no_grad():
                    entry.replay = Replay(program, self._categories)
                devices.give_back(call.handle, sum(step.problem.traffic for step in program.solves))
                state.entries.move_to_end(call.signature) if call.signature in state.entries else None
            return entry.replay or program
