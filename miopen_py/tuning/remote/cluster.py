"""Spreads problems over the workers of a Dask scheduler. Results come back here to be saved."""

from __future__ import annotations

import logging
import pickle
import queue
import sys
import sysconfig
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from miopen_py.contracts.problem import Problem
from miopen_py.engine import Engine
from miopen_py.errors import Error, describe, import_extra, reraise_interruption, tolerating
from miopen_py.registry.families import builtin_solvers
from miopen_py.registry.plugins import problem_types
from miopen_py.tuning.limits import Limits
from miopen_py.tuning.remote import cluster_worker
from miopen_py.tuning.remote.device_tuner import Assignment, Finished
from miopen_py.tuning.report import FailedTrial, ProblemReport
from miopen_py.tuning.trials import Result

CONNECT_WAIT_S = 10
# Dask itself would wait for ever for a worker.
WORKER_WAIT_S = 120.0
# A command that is killed cannot tell workers to let go of their devices, so they do after this long.
IDLE_S = 30.0

# These describe this machine; a worker has its own.
_LOCAL_ARGUMENTS = ("db", "system_db", "cache_dir", "environ", "registry")


def spread(
    engine: Engine, problems: Sequence[Problem], limits: Limits, address: str
) -> Iterator[Result | Finished]:
    distributed = import_extra("distributed", "cluster", "tuning with a scheduler")
    order = cluster_worker.Order(f"miopen-py-{uuid.uuid4().hex}", _pickled_setup(engine), limits, IDLE_S)
    events: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with _client(distributed, address) as client:
        try:
            kinds = _hardware_kinds(client, order)
            client.subscribe_topic(order.run, lambda event: events.put(pickle.loads(event[1])))
            futures = {}
            for position, problem in enumerate(problems):
                assignment = cloudpickle.dumps(Assignment.of(engine, problem, kinds))
                future = client.submit(cluster_worker.tune, order, assignment, pure=False, priority=-position)
                futures[future] = problem
                future.add_done_callback(events.put)
            while futures:
                event = _next_event(client, events, address)
                yield _outcome(event, futures.pop(event)) if isinstance(event, distributed.Future) else event
        finally:
            with tolerating(OSError, RuntimeError):  # cancelling a task cannot stop it, but this does
                client.run(
                    cluster_worker.finish, order.run, on_error="ignore", callback_timeout=CONNECT_WAIT_S
                )


@contextmanager
def _client(distributed: Any, address: str) -> Iterator[Any]:
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # it logs tracebacks of what we report in a line
    try:
        try:
            _check_address(distributed.comm, address)
            client = distributed.Client(address, timeout=CONNECT_WAIT_S, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            reraise_interruption(error)
            raise Error(f"cannot reach the Dask scheduler {address}: {describe(error)}") from None
        with client:
            yield client
    except (OSError, distributed.CancelledError) as error:
        reraise_interruption(error)
        raise Error(
            f"lost the Dask scheduler {address} ({describe(error)}); finished trials are saved"
        ) from None
    finally:
        logger.setLevel(level)


def _check_address(comm: Any, address: str) -> None:
    """A client that is given a malformed one fails again when it is closed, after a long wait."""
    if comm.parse_address(address)[0] in ("tcp", "tls"):
        _, port = comm.get_address_host_port(address)
        if not 0 < port < 1 << 16:
            raise ValueError(f"there is no port {port}")
    comm.resolve_address(address)


def _travelling_modules(engine: Engine) -> list[ModuleType]:
    """The modules of solvers that are not installed, and so cannot be imported by a worker."""
    family = engine.target.family
    classes = {type(solver) for solver in engine.registry.solvers(family)} - set(builtin_solvers(family))
    # A copied problem class would not be the class of the problems that arrive.
    names = {cls.__module__ for cls in classes} - {
        kind.__module__ for c in classes for kind in problem_types(c)
    }
    installed = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    modules = [sys.modules.get(name) for name in names - cloudpickle.list_registry_pickle_by_value()]
    files = {
        module: Path(file) for module in modules if module and (file := getattr(module, "__file__", None))
    }
    return [module for module, file in files.items() if not any(map(file.is_relative_to, installed))]


def _pickled_setup(engine: Engine) -> bytes:
    """The handle's settings and solvers."""
    classes = [type(solver) for solver in engine.registry.solvers(engine.target.family)]
    loose = _travelling_modules(engine)
    arguments = {name: value for name, value in engine.arguments.items() if name not in _LOCAL_ARGUMENTS}
    try:
        for module in loose:
            cloudpickle.register_pickle_by_value(module)
        return cloudpickle.dumps((arguments, classes))
    except Exception as error:
        reraise_interruption(error)
        raise Error(f"the solvers cannot be sent to the cluster: {describe(error)}") from None
    finally:
        for module in loose:
            cloudpickle.unregister_pickle_by_value(module)


def _hardware_kinds(client: Any, order: cluster_worker.Order) -> list[Any]:
    try:
        client.wait_for_workers(1, timeout=WORKER_WAIT_S)
    except TimeoutError as error:
        reraise_interruption(error)
        raise Error(f"the Dask scheduler had no worker for {WORKER_WAIT_S:g} s") from None
    answers = client.run(cluster_worker.hardware, order, on_error="return")
    for worker, answer in answers.items():
        # A worker that died just now is no reason to stop; one that cannot tune at all is.
        if isinstance(answer, Exception) and not isinstance(answer, OSError):
            raise Error(f"the Dask worker {worker} cannot tune: {describe(answer)}")
    return list({answer for answer in answers.values() if not isinstance(answer, Exception)})


def _next_event(client: Any, events: queue.SimpleQueue[Any], address: str) -> Any:
    deadline = time.monotonic() + WORKER_WAIT_S
    while True:
        with suppress(queue.Empty):
            return events.get(timeout=1)
        if client.status != "running":
            raise ConnectionError("the connection closed")
        if client.nthreads():
            deadline = time.monotonic() + WORKER_WAIT_S
        elif time.monotonic() > deadline:
            raise Error(f"the Dask scheduler {address} had no worker for {WORKER_WAIT_S:g} s")


def _outcome(future: Any, problem: Problem) -> Finished:
    """Dask runs a dead worker's problem again, up to its `allowed-failures`."""
    if future.status != "error":
        return pickle.loads(future.result())  # raises if the scheduler is lost
    failure = FailedTrial("(the Dask worker)", {}, "skipped", describe(future.exception()))
    return Finished(ProblemReport(problem, None, None, 0, False, [failure]), "", 0, [])
