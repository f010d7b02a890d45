"""Problems that MIOpen's keys can name and `ConvProblem` cannot."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, NoReturn

import attrs

from miopen_py.contracts import fields
from miopen_py.errors import BadProblem
from miopen_py.problems.conv import keys
from miopen_py.problems.conv.keys import KeyFields
from miopen_py.problems.conv.problem import DIRECTIONS, DTYPES, LAYOUTS, ConvProblem


@attrs.frozen(init=False, eq=False, repr=False, slots=False, getstate_setstate=True)
class MiopenOnlyProblem(ConvProblem):  # type: ignore[override]
    """Has casts, another type or layout, or a y that our formula does not give. Nothing here can run it.

    `dtype` and `layout` are those of x; `key_fields` has everything.
    """

    key_fields: KeyFields

    def __init__(self, key_fields: KeyFields) -> None:
        _check_geometry(key_fields._checked())
        object.__setattr__(self, "key_fields", key_fields)
        none = (0,) * len(key_fields.size)
        ConvProblem.__attrs_init__(
            self, **key_fields._arguments(), transposed=False, output_pad=none, constant_weights=False
        )

    @property
    def _values(self) -> tuple[Any, ...]:
        return self.key_fields

    @property
    def key(self) -> str:
        return str(self.key_fields)

    @property
    def out_size(self) -> tuple[int, ...]:
        return self.key_fields.out_size

    @property
    def traffic(self) -> int:
        tensors = zip((self.x_shape, self.w_shape, self.y_shape), self.key_fields.item_sizes, strict=True)
        return sum(math.prod(shape) * item for shape, item in tensors)

    def replace(self, **changes: Any) -> ConvProblem:
        """Only `n`, `direction`, `dtype` and `layout` can change; the last two for all three tensors."""
        if others := changes.keys() - {"n", "direction", "dtype", "layout"}:
            raise BadProblem(f"the {min(others)} of {self.key} cannot be changed")
        if "direction" in changes:
            changes["direction"] = fields.choice("direction", changes["direction"], DIRECTIONS)
        if "dtype" in changes:
            types = keys.types_of(fields.choice("dtype", changes.pop("dtype"), DTYPES))
            changes |= {"types": types, "casts": ("", "", ""), "arithmetic": ""}
        if "layout" in changes:
            layout = LAYOUTS[fields.choice("layout", changes.pop("layout"), LAYOUTS)]
            changes["layouts"] = keys.layouts_of(layout, self.rank)
        return problem_of(self.key_fields._replace(**changes))

    def fuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise BadProblem(f"{self.key} cannot be fused")

    def label(self) -> str:
        described = self.key_fields
        mixed = ["/".join(trio) for trio in (described.types, described.layouts) if len(set(trio)) > 1]
        casts = [f"{tensor}:{cast}" for tensor, cast in zip("xwy", described.casts, strict=True) if cast]
        return " ".join(filter(None, [super().label(), *mixed, *casts, described.arithmetic]))

    def __repr__(self) -> str:
        return f"ConvProblem.from_key({self.key!r})"


def problem_of(key_fields: KeyFields) -> ConvProblem:
    """A plain `ConvProblem` if one has exactly this key."""
    with suppress(BadProblem):
        if (plain := ConvProblem(**key_fields._arguments())).key == str(key_fields):
            return plain
    return MiopenOnlyProblem(key_fields)


def output_side(x: int, f: int, pad: int, stride: int, dilation: int) -> int:
    """MIOpen's formula, which never gives less than 1."""
    return max(1, (x + 2 * pad - dilation * (f - 1) - 1) // stride + 1)


def transposed_side(x: int, f: int, pad: int, stride: int, dilation: int, output_pad: int = 0) -> int:
    return max(1, stride * (x - 1) + dilation * (f - 1) + 1 - 2 * pad + output_pad)


def _check_geometry(key: KeyFields) -> None:
    """Refuses a y that MIOpen has no way to arrive at, which is a damaged key."""
    axes = list(zip(key.size, key.filter, key.pad, key.stride, key.dilation, strict=True))
    for (x, f, pad, stride, dilation), y in zip(axes, key.out_size, strict=True):
        usual_or_same = y in (output_side(x, f, pad, stride, dilation), -(-x // stride))
        filter_overhangs = dilation * (f - 1) >= x + 2 * pad
        if not (usual_or_same or filter_overhangs or x == transposed_side(y, f, pad, stride, dilation)):
            raise BadProblem(
                f"the key's output size {key.out_size} does not follow from its size, filter, pad, "
                f"stride and dilation, which give {tuple(output_side(*axis) for axis in axes)}"
            )
