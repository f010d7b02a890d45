"""Group, layer, instance and RMS normalisation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts import fields
from miopen_py.contracts.problem import Operand
from miopen_py.errors import BadProblem
from miopen_py.problems import operation, spelling
from miopen_py.problems.terms import ACTIVATION, Term, activated, check_activation


def _eps(value: Any) -> float:
    return fields.real("eps", value) + 0.0


@attrs.frozen(kw_only=True, cache_hash=True)
class NormProblem(operation.OperationProblem):
    """y = activation((x - mean) / sqrt(variance + eps) * weight + bias), for x of shape (n, pixels, c).

    The statistics are those of an image's pixels and a group's channels. Unless `centred`, the mean is
    taken as zero. With `affine`, `weight` and `bias` are operands of shape (c,) in fp32. If `floored`,
    which excludes `centred`, the root is that of the larger of the variance and eps. If `measured`, the
    statistics follow from the last operand, `sums`: the means of each image's channels, and the variances.
    """

    n: int = operation.count_field("n")
    pixels: int = operation.count_field("pixels")
    c: int = operation.count_field("c")
    groups: int = operation.count_field("groups")
    eps: float = attrs.field(converter=_eps)
    centred: bool = operation.flag_field("centred", True)
    floored: bool = operation.flag_field("floored", False)
    measured: bool = operation.flag_field("measured", False)
    affine: bool = operation.flag_field("affine", True)
    activation: Term | None = None
    dtype: str = operation.choice_field("dtype", *operation.DTYPES)

    key_prefix = "norm-"
    _words = (
        ("n", "n", spelling.INTEGER),
        ("pixels", "p", spelling.INTEGER),
        ("c", "c", spelling.INTEGER),
        ("groups", "g", spelling.INTEGER),
        ("eps", "eps", spelling.REAL),
        ("centred", "centred", spelling.FLAG),
        ("floored", "floored", spelling.FLAG),
        ("measured", "measured", spelling.FLAG),
        ("affine", "affine", spelling.FLAG),
        ("activation", "", ACTIVATION),
        ("dtype", "", spelling.WORD),
    )

    def __attrs_post_init__(self) -> None:
        operation.check_size(self.y_shape)
        if self.c % self.groups:
            raise BadProblem(f"c={self.c} is no multiple of groups={self.groups}")
        if self.eps < 0:
            raise BadProblem(f"eps must not be negative, but is {self.eps}")
        if self.floored and self.centred:
            raise BadProblem("a norm cannot be both centred and floored")
        check_activation(self.activation)

    @property
    def y_shape(self) -> tuple[int, int, int]:
        return self.n, self.pixels, self.c

    def _read_operands(self) -> list[Operand]:
        factors = [Operand(name, (self.c,), "fp32") for name in ("weight", "bias") if self.affine]
        sums = [Operand("sums", (2, self.n, self.c), "fp32")] * self.measured
        return [Operand("x", self.y_shape, self.dtype), *factors, *sums]

    @property
    def needs(self) -> frozenset[str]:
        return frozenset(["measured"] * self.measured)

    @property
    def flops(self) -> int:
        return 6 * self.n * self.pixels * self.c

    def sample(self, rng: np.random.Generator) -> dict[str, Any]:
        """Each image and channel has its own mean, so that statistics of the wrong group show."""
        values = super().sample(rng)
        means = rng.standard_normal((self.n, 1, self.c), np.float32) + 2
        x = values["x"].astype(np.float32) + means
        sums = {"sums": np.stack([x.mean(1), x.var(1) + 0.5])} if self.measured else {}
        return {**values, **sums, "x": x.astype(values["x"].dtype)}

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        (image, _, channel), width = position, self.c // self.groups
        wanted, which = np.unique(image * self.groups + channel // width, return_inverse=True)
        # Given statistics count as one pixel with a spread of its own.
        source, spreads = inputs["sums"] if self.measured else (inputs["x"], np.zeros((self.n, self.c)))
        grouped = source.reshape(self.n, -1, self.groups, width)
        mean, variance = np.zeros((2, len(wanted)))
        step = max((1 << 22) // (self.pixels * width), 1)  # bounds the float64 copy
        for part in (slice(start, start + step) for start in range(0, len(wanted), step)):
            members = grouped[wanted[part] // self.groups, :, wanted[part] % self.groups].astype(np.float64)
            if self.centred:
                mean[part] = members.mean((1, 2))
            variance[part] = np.square(members - mean[part, None, None]).mean((1, 2))
        variance += spreads.reshape(-1, width)[wanted].mean(1)
        variance = np.maximum(variance, self.eps) if self.floored else variance + self.eps
        values = (inputs["x"][*position].astype(np.float64) - mean[which]) / np.sqrt(variance[which])
        if self.affine:
            values = values * inputs["weight"][channel] + inputs["bias"][channel]
        return activated(self.activation, values, self.dtype)

    def label(self) -> str:
        words = ["norm" if self.centred else "rms norm", self.dtype, operation.shown(self.y_shape)]
        return " ".join([*words, f"g{self.groups}", *([self.activation.op] if self.activation else [])])
