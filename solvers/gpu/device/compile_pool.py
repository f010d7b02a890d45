"""Filling the kernel cache from several processes: Triton's front end holds the interpreter lock."""

import importlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from triton.runtime import JITFunction

from miopen_py.internal import no_fork, tolerating, unpinned
from solvers.gpu.device.cache import KernelCache
from solvers.gpu.device.compiler import Build
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.launch import Kernel

_WORKER = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import work; work(sys.argv[1])"


def fill_cache(kernels: Sequence[Kernel], hardware: Hardware, directory: Path, processes: int) -> None:
    """Best effort: the caller compiles whatever is still missing, and so sees any error itself."""
    with tempfile.TemporaryDirectory() as queue, ExitStack() as ending:
        for index, kernel in enumerate(kernels):
            with Path(queue, f"{index}.job").open("wb") as job:
                _Pickler(job).dump((kernel, hardware, directory))
        command = [sys.executable, "-c", _WORKER, queue, *sys.path]
        silent: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        workers = []
        with no_fork, unpinned(), tolerating(OSError):  # the system may have no more processes to give
            for _ in range(processes):
                workers.append(worker := ending.enter_context(subprocess.Popen(command, **silent)))
                ending.callback(worker.kill)  # if an exception cuts the wait short
        for worker in workers:
            worker.wait()


def work(queue: str) -> None:
    for job in Path(queue).glob("*.job"):
        with tolerating(Exception):
            claimed = job.rename(job.with_suffix(".claimed"))  # fails if another worker was first
            kernel, hardware, directory = pickle.loads(claimed.read_bytes())
            build = Build(kernel, hardware)
            KernelCache(directory).store(build, build.compile())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, JITFunction):
            return _import_function, (value.__module__, value.__name__)
        return NotImplemented


def _import_function(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
