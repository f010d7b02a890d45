"""All findings about a case, worst first, and the advice that is no finding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from miopen_py.diagnosis import figures
from miopen_py.diagnosis.case import Case
from miopen_py.diagnosis.finding import Finding, Remedy, Severity
from miopen_py.diagnosis.findings import messages, searches, solvers, times
from miopen_py.diagnosis.findings.messages import FURY_OFF, WINOGRAD_OFF
from miopen_py.diagnosis.outcome import Outcome
from miopen_py.diagnosis.what_if import WhatIf


class Diagnosis:
    def __init__(self, case: Case) -> None:
        self.case, what_if = case, WhatIf(case)
        found = [
            *solvers.findings(case, what_if),
            *messages.findings(case),
            *searches.findings(case, what_if),
            *times.findings(case, what_if),
        ]
        self.findings = sorted(found, key=lambda finding: (finding.severity, -(finding.cost_ms or 0)))
        self.notes = [*case.notes, *self._advice(), *messages.remarks(case)]

    @property
    def told(self) -> list[Finding]:
        """The findings as people read them."""
        return [finding for finding in self.findings if not finding.is_echo]

    def verdict(self) -> str:
        if any(finding.severity != Severity.HARMLESS for finding in self.findings):
            return f"{self.findings[0].title}."
        if self.case.layers:
            return f"Nothing is wrong with the solvers of {figures.counted(len(self.case.layers), 'layer')}."
        logging = Remedy.setting(solvers.LOG_COMMANDS, self.case.windows)
        return f"Nothing here is a fault, but the input names no layer. For a log that does: {logging}"

    def assumptions(self) -> list[str]:
        """What the mirror lacks or takes for granted, beyond the case's setting."""
        scope = self.case.mirror.handle.target.rules.scope() if self.case.layers else []
        further = (line for line in scope if not line.startswith(("the release", "the picks", "Find calls")))
        return [text for text in map(figures.sentence, further) if text not in self.notes]

    def kinds_by_layer(self) -> dict[Outcome, list[str]]:
        """What is wrong with each layer's own calls. A search before them is not."""
        kinds: dict[Outcome, list[str]] = {}
        for finding in self.findings:
            for layer in finding.layers if finding.kind not in ("search-cost", "many-shapes") else ():
                kinds.setdefault(layer, []).append(finding.kind)
        return kinds

    def as_dict(self) -> dict[str, Any]:
        case = self.case
        names_release = case.mirror.release.source != "default"
        return {
            "target": case.mirror.device if case.knows_card or case.layers else None,
            "rocm": case.mirror.release.rocm if case.knows_card or case.layers or names_release else None,
            "findings": [finding.as_dict() for finding in self.findings],
            "layers": [layer.as_dict() for layer in case.layers],
            "notes": [case.setting(), *self.notes],
        }

    def _advice(self) -> Iterator[str]:
        """For troubles that leave no line in a log."""
        case = self.case
        offered = {name for one in self.findings for remedy in one.remedies for name in remedy.variables}
        if messages.may_run_fury(case) and not offered & FURY_OFF.keys():
            yield (
                "If FP16 fails or hangs: Winograd Fury's kernels have illegal opcodes on gfx115x. "
                f"Leave it out with {Remedy.setting(FURY_OFF, case.windows)}"
            )
        inexact = sum(map(messages.sums_in_fp16, case.layers))
        if inexact and not offered & WINOGRAD_OFF.keys():
            yield (
                f"If results are less exact than expected: {figures.counted(inexact, 'layer', 'run')} on "
                f"Winograd, which sums in FP16. Avoid it with {Remedy.setting(WINOGRAD_OFF, case.windows)}"
            )
        yield from self._naive_off()

    def _naive_off(self) -> Iterator[str]:
        case, mirror = self.case, self.case.mirror
        spared = [
            (mirror.estimate_ms(layer.asked, naive), switch)
            for layer in (case.layers if all(layer.solver for layer in case.layers) else ())
            if (switch := mirror.switch(naive := solvers.naive_for(layer))) in case.variables
            if "disabled by" in (mirror.obstacle(layer.asked, naive) or "")
        ]
        if spared and mirror.find_mode != "FAST" and (slowest := max(spared))[0] >= searches.WATCHDOG_MS:
            yield (
                f"Keep {slowest[1]}={case.variables[slowest[1] or '']}: without it Find would time the naive "
                f"solver at {figures.marked(slowest[0], True)} a run, long enough to trip Windows' watchdog."
            )
