"""What runs inside a Dask worker: a station for each device, and one search at a time on each."""

from __future__ import annotations

import fcntl
import hashlib
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs
import cloudpickle

from finddb import Hardware
from miopen_py.errors import Error
from miopen_py.registry.solvers import Registry
from miopen_py.tuning.limits import Limits
from miopen_py.tuning.remote.device_tuner import Station

# Dask's nanny sets these, which would slow solvers that are built on NumPy or PyTorch.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_ALLOCATOR_VARIABLE = "MALLOC_TRIM_THRESHOLD_"

_lock = threading.Lock()
_stations: dict[str, list[Station] | None] = {}  # by run; None once it is over
_idle_timers: dict[Station, threading.Timer] = {}


@attrs.frozen
class Order:
    run: str
    setup: bytes  # the handle's arguments and solver classes
    limits: Limits
    idle_s: float


def hardware(order: Order) -> Hardware:
    return _stations_of(order)[0].handle.engine.store.hardware


def tune(order: Order, assignment: bytes) -> bytes:
    from distributed import get_worker

    worker = get_worker()
    with _free_station(order) as station, _stopping_when_idle(station, order.idle_s):
        finished = station.tune(
            pickle.loads(assignment), lambda result: worker.log_event(order.run, pickle.dumps(result))
        )
    return cloudpickle.dumps(finished)


def finish(run: str) -> None:
    with _lock:
        stations, _stations[run] = _stations.get(run), None
    for station in stations or ():
        station.handle.engine.worker.abandon()


def _stations_of(order: Order) -> list[Station]:
    with _lock:
        if order.run not in _stations:
            arguments, classes = pickle.loads(order.setup)
            arguments["registry"] = Registry(classes)
            first = Station(arguments, order.limits)
            peers = [
                Station({**arguments, "target": peer}, order.limits) for peer in first.handle.target.peers
            ]
            for station in peers or [first]:
                threads = dict.fromkeys(_THREAD_VARIABLES, str(station.handle.threads))
                station.handle.engine.worker.variables = {**threads, _ALLOCATOR_VARIABLE: None}
            _stations[order.run] = peers or [first]
        if (stations := _stations[order.run]) is None:
            raise Error("the tuning run is over")
        return stations


@contextmanager
def _free_station(order: Order) -> Iterator[Station]:
    """Dask's resources bind no device, so a file lock does, among all workers and threads of a machine."""
    while True:
        for station in _stations_of(order):
            device = hashlib.sha256(station.handle.target.device.encode()).hexdigest()[:16]
            path = Path(tempfile.gettempdir(), f"miopen-py-{os.getuid()}-{device}.lock")
            with open(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield station
                return
        time.sleep(0.05)


@contextmanager
def _stopping_when_idle(station: Station, idle_s: float) -> Iterator[None]:
    """Ends the station's process if no other problem follows. A late one starts a new process."""

    def stop() -> None:
        with _lock:
            if _idle_timers.get(station) is timer:
                del _idle_timers[station]
                station.handle.engine.worker.stop()

    with _lock:
        if earlier := _idle_timers.pop(station, None):
            earlier.cancel()
    try:
        yield
    finally:
        timer = _idle_timers[station] = threading.Timer(idle_s, stop)
        timer.daemon = True
        timer.start()
