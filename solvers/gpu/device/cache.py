"""Compiled kernels on disk. Unlike Triton's own cache, it can be moved, and it notices damage."""

import hashlib
import os
import threading
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from triton.compiler import CompiledKernel

import miopen_py as mi
from miopen_py.internal import reraise_interruption
from solvers.gpu.device.compiler import Build

_PARTS = (".json", ".cubin", ".hsaco")  # Triton's metadata, and the binary of either vendor


class KernelCache:
    """An entry is its parts and an index, written last, that holds each part's suffix and digest."""

    def __init__(self, directory: Path, read_only: Sequence[Path] = ()) -> None:
        self.directory = directory
        self._searched = (*read_only, directory)
        self._warned = False

    def load(self, build: Build) -> Any | None:
        for directory in self._searched:
            index = directory / f"{build.name}.index"
            if not os.path.exists(index):
                continue
            parts = [path for suffix in _PARTS if (path := index.with_suffix(suffix)).exists()]
            try:
                if index.read_bytes() == _index((part.suffix, part.read_bytes()) for part in parts):
                    return CompiledKernel(build.source, {part.name: str(part) for part in parts}, build.name)
                self._warn_once(f"the kernel cache in {directory} is damaged; compiling again")
            except OSError as error:
                reraise_interruption(error)
                self._warn_once(f"cannot read the kernel cache in {directory}: {error.strerror}")
        return None

    def store(self, build: Build, compiled: Any) -> None:
        files = {Path(name).suffix: Path(path) for name, path in compiled.metadata_group.items()}
        try:
            parts = {suffix: files[suffix].read_bytes() for suffix in _PARTS if suffix in files}
            for suffix, content in {**parts, ".index": _index(parts.items())}.items():
                publish(self.directory / f"{build.name}{suffix}", content)
        except OSError as error:
            reraise_interruption(error)
            self._warn_once(f"cannot keep compiled kernels in {self.directory}: {error.strerror}")

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(message, mi.PerformanceWarning, stacklevel=3)


def publish(path: Path, content: bytes) -> None:
    """No reader ever sees a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}.tmp")
    draft.write_bytes(content)
    draft.replace(path)


def _index(parts: Iterable[tuple[str, bytes]]) -> bytes:
    return "".join(f"{suffix} {hashlib.sha256(content).hexdigest()}\n" for suffix, content in parts).encode()
