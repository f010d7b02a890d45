"""All that generated code needs of the operating system, and so all that differs between systems."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import time
from pathlib import Path
from typing import Any

from miopen_py.internal import sysctl
from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int, Value

_PAGE_EXECUTE_READ = 0x20
_WINDOWS_1970 = 116_444_736 * 10**9  # in its clock's ticks of 100 ns
_WINDOWS_OPENMP = ("libiomp5md.dll", "libomp.dll", "libomp140.x86_64.dll")
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's process flags
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
# Linux's AT_HWCAP or AT_HWCAP2 with a bit of it, and macOS's name.
_ARM_FEATURES = {"dotprod": (16, 20, "FEAT_DotProd"), "bf16": (26, 14, "FEAT_BF16")}


def private_memory(size: int) -> mmap.mmap:
    """Zeroed pages, which a forked child does not share."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def allows_executable_memory() -> bool:
    size = ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        kernel, reserve_and_commit, read_write, release = ctypes.WinDLL("kernel32"), 0x3000, 0x04, 0x8000
        kernel.VirtualAlloc.restype = ctypes.c_void_p
        page = ctypes.c_void_p(kernel.VirtualAlloc(None, size, reserve_and_commit, read_write))
        allowed = kernel.VirtualProtect(page, size, _PAGE_EXECUTE_READ, ctypes.byref(ctypes.c_uint32()))
        kernel.VirtualFree(page, ctypes.c_size_t(0), release)
        return bool(allowed)
    with private_memory(mmap.PAGESIZE) as memory:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        return not ctypes.CDLL(None).mprotect(address, size, mmap.PROT_READ | mmap.PROT_EXEC)


def yield_function() -> Any:
    """The C function that gives a thread's core to another thread."""
    if sys.platform == "win32":
        return ctypes.WinDLL("kernel32").SwitchToThread
    return ctypes.CDLL(None).sched_yield


def clock_function() -> Any:
    """The C function for `read_clock`."""
    if sys.platform == "win32":
        return ctypes.WinDLL("kernel32").GetSystemTimePreciseAsFileTime
    return ctypes.CDLL(None).clock_gettime


def read_clock(k: Builder, function: Pointer) -> Int:
    """Nanoseconds. Only differences mean anything."""
    now = k.stack(2, "word")
    if sys.platform == "win32":
        k.call_c(function.ref, "void", now)
        return (now.word(0) - _WINDOWS_1970) * 100
    k.call_c(function.ref, "void", Value(k, "i32", str(time.CLOCK_MONOTONIC)), now)
    return now.word(0) * 10**9 + now.word(1)


def openmp_of(extension: str) -> Any:
    """The OpenMP runtime that a loaded extension module calls, as a library. None if there is none."""
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        return next((ctypes.PyDLL(name, handle=find(name)) for name in _WINDOWS_OPENMP if find(name)), None)
    # A library's handle also reaches those that it depends on.
    linked, everywhere = ctypes.PyDLL(extension, mode=os.RTLD_NOLOAD), ctypes.PyDLL(None)
    if not hasattr(linked, "omp_get_max_threads"):
        return None
    own, first = (getattr(library, "GOMP_parallel", None) for library in (linked, everywhere))
    addresses = {ctypes.cast(function, ctypes.c_void_p).value for function in (own, first) if function}
    # On Linux a runtime in LD_PRELOAD replaces it, as PyTorch's tuning guide advises for Intel's.
    return everywhere if sys.platform == "linux" and len(addresses) > 1 else linked


def is_forked() -> bool:
    """Whether this process is a copy of another, even one made before this module was imported."""
    if sys.platform != "linux":
        return False
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & _FORKED_WITHOUT_EXEC)


def helper_functions() -> dict[str, int]:
    """The addresses of those that LLVM calls unasked. Windows has a stack frame of several pages probed."""
    if sys.platform == "win32":
        return {"__chkstk": ctypes.cast(ctypes.WinDLL("ntdll")["__chkstk"], ctypes.c_void_p).value or 0}
    return {}


def may_use_tiles() -> bool:
    """Linux saves AMX's registers only for a process that has asked, and may refuse."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0


def arm_has(feature: str) -> bool:
    if feature not in _ARM_FEATURES:
        return False
    entry, bit, name = _ARM_FEATURES[feature]
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)
    return sysctl(f"hw.optional.arm.{name}") == "1"
