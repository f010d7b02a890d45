"""The host's processor, as a handle sees it."""

from __future__ import annotations

import functools
import platform
import re
from collections.abc import Mapping
from pathlib import Path

import miopen_py as mi
from solvers.cpu.jit.cache import kernel_cache, llvmlite_version, source_digest
from solvers.cpu.jit.isa import Isa, host_isa
from solvers.cpu.runtime import CpuRuntime

LANES_VARIABLE = "MIOPEN_PY_CPU_LANES"

# Nominal figures of one core. A WTI is a ratio of two times that both use them.
CYCLES_PER_MS = 3.2e6
MEMORY_BYTES_PER_CYCLE = 6.0
_FMA_UNITS = 2


class CpuTarget(mi.Target):
    family = "cpu"

    def __init__(self, request: mi.TargetRequest, isa: Isa) -> None:
        self.isa, self.lanes, self.threads = isa, isa.lanes, request.threads
        self.macs_per_cycle = _FMA_UNITS * isa.lanes  # of one core
        bundled = tuple(directory / "cpu" for directory in request.bundled_caches)
        self._runtime = CpuRuntime(kernel_cache(isa, request.cache_dir / "cpu", bundled), request.threads)

    @functools.cached_property
    def identity(self) -> mi.Identity:
        model, architecture = _model_name(), f"{self.isa.name}x{self.lanes}"
        name = f"cpu:{model}:{architecture}:{self.threads}t"
        return mi.Identity(name=name, architecture=architecture, model=model, units=self.threads)

    @property
    def versions(self) -> Mapping[str, str]:
        return {"llvmlite": llvmlite_version(), "kernels": source_digest()}

    @property
    def runtime(self) -> CpuRuntime:
        return self._runtime

    def traffic_cycles(self, problem: mi.Problem) -> float:
        """Like all counts of cycles, summed over the threads."""
        return problem.traffic / MEMORY_BYTES_PER_CYCLE

    def arithmetic_cycles(self, problem: mi.Problem) -> float:
        return problem.flops / (2 * self.macs_per_cycle)

    def ideal_ms(self, problem: mi.Problem) -> float:
        return max(self.arithmetic_cycles(problem), self.traffic_cycles(problem)) / (
            self.threads * CYCLES_PER_MS
        )


def open_target(request: mi.TargetRequest) -> CpuTarget:
    if request.name != "cpu":
        raise mi.BadSetting(f"the CPU target is named 'cpu', not {request.name!r}")
    isa = host_isa()
    if isa is None:
        raise mi.BadSetting(f"the CPU kernels need x86-64 or AArch64, not {platform.machine()}")
    lanes = request.environ.get(LANES_VARIABLE, "").strip()
    if lanes not in ("", "4", "8", "16"):
        raise mi.BadSetting(f"{LANES_VARIABLE} must be 4, 8 or 16, not {lanes!r}")
    return CpuTarget(request, isa.with_lanes(int(lanes)) if lanes else isa)


@functools.cache
def _model_name() -> str:
    """The first processor's name. Virtual machines blur it, so its family and model follow."""
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as file:
            first = file.read(4096).split("\n\n")[0]
    except OSError:
        first = ""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))
    words = [fields.get(key, "") for key in ("model name", "cpu family", "model", "CPU part")]
    name = re.sub(r"\((R|TM)\)|@.*?Hz", "", " ".join(words))
    return "-".join(re.findall(r"\w+", name)) or platform.machine()
