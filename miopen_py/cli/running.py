"""`run`."""

from __future__ import annotations

import json
import math
from typing import Any

import click

from miopen_py import api
from miopen_py.cli import output
from miopen_py.cli.options import with_handle, with_workload
from miopen_py.errors import BadSetting, Error, describe
from miopen_py.execution.solution import Solution
from miopen_py.handle import Handle
from miopen_py.io import tables
from miopen_py.tuning import timing
from miopen_py.tuning.checker import Checker
from miopen_py.workloads.workload import Workload

_TIMED_S = 1.0


@click.command()
@with_workload
@with_handle
@click.option("--solver", metavar="NAME", help="Run this solver instead of the pick.")
@click.option("--config", metavar="CONFIG", help="With this config: JSON, or name=value pairs.")
def run(workload: Workload, handle: Handle, as_json: bool, solver: str | None, config: str | None) -> None:
    """Run each pick, check it against the reference, and time it."""
    if config is not None and solver is None:
        raise click.UsageError("--config needs --solver")
    wanted = None if config is None else _parse_config(config)
    solutions = [api.find_convolution(problem, handle, solver=solver, config=wanted) for problem in workload]
    results = [_run(handle, s, count) for s, (_, count) in zip(solutions, workload.items(), strict=True)]
    if as_json:
        output.show_json(results)
    else:
        output.show(_table(solutions, results), _summary(solutions, results, handle))
    if failed := [result for result in results if not result["passed"]]:
        lines = [f"\n  {result['solver']} on {result['key']}: {result['fault']}" for result in failed]
        raise Error(f"{tables.counted(len(failed), 'problem')} failed the check:{''.join(lines)}")


def _parse_config(text: str) -> Any:
    def value(word: str) -> Any:
        try:
            return json.loads(word.lower() if word in ("True", "False") else word)
        except ValueError:
            return word

    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        return {
            name: value(word) for name, word in (pair.split("=") for pair in text.replace(",", " ").split())
        }
    except (ValueError, RecursionError):
        raise BadSetting(f"--config must be a JSON object or name=value pairs, not {text!r}") from None


def _run(handle: Handle, pick: Solution, count: int) -> dict[str, Any]:
    problem, runtime = pick.problem, handle.target.runtime
    # By name, so that no other solver can stand in for one that fails to build.
    solution = api.find_convolution(problem, handle, solver=pick.solver, config=pick.config)
    try:
        checker = Checker(runtime, problem)
        constant = problem.bindable if problem.timed_bound else None
        call = solution.bind(checker.arrays[constant]) if constant else solution
        arguments, out, keywords = checker.arguments(bound=bool(constant))

        def launch() -> None:
            call(*arguments, out=out, **keywords)

        verdict = checker.check(launch, solution.traits.accuracy)
        time_ms = None if verdict.fault else min(timing.interleaved([runtime.timer(launch)], _TIMED_S)[0])
    except Exception as error:
        if runtime.is_out_of_memory(error):
            raise Error(f"not enough memory for {problem.label()} ({describe(error)})") from None
        raise
    return {
        "key": problem.key,
        "count": count,
        "solver": pick.solver,
        "config": pick.config,
        "source": pick.source,
        "workspace": pick.workspace,
        "time_ms": time_ms,
        "gflops": problem.flops / time_ms / 1e6 if time_ms else None,
        "error": verdict.error if math.isfinite(verdict.error) else None,
        "passed": not verdict.fault,
        "fault": verdict.fault or None,
    }


def _table(solutions: list[Solution], results: list[dict[str, Any]]) -> str:
    rows = [
        (
            solution.problem.label(),
            result["count"],
            solution.solver,
            solution.source,
            tables.milliseconds(result["time_ms"]),
            None if result["gflops"] is None else f"{result['gflops']:.1f}",
            None if result["error"] is None else f"{result['error']:.1e}",
            "ok" if result["passed"] else "WRONG",
        )
        for solution, result in zip(solutions, results, strict=True)
    ]
    return tables.render(rows, ["problem", "count", "solver", "source", "ms", "GFLOP/s", "error", "check"])


def _summary(solutions: list[Solution], results: list[dict[str, Any]], handle: Handle) -> str:
    passed = sum(result["passed"] for result in results)
    text = f"{passed} of {len(results)} correct on {handle.target.identity.name}."
    if passed == len(results):
        time_ms = sum(result["time_ms"] * result["count"] for result in results)
        flops = sum(s.problem.flops * result["count"] for s, result in zip(solutions, results, strict=True))
        text += f" All calls: {tables.milliseconds(time_ms)} ms, {flops / time_ms / 1e6:.1f} GFLOP/s."
    return f"{text} {tables.counted(handle.stats.compiles, 'compile')}."
