"""The kernels that a runtime may offer for the work between a model's convolutions.

This contract is private, so that it can grow with the PyTorch bridge: the built-in targets meet it by
structure, in `Runtime._glue`. On any other target PyTorch does that work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

Kernel = Callable[..., None]


class GlueKernels(Protocol):
    """Each takes floating-point arrays, and is None where the target has no such kernel."""

    @property
    def max_pool(self) -> Kernel | None:
        """`(x, out, window, stride, pad)`, of (N, H, W, C) images."""

    @property
    def transpose(self) -> Kernel | None:
        """`(x, out)`, of (N, A, B) into (N, B, A)."""

    @property
    def mean(self) -> Kernel | None:
        """`(x, out)`, of (N, A, B) into (N, B)."""

    @property
    def linear(self) -> Kernel | None:
        """`(x, w, bias, out)`, for a few rows."""

    @property
    def launches_of(self) -> Callable[[Callable[[], Any]], Any] | None:
        """Takes a function that calls only these kernels, and gives their native records, running none."""

    def compile(self, dtype: str) -> None:
        """Build the kernels ahead of their first call, as far as they do not depend on sizes."""


class NoGlueKernels:
    max_pool = transpose = mean = linear = launches_of = None

    def compile(self, dtype: str) -> None:
        pass
