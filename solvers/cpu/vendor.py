"""PyTorch's own CPU convolution as a solver, so that a tuned model is never slower than before."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import miopen_py as mi
from miopen_py.internal import is_imported


class CpuVendor(mi.Solver):
    """Its WTI is unknown, so only measurement picks it."""

    algorithm = "vendor"
    _library = "torch"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if not is_imported(self._library):
            return _NO_PYTORCH
        return problem.dtype != "int8" or mi.Refusal("needs a floating-point type")

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Callable[..., None]:
        import torch

        geometry = (problem.stride, problem.pad, problem.dilation, False, problem.output_pad, problem.groups)

        def as_tensor(values: np.ndarray) -> torch.Tensor:
            if not values.flags.writeable:
                values = values.copy()
            if values.dtype.name == "bfloat16":
                tensor = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
            else:
                tensor = torch.from_numpy(values)
            return tensor.movedim(-1, 1) if problem.channels_last else tensor

        def run(first: np.ndarray, second: np.ndarray, out: np.ndarray, workspace: Any) -> None:
            a, b, result = map(as_tensor, (first, second, out))
            with torch.autocast("cpu", enabled=False):
                if problem.direction == "fwd":
                    result.copy_(torch.convolution(a, b, None, *geometry))
                    return
                # The operand whose gradient is wanted lends only its shape.
                x, w, wanted = (result, b, 0) if problem.direction == "bwd" else (b, result, 1)
                mask = [index == wanted for index in range(3)]
                result.copy_(torch.ops.aten.convolution_backward(a, x, w, None, *geometry, mask)[wanted])

        return run


_NO_PYTORCH = mi.Refusal("needs a program that has imported torch")
