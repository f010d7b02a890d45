"""Scalings and shifts of each channel by constants, which a convolution's weights and bias can absorb.

Frozen batch norms, as detectors have them, are written as such a product and sum.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import torch

from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.torch import layouts
from miopen_py.torch.graph import Node, Value

_PRODUCTS = ("mul", "__mul__", "__rmul__")
_SUMS = ("add", "__add__", "__radd__")


@attrs.frozen(eq=False)
class Affine:
    """`kind` is "norm", "scale" or "shift". Its `terms` are constant values, numbers or None."""

    kind: str
    terms: tuple[Any, ...]

    @classmethod
    def of(cls, node: Node, value: Value) -> Affine | None:
        """None unless the node is such a change of `value`."""
        if node.kind == "batch_norm":
            names = ("running_mean", "running_var", "weight", "bias")
            terms = [node.argument(position, name) for position, name in enumerate(names, 1)]
            fixed = node.reads[0] is value and all(other.constant is not None for other in node.reads[1:])
            return cls("norm", (*terms, node.argument(7, "eps", 1e-5))) if fixed and terms[0] else None
        if node.kind not in (*_PRODUCTS, *_SUMS) or (other := _other_operand(node, value)) is None:
            return None
        if node.results[0].dtype != value.dtype or not _is_by_channel(other, value.shape):
            return None
        return cls("scale" if node.kind in _PRODUCTS else "shift", (other,))

    @property
    def origin(self) -> Hashable:
        return self.kind, *[term.origin if isinstance(term, Value) else term for term in self.terms]

    def applied(self, scale: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        terms = list(map(_contents, self.terms))
        if self.kind == "scale":
            return scale * terms[0], bias * terms[0]
        if self.kind == "shift":
            return scale, bias + terms[0]
        mean, variance, gain, shift, eps = terms
        factor = torch.rsqrt(variance + eps) * (1 if gain is None else gain)
        return scale * factor, (bias - mean) * factor + (0 if shift is None else shift)


def _contents(term: Any) -> Any:
    tensor = getattr(term, "constant", None)
    return term if tensor is None else tensor.float().flatten()


def _other_operand(node: Node, value: Value) -> Any:
    """Of a plain binary operation; else None."""
    return None if node.keywords or len(node.arguments) != 2 else node.arguments[node.arguments[0] is value]


def summand(node: Node, value: Value) -> Any:
    """What the node adds to `value`, if it is a plain sum."""
    return _other_operand(node, value) if node.kind in _SUMS else None


def _is_by_channel(other: Any, shape: torch.Size) -> bool:
    if not isinstance(other, Value):
        return type(other) in (int, float)
    if other.constant is None or not 0 < len(other.shape) <= len(shape):  # a lone number may be on the host
        return False
    batch, channels, *sides = [1] * (len(shape) - len(other.shape)) + list(other.shape)
    return channels in (1, shape[1]) and {batch, *sides} == {1}


def gives_bias(changes: Sequence[Affine]) -> bool:
    return any(change.kind != "scale" for change in changes)


def folded(
    problem: ConvProblem, w: torch.Tensor, bias: torch.Tensor | None, changes: Sequence[Affine]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weights, in the problem's order of axes, and the bias."""
    if changes:
        scale = w.new_ones(problem.k, dtype=torch.float32)
        shift = torch.zeros_like(scale) if bias is None else bias.float()
        for change in changes:
            scale, shift = change.applied(scale, shift)
        laid_out = layouts.empty(w.shape, w, problem.channels_last)
        w = torch.mul(w, _along_filters(problem, scale), out=laid_out)
        bias = shift.to(w.dtype) if bias is not None or gives_bias(changes) else None
    w = w.detach().movedim(1, -1) if problem.channels_last else w.detach()
    return w.contiguous(), None if bias is None else bias.detach().clone()


def _along_filters(problem: ConvProblem, scale: torch.Tensor) -> torch.Tensor:
    sides = [1] * problem.rank
    if not problem.transposed:
        return scale.view(-1, 1, *sides)
    per_group = scale.view(problem.groups, -1)
    return per_group.repeat_interleave(problem.c // problem.groups, 0).view(problem.c, -1, *sides)
