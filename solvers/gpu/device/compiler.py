"""Compiling a kernel for a card, which need not be present."""

import atexit
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from miopen_py.internal import no_fork, tolerating, uninterrupted
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.launch import Kernel


@cache
def source_digest(folder: str) -> str:
    """Of the Python files in the folders of this package that match a pattern."""
    sources = sorted(Path(__file__).parent.parent.glob(f"{folder}/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


@cache
def _secure_triton_cache() -> None:
    """Triton compiles only through a cache of its own, in the home directory, which may be read-only."""
    with tolerating(OSError):
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        if os.access(triton.knobs.cache.dir, os.W_OK):
            return
    stand_in = tempfile.TemporaryDirectory(prefix="miopen-py-triton-")
    atexit.register(stand_in.cleanup)
    triton.knobs.cache.dir = stand_in.name


class Build:
    """One kernel for one architecture."""

    def __init__(self, kernel: Kernel, hardware: Hardware) -> None:
        names = kernel.function.arg_names
        is_gluon = getattr(kernel.function, "is_gluon", bool)()  # an interpreted function has no such method
        self.source = (GluonASTSource if is_gluon else ASTSource)(
            kernel.function,
            signature=dict(zip(names, (*kernel.signature, "constexpr"), strict=True)),
            constexprs={**dict(kernel.constants), (len(names) - 1,): hardware.overlaps_launches},
            attrs={path: [["tt.divisibility", multiple]] for path, multiple in kernel.multiples},
        )
        self._options = {**dict(kernel.options), "enable_fp_fusion": True}
        if hardware.compute_capability:
            self._target = GPUTarget("cuda", hardware.compute_capability, hardware.warp_size)
            self._options["launch_pdl"] = hardware.overlaps_launches
        else:
            self._target = GPUTarget("hip", hardware.architecture, hardware.warp_size)
            self._options.pop("maxnreg", None)
        # Triton's own hash of a function depends on which others the process has hashed before.
        inputs = (triton.__version__, self._target, self._options, source_digest("*/kernels"), kernel)
        self.name = f"{self.source.name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"

    def compile(self) -> Any:
        """Stopped halfway, Triton would keep a placeholder for the hash of a function's source."""
        return uninterrupted(self._compile)

    def _compile(self) -> Any:
        with no_fork:
            _secure_triton_cache()
            return triton.compile(self.source, target=self._target, options=self._options)
