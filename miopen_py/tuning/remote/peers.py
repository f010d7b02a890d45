"""Spreads problems over the identical devices of this machine, a thread and a worker process for each."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Iterator, Sequence

from miopen_py.contracts.problem import Problem
from miopen_py.engine import Engine
from miopen_py.tuning.limits import Limits
from miopen_py.tuning.remote.device_tuner import Assignment, DeviceTuner, Finished
from miopen_py.tuning.trials import Result


def spread(engine: Engine, problems: Sequence[Problem], limits: Limits) -> Iterator[Result | Finished]:
    waiting = deque(Assignment.of(engine, problem, [engine.store.hardware]) for problem in problems)
    peers = engine.target.peers[: len(problems)]
    tuners = [DeviceTuner({**engine.arguments, "target": peer}, limits) for peer in peers]
    events: queue.SimpleQueue[Result | Finished | BaseException] = queue.SimpleQueue()

    def work(tuner: DeviceTuner) -> None:
        try:
            while (assignment := _take(waiting)) is not None:
                events.put(tuner.tune(assignment, events.put))
        except BaseException as error:
            events.put(error)
        finally:
            tuner.worker.stop()
            tuner.engine.store.close()

    threads = [threading.Thread(target=work, args=[tuner], daemon=True) for tuner in tuners]
    try:
        for thread in threads:
            thread.start()
        left = len(problems)
        while left:
            if isinstance(event := events.get(), BaseException):
                raise event
            left -= isinstance(event, Finished)
            yield event
    finally:
        waiting.clear()
        for tuner in tuners:
            tuner.worker.abandon()
        for thread in threads:
            thread.join()


def _take(waiting: deque[Assignment]) -> Assignment | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None
