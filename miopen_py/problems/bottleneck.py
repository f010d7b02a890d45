"""The block of mobile networks: expand, depthwise, squeeze and excite, project."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.cached import cached
from miopen_py.contracts.problem import Operand
from miopen_py.errors import BadProblem
from miopen_py.problems import operation, panels, spelling
from miopen_py.problems.chain import ChainProblem
from miopen_py.problems.terms import ACTIVATION, Term, activated, check_activation

LONGEST_FILTER, LONGEST_STEP = 9, 4  # the second bounds strides and dilations


@attrs.frozen(kw_only=True, cache_hash=True)
class BottleneckProblem(ChainProblem):
    """`x` is (n, *size, c) and `y` is (n, *out_size, k), with two spatial axes.

    A 1x1 layer to `hidden` channels if it `expands`, and a depthwise layer. If `squeezed` is not 0, each
    channel is scaled by two layers' result on the channels' means. Then a 1x1 layer, plus the operand
    `residual`. Each of the five `STEPS` ends with its one of the `activations`.
    """

    n: int = operation.count_field("n")
    size: tuple[int, ...] = operation.counts_field("size", 2)
    c: int = operation.count_field("c")
    hidden: int = operation.count_field("hidden")
    k: int = operation.count_field("k")
    expands: bool = operation.flag_field("expands", True)
    squeezed: int = operation.count_field("squeezed", least=0)
    filter: tuple[int, ...] = operation.counts_field("filter", 2)
    stride: tuple[int, ...] = operation.counts_field("stride", 2)
    dilation: tuple[int, ...] = operation.counts_field("dilation", 2)
    pad: tuple[int, ...] = operation.counts_field("pad", 2, least=0)
    pad_end: tuple[int, ...] = operation.counts_field("pad_end", 2, least=0)
    activations: tuple[Term | None, ...] = operation.sequence_field("activations", 5)
    residual: bool = operation.flag_field("residual", False)
    dtype: str = operation.choice_field("dtype", *operation.DTYPES)

    STEPS = ("expand", "depthwise", "squeeze", "excite", "project")
    key_prefix = "bottleneck-"
    _words = (
        ("n", "n", spelling.INTEGER),
        ("size", "", spelling.INTEGERS),
        ("c", "c", spelling.INTEGER),
        ("expands", "expands", spelling.FLAG),
        ("hidden", "h", spelling.INTEGER),
        ("filter", "f", spelling.INTEGERS),
        ("stride", "s", spelling.INTEGERS),
        ("dilation", "d", spelling.INTEGERS),
        ("pad", "p", spelling.INTEGERS),
        ("pad_end", "e", spelling.INTEGERS),
        ("squeezed", "se", spelling.INTEGER),
        ("k", "k", spelling.INTEGER),
        ("residual", "residual", spelling.FLAG),
        ("activations", "", spelling.listed(ACTIVATION, "+")),
        ("dtype", "", spelling.WORD),
    )

    def __attrs_post_init__(self) -> None:
        if {*map(len, (self.size, self.filter, self.stride, self.dilation, self.pad, self.pad_end))} != {2}:
            raise BadProblem("size, filter, stride, dilation, pad and pad_end must each have 2 numbers")
        for activation in operation.sequence("activations", self.activations, 5, 5):
            check_activation(activation)
        if max(self.filter) > LONGEST_FILTER or max(*self.stride, *self.dilation) > LONGEST_STEP:
            raise BadProblem(f"a filter is at most {LONGEST_FILTER}, and a stride or dilation {LONGEST_STEP}")
        if any(max(pads) >= span for span, *pads in zip(self.span, self.pad, self.pad_end, strict=True)):
            raise BadProblem(f"a pad must be smaller than the dilated filter, {self.span}")
        if not self.expands and self.hidden != self.c:
            raise BadProblem(f"without expansion, hidden must be c={self.c}, not {self.hidden}")
        if min(self.out_size) < 1:
            raise BadProblem(f"the dilated filter {self.span} is larger than the padded size of {self.size}")
        widest = max(self.c, self.hidden, self.k, self.squeezed)
        operation.check_size(
            (self.n, *self.size, widest), (self.n, *self.out_size, widest), (self.hidden, widest)
        )

    @property
    def span(self) -> tuple[int, ...]:
        return tuple([(taps - 1) * step + 1 for taps, step in zip(self.filter, self.dilation, strict=True)])

    @cached
    def out_size(self) -> tuple[int, ...]:
        axes = zip(self.size, self.pad, self.pad_end, self.span, self.stride, strict=True)
        return tuple([(size + pad + end - span) // stride + 1 for size, pad, end, span, stride in axes])

    @cached
    def layers(self) -> dict[str, panels.Panels]:
        sides = {
            "expand": (self.hidden, self.c * self.expands),
            "depthwise": (self.hidden, math.prod(self.filter)),
            "squeeze": (self.squeezed, self.hidden),
            "excite": (self.hidden, self.squeezed),
            "project": (self.k, self.hidden),
        }
        return panels.laid_out({name: each for name, each in sides.items() if min(each)})

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.n, *self.out_size, self.k)

    def _read_operands(self) -> list[Operand]:
        residual = [Operand("residual", self.y_shape, self.dtype)] * self.residual
        return [Operand("x", (self.n, *self.size, self.c), self.dtype), *self._weight_operands(), *residual]

    @property
    def flops(self) -> int:
        after = math.prod(self.out_size) * (math.prod(self.filter) + self.k) + 2 * self.squeezed
        return 2 * self.n * self.hidden * (math.prod(self.size) * self.c * self.expands + after)

    def _values_at(self, inputs: Mapping[str, Any], position: Sequence[np.ndarray]) -> np.ndarray:
        values = np.empty(len(position[0]))
        for image in np.unique(position[0]):
            here = position[0] == image
            values[here] = self._image(inputs, image)[*(index[here] for index in position[1:])]
        return values

    def _image(self, inputs: Mapping[str, Any], image: int) -> np.ndarray:
        activation = dict(zip(self.STEPS, self.activations, strict=True))

        def layer(name: str, x: np.ndarray, residual: Any = 0) -> np.ndarray:
            return activated(activation[name], self._applied(inputs, name, x) + residual)

        x = inputs["x"][image].astype(np.float64)
        x = np.pad(
            layer("expand", x) if self.expands else x, [*zip(self.pad, self.pad_end, strict=True), (0, 0)]
        )
        (weights, total), (height, width) = self._unpacked(inputs, "depthwise"), self.out_size
        for number, tap in enumerate(itertools.product(*map(range, self.filter))):
            window = x[
                *(slice(t * d, None, s) for t, d, s in zip(tap, self.dilation, self.stride, strict=True))
            ]
            total = total + window[:height, :width] * weights[:, number]
        x = activated(activation["depthwise"], total)
        if self.squeezed:
            x = x * layer("excite", layer("squeeze", x.mean((0, 1))))
        return layer("project", x, inputs["residual"][image] if self.residual else 0)

    def label(self) -> str:
        channels = f"{self.c}>{self.hidden}>{self.k}{f' se{self.squeezed}' * bool(self.squeezed)}"
        size, window, stride = map(operation.shown, (self.size, self.filter, self.stride))
        return f"bottleneck n{self.n} {channels} {size} f{window} s{stride}"
