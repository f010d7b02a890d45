"""What the CPU's convolution solvers have in common."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import miopen_py as mi

STRICT = mi.Traits(capturable=True)
STANDARD = mi.Traits(capturable=True, accuracy="standard")

NEEDS_DATA_DIRECTION = mi.Refusal("computes forward and backward data only")
NEEDS_FLOAT = mi.Refusal("needs a floating-point type")


class CpuConvSolver(mi.Solver):
    """Deterministic, fused through the epilogue, and run from a native launch list."""

    problem_type = (mi.ConvProblem, mi.FusedConvProblem)
    supports = frozenset({"pad_end"})
    defers_workspace = True
    traits = STRICT

    def GetTraits(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Traits:
        return self.traits


def validity(config: mi.Config, **choices: Sequence[str | int]) -> bool | mi.Refusal:
    """Whether a config has just these fields, each with one of its choices.

    Any config that runs is valid, so a record needs no cost model, and outlives changes to it.
    """
    if config.keys() != choices.keys():
        return mi.Refusal(f"needs a config with just {', '.join(choices)}")
    for name, allowed in choices.items():
        if config[name] not in allowed or type(config[name]) is not type(allowed[0]):
            return mi.Refusal(f"needs {name} as one of {', '.join(map(str, allowed))}")
    return True


@functools.lru_cache(maxsize=256)
def as_pointwise(problem: mi.ConvProblem) -> mi.ConvProblem:
    """A filter that covers its input exactly, as a 1x1 filter over one pixel. Any other problem as it is."""
    p = problem
    if p.filter != p.size or any(p.pad) or p.pad_end or (p.groups > 1 and p.channels_last):
        return p
    has_bias_along_c = p.direction == "bwd" and p.fusion is not None and p.fusion.bias
    channels = p.c * math.prod(p.size)
    if has_bias_along_c or channels >= 1 << 31:
        return p
    return p.replace(c=channels, size=(1, 1), filter=1, stride=1, pad=0, dilation=1, output_pad=0)


def is_pointwise(problem: mi.ConvProblem) -> bool:
    return max(problem.filter) == 1 and not any(problem.pad) and problem.pad_end is None
