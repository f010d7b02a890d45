"""PyTorch's own CPU convolution as a solver, so that a tuned model is never slower than before."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from miopen_py.contracts.solver import Config, Context, Refusal, Solver
from miopen_py.problems.conv.problem import ConvProblem


class CpuVendor(Solver):
    """Its WTI is unknown, so only measurement picks it."""

    algorithm = "vendor"

    def IsApplicable(self, ctx: Context, problem: ConvProblem) -> bool | Refusal:
        return problem.dtype != "int8" or Refusal("needs a floating-point type")

    def GetSolution(self, ctx: Context, problem: ConvProblem, config: Config) -> Callable[..., None]:
        geometry = (problem.stride, problem.pad, problem.dilation, False, problem.output_pad, problem.groups)

        def run(first: np.ndarray, second: np.ndarray, out: np.ndarray, workspace: Any) -> None:
            a, b, result = (_tensor(values, problem.channels_last) for values in (first, second, out))
            with torch.autocast("cpu", enabled=False):
                if problem.direction == "fwd":
                    result.copy_(torch.convolution(a, b, None, *geometry))
                    return
                # The operand whose gradient is wanted lends only its shape.
                x, w, wanted = (result, b, 0) if problem.direction == "bwd" else (b, result, 1)
                mask = [index == wanted for index in range(3)]
                result.copy_(torch.ops.aten.convolution_backward(a, x, w, None, *geometry, mask)[wanted])

        return run


def _tensor(values: np.ndarray, channels_last: bool) -> torch.Tensor:
    if not values.flags.writeable:
        values = values.copy()
    if values.dtype.name == "bfloat16":
        tensor = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(values)
    return tensor.movedim(-1, 1) if channels_last else tensor
