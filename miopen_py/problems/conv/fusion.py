"""The epilogue of a fused convolution: act(conv_scale * conv + residual_scale * residual + bias)."""

from __future__ import annotations

from typing import Any

import attrs

from miopen_py.contracts import fields
from miopen_py.errors import BadProblem

# Each activation's parameters with their defaults; None must be given. The first ten are in MIOpen's order.
ACTIVATIONS: dict[str, dict[str, float | None]] = {
    "pasthru": {},
    "logistic": {},
    "tanh": {"alpha": 1.0, "beta": 1.0},
    "relu": {},
    "softrelu": {},
    "abs": {},
    "power": {"alpha": None, "beta": None, "gamma": None},
    "clippedrelu": {"alpha": 6.0},
    "leakyrelu": {"alpha": 0.01},
    "elu": {"alpha": 1.0},
    "gelu": {},
    "silu": {},
    "hardswish": {},
}


@attrs.frozen(kw_only=True)
class Fusion:
    """What follows the convolution. Parameters that the activation does not use are zero."""

    bias: bool = False
    residual: bool = False
    activation: str | None = None
    alpha: float = 0.0
    beta: float = 0.0
    gamma: float = 0.0

    @classmethod
    def _checked(cls, bias: Any, residual: Any, activation: Any, **given: Any) -> Fusion:
        """Build one from user input, filling in the activation's defaults."""
        if activation is not None:
            activation = fields.choice("activation", activation, ACTIVATIONS)
        parameters = {}
        for name, default in ACTIVATIONS.get(activation, {}).items():
            value = default if given.get(name) is None else given[name]
            if value is None:
                raise BadProblem(
                    f"the activation {activation} needs alpha, beta and gamma; {name} is missing"
                )
            parameters[name] = fields.real(name, value)
        return cls(
            bias=fields.flag("bias", bias),
            residual=fields.flag("residual", residual),
            activation=None if activation == "pasthru" else activation,
            **parameters,
        )

    def _arguments(self) -> dict[str, Any]:
        """What `ConvProblem.fuse` takes to make this fusion."""
        parameters = {name: getattr(self, name) for name in ACTIVATIONS.get(self.activation or "", {})}
        return {"bias": self.bias, "residual": self.residual, "activation": self.activation, **parameters}

    @property
    def steps(self) -> tuple[str, ...]:
        """The names of the steps that are present, in order."""
        present = ("bias" if self.bias else None, "residual" if self.residual else None, self.activation)
        return tuple(step for step in present if step)
