"""What the operations between a model's convolutions share: one result `y`, computed in fp32."""

from __future__ import annotations

import hashlib
import math
import numbers
import reprlib
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import attrs
import numpy as np

from miopen_py.contracts import fields
from miopen_py.contracts.cached import cached
from miopen_py.contracts.dtypes import numpy_dtype
from miopen_py.contracts.listed import ListedProblem
from miopen_py.contracts.problem import Operand
from miopen_py.contracts.sampling import random_values
from miopen_py.errors import BadProblem
from miopen_py.problems.spelling import Spelling

DTYPES = ("fp32", "fp16", "bf16")
MOST_ELEMENTS = 2**48
_TOLERANCES = {"fp32": 2e-5, "fp16": 2e-3, "bf16": 1e-2}
_LONGEST_KEY = 1_800  # a longer one ends in a digest, to stay inside PostgreSQL's index limit
_LONGEST_SPELT_KEY = 16_000
# NumPy gathers one element in the time that it takes for this many FLOPs of a matrix product.
_GATHER_FLOPS = 1_000


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    return value if type(value) is str and value in choices else fields.choice(name, value, choices)


def count(name: str, value: Any, least: int = 1) -> int:
    if type(value) is int and least <= value <= MOST_ELEMENTS:
        return value
    return fields.integer(name, value, least, MOST_ELEMENTS)


def sequence(name: str, value: Any, fewest: int, most: int) -> tuple[Any, ...]:
    if not (isinstance(value, tuple | list) and fewest <= len(value) <= most):
        amount = fewest if fewest == most else f"{fewest} to {most}"
        raise BadProblem(f"{name} must list {amount} items, not {reprlib.repr(value)}")
    return tuple(value)


def counts(name: str, value: Any, most: int, least: int = 1) -> tuple[int, ...]:
    return tuple([count(name, item, least) for item in sequence(name, value, 1, most)])


def constant(name: str, value: Any) -> float:
    """Infinities are allowed, and what is too large for fp32 becomes one."""
    is_real = type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    if not is_real or value != value:
        raise BadProblem(f"{name} must be a number, not {reprlib.repr(value)}")
    if abs(value) >= 2.0**128 - 2.0**103:
        return math.inf if value > 0 else -math.inf
    return float(value) + 0.0  # equal problems must have one key, and -0.0 == 0.0


def count_field(name: str, least: int = 1) -> Any:
    return attrs.field(converter=partial(count, name, least=least))


def sequence_field(name: str, most: int) -> Any:
    return attrs.field(converter=partial(sequence, name, fewest=1, most=most))


def counts_field(name: str, most: int, least: int = 1) -> Any:
    return attrs.field(converter=partial(counts, name, most=most, least=least))


def choice_field(name: str, *choices: str) -> Any:
    return attrs.field(default=choices[0], converter=partial(one_of, name, choices=choices))


def flag_field(name: str, default: bool) -> Any:
    return attrs.field(default=default, converter=partial(fields.flag, name))


def check_size(*shapes: Sequence[int]) -> None:
    for shape in shapes:
        if math.prod(shape) > MOST_ELEMENTS:
            raise BadProblem(f"the shape {tuple(shape)} has over 2**48 elements")


def shown(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


class OperationProblem(ListedProblem):
    """A subclass is a frozen attrs class. It describes its operands, and any element of its result."""

    key_prefix: ClassVar[str]
    # The words of the key, in order: each one's field, the tag that it starts with, and its spelling.
    _words: ClassVar[tuple[tuple[str, str, Spelling], ...]]
    _directions: ClassVar[tuple[str, ...]] = ("fwd",)
    _required: ClassVar[tuple[str, ...]] = ()

    dtype: str

    @property
    @abstractmethod
    def y_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def _read_operands(self) -> Sequence[Operand]: ...

    @abstractmethod
    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        """The result in float64, at the positions that one array for each axis of `y` lists."""

    @property
    def _exact(self) -> bool:
        """Whether the result only holds values of the inputs, rounded to its type."""
        return False

    @property
    def _reads_per_value(self) -> int:
        return 1

    @cached
    def operands(self) -> tuple[Operand, ...]:
        return (*self._read_operands(), Operand("y", self.y_shape, self.dtype, "write"))

    @cached
    def key(self) -> str:
        key = self._spelt_key()
        if len(key) <= _LONGEST_KEY:
            return key
        return f"{self.key_prefix}digest{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def _spelt_key(self) -> str:
        words = [tag + spelling.write(getattr(self, name)) for name, tag, spelling in self._words]
        return self.key_prefix + "-".join(words)

    @classmethod
    def from_key(cls, key: str) -> Self:
        text = key.strip().lower() if isinstance(key, str) and len(key) <= _LONGEST_SPELT_KEY else ""
        if text.startswith(f"{cls.key_prefix}digest"):
            raise BadProblem("this key names its problem by a digest, so it cannot give it back")
        prefix, *words = text.split("-")
        try:
            pairs = list(zip(cls._words, words, strict=True))
            if f"{prefix}-" == cls.key_prefix and all(word.startswith(tag) for (_, tag, _), word in pairs):
                return cls(**{name: how.read(word[len(tag) :]) for (name, tag, how), word in pairs})
        except BadProblem:
            raise
        except (ValueError, KeyError):
            pass
        form = cls.key_prefix + "-".join(f"{tag}<{name}>" for name, tag, _ in cls._words)
        raise BadProblem(f"{reprlib.repr(key)} is not a key of the form {form}")

    def _overridden(self, *, batch: Any, dtype: Any, layout: Any, direction: Any) -> Self:
        """None of them applies: an operation's shapes and types are those of the tensors around it."""
        return self

    def _described(self) -> dict[str, Any]:
        return {"key": self._spelt_key()}

    def sample(self, rng: np.random.Generator) -> dict[str, Any]:
        return {operand.name: random_values(rng, operand) for operand in self._read_operands()}

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        everywhere = np.arange(math.prod(self.y_shape))
        return {"y": self.reference_at(inputs, "y", everywhere).reshape(self.y_shape)}

    def reference_at(self, inputs: Mapping[str, Any], name: str, indices: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = self._values_at(inputs, np.unravel_index(indices, self.y_shape))
            if self._exact:
                return values.astype(np.float32).astype(numpy_dtype(self.dtype)).astype(np.float64)
        return values

    @property
    def _reference_cost(self) -> int:
        return _GATHER_FLOPS * self._reads_per_value * math.prod(self.y_shape)

    def tolerance(self, accuracy: str, operand: Operand | None = None) -> float:
        return 0.0 if self._exact else _TOLERANCES[self.dtype]

    def features(self) -> Mapping[str, float | str]:
        return {**super().features(), "dtype": self.dtype, "last_axis": self.y_shape[-1]}
