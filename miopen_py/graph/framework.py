"""What the graph needs from the library whose tensors it works on."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from miopen_py.graph.arrays import Array, Shape
from miopen_py.handle import Handle


class Framework(Protocol):
    """Serves one device. A *flat* tensor has one axis and no gaps."""

    handle: Handle

    def empty(self, size: int, dtype: str) -> Any:
        """A new flat tensor."""

    def adopt(self, tensor: Any) -> Array:
        """A tensor's geometry, on a new buffer that starts at its first element."""

    def flat(self, tensor: Any, size: int) -> Any:
        """That many elements of memory, from the tensor's first on."""

    def tensor(self, flat: Any, array: Array) -> Any:
        """An array of this memory."""

    def operand(self, flat: Any, offset: int, shape: Shape) -> Any:
        """A dense part of this memory, as the runtime's kind of array."""

    def arena(self, nbytes: int) -> Any:
        """Flat bytes, for a long life."""

    def part(self, arena: Any, start: int, size: int, dtype: str) -> Any:
        """A flat tensor that starts at that byte."""

    def take_turn(self, arena: Any, last: Any) -> Any:
        """Order this call's kernels after those of the turn that was returned last."""

    def publish(self) -> None:
        """Make the constants that were just computed safe to read from any thread."""

    def working(self, lasting: bool = False) -> AbstractContextManager[Any]:
        """For computing with the model's tensors. What is `lasting` will be written by later calls."""

    def alias(self, tensor: Any) -> Any:
        """The same memory, which nothing tracks for gradients."""

    def capturing(self) -> bool: ...

    def copy(self, source: Any, destination: Any) -> None: ...

    def clone(self, tensor: Any, order: Shape | None = None) -> Any:
        """Dense, with its axes in that order in memory; by default in the order that they have."""

    def shares_memory(self, first: Any, second: Any) -> bool: ...

    def values(self, tensor: Any) -> np.ndarray:
        """A small constant, in float64."""

    def upload(self, values: np.ndarray, dtype: str) -> Any: ...

    def filters(self, weight: Any, scale: Any, order: Shape, dtype: str) -> Any:
        """A flat copy of `weight * scale`, rounded once, with its axes in that order."""
