"""The optional config field `microkernel`: which entries a problem may name, and which are worth trying."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

import miopen_py as mi
from solvers.cpu.micro import table
from solvers.cpu.micro.product import Microkernel

T = TypeVar("T")
Estimate = tuple[float, Microkernel, T]  # cycles, and whatever else a solver chooses

_FIELD = "microkernel"
_HOPELESS = 2.0  # times the best estimate
_MOST_COPIED_TAPS = 1024


def offered(ctx: mi.Context, problem: mi.ConvProblem) -> list[Microkernel]:
    """The one that needs no name, then those that this processor adds."""
    added: Sequence[Microkernel] = ctx.target.microkernels(problem.dtype)
    if added and math.prod(problem.filter) > _MOST_COPIED_TAPS:
        added = [each for each in added if not each.has_tile_registers]
    return [table.plain(problem.dtype), *added]


def ranked(estimates: Iterable[Estimate[T]]) -> list[Estimate[T]]:
    """The default first. Other microkernels than its own stay only if they might win."""
    best, *others = sorted(estimates, key=lambda each: (not each[1].has_known_speed, each[0]))
    return [best, *(each for each in others if each[1] is best[1] or each[0] < _HOPELESS * best[0])]


def naming(microkernel: Microkernel, **config: str | int) -> mi.Config:
    return {**config, _FIELD: microkernel.name} if microkernel.features else config


def named(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Microkernel:
    """Of a valid config."""
    name = config.get(_FIELD)
    return next((each for each in offered(ctx, problem) if each.name == name), table.plain(problem.dtype))


def choices(config: mi.Config, allowed: Iterable[Microkernel]) -> dict[str, list[str]]:
    """For `base.validity`."""
    return {_FIELD: [each.name for each in allowed]} if _FIELD in config else {}
