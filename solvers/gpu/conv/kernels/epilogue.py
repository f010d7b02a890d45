"""What happens to finished sums on their way to memory: scales, bias, residual and activation."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.activations import Parameters
from solvers.gpu.conv.kernels.memory import Layout, load_tile, store_tile
from solvers.gpu.conv.kernels.sums import Norm, sum_tile


class Epilogue(NamedTuple):
    """The scalars of `activation(conv_scale * sums + residual_scale * residual + bias)`."""

    conv_scale: float
    residual_scale: float
    activation: Any  # a constant: one of the functions in `activations`
    parameters: Parameters


@triton.jit
def finish(sums: tl.tensor, biases: tl.tensor, residuals: tl.tensor, epilogue: Epilogue) -> tl.tensor:
    """Applies the epilogue to a tile. `biases` and `residuals` are loaded values, or None."""
    values = sums.to(tl.float32) * epilogue.conv_scale
    if residuals is not None:
        values += residuals.to(tl.float32) * epilogue.residual_scale
    if biases is not None:
        values += biases.to(tl.float32)
    return epilogue.activation(values, epilogue.parameters)


@triton.jit
def store_result(
    sums: tl.tensor,
    result: tl.tensor,
    layout: Layout,
    offsets: tl.tensor,
    valid: tl.tensor,
    group: tl.tensor,
    channels: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    norm: Norm = None,  # type: ignore[assignment]
    part: tl.tensor = None,
) -> None:
    """Stores a tile of pixels by channels, through the epilogue if there is one."""
    if epilogue is not None:
        biases = None
        residuals = None
        if bias is not None:
            biases = tl.load(bias + group * layout.channels + channels, channels < layout.channels)
            biases = biases[None, :]
        if residual is not None:
            residuals = load_tile(residual, layout, offsets, valid, group, channels)
        sums = finish(sums, biases, residuals, epilogue)
    if norm is not None:
        sums = sum_tile(sums, norm, part, result, layout, offsets, valid, group, channels)
    store_tile(result, layout, offsets, valid, group, channels, sums)
