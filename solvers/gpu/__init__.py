"""The solvers for GPUs, written in Triton. PyTorch and Triton load on first use."""

import importlib.util
from typing import Any

import miopen_py as mi


def open_target(request: mi.TargetRequest) -> mi.Target:
    _require_extra()
    from solvers.gpu.target import open_gpu

    return open_gpu(request)


def __getattr__(name: str) -> Any:
    if name != "SOLVERS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _require_extra()
    from solvers.gpu import conv
    from solvers.gpu.conv import sums
    from solvers.gpu.embedding import solvers as embedding
    from solvers.gpu.ops import solvers as ops

    return (*conv.SOLVERS, *sums.SOLVERS, *embedding.SOLVERS, *ops.SOLVERS)


def _require_extra() -> None:
    if importlib.util.find_spec("torch") is None:
        raise mi.Error("the gpu target needs PyTorch: pip install '.[gpu]' in miopen-py's folder")
    if importlib.util.find_spec("triton") is None:
        raise mi.Error(
            "the gpu target needs Triton, which PyTorch's Linux builds for CUDA and ROCm bring: install the "
            "one for your card from https://pytorch.org (PyPI's triton would overwrite ROCm's)"
        )
