"""What is known of the kernels' results on a card that the project's own tests have not run on."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from miopen_py.internal import tolerating
from solvers.gpu.device.cache import publish
from solvers.gpu.device.compiler import Build
from solvers.gpu.device.hardware import TRITON_RELEASE, Hardware
from solvers.gpu.device.launch import Kernel

# Where `make test-gpu` has passed: architectures, each with a release of Triton.
_PROVEN = {("sm_90", (3, 6))}


def is_proven(hardware: Hardware) -> bool:
    return (hardware.architecture, TRITON_RELEASE) in _PROVEN


class Verdicts:
    """A pass belongs to each kernel of a solution. A fault belongs to them together: any may be to blame.

    Each is a file that is named as the binaries are, so another card, Triton or source starts afresh.
    """

    def __init__(self, directory: Path, hardware: Hardware) -> None:
        self._directory, self._hardware = directory, hardware
        self._names: dict[Kernel, str] = {}
        self._known: dict[str, str] = {}

    def fault(self, kernels: Collection[Kernel]) -> str | None:
        return self._read(self._joint_name(kernels))

    def have_passed(self, kernels: Collection[Kernel]) -> bool:
        return all(self._read(f"{self._name(kernel)}.passed") is not None for kernel in kernels)

    def record(self, kernels: Collection[Kernel], fault: str) -> None:
        """An empty fault is a pass."""
        names = [self._joint_name(kernels)] if fault else [f"{self._name(k)}.passed" for k in kernels]
        for name in names:
            self._known[name] = fault
            with tolerating(OSError):  # the kernel cache warns of such a directory
                publish(self._directory / name, fault.encode())

    def _name(self, kernel: Kernel) -> str:
        if kernel not in self._names:
            self._names[kernel] = Build(kernel, self._hardware).name
        return self._names[kernel]

    def _joint_name(self, kernels: Collection[Kernel]) -> str:
        names = sorted(set(map(self._name, kernels)))
        return f"{hashlib.sha256(' '.join(names).encode()).hexdigest()[:32]}.failed"

    def _read(self, name: str) -> str | None:
        if name not in self._known:
            with tolerating(OSError):
                self._known[name] = (self._directory / name).read_text("utf-8", "replace")
        return self._known.get(name)
