"""The AMD GPUs that we know by name."""

from __future__ import annotations

from typing import NamedTuple

import attrs

import miopen_py as mi

MODELLED = ("gfx942", "gfx90a", "gfx908", "gfx906", "gfx1030")
XDL = ("gfx908", "gfx90a", "gfx942")


class Card(NamedTuple):
    """The usual card of an architecture. Clock and bandwidth are round figures, for estimates alone."""

    units: int
    gigahertz: float = 2.0
    gigabytes_per_second: int = 600


USUAL_CARDS = {
    "gfx803": Card(64, 1.0, 500),
    "gfx900": Card(64, 1.5, 480),
    "gfx906": Card(60, 1.7, 1000),
    "gfx908": Card(120, 1.5, 1200),
    "gfx90a": Card(104, 1.7, 1600),
    "gfx942": Card(304, 2.1, 5300),
    "gfx950": Card(256, 2.2, 8000),
    "gfx1030": Card(36, 2.2, 500),
    "gfx1100": Card(48, 2.5, 960),
    "gfx1101": Card(30, 2.4, 620),
    "gfx1102": Card(16, 2.6, 290),
    "gfx1150": Card(8, 2.9, 120),
    "gfx1151": Card(20, 2.9, 250),
    "gfx1200": Card(16, 3.1, 320),
    "gfx1201": Card(32, 2.9, 640),
}
_UNKNOWN_CARD = Card(32)


@attrs.frozen
class Gpu:
    """All that a solver's rules depend on, besides the problem."""

    architecture: str
    compute_units: int
    xnack: bool
    alternate_fp16: tuple[str, ...]  # the directions in which it is used

    @classmethod
    def of(cls, device: mi.MiopenDevice, alternate_fp16: tuple[str, ...]) -> Gpu:
        architecture = device.architecture
        units = device.units or USUAL_CARDS.get(architecture, _UNKNOWN_CARD).units
        paired = len(architecture) == len("gfx1030")  # RDNA counts workgroup processors
        alternate = alternate_fp16 if architecture == "gfx90a" else ()
        return cls(architecture, 2 * units if paired else units, "xnack" in device.features, alternate)

    @property
    def modelled(self) -> bool:
        return self.architecture in MODELLED

    def ideal_ms(self, problem: mi.Problem, half_precision: bool) -> float:
        """At the vector peak, which is the one that MIOpen's WTI is relative to."""
        card = USUAL_CARDS.get(self.architecture, _UNKNOWN_CARD)
        gigaflops = 2 * multiplies_per_cycle(half_precision) * self.compute_units * card.gigahertz
        return max(problem.flops / gigaflops, problem.traffic / card.gigabytes_per_second) / 1e6


def multiplies_per_cycle(half_precision: bool) -> int:
    """Of one CU."""
    return 128 if half_precision else 64
