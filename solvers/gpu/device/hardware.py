"""The figures of a card that solvers plan and estimate with."""

from typing import Any, NamedTuple

import attrs
import triton

from miopen_py.internal import cached

# Dense 16-bit matrix FLOP per multiprocessor and cycle, and plain fp32 FLOP, from the vendors' data sheets.
# On a Radeon, a multiprocessor is a pair of compute units.
_FLOPS_PER_CYCLE = {
    "sm_70": (1024, 128),
    "sm_75": (1024, 128),
    "sm_80": (2048, 128),
    "sm_86": (1024, 256),
    "sm_89": (1024, 256),
    "sm_90": (4096, 256),
    "sm_100": (8192, 256),
    "sm_103": (8192, 256),
    "sm_120": (1024, 256),
    "gfx908": (1024, 128),
    "gfx90a": (1024, 128),
    "gfx942": (2048, 256),
    "gfx950": (4096, 256),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151"), (1024, 256)),
    **dict.fromkeys(("gfx1200", "gfx1201"), (2048, 256)),
}
_OTHER_FLOPS_PER_CYCLE = (512, 256)
_AMD_WITH_MATRIX_UNITS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


class _Memory(NamedTuple):
    bandwidth: float
    cache_bytes: int
    shared_memory: int = 64 * 1024


# Of each architecture's usual card. ROCm reports neither the data rate of its memory nor its Infinity Cache.
_AMD_MEMORY = {
    "gfx942": _Memory(5.3e12, 256 * 2**20),
    "gfx950": _Memory(8e12, 256 * 2**20, 160 * 1024),
    "gfx1030": _Memory(512e9, 128 * 2**20),
    "gfx1100": _Memory(960e9, 96 * 2**20),
    "gfx1101": _Memory(624e9, 64 * 2**20),
    "gfx1102": _Memory(288e9, 32 * 2**20),
    "gfx1151": _Memory(256e9, 32 * 2**20),
    "gfx1200": _Memory(320e9, 32 * 2**20),
    "gfx1201": _Memory(640e9, 64 * 2**20),
}
TRITON_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))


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
        architecture = (
            properties.gcnArchName.split(":")[0] if is_amd else f"sm_{properties.major}{properties.minor}"
        )
        memory = _AMD_MEMORY.get(architecture) or _reported_memory(properties)
        return cls(
            model=properties.name,
            architecture=architecture,
            multiprocessors=properties.multi_processor_count,
            warp_size=properties.warp_size,
            clock_hz=getattr(properties, "clock_rate", H100.clock_hz / 1e3) * 1e3,
            **memory._asdict(),
        )

    @cached
    def compute_capability(self) -> int:
        """90 for sm_90; 0 for cards that are not NVIDIA's."""
        return int(self.architecture[3:]) if self.architecture.startswith("sm_") else 0

    @cached
    def has_copy_engine(self) -> bool:
        """Whether boxes can be moved by TMA."""
        return self.compute_capability >= 90

    @cached
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it ends (programmatic dependent launch)."""
        return self.compute_capability >= 90

    @cached
    def has_tf32(self) -> bool:
        return self.compute_capability >= 80

    @cached
    def uses_matrix_units(self) -> bool:
        """Whether Triton's products do. Below sm_80 only the vendor's library reaches them."""
        return self.compute_capability >= 80 or self.architecture.startswith(_AMD_WITH_MATRIX_UNITS)

    @cached
    def has_int8_products(self) -> bool:
        return not 0 < self.compute_capability < 80

    @cached
    def chains_products(self) -> bool:
        """Whether one step of a pipelined loop may add several products to the same sums (triton#10821)."""
        return not 100 <= self.compute_capability < 120 or TRITON_RELEASE >= (3, 9)

    def pipeline_buffers(self, stages: int) -> int:
        """How many steps' operands a loop of that many stages holds in shared memory."""
        return stages if self.compute_capability else max(stages - 1, 1)

    @cached
    def matrix_flops(self) -> float:
        """The card's peak per second, on 16-bit operands with fp32 sums, which halve a GeForce's rate."""
        return self._flops()[0] * self.multiprocessors * self.clock_hz / (2 if "GeForce" in self.model else 1)

    @cached
    def product_flops(self) -> float:
        """As much of that peak as is open to our own kernels."""
        return self.matrix_flops if self.uses_matrix_units else self.vector_flops

    @cached
    def vector_flops(self) -> float:
        """Per second, in fp32 without the matrix units."""
        return self._flops()[1] * self.multiprocessors * self.clock_hz

    def _flops(self) -> tuple[int, int]:
        return _FLOPS_PER_CYCLE.get(self.architecture, _OTHER_FLOPS_PER_CYCLE)


def _reported_memory(properties: Any) -> _Memory:
    kilohertz = getattr(properties, "memory_clock_rate", 0)
    bits = getattr(properties, "memory_bus_width", 0)
    shared = getattr(properties, "shared_memory_per_block_optin", 64 * 1024)
    return _Memory(2 * kilohertz * 1e3 * bits / 8 or H100.bandwidth, properties.L2_cache_size, shared)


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
