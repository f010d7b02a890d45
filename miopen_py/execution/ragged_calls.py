"""Checks each call of a `RaggedProblem`, whose operands may be lists and whose sizes change."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

from miopen_py.contracts.problem import Operand, Problem, RaggedProblem
from miopen_py.contracts.solver import Context
from miopen_py.contracts.target import Runtime
from miopen_py.errors import BadOperand, PerformanceWarning
from miopen_py.execution import calls

_COSTLY_COPY_BYTES = 16 << 20


def checked_call(
    ctx: Context,
    problem: RaggedProblem,
    solver: str,
    run: Callable[..., Any],
    workspace_for: Callable[[Problem], int],
) -> calls.Call:
    runtime = ctx.target.runtime
    guard = problem._guard(ctx)
    parameters = calls.parameters(problem)
    positional = [name for name, operands in parameters.items() if not operands[0].keyword]
    scalars, guarded = dict(problem.scalars), problem._guarded_keywords
    known = [*parameters, *scalars, *guarded]
    lists = {name: _list_acceptor(runtime, name, some) for name, some in parameters.items() if some[0].group}
    acceptor = lru_cache(maxsize=64)(runtime.acceptor)

    @lru_cache(maxsize=16)
    def fit(shape: Hashable) -> tuple[dict[str, Callable[[Any], Any]], Operand | None, int]:
        fitted = problem._fitted(shape)
        arrays = {o.name: acceptor(o) for o in fitted.operands if not o.group and o.access != "write"}
        try:
            return lists | arrays, calls.result(fitted), 0 if problem.empty else workspace_for(fitted)
        except Exception as error:
            calls.blame(runtime, f"{solver} could not size its workspace", error)

    def call(operands: tuple[Any, ...], out: Any, keywords: dict[str, Any]) -> Any:
        given = _by_name(problem._parameters, operands, keywords)
        shape = problem._call_shape(given)
        if unknown := [name for name in given if name not in known]:
            raise BadOperand(f"this solution takes no {unknown[0]}; it takes: {', '.join(known)}")
        if missing := [name for name in parameters if name not in given]:
            raise BadOperand(f"this solution needs {' and '.join(missing)}")
        acceptors, written, workspace_bytes = fit(shape)
        if ctx.workspace_limit is not None and workspace_bytes > ctx.workspace_limit:
            raise BadOperand(
                f"{solver} needs {workspace_bytes} bytes of workspace for this call, which is larger than "
                f"its problem says; the limit is {ctx.workspace_limit}"
            )
        ready = {name: accept(given[name]) for name, accept in acceptors.items()}
        if out is not None:
            destination = acceptor(written)(out) if written else calls.refuse_out(out)
        else:
            out = destination = runtime.allocator(written)() if written else None
        _refuse_overlaps(runtime, parameters, ready, destination)
        ready |= scalars | {name: calls.number(name, given[name]) for name in scalars if name in given}
        ready |= {name: given[name] for name in guarded if name in given}
        if problem.empty:
            if destination is not None:
                runtime.zero(destination)
            return out
        guard(ready)
        workspace = runtime.take_workspace(workspace_bytes)
        try:
            run(*[ready.pop(name) for name in positional], destination, workspace, **ready)
        except Exception as error:
            calls.blame(runtime, f"{solver} failed on {problem.label()}", error)
        finally:
            runtime.release_workspace(workspace)
        return out

    return call


def _by_name(names: tuple[str, ...], operands: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """None stands for an argument that is left out."""
    if len(operands) > len(names):
        raise BadOperand(f"this solution takes ({', '.join(names)}), but {len(operands)} operands were given")
    given = dict(zip(names, operands, strict=False))
    if twice := given.keys() & keywords.keys():
        raise BadOperand(f"{min(twice)} was given twice")
    return {name: value for name, value in (given | keywords).items() if value is not None}


def _list_acceptor(runtime: Runtime, name: str, operands: list[Operand]) -> Callable[[Any], list[Any]]:
    acceptors = [runtime.acceptor(operand) for operand in operands]
    costly = [n for n, o in enumerate(operands) if o.access == "read" and o.nbytes >= _COSTLY_COPY_BYTES]

    def accept(arrays: Any) -> list[Any]:
        is_list = isinstance(arrays, list | tuple)
        if not is_list or len(arrays) != len(acceptors):
            found = f"one of {len(arrays)}" if is_list else type(arrays).__name__
            raise BadOperand(f"{name} must be a list of {len(acceptors)} arrays, not {found}")
        accepted = [accept_one(array) for accept_one, array in zip(acceptors, arrays, strict=True)]
        for number in costly:
            if accepted[number] is not arrays[number] and not runtime.overlaps(
                accepted[number], arrays[number]
            ):
                message = f"{operands[number].name} is strided or unaligned, so every call copies all of it"
                warnings.warn(message, PerformanceWarning, stacklevel=5)
        return accepted

    return accept


def _refuse_overlaps(
    runtime: Runtime, parameters: dict[str, list[Operand]], ready: dict[str, Any], out: Any
) -> None:
    """One sweep in address order, since there may be thousands of tables."""
    spans = [] if out is None else [(*runtime.span(out), "out", True)]
    for name, operands in parameters.items():
        arrays = ready[name] if operands[0].group else [ready[name]]
        spans += [(*runtime.span(a), o.name, o.access != "read") for o, a in zip(operands, arrays)]  # noqa: B905
    furthest = furthest_changed = (0, "")
    for start, end, name, changed in sorted(spans):
        if start < end:
            reach, other = furthest if changed else furthest_changed
            if start < reach:
                raise BadOperand(f"{name} overlaps {other}, and one of them is written")
            furthest = max(furthest, (end, name))
            furthest_changed = max(furthest_changed, (end, name)) if changed else furthest_changed
