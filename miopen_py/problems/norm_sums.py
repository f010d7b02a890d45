"""Convolutions that also give a neighbouring norm its sums over the pixels of each channel."""

from __future__ import annotations

import math
import reprlib
import weakref
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import attrs
import numpy as np

from miopen_py.contracts import fields
from miopen_py.contracts.cached import cached
from miopen_py.contracts.listed import ListedProblem
from miopen_py.contracts.problem import Operand
from miopen_py.contracts.sampling import random_values
from miopen_py.errors import BadProblem
from miopen_py.problems import operation, spelling
from miopen_py.problems.conv.problem import ConvProblem

# Each one's derivative at z. `alpha` is the slope below zero.
_DERIVATIVES = {
    "none": lambda z, alpha: 1.0,
    "relu": lambda z, alpha: z > 0,
    "leakyrelu": lambda z, alpha: np.where(z > 0, 1.0, alpha),
    "silu": lambda z, alpha: (1 + z / (1 + np.exp(z))) / (1 + np.exp(-z)),
}
# By problem: a sampled check asks again and again, and any one sum needs a whole convolution.
_known_sums: weakref.WeakKeyDictionary[Any, tuple[Any, np.ndarray]] = weakref.WeakKeyDictionary()


@attrs.frozen(kw_only=True, slots=False, getstate_setstate=True)
class NormSumsProblem(ListedProblem):
    """`conv`, with channels last, which also overwrites the fp32 keyword operand `sums`.

    That is (2, images, channels) if `per_image`, and else (2, 1, channels), over the whole batch.
    The sums are of the result as it is stored, and are added in a fixed order.
    """

    conv: ConvProblem
    per_image: bool = operation.flag_field("per_image", False)

    key_prefix: ClassVar[str]
    # The words of the key before the convolution's: each one's field, its tag and its spelling.
    _words: ClassVar[tuple[tuple[str, str, spelling.Spelling], ...]]
    _directions: ClassVar[tuple[str, ...]] = ("fwd", "bwd")
    _required: ClassVar[tuple[str, ...]] = ()

    def __attrs_post_init__(self) -> None:
        conv = self.conv
        if not (isinstance(conv, ConvProblem) and conv.channels_last and conv.dtype in operation.DTYPES):
            raise BadProblem("a norm's sums need a floating-point convolution with channels last")
        if conv.direction == "wrw" or conv.empty:
            raise BadProblem("a norm's sums need a result that holds at least one image")

    @abstractmethod
    def _results(self, inputs: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """The result and its sums."""

    def _own_operands(self) -> list[Operand]:
        return []

    @property
    def result(self) -> Operand:
        return self.conv.operands[2]

    @property
    def sum_shape(self) -> tuple[int, int]:
        return self.conv.n if self.per_image else 1, self.result.shape[-1]

    def _by_sum(self, values: np.ndarray) -> np.ndarray:
        """A sum runs along the middle axis of this."""
        return values.reshape(self.sum_shape[0], -1, self.sum_shape[1])

    @cached
    def operands(self) -> tuple[Operand, ...]:
        sums = Operand("sums", (2, *self.sum_shape), "fp32", "update", keyword=True)
        return (*self.conv.operands, *self._own_operands(), sums)

    @cached
    def key(self) -> str:
        words = [tag + how.write(getattr(self, name)) for name, tag, how in self._words]
        return self.key_prefix + "-".join([*words, self.conv.key])

    @classmethod
    def from_key(cls, key: str) -> Self:
        try:
            prefix, *words, conv = key.strip().split("-", len(cls._words) + 1)
            pairs = list(zip(cls._words, words, strict=True))
            if f"{prefix}-" == cls.key_prefix and all(word.startswith(tag) for (_, tag, _), word in pairs):
                given = {name: how.read(word[len(tag) :]) for (name, tag, how), word in pairs}
                return cls(conv=ConvProblem.from_key(conv), **given)
        except BadProblem:
            raise
        except (ValueError, KeyError, AttributeError):
            pass
        form = cls.key_prefix + "".join(f"{tag}<{name}>-" for name, tag, _ in cls._words)
        raise BadProblem(f"{reprlib.repr(key)} is not a key of the form {form}<convolution>")

    def _overridden(self, *, batch: Any, dtype: Any, layout: Any, direction: Any) -> Self:
        """The layout and the direction are part of what it is."""
        return attrs.evolve(
            self, conv=self.conv._overridden(batch=batch, dtype=dtype, layout=None, direction=None)
        )

    def _described(self) -> dict[str, Any]:
        return {"key": self.key}

    @cached
    def _canonical(self) -> Self:
        return attrs.evolve(self, conv=self.conv.canonical())

    def canonical(self) -> Self:
        return self._canonical if self.conv.transposed or self.conv.rank == 1 else self

    def canonical_name(self, operand: str) -> str:
        return self.conv.canonical_name(operand)

    @property
    def needs(self) -> frozenset[str]:
        return self.conv.needs

    @property
    def flops(self) -> int:
        return self.conv.flops

    @property
    def scalars(self) -> Mapping[str, float]:
        return self.conv.scalars

    @property
    def bindable(self) -> str | None:
        return self.conv.bindable

    @property
    def timed_bound(self) -> bool:
        return self.conv.timed_bound

    def sample(self, rng: np.random.Generator) -> dict[str, Any]:
        """Each image has its own mean, so that a sum over the wrong pixels shows."""
        values, images = self.conv.sample(rng), self.operands[0]
        means = rng.uniform(0.3, 1.0, (self.conv.n, *[1] * (len(images.shape) - 1)))
        values[images.name] += means.astype(values[images.name].dtype)
        return values | {
            o.name: random_values(rng, o) for o in self.operands if o.name not in (*values, "out")
        }

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        with np.errstate(all="ignore"):
            return dict(zip(("out", "sums"), self._results(inputs), strict=True))

    def reference_at(self, inputs: Mapping[str, Any], name: str, indices: np.ndarray) -> np.ndarray:
        if name == "out":
            return self.conv.reference_at(inputs, name, indices)
        images, known = inputs[self.operands[0].name], _known_sums.get(self)
        if known is None or known[0]() is not images:
            known = _known_sums[self] = weakref.ref(images), self.reference(inputs)["sums"]
        return known[1].reshape(-1)[indices]

    def tolerance(self, accuracy: str, operand: Operand | None = None) -> float:
        return self.conv.tolerance(accuracy)

    def features(self) -> Mapping[str, float | str]:
        return {**self.conv.features(), "per": "image" if self.per_image else "batch"}

    def label(self) -> str:
        return f"{self.conv.label()} +{'image' if self.per_image else 'batch'} {self.key_prefix[:-1]}"


@attrs.frozen(kw_only=True, slots=False, getstate_setstate=True)
class StatisticsProblem(NormSumsProblem):
    """For the norm that follows. Its `sums` are the mean and the biased variance."""

    key_prefix = "statistics-"
    _words = (("per_image", "image", spelling.FLAG),)

    def _results(self, inputs: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        out = self.conv.reference(inputs)["out"]
        return out, np.stack([self._by_sum(out).mean(1), self._by_sum(out).var(1)])


def _alpha(value: Any) -> float:
    return fields.real("alpha", value) + 0.0


@attrs.frozen(kw_only=True, slots=False, getstate_setstate=True)
class NormGradientProblem(NormSumsProblem):
    """Backward data, for the norm that came before: `activation((norm_input - mean) * scale + shift)`.

    out = 0 where gate <= 0, and else conv + residual. `gate` is the result of a ReLU after a residual sum.
    With d = out times the activation's derivative, `sums` are those of d and of d * (norm_input - mean).
    `mean`, `scale` and `shift` are fp32, each of the shape of one sum.
    """

    residual: bool = operation.flag_field("residual", False)
    gated: bool = operation.flag_field("gated", False)
    activation: str = operation.choice_field("activation", *_DERIVATIVES)
    alpha: float = attrs.field(default=0.0, converter=_alpha)

    key_prefix = "normgradient-"
    _words = (
        ("per_image", "image", spelling.FLAG),
        ("residual", "residual", spelling.FLAG),
        ("gated", "gated", spelling.FLAG),
        ("activation", "", spelling.WORD),
        ("alpha", "", spelling.REAL),
    )

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.conv.fusion is not None:
            raise BadProblem("a norm's gradient follows a convolution that has no epilogue")

    def _own_operands(self) -> list[Operand]:
        images = ["norm_input", *["residual"] * self.residual, *["gate"] * self.gated]
        return [
            *(Operand(name, self.result.shape, self.result.dtype, keyword=True) for name in images),
            *(Operand(name, self.sum_shape, "fp32", keyword=True) for name in ("mean", "scale", "shift")),
        ]

    def sample(self, rng: np.random.Generator) -> dict[str, Any]:
        """On a grid that keeps the activation's argument off its kinks, where rounding would decide."""
        values = super().sample(rng)
        x, shape = values["norm_input"], self.sum_shape
        return values | {
            "norm_input": (np.floor(x.astype(np.float32) * 16) / 16 + 1 / 32).astype(x.dtype),
            "mean": rng.integers(-16, 16, shape).astype(np.float32) / 16,
            "scale": rng.choice(np.array([-1, 1, 4], np.float32), shape),
            "shift": rng.integers(-4, 4, shape).astype(np.float32) / 4,
        }

    def _finished(self, sums: np.ndarray, inputs: Mapping[str, Any], indices: Any) -> np.ndarray:
        if self.residual:
            sums = sums + inputs["residual"].reshape(-1)[indices].astype(np.float64)
        return np.where(inputs["gate"].reshape(-1)[indices] <= 0, 0.0, sums) if self.gated else sums

    def _results(self, inputs: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        plain = self.conv.reference(inputs)["out"].reshape(math.prod(self.result.shape))
        out = self._finished(plain, inputs, slice(None)).reshape(self.result.shape)
        mean, scale, shift = (inputs[name][:, None] for name in ("mean", "scale", "shift"))
        centred = self._by_sum(inputs["norm_input"]).astype(np.float64) - mean
        terms = self._by_sum(out) * _DERIVATIVES[self.activation](centred * scale + shift, self.alpha)
        return out, np.stack([terms.sum(1), (terms * centred).sum(1)])

    def reference_at(self, inputs: Mapping[str, Any], name: str, indices: np.ndarray) -> np.ndarray:
        values = super().reference_at(inputs, name, indices)
        return self._finished(values, inputs, indices) if name == "out" else values

    def label(self) -> str:
        steps = [*["residual"] * self.residual, *["gate"] * self.gated, self.activation]
        return " ".join([super().label(), *(step for step in steps if step != "none")])
