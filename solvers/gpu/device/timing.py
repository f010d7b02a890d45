"""Timing by graph replay, which leaves the host's launch costs out."""

import threading
from collections.abc import Callable
from typing import Any

import torch

import miopen_py as mi
from miopen_py.internal import cached, fork_safe, reraise_interruption
from solvers.gpu.device import graphs

# Starting a graph costs microseconds, so calls that are compared must share it over equally many repeats.
_REPEATS = 20
_LONG_CALL_MS = 5.0  # launch costs do not matter beyond this, and no graph lasts longer


class GraphTimers:
    """All its graphs take their temporaries from one pool, so only one of them may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = fork_safe(threading.Lock())
        self._latest: Any = None  # PyTorch cannot reuse a pool once its last graph has gone

    def timer(self, call: Callable[[], Any]) -> Callable[[], float]:
        estimate = self._elapsed_ms(call)
        if estimate > _LONG_CALL_MS:
            return lambda: self._elapsed_ms(call)
        repeats = int(_LONG_CALL_MS / max(estimate, _LONG_CALL_MS / _REPEATS))
        graph = self._record(call, repeats)
        if graph is None:
            return lambda: self._elapsed_ms(call)

        def measure() -> float:
            # The first replay keeps the card busy while the host queues the second.
            return self._elapsed_ms(graph.replay, lead_in=graph.replay) / repeats

        measure.keeps_operands_alive = call  # type: ignore[attr-defined]
        return measure

    def _elapsed_ms(self, call: Callable[[], Any], lead_in: Callable[[], Any] = lambda: None) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with self._lock, torch.cuda.device(self._device):
            lead_in()
            start.record()
            call()
            end.record()
            end.synchronize()
        return float(start.elapsed_time(end))

    def _record(self, call: Callable[[], Any], repeats: int) -> Any | None:
        """None if the call cannot be recorded, as when a plug-in synchronises."""

        def work() -> None:
            for _ in range(repeats):
                call()

        with self._lock:
            try:
                self._latest = graphs.capture(self._stream, work, self._latest and self._latest.pool())
            except (RuntimeError, mi.Error) as error:
                self._latest = None
                reraise_interruption(error)
            return self._latest

    @cached
    def _stream(self) -> Any:
        return torch.cuda.Stream(self._device)
