"""Moves embedding tables once for each `backward()` that asks for their gradient."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from miopen_py.errors import BadOperand, reraise_interruption
from miopen_py.torch import compat, lookups

if TYPE_CHECKING:
    from miopen_py.torch.embedding import EmbeddingTables

_NO_PASS = -1


class _Step:
    """Gathers the lookups of one backward pass in one set of tables, and updates them at its end."""

    def __init__(self, call: Any, backward_pass: int) -> None:
        self.module: EmbeddingTables = call.module
        self.tables, self.state, self.backward_pass = call.tables, call.state, backward_pass
        self.lookups: list[lookups.Lookup] = []
        self._is_taken = False

    def add(self, call: Any, lookup: lookups.Lookup) -> None:
        if call.module is not self.module and _settings(call) != _settings(self):
            raise BadOperand("modules that share a table must share all tables, their state and settings")
        if self._is_taken:
            raise BadOperand("the tables were looked up again after their step in this backward pass")
        self.lookups.append(lookup)

    def take(self, scales_gradient: torch.Tensor | None = None) -> None:
        module, lookup = self.module, lookups.merged(self.lookups)
        self._is_taken, self.lookups = True, []
        _users[self.tables[0]].may_recompute = False
        module._call(
            lookup.problem,
            weights=self.tables,
            indices=lookup.indices,
            offsets=lookup.offsets,
            per_sample_weights=lookup.scales,
            grad_output=lookup.grad_output,
            state=self.state,
            lr=module.lr,
            eps=module.eps,
            weight_decay=module.weight_decay,
            # From PyTorch's generator, so that `manual_seed` repeats a run.
            seed=int(torch.randint(2**62, (), device="cpu"))
            if lookup.problem.rounds_stochastically
            else None,
            out=scales_gradient,
        )
        torch.autograd.graph.increment_version([*self.tables, *self.state])

    def __call__(self) -> None:
        for table in self.tables:
            _steps.pop((id(table), self.backward_pass), None)
        if self.lookups:
            self.take()


def _settings(of: Any) -> tuple[Any, ...]:
    module = of.module
    return [*map(id, of.tables + of.state)], module._template, module.lr, module.eps, module.weight_decay


class _Users:
    def __init__(self) -> None:
        self.calls: weakref.WeakSet[Any] = weakref.WeakSet()  # whose graphs are still alive
        self.may_recompute = False  # a call since the last step kept no graph, as in a reentrant checkpoint


# By a table's id and the backward pass. The autograd engine holds each until that pass ends or fails.
_steps: weakref.WeakValueDictionary[tuple[int, int], _Step] = weakref.WeakValueDictionary()
_users: Any = WeakIdKeyDictionary()  # by the first table


def _step_of(call: Any) -> _Step:
    """That of the pass which recomputed the call, if one did, else that of the running pass."""
    running = compat.backward_pass()
    for backward_pass in (call.recomputed_in, running):
        for table in call.tables:
            if (step := _steps.get((id(table), backward_pass))) is not None:
                return step
    step = _Step(call, running)
    _steps.update({(id(table), running): step for table in call.tables})
    compat.after_backward(step)
    return step


def _outermost_pass(call: Any) -> int:
    """A reentrant checkpoint runs its part of the graph as a pass of its own, inside the user's."""
    first = id(call.tables[0])
    call.recomputed_in = min((of for table, of in list(_steps) if table == first), default=_NO_PASS)
    return _step_of(call).backward_pass


def _asks_for(nodes: Sequence[Any], tables: Sequence[torch.Tensor]) -> bool:
    """Whether the running pass would give these tables a `grad`."""
    try:
        asked = {
            node is not None and table.requires_grad and compat.will_execute(node)
            for (node, _), table in zip(nodes, tables, strict=True)
        }
    except RuntimeError as error:
        reraise_interruption(error)
        raise BadOperand(
            "torch.autograd.grad cannot return the tables' gradient, which is never formed: "
            "leave them out of its inputs, or call backward() to update them"
        ) from None
    if len(asked) > 1:
        raise BadOperand("a step updates every table, so backward() must ask for all of them or for none")
    return asked.pop()


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        module: EmbeddingTables,
        problems: Any,
        has_graph: bool,
        indices: Any,
        offsets: Any,
        scales: Any,
        *tables: Any,
    ) -> Any:
        problem, ctx.problem = problems
        ctx.module, ctx.tables, ctx.state = module, list(tables), list(module.state)
        ctx.save_for_backward(indices, offsets, scales)
        ctx.recomputed_in = _NO_PASS
        if tables[0].requires_grad:
            if (users := _users.get(tables[0])) is None:
                users = _users[tables[0]] = _Users()
            users.calls.add(ctx)
            users.may_recompute |= not has_graph
            if compat.backward_pass() != _NO_PASS:
                ctx.recomputed_in = _outermost_pass(ctx)
        if has_graph and scales is not None and scales.requires_grad:
            ctx.versions = _versions(tables)
        out = module._output.new_empty(problem.output_shape)
        module._call(
            problem, weights=ctx.tables, indices=indices, offsets=offsets, per_sample_weights=scales, out=out
        )
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[Any, ...]:
        indices, offsets, scales = ctx.saved_tensors
        lookup = lookups.Lookup(ctx.problem, indices, offsets, scales, grad_output)
        wants_gradient, gradient = ctx.needs_input_grad[5], None
        trains = _asks_for(ctx.next_functions[-len(ctx.tables) :], ctx.tables)
        if wants_gradient and ctx.versions != _versions(ctx.tables):
            raise BadOperand(
                "the gradient of per_sample_weights needs the tables as they were in the forward pass, but "
                "they have changed: every backward() is a step, so add the losses and call it once"
            )
        if ctx.problem.empty:
            gradient = torch.zeros_like(scales) if wants_gradient else None
        else:
            if trains:
                _step_of(ctx).add(ctx, lookup)
            if wants_gradient and trains and _is_only_call(ctx):
                _step_of(ctx).take(gradient := scales.new_empty(scales.shape))
            elif wants_gradient:
                gradient = lookups.scales_gradient(lookup, ctx.tables)
        return (None, None, None, None, None, gradient, *[None] * len(ctx.tables))


def _versions(tables: Sequence[torch.Tensor]) -> list[int]:
    return [compat.version(table) for table in tables if not table.is_inference()]


def _is_only_call(call: Any) -> bool:
    """Then the step need not wait, and its kernel gives the weights' gradient on the way."""
    users = _users[call.tables[0]]
    is_alone = len(users.calls) == 1 and len(_step_of(call).lookups) == 1
    return is_alone and not users.may_recompute and call.recomputed_in == _NO_PASS
