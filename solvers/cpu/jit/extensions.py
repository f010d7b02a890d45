"""The dot-product and matrix instructions that this process may use, by LLVM's names for them."""

from __future__ import annotations

import ctypes
import functools
import sys

from miopen_py.internal import no_fork
from solvers.cpu.jit.isa import host_isa

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_ARM_BITS = {"dotprod": (16, 20), "bf16": (26, 14)}  # Linux's AT_HWCAP or AT_HWCAP2, and a bit of it


@functools.cache
def host_has(feature: str) -> bool:
    isa = host_isa()
    if isa is not None and isa.is_x86:
        return bool(_x86_features().get(feature)) and (feature != "amx-tile" or _may_use_tiles())
    if isa is None or sys.platform != "linux" or feature not in _ARM_BITS:
        return False
    entry, bit = _ARM_BITS[feature]
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)


@functools.cache
def _x86_features() -> dict[str, bool]:
    with no_fork:
        import llvmlite.binding as llvm  # NumPy's list lacks AMX

        return dict(llvm.get_host_cpu_features())


def _may_use_tiles() -> bool:
    """Linux saves the tile registers only for a process that has asked, and may refuse."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0
