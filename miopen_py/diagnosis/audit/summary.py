"""What stands out among a workload's picks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

import attrs

from miopen_py import api
from miopen_py.diagnosis.audit.layer import AuditedLayer
from miopen_py.diagnosis.case import about_the_card, under_logged_release
from miopen_py.diagnosis.mirror import Mirror
from miopen_py.handle import Handle
from miopen_py.io import tables
from miopen_py.miopen.log import Log
from miopen_py.workloads.workload import Workload

LARGEST = 5


@attrs.frozen
class Section:
    """Layers, worst first, each with a remark."""

    title: str
    rows: list[tuple[AuditedLayer, str]]


class Audit:
    def __init__(self, workload: Workload, handle: Handle) -> None:
        self._log = workload.log or Log()
        self.mirror = under_logged_release(Mirror(handle), self._log) if handle.target.rules.mirrors else None
        handle = self.mirror.handle if self.mirror else handle
        self.handle, self._workload, self._rules = handle, workload, handle.target.rules
        self.target = handle.target.identity.name
        observed = self._log.observed if self._rules.mirrors else {}  # they say nothing of our own kernels
        self.layers = [
            AuditedLayer.of(p, count, observed.get(p.key), handle, self.mirror)
            for p, count in workload.items()
        ]
        if not any(layer.pick for layer in self.layers):
            api.find_convolution(workload[0], handle)  # raises, with each solver's reason
        self.worst_first = sorted(self.layers, key=lambda layer: -layer.total_ms)
        self.total_ms = sum(layer.total_ms for layer in self.layers)

    def overview(self) -> list[str]:
        """Sentences about the whole workload."""
        lines = [self._totals()]
        if self.mirror is not None:
            lines += [self._hit_rate(), *self._stalls()]
            lines += [f"Note: {note}." for note in (*self._rules.scope(), *self._about_the_log(self.mirror))]
        elif devices := self._log.devices:
            lines.append(f"For what MIOpen picks on the log's GPU, give --target {devices[0].base_name}.")
        # Their warnings have scrolled away by now, and they may be all that explains a miss.
        lines += [f"Database trouble: {trouble}." for trouble in self.handle.engine.store.troubles()]
        return [*lines, *filter(None, [self._workload.skips.summary()])]

    def sections(self) -> list[Section]:
        """Those that are not empty."""
        timed = [layer for layer in self.worst_first if layer.total_ms][:LARGEST]
        hungry = sorted(
            (layer for layer in self.layers if layer.workspace), key=lambda layer: -layer.workspace
        )
        sections = [
            self._section("No solver", lambda layer: ["`explain` gives the reasons"] * (layer.pick is None)),
            self._section("Misses that fall to a naive or GEMM solver", _fallback),
            self._section("Suspect records", lambda layer: layer.suspicions),
            self._section("Changed by the environment", lambda layer: layer.notes),
            self._section(
                "Workspace refused in the log", lambda one: one.logged.refusals if one.logged else []
            ),
            self._section("The log disagrees", lambda layer: layer.disagreements),
            Section(
                "Largest calls x time", [(one, f"{one.total_ms / self.total_ms:.0%} of all") for one in timed]
            ),
            Section(
                "Largest workspace", [(layer, tables.size(layer.workspace)) for layer in hungry[:LARGEST]]
            ),
        ]
        return [section for section in sections if section.rows]

    def _section(self, title: str, remarks: Callable[[AuditedLayer], list[str]]) -> Section:
        return Section(title, [(one, "; ".join(remarks(one))) for one in self.worst_first if remarks(one)])

    def _totals(self) -> str:
        sources = Counter(f"from {one.pick.source}" if one.pick else "with no solver" for one in self.layers)
        calls = tables.counted(sum(layer.count for layer in self.layers), "call")
        text = f"{tables.counted(len(self.layers), 'unique problem')} ({calls}) on {self.target}: "
        text += ", ".join(f"{count} {source}" for source, count in sources.most_common()) + "."
        times = [
            one.pick.time_ms * one.count for one in self.layers if one.pick and one.pick.time_ms is not None
        ]
        if len(times) == len(self.layers):
            text += f" Recorded time of all calls: {tables.milliseconds(sum(times))} ms."
        return text

    def _hit_rate(self) -> str:
        hits = [layer for layer in self.layers if layer.hit]
        calls = sum(layer.count for layer in hits) / sum(layer.count for layer in self.layers)
        share = f"{_percent(len(hits) / len(self.layers))} ({len(hits)} of {len(self.layers)} problems)"
        return f"Find-db hit rate: {share}, {_percent(calls)} of calls."

    def _stalls(self) -> Iterator[str]:
        if count := sum(self._rules.stops_to_measure(layer.hit) for layer in self.layers):
            which = "every problem" if self._rules.stops_to_measure(True) else "each miss"
            yield f"A Find call would stop to benchmark on {which}: {tables.counted(count, 'time')} in all."

    def _about_the_log(self, mirror: Mirror) -> Iterator[str]:
        log = self._log
        if log.version:
            same = f"{log.version}.".startswith(f"{mirror.release.miopen}.") and mirror.release.exact
            yield f"the log is from MIOpen {log.version}" + ("" if same else ", whose picks may differ")
        if log.find_mode:
            advice = f", not the mode modelled here; set MIOPEN_FIND_MODE={log.find_mode}"
            yield f"the log's find mode is {log.find_mode}" + advice * (log.find_mode != mirror.find_mode)
        yield from about_the_card(log, mirror, any(layer.hit for layer in self.layers))
        if errors := sum(message.count for message in log.messages.values() if message.is_error):
            yield f"the log has {tables.counted(errors, 'error')}, which `miopen-py doctor` explains"


def _fallback(layer: AuditedLayer) -> list[str]:
    return [layer.fallback] if layer.fallback else []


def _percent(share: float) -> str:
    """Never rounded to all or nothing."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"
