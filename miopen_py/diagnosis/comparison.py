"""What changed between two runs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import attrs

from miopen_py.diagnosis import figures
from miopen_py.diagnosis.case import Case
from miopen_py.diagnosis.diagnosis import Diagnosis
from miopen_py.diagnosis.outcome import FIND_MODE, Outcome

# Two measurements closer than this differ by noise.
_NOTABLE_RATIO = 1.2

HEADERS = ["layer", "before", "now", "a call"]


@attrs.frozen
class Pair:
    before: Outcome
    after: Outcome

    @property
    def gain_ms(self) -> float:
        """Over this run's calls, since the runs may differ in length."""
        return ((self.before.time_ms or 0) - (self.after.time_ms or 0)) * self.after.count

    @property
    def estimated(self) -> bool:
        return self.before.estimated or self.after.estimated

    @property
    def is_changed(self) -> bool:
        old, new = self.before.measured_ms, self.after.measured_ms
        if self.before.solver != self.after.solver or self.before.problem.key != self.after.problem.key:
            return True
        return bool(old and new and max(old / new, new / old) >= _NOTABLE_RATIO)

    def cells(self) -> list[str]:
        old, new = self.before, self.after
        was = [
            getattr(old.asked, f)
            for f in ("dtype", "layout")
            if getattr(old.asked, f) != getattr(new.asked, f)
        ]
        times = [
            figures.duration(one.time_ms, one.estimated) if one.time_ms else "fails" for one in (old, new)
        ]
        before = " ".join([old.solver or "none", *(f"({word})" for word in was)])
        return [
            new.problem.label(),
            before,
            "the same" if new.solver == old.solver else new.solver or "none",
            " -> ".join(times),
        ]


class Comparison:
    def __init__(self, before: Diagnosis, after: Diagnosis) -> None:
        self._before, self._after = before, after
        self._gone = {layer.problem.key: layer for layer in before.case.layers}
        layers = after.case.layers
        partners = {new: old for new in layers if (old := self._gone.pop(new.problem.key, None))}
        # A remedy may have changed a layer's type or layout, and so its key.
        by_shape = {_shape(layer): layer for layer in self._gone.values()}
        for new in layers:
            if new not in partners and (old := by_shape.pop(_shape(new), None)):
                partners[new] = self._gone.pop(old.problem.key)
        self._pairs = [Pair(old, new) for new, old in partners.items()]
        self._added = [layer for layer in layers if layer not in partners]
        self.changed = sorted((p for p in self._pairs if p.is_changed), key=lambda pair: -abs(pair.gain_ms))
        old_kinds, new_kinds = ([finding.kind for finding in one.findings] for one in (before, after))
        self._cured = [kind for kind in dict.fromkeys(old_kinds) if kind not in new_kinds]
        self._new = [kind for kind in dict.fromkeys(new_kinds) if kind not in old_kinds]

    def sentences(self) -> list[str]:
        sentences = [self._times(), *_settings(self._before.case, self._after.case)]
        for label, kinds in (("Cured", self._cured), ("New", self._new)):
            sentences += [f"{label}: {', '.join(kinds)}."] * bool(kinds)
        for layers, run in ((self._gone, "earlier"), (self._added, "later")):
            sentences += [f"Only the {run} run has {figures.counted(len(layers), 'layer')}."] * bool(layers)
        return sentences

    def as_dict(self) -> dict[str, Any]:
        return {
            "summary": self.sentences(),
            "cured": self._cured,
            "new": self._new,
            "changed": [{"before": p.before.as_dict(), "after": p.after.as_dict()} for p in self.changed],
            "removed": list(self._gone),
            "added": [layer.problem.key for layer in self._added],
        }

    def _times(self) -> str:
        if not self._pairs:
            return "The runs have no layer in common."
        shared = figures.counted(len(self._pairs), "shared layer")
        if not self.changed:
            return f"No solver or time changed in {shared}."
        text = f"{len(self.changed):,} of {shared} changed"
        timed = [pair for pair in self._pairs if pair.before.time_ms and pair.after.time_ms]
        # A measurement beside an estimate of the same solver shows no change.
        if not (gain_ms := sum(pair.gain_ms for pair in timed if pair.is_changed)):
            return f"{text}."
        now_ms = sum((pair.after.time_ms or 0) * pair.after.count for pair in timed)
        then_ms, estimated = now_ms + gain_ms, any(pair.estimated for pair in timed)
        factor = max(then_ms / now_ms, now_ms / then_ms)
        ratio = (
            f"{factor:.1f}x {'faster' if gain_ms > 0 else 'slower'}" if factor >= 1.05 else "about the same"
        )
        times = f"{figures.duration(now_ms, estimated)} instead of {figures.duration(then_ms, estimated)}"
        return f"{text}: this run's calls take {times}, {ratio}{figures.ESTIMATE * estimated}."


def _shape(layer: Outcome) -> Hashable:
    p = layer.asked.canonical()
    return p.n, p.c, p.k, p.size, p.filter, p.stride, p.pad, p.dilation, p.groups, p.direction


def _settings(before: Case, after: Case) -> Iterator[str]:
    old, new = (
        {
            "Card": case.mirror.device,
            "ROCm": case.mirror.release.rocm + " (assumed)" * (case.mirror.release.source == "default"),
            **case.variables,
            FIND_MODE: case.mirror.find_mode,
        }
        for case in (before, after)
    )
    for name in old | new:
        if old.get(name) != new.get(name) and "LOG" not in name:
            yield f"{name}: {old.get(name, 'unset')} -> {new.get(name, 'unset')}."
