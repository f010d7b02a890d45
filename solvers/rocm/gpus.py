"""AMD's architectures, and one GPU under one release."""

from __future__ import annotations

import attrs

import miopen_py as mi
from miopen_py.internal import Card
from solvers.rocm.releases import Release

# Names are prefixes. Only on the oldest five are the rules of the kernels compiled for each shape known.
OLDEST_MODELLED = ("gfx942", "gfx90a", "gfx908", "gfx906", "gfx1030")
RDNA3, RDNA4 = ("gfx110", "gfx115"), ("gfx120",)
MODELLED = (*OLDEST_MODELLED, "gfx950", *RDNA3, *RDNA4)
XDL = ("gfx908", "gfx90a", "gfx942")
WITH_TF32 = ("gfx942", "gfx950")

# FLOPs a cycle of one CU, on the matrix units where there are any.
_TYPES = ("FP32", "TF32", "FP16", "BF16", "INT8")
_RATES = {
    "gfx906": (128, 128, 256, 128, 512),
    "gfx908": (256, 256, 1024, 512, 1024),
    "gfx90a": (256, 256, 1024, 1024, 1024),
    "gfx94": (256, 1024, 2048, 2048, 4096),
    "gfx95": (256, 256, 4096, 4096, 8192),
    "gfx103": (128, 128, 256, 128, 512),
    "gfx11": (256, 256, 512, 512, 512),
    "gfx12": (256, 256, 1024, 1024, 2048),
    "gfx": (128, 128, 256, 128, 128),
}


@attrs.frozen(eq=False)
class Gpu:
    """All that a solver's rules depend on, besides the problem."""

    card: Card
    release: Release
    architecture: str
    compute_units: int
    xnack: bool
    alternate_fp16: tuple[str, ...]  # the directions in which it is used
    largest_direct_result: int  # in elements; zero is no limit
    modelled: bool

    @classmethod
    def of(
        cls,
        device: mi.MiopenDevice,
        card: Card,
        release: Release,
        alternate_fp16: tuple[str, ...],
        largest_direct_result: int,
    ) -> Gpu:
        architecture = device.architecture
        return cls(
            card,
            release,
            architecture,
            attrs.evolve(device, units=card.units)._compute_units,
            "xnack" in device.features,
            alternate_fp16 if architecture == "gfx90a" else (),
            largest_direct_result,
            architecture.startswith(MODELLED),
        )

    @property
    def gigacycles(self) -> float:
        """A second, of all CUs together."""
        return self.compute_units * self.card.gigahertz

    def peak_gigaflops(self, word: str) -> float:
        rates = next(rates for prefix, rates in _RATES.items() if self.architecture.startswith(prefix))
        word = "INT8" if word in ("FP8", "BF8") else word
        return self.gigacycles * rates[_TYPES.index(word) if word in _TYPES else 0]

    def ideal_ms(self, problem: mi.Problem, half_precision: bool) -> float:
        """At the vector peak, which is the one that MIOpen's WTI is relative to."""
        gigaflops = 2 * multiplies_per_cycle(half_precision) * self.gigacycles
        return max(problem.flops / gigaflops, problem.traffic / self.card.gigabytes_per_second) / 1e6


def multiplies_per_cycle(half_precision: bool) -> int:
    """Of one CU."""
    return 128 if half_precision else 64
