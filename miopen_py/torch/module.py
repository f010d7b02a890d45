"""`optimize`, and the module that it returns."""

from __future__ import annotations

import functools
import inspect
import types
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch

from miopen_py import api
from miopen_py.contracts.problem import Problem
from miopen_py.errors import BadSetting, PerformanceWarning
from miopen_py.graph.front_end import setting, surveyed
from miopen_py.graph.report import Benchmark, ModelReport
from miopen_py.handle import Handle
from miopen_py.kept_handle import KeptHandle
from miopen_py.problems.operation import OperationProblem
from miopen_py.torch import benchmark, compat
from miopen_py.torch.session import Session
from miopen_py.workloads.workload import Workload

if TYPE_CHECKING:
    from miopen_py.tuning.report import TuningReport

_SHARED = (
    *("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"),
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
# These concern calls of the wrapper. Libraries wrap a module by setting its `forward`.
_OWN = ("forward", "_compiled_call_impl", "_is_full_backward_hook")
_NOT_SAVED = (*_SHARED, "training", "_compiled_call_impl", "_model", "_session", "_was", "_has_warned")


def optimize(
    model: torch.nn.Module,
    handle: Handle | None = None,
    *,
    capture: str | None = None,
    frozen: bool = False,
    accuracy: str | None = None,
) -> OptimizedModule:
    """A drop-in module that shares the model's parameters, buffers and mode, and runs it on our kernels.

    Without a handle it follows its input's device, and PyTorch's thread, tf32 and determinism settings.
    `capture="-convolution"` stops it from replaying launch lists on the CPU and CUDA graphs on a GPU.
    `frozen=True` promises that the model will not change, so that no call checks it.
    `accuracy` overrules the handle's; "strict" leaves out Winograd, FFT and tf32.
    """
    if isinstance(model, OptimizedModule):
        model = model._model
    return _class_like(model.__class__)(model, handle, capture, frozen, accuracy)


def problems_of(model: torch.nn.Module, *inputs: Any, **keywords: Any) -> Workload:
    """The problems that the optimised model looks up for these inputs, backward ones too in training mode."""
    fast = model if isinstance(model, OptimizedModule) else optimize(model)
    return Workload((problem, 1) for _, problem in fast._survey(inputs, keywords))


class OptimizedModule(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, handle: Handle | None, *options: Any) -> None:
        if not isinstance(model, torch.nn.Module):
            raise BadSetting(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if handle is not None:
            api.resolve_handle(handle).target.runtime  # noqa: B018
        self.__dict__.update(vars(torch.nn.Module()))  # `Module.__init__` would go through `training`
        self.__dict__.update({name: vars(model)[name] for name in _SHARED}, _model=model, _has_warned=False)
        self.__dict__.update(_session=Session(model, handle, *options), _was=model.training)

    def refresh(self) -> None:
        """Forget all graphs and prepared weights. Needed only after a change that cannot be detected."""
        self._session.forget()
        self.__dict__["_was"] = self._model.training

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if compat.is_transformed():
            return self._model(*arguments, **keywords)
        result = self._call("forward", *arguments, **keywords)
        if not (self._session.layers.has_served or self._has_warned or surveyed.get() is not None):
            self.__dict__["_has_warned"] = True
            report = self.report()
            why = next(
                iter([*(layer.reason for layer in report), *report.untraced.values()]),
                "it has no convolution",
            )
            warnings.warn(
                f"this model runs none of miopen-py's kernels ({why})", PerformanceWarning, stacklevel=4
            )
        return result

    def _call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        if compat.is_transformed():
            return getattr(self._model, method)(*arguments, **keywords)
        if self._model.training != self._was:
            self.refresh()
        return self._session.call(method, arguments, keywords)

    def tune(self, *inputs: Any, budget_s: float | None = None, **keywords: Any) -> TuningReport:
        """Tune exactly the problems that a call with these inputs looks up, in the present mode."""

        def tuned(found: list[tuple[Handle, Problem]]) -> list[TuningReport]:
            handles = dict.fromkeys(handle for handle, _ in found)
            return [api.tune([p for h, p in found if h is one], one, budget_s=budget_s) for one in handles]

        found = self._survey(inputs, keywords)
        first, *others = tuned(found) or [api.tune([], self._session.handle)]
        with _leaving_no_trace(self._model):
            regions = [unit.region for unit in self._session.units.values()]
            steps = [step for region in regions for run in region.surveyed for step in run().solves]
        tuned([(step.handle, step.problem) for step in steps if isinstance(step.problem, OperationProblem)])
        return first._joined(*others)

    def report(self) -> ModelReport:
        """Each convolution's solver and source as of its last call, or why it was left."""
        return self._session.report()

    def benchmark(self, *inputs: Any, **keywords: Any) -> Benchmark:
        """Time forward calls of the original and of this model in turn, and compare their results."""
        with _leaving_no_trace(self._model), torch.set_grad_enabled(self.training):
            original, fast = (functools.partial(f, *inputs, **keywords) for f in (self._model, self.forward))
            return benchmark.measure(self._session, original, fast)

    def _survey(self, inputs: Any, keywords: dict[str, Any]) -> list[tuple[Handle, Problem]]:
        """A graph that breaks hides its children's, so it takes another call to see them."""
        while True:
            found: list[tuple[Handle, Problem]] = []
            for unit in self._session.units.values():
                unit.region.unsettled, unit.region.surveyed = "", []
            with (
                setting(surveyed, found),
                _leaving_no_trace(self._model),
                torch.set_grad_enabled(self.training),
            ):
                self.forward(*inputs, **keywords)
            if not any(unit.region.unsettled for unit in self._session.units.values()):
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
        value = getattr(self._model, name)
        if inspect.ismethod(value) and value.__self__ is self._model:  # such as `decode` or `generate`
            return functools.update_wrapper(functools.partial(self._call, name), value)
        return value

    def __reduce_ex__(self, protocol: Any) -> Any:
        """For `deepcopy` too. The state is what was added to the wrapper itself, such as hooks."""
        added = {name: value for name, value in vars(self).items() if name not in _NOT_SAVED and value}
        session = self._session
        options = (session.capture, session.frozen, session.accuracy)
        return _loaded, (self._model, KeptHandle(session.handle), *options), added or None


@functools.lru_cache(maxsize=64)
def _class_like(kind: Any) -> type[OptimizedModule]:
    """Libraries save a module by its class, and choose what to pass by its `forward`'s signature."""
    ours = OptimizedModule.forward
    forward: Any = types.FunctionType(ours.__code__, ours.__globals__)
    with suppress(AttributeError, TypeError, ValueError):
        forward.__signature__ = inspect.signature(kind.forward)
    members = {
        "forward": forward,
        "__module__": kind.__module__,
        "__class__": property(lambda self: type(self._model)),
    }
    if hasattr(kind, "__len__"):
        members["__len__"] = lambda self: len(self._model)
    return type(OptimizedModule.__name__, (OptimizedModule,), members)


def _loaded(
    model: torch.nn.Module,
    kept: KeptHandle,
    capture: str | None,
    frozen: bool = False,
    accuracy: str | None = None,
) -> OptimizedModule:
    return optimize(model, kept.handle, capture=capture, frozen=frozen, accuracy=accuracy)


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
