"""Moves embedding tables once for each `backward()` that asks for their gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from miopen_py.errors import BadOperand, reraise_interruption
from miopen_py.problems.embedding.bounds import PRUNED
from miopen_py.problems.embedding.steps import Call, Lookup, Steps, merged
from miopen_py.torch import compat

_ELEMENTS_AT_ONCE = 1 << 24


def _update(call: Call, lookups: list[Lookup], scales_gradient: torch.Tensor | None) -> None:
    module, (problem, *given) = call.owner, _merged(lookups) if lookups[1:] else lookups[0]
    named = dict(zip(Lookup._fields[1:], given, strict=True), weights=call.tables, state=call.state)
    named |= {name: getattr(module, name) for name in ("lr", "eps", "weight_decay")}
    # From PyTorch's generator, so that `manual_seed` repeats a run.
    seed = int(torch.randint(2**62, (), device="cpu")) if problem.rounds_stochastically else None
    module._call(problem, **named, seed=seed, out=scales_gradient)
    torch.autograd.graph.increment_version([*call.tables, *call.state])


def _merged(lookups: Sequence[Lookup]) -> Lookup:
    problem, offsets, pieces = merged(lookups, [one.offsets.cpu().clone().numpy() for one in lookups])
    indices, scales = torch.cat([one.indices[at] for one, at in pieces]), None
    if problem.weighted:
        ones = torch.ones_like(indices, dtype=torch.float32)
        given = [(one.per_sample_weights, at) for one, at in pieces]
        scales = torch.cat([ones[: at.stop - at.start] if own is None else own[at] for own, at in given])
    gradients = torch.cat([one.grad_output for one in lookups])
    return Lookup(problem, indices, torch.from_numpy(offsets).to(indices.device), scales, gradients)


def _fill_scales_gradient(gradient: torch.Tensor, lookup: Lookup, tables: Sequence[torch.Tensor]) -> None:
    """By PyTorch, since our kernels give it only together with the update."""
    problem, (lengths, places) = lookup.problem, lookup.bags(lookup.offsets.cpu().clone().numpy())
    for feature, at in enumerate(places):
        table, dim = tables[problem.feature_table_map[feature]], problem.dims[feature]
        incoming = lookup.grad_output.narrow(1, problem.columns[feature], dim).float()
        owners = torch.repeat_interleave(torch.from_numpy(lengths[feature]).to(table.device))
        parts = (
            one.split(_ELEMENTS_AT_ONCE // dim) for one in (lookup.indices[at].long(), owners, gradient[at])
        )
        for rows, bags, part in zip(*parts, strict=True):
            used = table[rows.where((rows >= 0) & (rows < len(table)), 0)]
            part.copy_((incoming[bags] * used).sum(1).where(rows != PRUNED, 0))


def _asks_for(nodes: Sequence[Any], tables: Sequence[torch.Tensor]) -> bool:
    """Whether the running pass would give these tables a `grad`."""
    try:
        pairs = zip(nodes, tables, strict=True)
        asked = {node is not None and t.requires_grad and compat.will_execute(node) for (node, _), t in pairs}
    except RuntimeError as error:
        reraise_interruption(error)
        raise BadOperand(
            "torch.autograd.grad cannot return the tables' gradient, which is never formed: "
            "leave them out of its inputs, or call backward() to update them"
        ) from None
    if len(asked) > 1:
        raise BadOperand("a step updates every table, so backward() must ask for all of them or for none")
    return asked.pop()


def _versions(tables: Sequence[torch.Tensor]) -> list[int]:
    return [compat.version(table) for table in tables if not table.is_inference()]


_steps = Steps(compat.backward_pass, compat.after_backward, _update)


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: Any, problems: Any, has_graph: bool, *tensors: Any) -> Any:
        (problem, ctx.problem), (indices, offsets, scales, *tables) = problems, tensors
        ctx.call = Call(module, tables, list(module.state))
        ctx.save_for_backward(indices, offsets, scales)
        if tables[0].requires_grad:
            _steps.note(ctx.call, has_graph)
        if has_graph and scales is not None and scales.requires_grad:
            ctx.versions = _versions(tables)
        out = module._output.new_empty(problem.output_shape)
        module._call(
            problem, weights=tables, indices=indices, offsets=offsets, per_sample_weights=scales, out=out
        )
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[Any, ...]:
        lookup, tables, gradient = (
            Lookup._make((ctx.problem, *ctx.saved_tensors, grad_output)),
            ctx.call.tables,
            None,
        )
        trains = _asks_for(ctx.next_functions[-len(tables) :], tables)
        if ctx.needs_input_grad[5]:
            if ctx.versions != _versions(tables):
                raise BadOperand(
                    "the gradient of per_sample_weights needs the tables as they were in the forward pass, "
                    "but they have changed: every backward() is a step, so add the losses and call it once"
                )
            gradient = lookup.per_sample_weights.new_zeros(lookup.indices.shape)
        is_done = ctx.problem.empty or (trains and _steps.add(ctx.call, lookup, gradient))
        if gradient is not None and not is_done:
            _fill_scales_gradient(gradient, lookup, tables)
        return (None, None, None, None, None, gradient, *[None] * len(tables))
