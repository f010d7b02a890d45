"""Records a forward pass by running its real Python on tensors that have shapes but no results.

Control flow on shapes, types and attributes therefore works. Whatever could make a replay differ from the
Python, such as reading a tensor's contents or keeping one, ends the trace.
"""

from __future__ import annotations

import gc
import hashlib
import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from miopen_py.torch import arrays, blind_spots, devices, layouts, lowering, vocabulary
from miopen_py.torch.graph import (
    CONVOLUTION,
    PLAIN,
    Graph,
    Node,
    Untraceable,
    Value,
    convolution,
    leaves,
    mapped,
)


def trace(
    call: Callable[[list[torch.Tensor]], Any],
    inputs: Sequence[torch.Tensor],
    names: Mapping[int, str],
    changed_itself: Callable[[], bool],
) -> Graph:
    """`names` has the layer of each parameter, by id."""
    tracer = _Tracer(inputs[0].device, names)
    stand_ins = [tensor.detach() for tensor in inputs]
    values = [tracer.new_value(tensor) for tensor in stand_ins]
    tracer.shared.update(values)
    with blind_spots.without_python_randomness(), blind_spots.NoNativeOperators(), tracer:
        result = call(stand_ins)
    found, structure = pytree.tree_flatten(result)
    if strangers := [type(leaf).__name__ for leaf in found if not isinstance(leaf, (torch.Tensor, *PLAIN))]:
        raise Untraceable(f"it returns a {strangers[0]}")
    returned = mapped(found, torch.Tensor, tracer.value)
    del result, found, stand_ins
    has_changed = changed_itself()
    if not has_changed and tracer.leaked():
        gc.collect()  # only garbage may hold the tensors, such as the frames of a caught exception
    if tracer.leaked():
        raise Untraceable("it keeps a tensor outside its result")
    if has_changed:
        raise Untraceable("it changes its own attributes")
    blind_spots.check_outlive_the_pass(tracer.parameters)
    if not any(node.kind == CONVOLUTION and node.results[0].constant is None for node in tracer.nodes):
        raise Untraceable("it runs no convolution on its input")
    wanted = list(dict.fromkeys(leaves(returned, Value)))
    views = _sharing_views(wanted, values, tracer.views)
    given = {*values, *(value for node in views for value in node.results)}
    read = [value for node in views for value in node.reads if value.constant is None]
    outputs = [value for value in dict.fromkeys([*wanted, *read]) if value not in given]
    any_size = not (tracer.saw_sizes or tracer.layout_follows_sizes)
    return Graph(values, tracer.nodes, tracer.parameters, outputs, views, returned, structure, any_size)


def _sharing_views(returned: list[Value], inputs: list[Value], views: dict[Value, Node]) -> list[Node]:
    """The nodes, in order, that make a result share memory with an input or another result."""
    chains = {value: [value] for value in (*inputs, *returned)}
    for chain in chains.values():
        while chain[-1] in views:
            chain.append(views[chain[-1]].reads[0])
    users = Counter(chain[-1] for chain in chains.values())
    sharing = {value for chain in chains.values() if users[chain[-1]] > 1 for value in chain}
    return list(dict.fromkeys(node for value, node in views.items() if value in sharing))


