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
from miopen_py.registry import Registry
from miopen_py.tuning.search import Limits
from miopen_py.tuning.station import Station

# Dask's nanny sets these to 1, which would slow solvers that are built on NumPy or PyTorch.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

_lock = threading.Lock()
_stations: dict[str, list[Station] | None] = {}  # by run; None once it is over


@attrs.frozen
class Order:
    run: str
    setup: bytes  # the handle's arguments and solver classes
    limits: Limits


def hardware(order: Order) -> Hardware:
    return _stations_of(order)[0].handle._store.hardware


def tune(order: Order, assignment: bytes) -> bytes:
    from distributed import get_worker

    worker = get_worker()
    with _free_station(order) as station:
        finished = station.tune(
            pickle.loads(assignment), lambda result: worker.log_event(order.run, pickle.dumps(result))
        )
    return cloudpickle.dumps(finished)


def finish(run: str) -> None:
    with _lock:
        stations, _stations[run] = _stations.get(run), None
    for station in stations or ():
        station.handle._worker.abandon()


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
                station.handle._worker.variables |= dict.fromkeys(
                    _THREAD_VARIABLES, str(station.handle.threads)
                )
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
