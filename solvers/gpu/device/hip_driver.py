"""The few calls of AMD's runtime that load and launch a kernel."""

import ctypes
from ctypes import byref, c_char_p, c_uint, c_void_p
from functools import cache
from typing import Any

import miopen_py as mi


@cache
def library() -> Any:
    """The copy that PyTorch has loaded, which may not be the system's."""
    from triton.backends.amd.driver import _get_path_to_hip_runtime_dylib

    hip = ctypes.CDLL(_get_path_to_hip_runtime_dylib())
    hip.hipGetErrorString.restype = c_char_p
    # The function; the grid, the block and the shared bytes; the stream, the parameters, and no extras.
    hip.hipModuleLaunchKernel.argtypes = (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
    return hip


def check(status: int) -> None:
    if status:
        raise mi.SolverError(f"HIP error {status}: {library().hipGetErrorString(status).decode()}")


def load_function(hsaco: bytes, name: str) -> c_void_p:
    """Onto the calling thread's card, for the rest of the process's life."""
    module, function = c_void_p(), c_void_p()
    check(library().hipModuleLoadData(byref(module), hsaco))
    check(library().hipModuleGetFunction(byref(function), module, name.encode()))
    return function
