"""Runs convolutions one by one, wherever they are called, and keeps the account of each."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from miopen_py.graph import ahead
from miopen_py.graph.front_end import surveyed
from miopen_py.graph.pacing import Vigil
from miopen_py.graph.program import Account
from miopen_py.handle import Handle, twin
from miopen_py.torch import compat, devices, layouts, lowering, operators
from miopen_py.torch.arrays import is_plain
from miopen_py.torch.lowering import Geometry, Unsupported

_LARGEST_SMALL_INTEGER = 256
FOR_TRAINING = "unfused for training"
_MOST_KNOWN = 4096
_WAITS = "its first call was left to PyTorch, so that all layers compile at once"
_integer_filters: Any = WeakIdKeyDictionary()


class Layers:
    def __init__(self, model: torch.nn.Module, handle: Handle | None, accuracy: str | None) -> None:
        self._model, self.handle, self.accuracy = model, handle, accuracy
        self.accounts: dict[str, Account] = {}  # by the layer's name
        self.has_served = False
        self.timer: Callable[[str, str, Callable[[], Any]], Any] | None = None  # takes a name and a solver's
        self.left = ahead.LeftModels()
        self._known: dict[Any, Any] = {}  # how each call in training ran, by its signature
        self._queue = ahead.CompileQueue()
        self._strangers: set[int] = set()
        self._sites: dict[str, list[Any]] = {}
        self.index()

    def index(self) -> None:
        self.modules = {id(module): (name, module) for name, module in self._model.named_modules()}
        layers = [
            (name, m) for name, m in self.modules.values() if isinstance(m, compat.ConvNd | torch.nn.Linear)
        ]
        self._weights = {
            id(w): (name, w) for name, m in layers if (w := m._parameters.get("weight")) is not None
        }

    def handle_for(self, device: torch.device) -> Handle:
        if (handle := devices.handle_for(self.handle, device)) is None:
            raise Unsupported(devices.why_unserved(self.handle, device))
        return handle if self.accuracy is None else twin(handle, accuracy=self.accuracy)

    def name_of(self, arguments: Any, keywords: dict[str, Any]) -> str:
        """The layer that owns the weights; else the calling module, numbered if it has several such calls."""
        if known := self._weights.get(id(arguments[1] if len(arguments) > 1 else keywords.get("weight"))):
            return known[0]
        name, site = "", None
        for module, place in calling_modules():
            if id(module) not in self.modules and id(module) not in self._strangers:
                self.index()
                self._strangers.add(id(module))
            site = site or place
            if id(module) in self.modules:
                name = self.modules[id(module)][0]
                break
        if site not in (sites := self._sites.setdefault(name, [])):
            sites.append(site)
        return f"{name}#{sites.index(site) + 1}" if sites[0] != site else name

    def convolve(
        self, name: str, note: str, function: Any, arguments: Any, keywords: Any, exact: bool = False
    ) -> Any:
        """One convolution by itself, differentiable, in the layout that PyTorch would give."""

        def core(
            x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry
        ) -> torch.Tensor:
            handle = self.handle_for(x.device)
            if exact or has_small_integers(w):
                handle = twin(handle, accuracy="strict")
            last = layouts.convolves_channels_last(x, w, bias, geometry)
            shapes = (x.shape, w.shape, x.dtype, geometry, last)
            problem = lowering.problem_of(*shapes, "fwd", bias is not None)
            needs = (("bwd", x), ("wrw", w)) if torch.is_grad_enabled() else ()
            backward = [way for way, tensor in needs if tensor.requires_grad]
            gradients = (lowering.problem_of(*shapes, way) for way in backward)
            if (found := surveyed.get()) is not None:
                found += [(handle, one) for one in (problem, *gradients)]
                return layouts.copied(torch.convolution(x, w, bias, *geometry), last)
            self.has_served, waits, small = True, False, None
            if backward and self._queue.is_new(new := (handle, problem, *backward)):
                small = ahead.if_small(handle, problem) if "wrw" in backward else None
                waits = not small and self._queue.add(name, new, handle, problem, *gradients)
            account = self.accounts[name] = small or Account(handle, problem, _WAITS if waits else note)
            layer = None if small else operators.Layer(handle, problem, shapes, self._queue, waits)
            if key and "wrw" in backward and not waits and x.shape == arguments[0].shape:
                self._known = self._known if len(self._known) < _MOST_KNOWN else {}
                self._known[key] = account, layer, x.dtype
            if layer is None:
                return torch.convolution(x, w, bias, *geometry)
            run = partial(operators.convolve, layer, x, w, bias)
            solver = self.timer and handle.engine.dispatcher.find(problem).solver
            return self.timer(name, solver, run) if self.timer and solver else run()

        is_usual = torch.is_grad_enabled() and not (keywords or exact or self.timer)
        key = is_usual and surveyed.get() is None and lowering.signature(function, arguments, name, note)
        if (known := self._known.get(key)) and known[0].handle is self.handle_for(arguments[0].device):
            self.accounts[name], layer, dtype = known
            if layer is None:
                return function(*arguments)
            return operators.convolve(layer, *lowering.cast(arguments[:3], dtype))
        try:
            return lowering.lower(function, lowering.named_arguments(function, arguments, keywords), core)
        except Unsupported as reason:
            self.accounts[name] = Account(None, None, f"left to PyTorch: {reason}")
        return function(*arguments, **keywords)


def has_small_integers(w: torch.Tensor) -> bool:
    """Such filters count or mask, so their sums must be exact. Trained ones do not stay so."""
    if (w.requires_grad and torch.is_grad_enabled()) or not w.numel() or w.shape[2:].numel() == 1:
        return False
    state = None if w.is_cpu or w.is_inference() else (compat.version(w), w.data_ptr())
    if state and (known := _integer_filters.get(w)) and known[0] == state:
        return bool(known[1])
    if w.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing can be read now
        return True
    answer = float(w[(0,) * w.dim()]).is_integer() and torch.equal(
        w, w.round().clamp(-_LARGEST_SMALL_INTEGER, _LARGEST_SMALL_INTEGER)
    )
    if state:
        _integer_filters[w] = state, answer
    return answer


def calling_modules() -> Iterator[tuple[torch.nn.Module, Any]]:
    """From the innermost out, each with the place in its code."""
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        is_method = (
            frame.f_code.co_varnames[:1] == ("self",) and frame.f_globals.get("__package__") not in _OURS
        )
        if is_method and issubclass(type(module := frame.f_locals.get("self")), torch.nn.Module):
            yield module, (frame.f_code, frame.f_lasti)


_OURS = (__package__, f"{__package__}.capture")


class Serving(TorchFunctionMode):
    """Sends every convolution to `layers`. `note` says why they are not fused."""

    def __init__(self, layers: Layers, note: str = "") -> None:
        super().__init__()
        self.layers, self.note, self.functions, self.convolutions = layers, note, 0, 0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if torch.compiler.is_compiling():
            return function(*arguments, **keywords)
        if function not in lowering.FUNCTIONS:
            self.functions += 1
            return function(*arguments, **keywords)
        name, self.convolutions = self.layers.name_of(arguments, keywords), self.convolutions + 1
        return self.layers.convolve(name, self.note, function, arguments, keywords)


@contextmanager
def serving(layers: Layers, note: str, inputs: Sequence[Any], vigil: Vigil | None) -> Iterator[None]:
    """The mode slows every operator, so a model whose layers are small trains without it."""
    sizes = [(x.shape, x.dtype, x.device) for x in inputs if is_plain(x)]
    trains = sizes and note == FOR_TRAINING and torch.is_grad_enabled() and surveyed.get() is None
    key = (*sizes, torch.is_autocast_enabled()) if trains and not layers.timer else None
    is_needless = layers.left.recall(key, layers.accounts) or (vigil and not vigil.is_due())
    with nullcontext() if is_needless else Serving(layers, note) as mode:
        yield
    if vigil and mode:
        vigil.note(mode.functions, mode.convolutions)
    layers.left.judge(key, layers.accounts)
