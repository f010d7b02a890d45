"""From a recording to a graph, in which values never change and constants have been computed."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from miopen_py.graph.arrays import Array, extent
from miopen_py.graph.guards.natives import Unguardable
from miopen_py.graph.nodes import Graph, Node, Value
from miopen_py.graph.operations import Opaque, Slice, Unfit
from miopen_py.torch import compat, devices, lowering
from miopen_py.torch.arrays import TYPE_NAMES, leaves, mapped
from miopen_py.torch.capture import vocabulary
from miopen_py.torch.capture.events import Event, Recording, Ref, Storage
from miopen_py.torch.layers import Layers

# Whether these copy depends on the sizes.
_MAY_COPY = frozenset("contiguous reshape reshape_as flatten ravel".split())
_CLONE = Opaque(name="copy", function=lambda tensor: [tensor.clone()])

Tensors = Sequence[torch.Tensor]


class Translation:
    """`filters` has the weights that other recordings computed, by their origin.

    Memory that is written while other views of it are in use gets a buffer with the model's own strides.
    """

    def __init__(self, recording: Recording, layers: Layers, filters: MutableMapping[Any, Any]) -> None:
        self._layers, self._device = layers, recording.inputs[0].device
        self._autocast, self._any_size = devices.autocast_type(self._device), recording.any_size
        self._nodes: list[Node] = []
        self._words = vocabulary.Vocabulary(self._nodes, self._device, filters)
        self._values: dict[Ref, Value] = {}
        self._members: dict[Storage, list[Ref]] = defaultdict(list)  # the others are views of the first
        self._buffers: dict[Storage, tuple[Value, int]] = {}  # with the offset of their first element
        self._ambiguous: set[Storage] = set()
        self.opaque_layers: list[Event] = []
        events, self._at = recording.events, 0
        self._last_use = {
            ref: at for at, event in enumerate(events) for ref in (*event.reads, *event.results)
        }
        self._last_use |= dict.fromkeys(leaves(recording.returned, Ref), len(events))
        self._last_write = {ref.storage: at for at, event in enumerate(events) for ref in event.writes}
        deaths: dict[int, list[Storage]] = defaultdict(list)
        for storage, at in {
            ref.storage: at for ref, at in sorted(self._last_use.items(), key=lambda i: i[1])
        }.items():
            deaths[at].append(storage)
        inputs = tuple(self._define(ref) for ref in recording.inputs)
        for self._at, event in enumerate(events):
            self._translate(event)
            for storage in deaths[self._at]:  # which frees the constants that only others were made from
                for ref in self._members.pop(storage, ()):
                    self._values.pop(ref, None)
        self._at, self._structure = len(events), recording.structure
        self._outputs: dict[Value, int] = {}
        self._shown = Counter(ref.storage for ref in dict.fromkeys(leaves(recording.returned, Ref)))
        self._makers = [self._maker(leaf, recording.inputs) for leaf in recording.returned]
        self.is_random = any(event.is_random for event in events)
        if self.is_random and any(not (event.results or event.writes) for event in events):
            raise Unguardable("it draws random numbers, and reads a tensor's contents")
        self.graph = Graph(
            inputs,
            self._nodes,
            tuple(self._outputs),
            self._any_size and self._words.any_size and not self.is_random,
        )
        del self._values, self._members, self._last_use, self._words

    def result(self, outputs: Tensors, inputs: Tensors) -> Any:
        outputs = [
            tensor.detach() for tensor in outputs
        ]  # autograd restricts a view that was made without it
        return compat.unflatten([make(outputs, inputs) for make in self._makers], self._structure)

    def _maker(self, leaf: Any, inputs: list[Ref]) -> Callable[[Tensors, Tensors], Any]:
        """Results share memory with each other, the inputs and the model just as the recorded ones did."""
        if not isinstance(leaf, Ref):
            return lambda outputs, inputs: leaf
        (shape, strides, offset), storage = leaf.geometry, leaf.storage
        if place := next((at + 1 for at, ref in enumerate(inputs) if ref.storage is storage), None):
            if leaf is inputs[place - 1]:
                return lambda outputs, inputs: inputs[place - 1]
            self._any_size, offset = False, offset - inputs[place - 1].geometry[2]
            return lambda _, given: given[place - 1].as_strided(
                shape, strides, given[place - 1].storage_offset() + offset
            )
        if storage.is_given:
            own = self._read(leaf).constant if leaf.constant is None else leaf.constant
            return lambda outputs, inputs: own if leaf.constant is not None else own.detach()
        if self._shown[storage] == 1 and storage not in self._buffers:
            if (value := self._read(leaf)).constant is not None:
                value = self._values[leaf] = self._emit(_CLONE, [value], leaf)
            index = self._outputs.setdefault(value, len(self._outputs))
            return lambda outputs, inputs: outputs[index]
        buffer, start = self._buffer(storage)
        index = self._outputs.setdefault(buffer, len(self._outputs))
        return lambda made, _: (
            made[index].as_strided(shape, strides, made[index].storage_offset() + offset - start).detach()
        )

    def _value(self, ref: Ref, constant: Any = None, origin: Any = None) -> Value:
        return Value(
            ref.geometry[0], TYPE_NAMES[ref.dtype], ref.geometry[1], constant, origin, dict(ref.read_sides)
        )

    def _define(self, ref: Ref, value: Value | None = None) -> Value:
        if ref not in self._values:
            self._members[ref.storage].append(ref)
        value = self._values[ref] = value or self._value(ref)
        return value

    def _emit(self, operation: Any, inputs: Sequence[Value], like: Ref) -> Value:
        self._nodes.append(Node(operation, tuple(inputs), (value := self._value(like),), keeps_zeros=True))
        return value

    def _read(self, ref: Ref, in_place: bool = False) -> Value:
        """What the tensor holds now. Unless `in_place`, no later write changes it."""
        shape, strides, offset = ref.geometry
        is_written = not in_place and self._last_write.get(ref.storage, -1) >= self._at
        if ref.storage in self._buffers:
            buffer, start = self._buffers[ref.storage]
            part = Slice(lambda whole: [Array(whole.buffer, shape, strides, whole.offset + offset - start)])
            value = self._emit(part, [buffer], ref)
            return self._emit(_CLONE, [value], ref) if is_written else value
        if ref.is_blank:
            blank = torch.empty((), dtype=ref.dtype, device=ref.device).expand(shape)
            return self._value(ref, blank, ("blank", shape, ref.dtype))
        if ref not in self._values:
            return self._define(ref, self._value(ref, ref.constant.detach(), id(ref.constant)))
        value = self._values[ref]
        if value.constant is not None and ref.storage in self._last_write:
            return self._value(ref, value.constant.clone() if is_written else value.constant, object())
        return value

    def _buffer(self, storage: Storage) -> tuple[Value, int]:
        if storage not in self._buffers:
            self._any_size, (root, *views) = False, self._members[storage]
            if any(view.dtype != root.dtype for view in views):
                raise Unguardable("it writes or returns memory that it views as two types")
            (shape, strides, start), size = root.geometry, extent(*root.geometry[:2])

            def laid_out(tensor: torch.Tensor) -> Tensors:
                (flat := tensor.new_empty(size)).as_strided(shape, strides).copy_(tensor)
                return [flat]

            flat = Ref(((size,), (1,), 0), root.dtype, root.device, storage)
            self._buffers[storage] = (
                self._emit(Opaque(name="copy", function=laid_out), [self._read(root)], flat),
                start,
            )
        return self._buffers[storage]

    def _is_constant(self, ref: Ref) -> bool:
        value = self._values.get(ref)
        return ref.storage not in self._buffers and (value is None or value.constant is not None)

    def _translate(self, event: Event) -> None:
        reads, name = event.reads, event.name
        if not event.is_random and all(map(self._is_constant, reads)):
            return self._fold(event, reads)
        if name in _MAY_COPY or "memory_format" in event.keywords:
            self._ambiguous.update(ref.storage for ref in (*reads, *event.results))
        self._any_size &= self._ambiguous.isdisjoint(ref.storage for ref in event.writes)
        is_view = bool(event.results) and all(
            any(r.storage is made.storage for r in reads) for made in event.results
        )
        is_view &= not event.writes
        if is_view and all(ref in reads or ref.storage in self._buffers for ref in event.results):
            self._any_size &= name in vocabulary.UNCHANGING
            return None
        if not event.writes or self._overwrites_unseen(event):
            first = len(self._nodes)
            values = {ref: self._read(ref) for ref in reads}
            results = [self._value(ref) for ref in event.results]
            arguments, keywords = mapped((event.arguments, event.keywords), Ref, values.get)
            if self._words.translate(event, arguments, keywords, results, is_view):
                return self._produced(event, results)
            if not event.writes:
                self._nodes.append(
                    node := Node(self._opaque(event, reads, is_view), tuple(values.values()), tuple(results))
                )
                vocabulary.note_zeros(node, event, arguments)
                return self._produced(event, results)
            del self._nodes[first:]
        if not set(event.results).issubset(event.writes):
            raise Unguardable(f"{name} both overwrites a tensor and makes one")
        for ref in event.writes:
            self._buffer(ref.storage)
        operands = tuple(self._read(ref, ref.storage in self._buffers) for ref in reads)
        return self._nodes.append(Node(self._opaque(event, reads, False), operands, ()))

    def _overwrites_unseen(self, event: Event) -> bool:
        """Whether its only target has no other view in use, and so can simply stand for the new value."""
        target = event.writes[0]
        if (
            event.results != event.writes
            or event.arguments[:1] != (target,)
            or target.storage in self._buffers
        ):
            return False
        return all(ref is target or self._last_use[ref] <= self._at for ref in self._members[target.storage])

    def _produced(self, event: Event, results: Sequence[Value]) -> None:
        for ref, value in zip(event.results, results, strict=True):
            self._define(ref, value)
        for ref in event.writes:
            self._members[ref.storage] = [ref]

    def _fold(self, event: Event, reads: list[Ref]) -> None:
        values = [self._read(ref, in_place=True) for ref in reads]
        tensors = [
            torch.empty_strided(*ref.geometry[:2], dtype=ref.dtype, device=ref.device)
            if ref.is_blank
            else value.constant
            for ref, value in zip(reads, values, strict=True)
        ]
        origins = dict(zip(reads, [value.origin for value in values], strict=True))
        recipe = repr(
            (event.function, event.autocast, mapped((event.arguments, event.keywords), Ref, origins.get))
        )
        # An array's text leaves out most of it, and an object's address may come again.
        is_known = event.name != "tensor" and "<object" not in recipe
        made = leaves(self._function(event, reads, event.function)(*tensors), torch.Tensor)
        for place, (ref, tensor) in enumerate(zip(event.results, made, strict=True)):
            origin = hashlib.sha256(f"{place}{recipe}".encode()).digest() if is_known else object()
            self._define(ref, self._value(ref, tensor.detach(), origin))

    def _function(self, event: Event, reads: list[Ref], function: Any) -> Callable[..., Any]:
        places = {ref: _Place(place) for place, ref in enumerate(reads)}
        given = mapped((event.arguments, event.keywords), Ref, places.get)

        device, dtype, switches = self._device.type, event.autocast, event.autocast != self._autocast

        def call(*tensors: torch.Tensor) -> Any:
            arguments, keywords = mapped(given, _Place, tensors.__getitem__)
            with torch.autocast(device, dtype, dtype is not None) if switches else nullcontext():
                return function(*arguments, **keywords)

        return call

    def _opaque(self, event: Event, reads: list[Ref], is_view: bool) -> Opaque:
        function, name, expected, layers, layer = (
            event.function,
            event.name,
            event.expected,
            self._layers,
            event.layer or "",
        )
        if function in lowering.FUNCTIONS:
            self.opaque_layers.append(event)
            note, plain = "unfused, since its weights depend on the input", function
            function = lambda *given, **named: layers.convolve(layer, note, plain, given, named, True)  # noqa: E731
        call, is_test, writes = (
            self._function(event, reads, function),
            not (event.results or event.writes),
            bool(event.writes),
        )

        def run(*tensors: torch.Tensor) -> Tensors:
            result = call(*tensors)
            if is_test and result != expected:
                raise Unfit("it reads a tensor's contents")
            return (
                []
                if writes
                else [result]
                if isinstance(result, torch.Tensor)
                else leaves(result, torch.Tensor)
            )

        return Opaque(
            name=name,
            function=run,
            effect=is_test or writes or event.is_random,
            capturable=not (is_test or event.is_random or event.waits),
            keeps_layout=not writes and (is_view or event.is_random or "attention" in name),
        )


class _Place(int):
    """Among a function's tensors."""
