"""The runtime's range check: one kernel, and one word read back."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from solvers.gpu.device.kernels.bounds import flag_strays
from solvers.gpu.device.launch import Integer, Launch, Pointer, Scalar

INDEX_TYPES = {4: "int32", 8: "int64"}  # by item size
_SEGMENTS_PER_PROGRAM = 32  # each loops, so this only has to suit the usual lengths
_FEWEST_PROGRAMS = 2
_MOST_PROGRAMS = 2048
_BLOCK = 1024


def check_launch(limit_count: int, segments: int, dtype: str) -> Launch:
    arguments = {
        "values": Pointer(0, 0, dtype),
        "offsets": Pointer(1, 0, "int64"),
        "limits": Pointer(2, 0, "int64"),
        "flag": Pointer(3, 0, "int32"),
        "value_count": Scalar(4, "int64"),
        "limit_count": limit_count,
        "segments": Integer(segments, wide=True),
        "BLOCK": _BLOCK,
    }
    programs = min(limit_count * segments // _SEGMENTS_PER_PROGRAM + _FEWEST_PROGRAMS, _MOST_PROGRAMS)
    return Launch(flag_strays, programs, arguments)


class RangeChecker:
    def __init__(self, runtime: Any, limits: Sequence[int], segments: int) -> None:
        self._runtime = runtime
        self._limits = runtime.upload(np.array(limits, np.int64))
        self._launches = {
            size: [runtime.bind(check_launch(len(limits), segments, dtype), {})]
            for size, dtype in INDEX_TYPES.items()
        }
        self._thread = threading.local()

    def __call__(self, values: Any, offsets: Any) -> bool:
        # A flag is kept only once it has been seen to be clear, so no launch is spent on clearing it.
        flag = self._thread.__dict__.pop("flag", None)
        if flag is None:
            flag = self._runtime.new_flag()
        given = (values, offsets, self._limits, flag, values.numel())
        self._runtime.submit(self._launches[values.itemsize], given)
        if self._runtime.read_flag(flag):
            return False
        self._thread.flag = flag
        return True
