"""The conditions that many solvers share, each with the reason that a refusal gives."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping

import miopen_py as mi
from miopen_py.internal import ReleaseName, Rocm
from solvers.rocm import gpus
from solvers.rocm.case import Case
from solvers.rocm.releases import ALWAYS, NEVER


class Need:
    """It binds from the release `since` to the one before `until`. A `guessed` one never drops a record."""

    def __init__(
        self,
        what: str,
        holds: Callable[[Case], object],
        *,
        since: Rocm = ALWAYS,
        until: Rocm = NEVER,
        guessed: bool = False,
    ) -> None:
        self.what, self.refusal, self.holds = what, mi.Refusal(f"needs {what}"), holds
        self.since, self.until, self.guessed = since, until, guessed

    @classmethod
    def never(cls, reason: str) -> Need:
        need = cls("", lambda case: False)
        need.refusal = mi.Refusal(reason)
        return need

    def only(self, *, since: Rocm = ALWAYS, until: Rocm = NEVER, guessed: bool = False) -> Need:
        return Need(self.what, self.holds, since=since, until=until, guessed=guessed)


def either(*words: object) -> str:
    *others, last = map(str, words)
    return f"{', '.join(others)} or {last}" if others else last


def direction(*names: str) -> Need:
    return Need(f"direction {either(*names)}", lambda case: case.direction in names)


def architecture(*prefixes: str) -> Need:
    names = [prefix + "x" * (prefix.startswith("gfx1") and len(prefix) < 7) for prefix in prefixes]
    return Need(either(*names), lambda case: case.gpu.architecture.startswith(prefixes))


def architecture_since(first_releases: Mapping[str, Rocm]) -> tuple[Need, ...]:
    """One of these architectures, each from its own release."""

    def on_time(prefix: str, first: Rocm) -> Need:
        what = f"ROCm {ReleaseName.of_rocm(first)} or later on this GPU"
        return Need(what, lambda case: not case.gpu.architecture.startswith(prefix), until=first)

    starts = sorted(set(first_releases.values()))
    by_era = [
        architecture(*(name for name, first in first_releases.items() if first <= start)).only(
            since=start, until=end
        )
        for start, end in itertools.pairwise([*starts, NEVER])
    ]
    return *(on_time(*pair) for pair in first_releases.items()), *by_era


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
XDL_GPU = architecture(*gpus.XDL, "gfx950")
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
# What no record can outrank: the direction, and the settings that may have changed since it was measured.
FIRM = (FORWARD, BACKWARD, WEIGHTS, FORWARD_OR_BACKWARD, NO_XNACK, USUAL_FP16)
