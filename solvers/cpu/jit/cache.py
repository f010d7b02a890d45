"""Compiled kernels: once in each process, and as object files on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import warnings
from pathlib import Path

import miopen_py as mi
from miopen_py.internal import HostError, no_fork, uninterrupted
from solvers.cpu.jit import system
from solvers.cpu.jit.isa import Isa
from solvers.cpu.jit.kernel import Kernel, Routine

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def source_digest() -> str:
    """Changes with any code that generates kernels, so a cache key needs no IR."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def llvmlite_version() -> str:
    import llvmlite  # the bare package, which does not load LLVM

    return str(llvmlite.__version__)


class KernelCache:
    """The kernels of one instruction set and one directory. Get it from `kernel_cache`."""

    def __init__(self, isa: Isa, directory: Path, bundled: tuple[Path, ...]) -> None:
        self._isa, self._directory, self._bundled = isa, directory, bundled
        self._addresses: dict[Kernel, tuple[int, ...]] = {}
        self._warned = False

    def address(self, routine: Routine) -> int:
        """Where a routine of a loaded kernel starts."""
        return self._addresses[routine.kernel][routine.index]

    def load(self, kernel: Kernel) -> bool:
        """Make the kernel runnable. True if that took a compile."""
        # Neither an exception from a signal handler nor a fork may find LLVM in the middle of its work.
        return kernel not in self._addresses and uninterrupted(functools.partial(self._load, kernel))

    def _load(self, kernel: Kernel) -> bool:
        with no_fork:
            if kernel in self._addresses:
                return False
            _check_executable_memory()
            from solvers.cpu.jit import compiler

            name = self._file_name(kernel)
            cached = self._read(name)
            code = cached or compiler.object_code(kernel, self._isa)
            self._addresses[kernel] = compiler.load(code, len(kernel.emitters), self._isa)
            if not cached:
                self._write(name, code)
            return not cached

    def _file_name(self, kernel: Kernel) -> str:
        key = f"{kernel} {self._isa} {sys.platform} {source_digest()} {llvmlite_version()}"
        return hashlib.sha256(key.encode()).hexdigest()[:32] + ".kernel"

    def _read(self, name: str) -> bytes | None:
        for directory in (*self._bundled, self._directory):
            path = directory / name
            try:
                content = path.read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                self._warn(f"cannot read {path} ({error.strerror}); compiling the kernel again")
                continue
            checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _checksum(name, code):
                return code
            self._warn(f"{path} is damaged; compiling the kernel again")
        return None

    def _write(self, name: str, code: bytes) -> None:
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            _write_atomically(self._directory / name, _checksum(name, code) + code)
        except OSError as error:
            # Windows refuses to replace the file while another process reads the same kernel from it.
            if isinstance(error, PermissionError) and self._read(name):
                return
            self._warn(f"cannot write to {self._directory} ({error.strerror}); kernels will not be kept")

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"kernel cache: {message}", mi.Warning, stacklevel=2)


@functools.cache
def kernel_cache(isa: Isa, directory: Path, bundled: tuple[Path, ...] = ()) -> KernelCache:
    return KernelCache(isa, directory, bundled)


def _check_executable_memory() -> None:
    """LLVM ignores a refusal, and the first call would crash. Not cached: a sandbox may begin later."""
    if not system.allows_executable_memory():
        raise HostError(
            "the CPU kernels are generated at run time, but this process is forbidden to make memory "
            "executable (as by systemd's MemoryDenyWriteExecute, or SELinux without execmem)"
        )


def _checksum(name: str, code: bytes) -> bytes:
    """Covers the name too: another kernel's file would read the wrong arguments."""
    return hashlib.sha256(name.encode() + code).digest()


def _write_atomically(path: Path, content: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.chmod(temporary, 0o644)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
