"""The solvers for GPUs, written in Triton. PyTorch and Triton load on first use."""

import importlib.util
from typing import Any

import miopen_py as mi


def open_target(request: mi.TargetRequest) -> mi.Target:
    _require_extra()
    from solvers.gpu.device.target import open_gpu

    return open_gpu(request)


def __getattr__(name: str) -> Any:
    if name != "SOLVERS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _require_extra()
    from solvers.gpu import conv
    from solvers.gpu.embedding import solvers as embedding
    from solvers.gpu.ops import solvers as ops

    return (*conv.SOLVERS, *embedding.SOLVERS, *ops.SOLVERS)


def _require_extra() -> None:
    missing = [package for package in ("torch", "triton") if importlib.util.find_spec(package) is None]
    if missing:
        raise mi.Error(f"the gpu target needs {' and '.join(missing)}: pip install 'miopen-py[gpu]'")
