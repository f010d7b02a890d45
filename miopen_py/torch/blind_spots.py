"""Ends a trace at what its function mode cannot see, and a replay would therefore leave out."""

from __future__ import annotations

import pickle
import random
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch

from miopen_py.torch.graph import Untraceable, Value


class MaybeUntraceable(Untraceable):
    """Another thread may be to blame, so a second try is worth its time."""


@contextmanager
def without_python_randomness() -> Iterator[None]:
    before = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        drew = pickle.dumps((random.getstate(), np.random.get_state())) != pickle.dumps(before)
        is_alone = threading.active_count() == 1  # another thread must never get its numbers twice
        if drew and is_alone:
            random.setstate(before[0])
            np.random.set_state(before[1])
    if drew:
        raise (Untraceable if is_alone else MaybeUntraceable)("it draws random numbers")


class NoNativeOperators:
    """TorchScript and extensions reach operators without Python. The tracer's own calls disable dispatch.

    It is no `TorchDispatchMode`, which imports the compiler and sets flags that all threads share.
    """

    def __init__(self) -> None:
        self._reason: str | None = None

    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)
        if self._reason is not None:  # native code turns the first exception into one of its own
            raise Untraceable(self._reason)

    def __torch_dispatch__(self, operator: Any, *rest: Any) -> NoReturn:
        self._refuse("it runs TorchScript or other native code")

    def is_infra_mode(self) -> NoReturn:
        """`torch.compile` asks this of every mode, before it would compile the tracer too."""
        self._refuse("it calls a compiled function")

    def _refuse(self, reason: str) -> NoReturn:
        self._reason = reason
        raise Untraceable(reason)


def check_outlive_the_pass(parameters: Sequence[Value]) -> None:
    """A tensor that only the trace still holds was made out of its sight, as by another thread."""
    for value in parameters:
        held, value.constant = weakref.ref(value.constant), None
        value.constant = held()
        if value.constant is None:
            raise Untraceable("it makes a tensor in a way that cannot be followed")
