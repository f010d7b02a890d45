"""Tunes a workload, costliest problem first: here, on this machine's several devices, or on a cluster."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from miopen_py import settings
from miopen_py.contracts.problem import Problem
from miopen_py.errors import BadSetting, Error
from miopen_py.system import ProcessLock
from miopen_py.tuning.limits import Limits
from miopen_py.tuning.progress import Progress
from miopen_py.tuning.remote import peers
from miopen_py.tuning.remote.device_tuner import Finished
from miopen_py.tuning.report import ProblemReport, TuningInterrupted, TuningReport
from miopen_py.tuning.sequence import SearchSequence
from miopen_py.tuning.trials import Result

if TYPE_CHECKING:
    from miopen_py.handle import Handle

DEFAULT_TIMEOUT_S = 120.0

# Two searches at once would spoil each other's times.
_one_at_a_time = ProcessLock()


class Tuner:
    def __init__(
        self,
        handle: Handle,
        *,
        budget_s: float | None = None,
        timeout_s: float | None = None,
        force: bool = False,
        scheduler: str | None = None,
    ) -> None:
        if handle.target.runtime.capturing():
            raise Error("nothing can be tuned while a graph is being captured")
        if not (scheduler is None or (isinstance(scheduler, str) and scheduler.strip())):
            raise BadSetting(f"scheduler must be an address such as tcp://host:8786, not {scheduler!r}")
        self._handle, self._scheduler = handle, scheduler
        self._limits = Limits(
            math.inf if budget_s is None else settings.seconds("budget_s", budget_s, zero_allowed=True),
            DEFAULT_TIMEOUT_S
            if timeout_s is None
            else settings.seconds("timeout_s", timeout_s, zero_allowed=False),
            settings.flag("force", force),
            timeout_given=timeout_s is not None,
        )
        self._targets: set[str] = set()  # the hardware that stations measured on

    def tune_one(self, problem: Problem) -> ProblemReport:
        """For a miss in a measuring mode. The worker stays, idle, for the next one."""
        with _one_at_a_time.lock:
            (report,) = SearchSequence(self._handle, self._limits).run([problem])
            self._handle.engine.worker.unload()
        return report

    def tune(self, problems: Sequence[Problem], shown: bool | None) -> TuningReport:
        handle, start, compiles = self._handle, time.monotonic(), self._handle.stats.compiles
        unique: dict[str, Problem] = {}
        for problem in problems:
            unique.setdefault(problem.key, problem)
        costliest_first = sorted(unique.values(), key=lambda problem: (-problem.flops, -problem.traffic))
        finished: dict[str, ProblemReport] = {}
        progress, interrupted = Progress(len(unique), shown), False
        with _one_at_a_time.lock, handle.engine.store.patiently():
            try:
                for done in self._reports(costliest_first, progress):
                    finished[done.key] = done
                    progress.finished(done)
            except KeyboardInterrupt:
                interrupted = True
            finally:
                handle.engine.worker.stop()
                progress.close()
            handle.engine.store.flush()
        report = TuningReport(
            target=", ".join(sorted(filter(None, self._targets))) or handle.target.identity.name,
            problems=[finished[key] for key in unique if key in finished],
            seconds=time.monotonic() - start,
            compiles=handle.stats.compiles - compiles,
            unfinished=len(unique) - len(finished),
            save_error=handle.engine.store.write_error,
        )
        if interrupted:
            raise TuningInterrupted(report)
        return report

    def _reports(self, problems: Sequence[Problem], progress: Progress) -> Iterator[ProblemReport]:
        handle, limits = self._handle, self._limits
        if self._scheduler is not None:
            from miopen_py.tuning.remote import cluster

            return self._collect(cluster.spread(handle, problems, limits, self._scheduler))
        if len(problems) > 1 and len(handle.target.peers) > 1:
            return self._collect(peers.spread(handle, problems, limits))
        return SearchSequence(handle, limits).run(problems, progress.doing)

    def _collect(self, events: Any) -> Iterator[ProblemReport]:
        """Save what stations send, as it comes."""
        store, counters = self._handle.engine.store, self._handle.engine.counters
        arrived: dict[str, list[Result] | None] = {}  # by key; None once the problem is finished

        def save(result: Result) -> None:
            earlier = arrived.setdefault(result.key, [])
            if earlier is not None and result not in earlier:
                earlier.append(result)
                store.save(result)

        with closing(events):
            for event in events:
                if not isinstance(event, Finished):
                    save(event)
                    continue
                for result in event.results:
                    save(result)
                arrived[event.report.key] = None
                counters.measurements += event.report.measurements
                counters.compiles += event.compiles
                self._targets.add(event.target)
                yield event.report
