"""`optimize`, and the module that it returns."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

from miopen_py import api
from miopen_py.contracts.problem import Problem
from miopen_py.errors import BadSetting
from miopen_py.execution import categories
from miopen_py.handle import Handle
from miopen_py.torch.report import ModelReport
from miopen_py.torch.saving import KeptHandle
from miopen_py.torch.session import Session, setting, surveyed
from miopen_py.torch.shadows import shadow
from miopen_py.workloads.workload import Workload

if TYPE_CHECKING:
    from miopen_py.tuning.report import TuningReport

_SHARED = (
    *("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"),
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
# These concern calls of the wrapper. Libraries wrap a module by setting its `forward`.
_OWN = ("forward", "_compiled_call_impl", "_is_full_backward_hook")
_NOT_SAVED = (*_SHARED, "training", "_compiled_call_impl", "_model", "_session", "_shadow", "_was")


def optimize(
    model: torch.nn.Module, handle: Handle | None = None, *, capture: str | None = None
) -> OptimizedModule:
    """A drop-in module that shares the model's parameters, buffers and mode, and runs it on our kernels.

    Without a handle it follows its input's device, and PyTorch's thread, tf32 and determinism settings.
    `capture="+convolution"` replays fused steps natively on the CPU, and as a graph on a GPU.
    """
    if isinstance(model, OptimizedModule):
        model = model._model
    return _class_like(model.__class__)(model, handle, capture)


def problems_of(model: torch.nn.Module, *inputs: Any, **keywords: Any) -> Workload:
    """The problems that the optimised model looks up for these inputs, backward ones too in training mode."""
    fast = model if isinstance(model, OptimizedModule) else optimize(model)
    return Workload((problem, 1) for _, problem in fast._survey(inputs, keywords))


class OptimizedModule(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, handle: Handle | None, capture: str | None) -> None:
        if not isinstance(model, torch.nn.Module):
            raise BadSetting(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if handle is not None:
            api.resolve_handle(handle).target.runtime  # noqa: B018
        categories.enabled(capture)
        self.__dict__.update(vars(torch.nn.Module()))  # `Module.__init__` would go through `training`
        self.__dict__.update(
            {name: vars(model)[name] for name in _SHARED}, _model=model, _session=Session(handle, capture)
        )
        self.refresh()

    def refresh(self) -> None:
        """Forget all traces and prepared weights. Needed only after a change that cannot be detected."""
        session, model = self._session, self._model
        session.obstacles.clear()
        session.bypassed.clear()
        session.shadows.clear()
        self.__dict__.update(_shadow=shadow(session, model, ""), _was=(model.training, type(model)))

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        model = self._model
        if _is_transformed():
            return model(*arguments, **keywords)
        if (model.training, type(model)) != self._was:
            self.refresh()
        return self._shadow(*arguments, **keywords)

    def tune(self, *inputs: Any, budget_s: float | None = None, **keywords: Any) -> TuningReport:
        """Tune exactly the problems that a call with these inputs looks up, in the present mode."""
        found = self._survey(inputs, keywords)
        handles = list(dict.fromkeys(handle for handle, _ in found)) or [self._session.handle]
        reports = [
            api.tune([p for h, p in found if h is handle], handle, budget_s=budget_s) for handle in handles
        ]
        for handle, dtype in {(handle, p.operands[0].dtype) for handle, p in found if p.timed_bound}:
            handle.target.runtime._glue.compile(dtype)
        return reports[0]._joined(*reports[1:])

    def report(self) -> ModelReport:
        """Each convolution's solver and source as of its last call, or why it was left."""
        return ModelReport(self._model, self._session)

    def _survey(self, inputs: Any, keywords: dict[str, Any]) -> list[tuple[Handle, Problem]]:
        found: list[tuple[Handle, Problem]] = []
        with setting(surveyed, found), _leaving_no_trace(self._model), torch.set_grad_enabled(self.training):
            self.forward(*inputs, **keywords)
        return found

    # From here on: being the model, to everything that asks.

    @property
    def training(self) -> bool:
        return bool(self._model.training)

    @property
    def _modules(self) -> Any:
        return self._model._modules  # deleting from a `Sequential` makes a new dictionary

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or getattr(value, "__self__", None) is self:  # the model must not hold its wrapper
            self.__dict__[name] = value
        else:
            setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._model, name)

    def __getitem__(self, index: Any) -> Any:
        return self._model[index]

    def apply(self, function: Any) -> OptimizedModule:
        self._model.apply(function)
        self.refresh()  # initialisers often write through `.data`
        return self

    def train(self, mode: bool = True) -> OptimizedModule:
        switched = mode != self.training
        self._model.train(mode)
        if switched:
            self.refresh()
        return self

    def _apply(self, *arguments: Any, **keywords: Any) -> OptimizedModule:
        self._model._apply(*arguments, **keywords)
        self.refresh()
        return self

    def _replicate_for_data_parallel(self) -> Any:
        return self._model._replicate_for_data_parallel()  # replicas last one call, so nothing would pay

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self._model.state_dict(*arguments, **keywords)

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return self._model.load_state_dict(*arguments, **keywords)

    def _register_load_state_dict_pre_hook(self, *arguments: Any, **keywords: Any) -> Any:
        return self._model._register_load_state_dict_pre_hook(*arguments, **keywords)

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        self._model._load_from_state_dict(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """For `deepcopy` too. The state is what was added to the wrapper itself, such as hooks."""
        added = {name: value for name, value in vars(self).items() if name not in _NOT_SAVED and value}
        return _loaded, (self._model, KeptHandle(self._session.handle), self._session.capture), added or None


@lru_cache(maxsize=64)
def _class_like(kind: Any) -> type[OptimizedModule]:
    """With that class's length, and its `forward`'s signature, by which libraries choose what to pass."""
    ours = OptimizedModule.forward
    forward: Any = types.FunctionType(ours.__code__, ours.__globals__)
    with suppress(AttributeError, TypeError, ValueError):
        forward.__signature__ = inspect.signature(kind.forward)
    members = {"forward": forward, "__module__": __name__}
    if hasattr(kind, "__len__"):
        members["__len__"] = lambda self: len(self._model)
    return type(OptimizedModule.__name__, (OptimizedModule,), members)


def _loaded(model: torch.nn.Module, kept: KeptHandle, capture: str | None) -> OptimizedModule:
    return optimize(model, kept.handle, capture=capture)


def _is_transformed() -> bool:
    """Tracers, counters of operators and function transforms get the plain model."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


@contextmanager
def _leaving_no_trace(model: torch.nn.Module) -> Iterator[None]:
    """A pass in training mode moves batch-norm statistics and the random generators."""
    saved = (
        [(buffer, buffer.clone()) for buffer in model.buffers()]
        if any(m.training for m in model.modules())
        else []
    )
    cards = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    try:
        with torch.random.fork_rng(devices=cards):
            yield
    finally:
        with torch.no_grad():
            for buffer, before in saved:
                buffer.copy_(before)
