"""What the framework needs to know about any kind of problem."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import attrs
import numpy as np

from miopen_py.contracts.dtypes import ITEM_SIZES

if TYPE_CHECKING:
    from miopen_py.contracts.solver import Context

_NO_NEEDS: frozenset[str] = frozenset()


@attrs.frozen
class Operand:
    """One array of a call. The operand with `access="write"`, if any, is the result (`out=`)."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    access: Literal["read", "write", "update"] = "read"
    keyword: bool = False
    # In a `RaggedProblem`, the operands of one group are passed together, as a list of that name.
    group: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_SIZES[self.dtype]


class Problem(ABC):
    """An immutable, hashable description of a computation.

    A solver's `run` receives the positional operands in order, then `out` (None when no operand is
    written), `workspace`, and the keyword operands and scalars by name.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def key(self) -> str:
        """The name of this problem's find-db record."""

    @property
    @abstractmethod
    def operands(self) -> tuple[Operand, ...]: ...

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> dict[str, Any]:
        """NumPy values for every read or updated operand, and numbers for the scalars, by name."""

    def _harder_samples(self, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
        """More like `sample`'s, on which a kernel that rounds carelessly misses the same tolerance."""
        return iter(())

    @abstractmethod
    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The exact value of every written or updated operand, by name. `inputs` is left unchanged."""

    def reference_at(self, inputs: Mapping[str, Any], name: str, indices: np.ndarray) -> np.ndarray:
        """The reference of one operand at flat indices. Override it to check huge problems cheaply."""
        return self.reference(inputs)[name].reshape(-1)[indices]

    def _probes(self, inputs: Mapping[str, Any], operand: Operand, rng: np.random.Generator) -> np.ndarray:
        """Flat indices that a sampled check should cover besides its random ones."""
        return np.empty(0, np.int64)

    @property
    def _reference_cost(self) -> int:
        """The work of `reference`, in FLOPs of a matrix product."""
        return self.flops

    def tolerance(self, accuracy: str, operand: Operand | None = None) -> float:
        """The largest error allowed, over the largest reference value, at a solver's declared accuracy."""
        return 1e-4

    @property
    def needs(self) -> frozenset[str]:
        """The features that a solver must list in `supports`: one that ignored them would be wrong."""
        return _NO_NEEDS

    @property
    def flops(self) -> int:
        return 0

    @property
    def traffic(self) -> int:
        """Compulsory bytes: every operand moved once."""
        return sum(operand.nbytes for operand in self.operands)

    @property
    def scalars(self) -> Mapping[str, float]:
        """Keyword numbers of a call, with their defaults."""
        return {}

    @property
    def fallback_keys(self) -> tuple[str, ...]:
        """Keys of related problems whose records serve when this one has none, closest first."""
        return ()

    @property
    def empty(self) -> bool:
        """Whether there is nothing to compute: the result is all zeros and no solver runs."""
        return False

    @property
    def bindable(self) -> str | None:
        """The positional operand that `Solution.bind` may fix."""
        return None

    @property
    def timed_bound(self) -> bool:
        """Whether solvers are timed after `bind`."""
        return False

    def canonical(self) -> Problem:
        """The equivalent problem that solvers see."""
        return self

    def canonical_name(self, operand: str) -> str:
        """What the canonical problem calls one of this problem's operands."""
        return operand

    def features(self) -> Mapping[str, float | str]:
        """What a learned ranker may know: categories, and sizes that are never negative."""
        return {"flops": self.flops, "bytes": self.traffic}

    @property
    def _layer(self) -> Hashable:
        """Shared by twins, such as one layer at several batch sizes: a ranker is never scored on a twin."""
        return self.key

    def label(self) -> str:
        """A short description for tables."""
        return self.key


class RaggedProblem(Problem):
    """One whose calls differ in size, and whose operands are checked by value too.

    Its `operands` describe a typical call, which selection and tuning use.
    """

    __slots__ = ()

    # The arguments that a caller may pass by position.
    _parameters: ClassVar[tuple[str, ...]]

    @property
    def _guarded_keywords(self) -> tuple[str, ...]:
        """Optional keywords that are neither operands nor scalars: only the guard checks them."""
        return ()

    @property
    def _other_call_shapes(self) -> tuple[Hashable, ...]:
        """Calls unlike the typical one, on which `check_solver` tries a solver too."""
        return ()

    @abstractmethod
    def _call_shape(self, arguments: Mapping[str, Any]) -> Hashable:
        """The sizes and types that these unchecked arguments decide."""

    @abstractmethod
    def _fitted(self, shape: Hashable) -> Problem:
        """This problem with the operands of such a call. The call's workspace is sized for it."""

    @abstractmethod
    def _guard(self, ctx: Context) -> Callable[[dict[str, Any]], None]:
        """A function that sees each call's accepted arguments by name, and raises or replaces some."""
