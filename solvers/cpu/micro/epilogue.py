"""What happens to a finished sum on its way into the result."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, cast

import miopen_py as mi
from solvers.cpu.jit import program
from solvers.cpu.jit.builder import Index
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Vec
from solvers.cpu.micro.activations import activate

Fetch = Callable[[Pointer], Vec]

BIAS, RESIDUAL, CONV_SCALE, RESIDUAL_SCALE, ALPHA, BETA, GAMMA = range(program.WORKSPACE + 1, 11)


def as_compiled(fusion: mi.Fusion | None) -> mi.Fusion | None:
    """Without the activation's parameters, so that all their values share one kernel."""
    return fusion and mi.Fusion(bias=fusion.bias, residual=fusion.residual, activation=fusion.activation)


def slots_of(fusion: mi.Fusion | None) -> program.Slots:
    """For a program that has an epilogue. The slots are the same whichever steps it has."""
    parameters = (fusion.alpha, fusion.beta, fusion.gamma) if fusion else (0.0, 0.0, 0.0)
    return program.Slots(("bias", "residual"), (("conv_scale", 1.0), ("residual_scale", 1.0)), parameters)


class Epilogue:
    """act(conv_scale * sum + residual_scale * residual + bias); the sum itself without a fusion."""

    def __init__(self, buffers: Pointer, dtype: str, fusion: mi.Fusion | None) -> None:
        self._dtype, self._fusion = dtype, fusion
        self._bias = buffers.pointer(BIAS, dtype)
        self._residual = buffers.pointer(RESIDUAL, dtype)
        slots = (CONV_SCALE, RESIDUAL_SCALE, ALPHA, BETA, GAMMA)
        self._numbers = [(buffers.cast("word") + slot).cast("fp32").load(1) for slot in slots]

    def __call__(self, total: Vec, fetch_bias: Fetch, fetch_residual: Fetch) -> Vec:
        """Each fetch gets its operand's first element, and loads the lanes that match `total`."""
        if self._fusion is None:
            return total
        conv_scale, residual_scale, alpha, beta, gamma = (
            each.shuffle([0] * total.lanes) for each in self._numbers
        )
        total *= conv_scale
        if self._fusion.bias:
            total += fetch_bias(self._bias)
        if self._fusion.residual:
            total += residual_scale * fetch_residual(self._residual)
        return activate(total, self._fusion.activation, alpha, beta, gamma, self._dtype)


class Ending(NamedTuple):
    """For a microkernel that stores into the output itself, and applies the epilogue in registers."""

    buffers: Pointer | int = 0
    first_bias: Index = 0  # of the product's first filter

    def epilogue(self, dtype: str, fusion: mi.Fusion | None) -> Epilogue:
        return Epilogue(cast(Pointer, self.buffers), dtype, fusion)

    def residual_at(self, place: Pointer) -> Pointer:
        """The residual's element that matches one of the output."""
        buffers = cast(Pointer, self.buffers)
        return place.plus_bytes(buffers.word(RESIDUAL) - buffers.word(program.OUT))
