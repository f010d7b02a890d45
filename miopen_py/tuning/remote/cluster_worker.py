"""What runs inside a Dask worker: a tuner for each device, and one search at a time on each."""

from __future__ import annotations

import hashlib
import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import cloudpickle

from finddb import Hardware
from miopen_py.errors import Error, import_extra
from miopen_py.registry.solvers import Registry
from miopen_py.system import fork_safe
from miopen_py.system.files import own_temporary_path
from miopen_py.tuning.limits import Limits
from miopen_py.tuning.remote.device_tuner import DeviceTuner

# Dask's nanny sets it, which would slow solvers that are built on NumPy or PyTorch.
_ALLOCATOR_VARIABLE = "MALLOC_TRIM_THRESHOLD_"

_lock = fork_safe(threading.Lock())
_tuners: dict[str, list[DeviceTuner] | None] = {}  # by run; None once it is over
_idle_timers: dict[DeviceTuner, threading.Timer] = {}


@attrs.frozen
class Order:
    run: str
    setup: bytes  # the handle's arguments and solver classes
    limits: Limits
    idle_s: float


def hardware(order: Order) -> Hardware:
    return _tuners_of(order)[0].engine.store.hardware


def tune(order: Order, assignment: bytes) -> bytes:
    from distributed import get_worker

    worker = get_worker()
    with _free_tuner(order) as tuner, _stopping_when_idle(tuner, order.idle_s):
        finished = tuner.tune(
            pickle.loads(assignment), lambda result: worker.log_event(order.run, pickle.dumps(result))
        )
    return cloudpickle.dumps(finished)


def finish(run: str) -> None:
    with _lock:
        tuners, _tuners[run] = _tuners.get(run), None
    for tuner in tuners or ():
        tuner.worker.abandon()


def _tuners_of(order: Order) -> list[DeviceTuner]:
    with _lock:
        if order.run not in _tuners:
            arguments, classes = pickle.loads(order.setup)
            arguments["registry"] = Registry(classes)
            first = DeviceTuner(arguments, order.limits)
            peers = [
                DeviceTuner({**arguments, "target": peer}, order.limits) for peer in first.engine.target.peers
            ]
            for tuner in peers or [first]:
                tuner.worker.variables = {_ALLOCATOR_VARIABLE: None}
            _tuners[order.run] = peers or [first]
        if (tuners := _tuners[order.run]) is None:
            raise Error("the tuning run is over")
        return tuners


@contextmanager
def _free_tuner(order: Order) -> Iterator[DeviceTuner]:
    """Dask's resources bind no device, so a file lock does, among all workers and threads of a machine."""
    filelock = import_extra("filelock", "cluster", "tuning with a scheduler")
    while True:
        for tuner in _tuners_of(order):
            device = hashlib.sha256(tuner.engine.target.device.encode()).hexdigest()[:16]
            lock = filelock.FileLock(own_temporary_path(f"{device}.lock"), blocking=False, mode=0o600)
            try:
                held = lock.acquire()
            except filelock.Timeout:
                continue
            with held:
                yield tuner
            return
        time.sleep(0.05)


@contextmanager
def _stopping_when_idle(tuner: DeviceTuner, idle_s: float) -> Iterator[None]:
    """Ends the tuner's process if no other problem follows. A late one starts a new process."""

    def stop() -> None:
        with _lock:
            if _idle_timers.get(tuner) is timer:
                del _idle_timers[tuner]
                tuner.worker.stop()

    with _lock:
        if earlier := _idle_timers.pop(tuner, None):
            earlier.cancel()
    try:
        yield
    finally:
        timer = _idle_timers[tuner] = threading.Timer(idle_s, stop)
        timer.daemon = True
        timer.start()
