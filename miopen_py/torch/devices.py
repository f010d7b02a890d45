"""The handle that serves a device, and that device's settings."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from miopen_py.contracts.host import HostRuntime
from miopen_py.handle import Handle, twin
from miopen_py.system import cpu_quota

_CPU = torch.device("cpu")
_VENDOR = frozenset(["CpuVendor"])  # so that a tuned model is never slower than before


def handle_for(given: Handle | None, device: torch.device) -> Handle | None:
    """`given` if it serves this device. Without one: a handle that follows PyTorch's settings."""
    if given is None:
        return _following_pytorch(device)
    return twin(given, requested=_VENDOR) if device_of(given) == device else None


def why_unserved(given: Handle | None, device: torch.device) -> str:
    return f"{'the handle has' if given else 'there are'} no kernels for {device}"


def is_host(handle: Handle) -> bool:
    """Whether its solutions take NumPy arrays."""
    return HostRuntime in type(handle.target.runtime).__mro__  # an abstract class is slow to ask


def device_of(handle: Handle) -> torch.device:
    runtime: Any = handle.target.runtime
    return _CPU if is_host(handle) else runtime.device


def _following_pytorch(device: torch.device) -> Handle | None:
    deterministic = torch.are_deterministic_algorithms_enabled()
    if device.type == "cpu":
        return _default("cpu", _within_quota(torch.get_num_threads()), deterministic, False)
    if device.type == "cuda":
        cudnn = torch.backends.cudnn
        tf32 = cudnn.conv.fp32_precision == "tf32"  # unset, it reads as the more general setting
        return _default(f"gpu:{device.index}", None, deterministic or cudnn.deterministic, tf32)
    return None


@cache
def _within_quota(threads: int) -> int:
    return min(threads, cpu_quota() or threads)


@cache
def _default(target: str, threads: int | None, deterministic: bool, tf32: bool) -> Handle:
    accuracy = "tf32" if tf32 else "standard"
    handle = Handle(target, threads=threads, deterministic=deterministic, accuracy=accuracy)
    return twin(handle, requested=_VENDOR)


def give_back(handle: Handle) -> None:
    """After large temporaries: glibc keeps them in its heap, where no larger array can use them."""
    if is_host(handle) and sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def autocast_type(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
