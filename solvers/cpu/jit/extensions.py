"""The dot-product and matrix instructions that this process may use, by LLVM's names for them."""

from __future__ import annotations

import functools

from miopen_py.internal import no_fork, processor_name
from solvers.cpu.jit import system
from solvers.cpu.jit.isa import host_isa


@functools.cache
def host_has(feature: str) -> bool:
    isa = host_isa()
    if isa is not None and isa.is_x86:
        return bool(_x86_features().get(feature)) and (feature != "amx-tile" or system.may_use_tiles())
    return isa is not None and system.arm_has(feature)


@functools.cache
def host_is_amd() -> bool:
    return "AMD" in processor_name()


@functools.cache
def _x86_features() -> dict[str, bool]:
    with no_fork:
        import llvmlite.binding as llvm  # NumPy's list lacks AMX

        return dict(llvm.get_host_cpu_features())
