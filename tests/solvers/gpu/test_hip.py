"""The launch path of AMD cards, against a library that only records what it is given."""

import ctypes
import re
import struct
import subprocess

import pytest
import torch

import gpu_cases
import miopen_py as mi
from gpu_cards import CARDS
from solvers.gpu.device import hip_driver
from solvers.gpu.device.binding import HipKernel
from solvers.gpu.device.compiler import Build
from solvers.gpu.device.program import slots_of

STUB = """
#include <string.h>
typedef unsigned u;
char name[64], magic[4];
long launched[9];
void **parameters;
int status;
const char *hipGetErrorString(int error) { return "too many resources"; }
int hipModuleLoadData(long *module, char *image) { memcpy(magic, image, 4); *module = 1L << 40; return 0; }
int hipModuleGetFunction(long *function, long module, char *wanted) {
    strcpy(name, wanted);
    *function = module + 1;
    return 0;
}
int hipModuleLaunchKernel(long f, u gx, u gy, u gz, u bx, u by, u bz, u shared, long stream,
                          void **p, void *e) {
    long given[] = {f, gx, gy, gz, bx, by, bz, shared, stream};
    memcpy(launched, given, sizeof given);
    parameters = p;
    return e ? 1 : status;
}
"""
LAYER = mi.ConvProblem(n=2, c=32, k=32, size=(9, 9), filter=3, dtype="fp16", layout="NHWC").fuse(bias=True)
STREAM = 0x7F00_0000_1230


@pytest.fixture
def stub(tmp_path, monkeypatch):
    path = tmp_path / "libamdhip64.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", path, "-"], input=STUB, text=True, check=True)
    library = ctypes.CDLL(str(path))
    monkeypatch.setattr(hip_driver, "library", hip_driver.library.__wrapped__)
    monkeypatch.setattr("triton.backends.amd.driver._get_path_to_hip_runtime_dylib", lambda: str(path))
    return library


def bound(card):
    handle = gpu_cases.imaginary(card)
    option = gpu_cases.options(handle, "GpuImplicitGemmFwd", LAYER)[0]
    launch = gpu_cases.program(handle, option, LAYER).launches[-1]
    binary, slots = Build(launch.kernel, card).compile(), slots_of(LAYER)
    tensors = {name: torch.zeros(8) for name in slots if name not in LAYER.scalars}
    values = [*tensors.values(), 2.5, -0.75]
    call = HipKernel(binary).bind(launch, {**slots, "prepared": slots["workspace"]})
    return launch, binary, tensors, lambda: call(values, STREAM)


@pytest.mark.parametrize(("architecture", "warp_size"), [("gfx942", 64), ("gfx1100", 32)])
def test_a_launch_passes_what_the_binary_declares(stub, architecture, warp_size):
    launch, binary, tensors, call = bound(CARDS[architecture])
    call()
    assert (ctypes.c_char * 4).in_dll(stub, "magic").raw == b"\x7fELF"
    assert (ctypes.c_char * 64).in_dll(stub, "name").value.decode() == launch.function.__name__
    extents = [launch.programs, 1, 1, warp_size * launch.warps, 1, 1, binary.metadata.shared]
    assert list((ctypes.c_long * 9).in_dll(stub, "launched")) == [2**40 + 1, *extents, STREAM]

    declared = re.findall(r"\.size: +(\d+)\s+\.value_kind: +(global_buffer|by_value)", binary.asm["amdgcn"])
    table = ctypes.POINTER(ctypes.c_void_p).in_dll(stub, "parameters")
    passed = [(kind, ctypes.string_at(table[i], int(size))) for i, (size, kind) in enumerate(declared)]
    addresses = [int.from_bytes(raw, "little") for kind, raw in passed if kind == "global_buffer"]
    assert {tensors[name].data_ptr() for name in ("out", "bias")} <= set(addresses)
    assert addresses[-2:] == [0, 0] and all(addresses[:-2])
    assert struct.pack("ff", 2.5, -0.75) in b"".join(raw for kind, raw in passed if kind == "by_value")


def test_an_error_of_the_runtime_is_named(stub):
    *_, call = bound(CARDS["gfx942"])
    ctypes.c_int.in_dll(stub, "status").value = 701
    with pytest.raises(mi.SolverError, match="HIP error 701: too many resources"):
        call()
