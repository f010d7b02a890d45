"""The conditions that many solvers share, each with the reason that a refusal gives."""

from __future__ import annotations

from collections.abc import Callable

import miopen_py as mi
from solvers.rocm import gpus
from solvers.rocm.case import Case


class Need:
    def __init__(self, what: str, holds: Callable[[Case], object]) -> None:
        self.refusal, self.holds = mi.Refusal(f"needs {what}"), holds


def either(*words: object) -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} or {last}" if others else last


def direction(*names: str) -> Need:
    return Need(f"direction {either(*names)}", lambda case: case.direction in names)


def architecture(*names: str) -> Need:
    return Need(either(*names), lambda case: case.gpu.architecture in names)


def dtype(*words: str) -> Need:
    return Need(f"{either(*words)} throughout", lambda case: case.type in words)


def filter_of(height: int, width: int) -> Need:
    return Need(f"a {height}x{width} filter", lambda case: case.filter == (height, width))


def stride(*steps: int) -> Need:
    """The same along every axis."""
    return Need(f"stride {either(*steps)}", lambda case: min(case.stride) == max(case.stride) in steps)


def pad(amount: int) -> Need:
    return Need(f"pad {amount}", lambda case: min(case.pad) == max(case.pad) == amount)


FORWARD, BACKWARD, WEIGHTS = direction("fwd"), direction("bwd"), direction("wrw")
FORWARD_OR_BACKWARD = direction("fwd", "bwd")
XDL_GPU = architecture(*gpus.XDL)
FP32, FLOAT = dtype("FP32"), dtype("FP32", "FP16", "BF16")
TWO_D = Need("a 2D problem", lambda case: case.rank == 2)
THREE_D = Need("a 3D problem", lambda case: case.rank == 3)
DEFAULT_LAYOUT = Need("the NCHW layout", lambda case: case.default_layout)
CHANNELS_LAST = Need("the NHWC layout", lambda case: case.channels_last)
EITHER_LAYOUT = Need("NCHW or NHWC throughout", lambda case: case.default_layout or case.channels_last)
UNGROUPED = Need("one group", lambda case: case.groups == 1)
UNDILATED = Need("dilation 1", lambda case: max(case.dilation) == 1)
NO_CASTS = Need("tensors with no cast", lambda case: not case.any_cast)
NO_XNACK = Need("XNACK off", lambda case: not case.gpu.xnack)
USUAL_FP16 = Need("the usual FP16 arithmetic, not gfx90a's alternate", lambda case: not case.alternate_fp16)
FITS = Need(
    "under 2^31 elements in each image and filter",
    lambda case: all(tensor.channels * tensor.area < 2**31 for tensor in case.tensors),
)
SMALL = Need("each tensor under 2 GiB", lambda case: all(tensor.nbytes < 2**31 for tensor in case.tensors))
EQUAL_STRIDES = Need("equal strides", lambda case: len(set(case.stride)) == 1)
EQUAL_PADS = Need("equal pads", lambda case: len(set(case.pad)) == 1)
OLDER_KERNEL = (
    Need("another GPU: it is disabled on gfx942", lambda case: case.gpu.architecture != "gfx942"),
    DEFAULT_LAYOUT,
    FLOAT,
)