class _Tracer(TorchFunctionMode):
    def __init__(self, device: torch.device, names: Mapping[int, str]) -> None:
        super().__init__()
        self._device, self._names = device, names
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self.nodes: list[Node] = []
        self.saw_sizes = self.layout_follows_sizes = False
        self._autocast = devices.autocast_type(device)
        self.parameters: list[Value] = []
        self.shared: set[Value] = set()  # values whose memory another tensor has too
        self.views: dict[Value, Node] = {}  # those of them that a node made of its first operand

    def new_value(self, tensor: torch.Tensor, origin: Hashable = None, name: str = "") -> Value:
        constant = None if origin is None else tensor
        value = Value(tensor.shape, tensor.dtype, tensor.stride(), constant, origin, name)
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def value(self, tensor: torch.Tensor) -> Value:
        known = self._values.get(id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        if not arrays.is_plain(tensor):
            raise Untraceable(f"it uses a {type(tensor).__name__} that is not a plain dense tensor")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Untraceable("it uses a tensor that requires a gradient")
        if self._names and type(tensor) is torch.nn.Parameter and id(tensor) not in self._names:
            raise Untraceable("it uses a parameter that is not its own")  # whose module nobody watches
        self.parameters.append(value := self.new_value(tensor, id(tensor), self._names.get(id(tensor), "")))
        return value

    def leaked(self) -> bool:
        return any(value.constant is None and tensor() is not None for tensor, value in self._values.values())

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        with torch._C._DisableTorchDispatch():
            return self._call(function, arguments, dict(keywords or {}))

    def _call(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__
        if name in vocabulary.SIZE_QUERIES or name == "squeeze":  # whose rank depends on them
            self.saw_sizes |= any(
                self.value(t).constant is None for t in leaves((arguments, keywords), torch.Tensor)
            )
        if name in vocabulary.QUERIES:
            return function(*arguments, **keywords)
        if devices.autocast_type(self._device) != self._autocast:
            raise Untraceable("it switches autocast")
        if function in lowering.FUNCTIONS:
            saw_sizes = self.saw_sizes  # lowering looks at them, but only to refuse
            try:
                with self:  # so that the casts and padding around it are recorded
                    given = lowering.named_arguments(function, arguments, keywords)
                    return lowering.lower(function, given, self._convolve)
            except lowering.Unsupported as reason:
                raise Untraceable(str(reason)) from None
            finally:
                self.saw_sizes = saw_sizes
        if (
            isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
            or keywords.get("out") is not None
        ):
            raise Untraceable(f"it calls {name}")
        if keywords.get("inplace") or (name.endswith("_") and not name.endswith("__")):
            return self._in_place(name, function, arguments, keywords)
        return self._pure(name, function, arguments, keywords)

    def _convolve(self, x: Any, w: Any, bias: Any, geometry: lowering.Geometry) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            if self.value(x).constant is not None:
                return self._record(CONVOLUTION, convolution, (x, w, bias, geometry), {}, None)
            if any(t is not None and self.value(t).constant is None for t in (w, bias)):
                raise Untraceable("a convolution's weights depend on the input")
            shape = lowering.output_shape(lowering.problem_of(x.shape, w.shape, x.dtype, geometry))
            y = layouts.empty(shape, x, layouts.convolves_channels_last(x, w, bias, geometry))
            # In 3D, PyTorch keeps channels last only from some size on.
            self.layout_follows_sizes |= x.dim() == 5 and any(map(layouts.is_channels_last, (x, w)))
            return self._record(CONVOLUTION, convolution, (x, w, bias, geometry), {}, lambda: y)

    def _in_place(self, name: str, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Recorded as the pure operation, after which the tensor stands for its result."""
        target = arguments[0] if arguments else None
        if not isinstance(target, torch.Tensor):
            raise Untraceable(f"it calls {name}")
        if "inplace" in keywords:
            keywords["inplace"] = False
        else:
            name = name.removesuffix("_")
            function = getattr(torch.Tensor, name, None) or getattr(F, name, None)
        before = self.value(target)
        result = self._pure(name, function, arguments, keywords)
        if result is not target:
            if before.constant is not None or before in self.shared:
                raise Untraceable(f"{name} overwrites an input, a parameter or a view")
            if (result.shape, result.dtype) != (target.shape, target.dtype):
                raise Untraceable(f"{name} in place converts its result")
            after = self.value(result)
            after.strides = target.stride()
            self._values[id(target)] = weakref.ref(target), after
        return target

    def _pure(self, name: str, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        first = arguments[0] if arguments else None
        training = keywords.get(
            "training", arguments[5] if name == "batch_norm" and len(arguments) > 5 else None
        )
        if name in vocabulary.DROPOUTS and training is False:
            return first
        shortcut: Callable[[], Any] | None = None
        if name == "batch_norm" and (function is not F.batch_norm or (training and arguments[1] is not None)):
            raise Untraceable("a batch norm may update its statistics")
        if (
            name in vocabulary.ELEMENTWISE
            or _is_plain_sum(name, arguments)
            or _is_sound_norm(name, arguments)
        ):
            images = leaves(arguments[: 1 if name == "batch_norm" else 2], torch.Tensor)
            if images and images[0].is_floating_point() and layouts.share_a_format(*images):
                shortcut = lambda: torch.empty_like(images[0])  # noqa: E731
        elif name in vocabulary.MAX_POOLS and not keywords.get("return_indices"):
            shortcut = lambda: _pooled(function, arguments, keywords)  # noqa: E731
        elif name == "linear" and first is not None and first.dim() > 1 and first.numel():
            shortcut = lambda: _projected(function, arguments, keywords)  # noqa: E731
        elif name not in vocabulary.COMPUTED and name not in vocabulary.FACTORIES:
            raise Untraceable(f"it calls {name}")
        if name == "__getitem__":
            self._check_index(*arguments)
        if name == "view" and (keywords or isinstance(arguments[-1], torch.dtype)):
            raise Untraceable("it calls view with a type or a keyword")
        if name in vocabulary.RESHAPES:
            original, function = function, getattr(torch.Tensor, vocabulary.RESHAPES[name])
            shortcut = lambda: original(*arguments, **keywords)  # noqa: E731
        return self._record(name, function, arguments, keywords, shortcut)

    def _check_index(self, tensor: torch.Tensor, index: Any) -> None:
        slices = leaves(index, slice)
        if leaves((index, *((s.start, s.stop, s.step) for s in slices)), torch.Tensor | list):
            raise Untraceable("it indexes with a tensor or a list")
        if any(part.step for part in slices):
            # Whether the result still counts as channels-last depends on the remainder.
            self.layout_follows_sizes |= layouts.is_channels_last(tensor)

    def _recipe(self, kind: str, given: Any) -> Hashable:
        if kind == "tensor":  # an array's text leaves out most of it
            return hashlib.sha256(pickle.dumps(given)).hexdigest()
        return repr((kind, self._autocast, mapped(given, Value, lambda value: value.origin)))

    def _record(
        self,
        kind: str,
        function: Any,
        arguments: Any,
        keywords: dict[str, Any],
        shortcut: Callable[[], Any] | None,
    ) -> Any:
        tensors = leaves((arguments, keywords), torch.Tensor)
        read = [self.value(tensor) for tensor in tensors]
        constant = all(value.constant is not None for value in read)
        # Such a tensor may serve as a size, which a replay would not read again.
        counts = [
            v for v in read[kind not in vocabulary.FACTORIES :] if not (v.shape or v.dtype.is_floating_point)
        ]
        if any(value.constant is None for value in counts) or (kind == "tensor" and tensors):
            raise Untraceable(f"{kind} takes a number from a tensor")
        result = function(*arguments, **keywords) if constant or shortcut is None else shortcut()
        if tensors and result is tensors[0]:
            return result
        made = leaves(result, torch.Tensor)
        if not made or any(t.device != self._device and t.dim() for t in (*made, *tensors) if not constant):
            raise Untraceable(f"{kind} leaves the device")
        positional, named = mapped((tuple(arguments), keywords), torch.Tensor, self.value)
        name = next((value.name for value in read if value.name), "") if constant else ""
        recipe = self._recipe(kind, (positional, named)) if constant else None
        results = tuple(
            self.new_value(tensor, (recipe, i) if constant else None, name) for i, tensor in enumerate(made)
        )
        self.nodes.append(node := Node(kind, function, positional, named, read, results))
        for tensor, value in zip(tensors, read, strict=True) if kind in vocabulary.COMPUTED else ():
            if any(torch._C._is_alias_of(tensor, other) for other in made):
                self.shared.update([value, *results])
                if value is read[0] and value.constant is None:
                    self.views |= dict.fromkeys(results, node)
        return result


def _is_plain_sum(name: str, arguments: Any) -> bool:
    if name not in ("add", "__add__") or len(arguments) != 2 or not isinstance(arguments[1], torch.Tensor):
        return False
    first, second = arguments
    return isinstance(first, torch.Tensor) and (first.shape, first.dtype) == (second.shape, second.dtype)


def _is_sound_norm(name: str, arguments: Any) -> bool:
    """Otherwise PyTorch must run it, to raise its own error."""
    if name != "batch_norm" or len(arguments) < 3 or arguments[1] is None:
        return False
    x, mean = arguments[:2]
    return x.dim() > 1 and mean.shape == x.shape[1:2] and mean.dtype in (x.dtype, torch.float32)


def _projected(function: Any, arguments: Any, keywords: dict[str, Any]) -> torch.Tensor:
    """One row shows a linear layer's width and type."""
    x = arguments[0]
    probe = function(x.new_zeros(1, x.shape[-1]), *arguments[1:], **keywords)
    return probe.new_empty(*x.shape[:-1], *probe.shape[1:])


def _pooled(function: Any, arguments: Any, keywords: dict[str, Any]) -> torch.Tensor:
    """One channel shows the sides."""
    x = arguments[0]
    if x.dim() != int(function.__name__[-2]) + 2 or not (x.numel() and layouts.share_a_format(x)):
        return function(*arguments, **keywords)
    probe = function(x[:1, :1], *arguments[1:], **keywords)
    return layouts.empty((*x.shape[:2], *probe.shape[2:]), probe, layouts.is_channels_last(x))
