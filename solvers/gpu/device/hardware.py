"""The figures of a card that solvers plan and estimate with."""

from functools import cached_property
from typing import Any

import attrs

# Dense 16-bit matrix FLOP per multiprocessor and cycle, and plain fp32 FLOP, from the vendors' data sheets.
_FLOPS_PER_CYCLE = {
    "sm_70": (1024, 128),
    "sm_75": (1024, 128),
    "sm_80": (2048, 128),
    "sm_90": (4096, 256),
    "sm_100": (8192, 256),
    "sm_103": (8192, 256),
    "gfx90a": (1024, 128),
    "gfx942": (2048, 256),
    "gfx950": (4096, 256),
}
_OTHER_FLOPS_PER_CYCLE = (512, 256)


# Every estimate hashes it and reads it, and slots with cached properties would slow each read.
@attrs.frozen(kw_only=True, eq=False, slots=False)
class Hardware:
    model: str
    architecture: str  # "sm_90", "gfx942"
    multiprocessors: int
    warp_size: int
    shared_memory: int  # bytes that one program may use
    clock_hz: float
    bandwidth: float  # of device memory, in bytes a second
    cache_bytes: int  # of the last level

    @classmethod
    def of(cls, properties: Any, is_amd: bool) -> "Hardware":
        """From `torch.cuda.get_device_properties`."""
        return cls(
            model=properties.name,
            architecture=(
                properties.gcnArchName.split(":")[0] if is_amd else f"sm_{properties.major}{properties.minor}"
            ),
            multiprocessors=properties.multi_processor_count,
            warp_size=properties.warp_size,
            shared_memory=getattr(properties, "shared_memory_per_block_optin", 64 * 1024),
            clock_hz=getattr(properties, "clock_rate", H100.clock_hz / 1e3) * 1e3,
            bandwidth=_bandwidth(properties),
            cache_bytes=properties.L2_cache_size,
        )

    @cached_property
    def compute_capability(self) -> int:
        """90 for sm_90; 0 for cards that are not NVIDIA's."""
        return int(self.architecture[3:]) if self.architecture.startswith("sm_") else 0

    @cached_property
    def has_copy_engine(self) -> bool:
        """Whether boxes can be moved by TMA."""
        return self.compute_capability >= 90

    @cached_property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it ends (programmatic dependent launch)."""
        return self.compute_capability >= 90

    @cached_property
    def has_tf32(self) -> bool:
        return self.compute_capability >= 80

    @cached_property
    def matrix_flops(self) -> float:
        """Per second, on 16-bit operands."""
        return self._flops()[0] * self.multiprocessors * self.clock_hz

    @cached_property
    def vector_flops(self) -> float:
        """Per second, in fp32 without the matrix units."""
        return self._flops()[1] * self.multiprocessors * self.clock_hz

    def _flops(self) -> tuple[int, int]:
        return _FLOPS_PER_CYCLE.get(self.architecture, _OTHER_FLOPS_PER_CYCLE)


def _bandwidth(properties: Any) -> float:
    kilohertz = getattr(properties, "memory_clock_rate", 0)
    bits = getattr(properties, "memory_bus_width", 0)
    return 2 * kilohertz * 1e3 * bits / 8 or H100.bandwidth


# Stands in for figures that a driver does not report, and is the card that the interpreter imitates.
H100 = Hardware(
    model="NVIDIA H100 80GB HBM3",
    architecture="sm_90",
    multiprocessors=132,
    warp_size=32,
    shared_memory=227 * 1024,
    clock_hz=1.98e9,
    bandwidth=3.352e12,
    cache_bytes=50 * 2**20,
)
