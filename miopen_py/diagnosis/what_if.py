"""Finds remedies by asking the mirror what a change would do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import attrs

from miopen_py.diagnosis import figures
from miopen_py.diagnosis.case import Case
from miopen_py.diagnosis.finding import Remedy
from miopen_py.diagnosis.mirror import Mirror
from miopen_py.diagnosis.outcome import FIND_ENFORCE, FIND_MODE, Outcome, is_naive
from miopen_py.errors import BadProblem
from miopen_py.miopen.releases import ReleaseName
from miopen_py.problems.conv.problem import ConvProblem

NEWER_WHEEL = "Install a newer wheel, with the CK library for this card"
MOST_ASKED = 500  # layers of one finding, as each takes a dozen questions

# Estimates are too rough to recommend a change that leaves more of the time than this.
_WORTHWHILE = 0.9
_BEST_SHARE = 0.9
_PARTS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64)
_SPLIT_FROM_BYTES = 2**28
_OFF = ("0", "no", "off", "false", "disable", "disabled")
_TO_NCHW = (
    "Use NCHW: drop channels_last or PYTORCH_MIOPEN_SUGGEST_NHWC=1; "
    "in JAX, XLA_FLAGS=--xla_gpu_force_conv_nchw=true"
)
_TO_NHWC = "Use channels-last: memory_format=torch.channels_last, with PYTORCH_MIOPEN_SUGGEST_NHWC=1"
_TO_FP16 = "Use FP16, where the model allows it: model.half(), or autocast to torch.float16"


@attrs.frozen
class Trial:
    """A layer after a change."""

    layer: Outcome
    solver: str
    time_ms: float
    estimated: bool

    @property
    def total_ms(self) -> float:
        return self.time_ms * self.layer.count


@attrs.frozen(eq=False)
class Change:
    """`ease` weighs its gain against those of changes that are more work."""

    remedy: Remedy
    mirror: Mirror
    ease: float
    altered: Callable[[ConvProblem], ConvProblem | None] = lambda problem: problem


class WhatIf:
    def __init__(self, case: Case) -> None:
        self._case, self._mirror = case, case.mirror
        self._measured = {layer.asked.key: layer for layer in case.layers if layer.measured_ms}
        self._trials: dict[tuple[Change, Outcome], Trial | None] = {}
        self._side_effects: dict[Change, list[Trial] | None] = {}

    def remedies(self, layers: Sequence[Outcome]) -> list[Remedy]:
        """The changes that give some of these layers, which come costliest first, a better solver."""
        among, layers = len(layers), layers[:MOST_ASKED]
        tried = [(change, self._improved(change, layers)) for change in self._changes]
        releases = [(change, self._improved(change, layers)) for change in self._releases]
        most = max((len(trials) for _, trials in releases), default=0)
        tried += [pair for pair in releases if len(pair[1]) == most][:1]
        weighed = [
            (len(trials) if layers[0].solver is None else 0, change.ease, remedy)
            for change, trials in [*tried, *self._split(layers)]
            if trials and (remedy := self._remedy(change, trials, among))
        ]
        weighed.sort(key=lambda one: (-one[0], -one[1] * max(one[2].saved_ms, 1e-9)))
        return [remedy for _, _, remedy in weighed]

    def can_improve(self, layer: Outcome) -> bool:
        """Later releases are known only roughly, so one must promise much."""
        if layer.predicted != layer.solver:  # the mirror is wrong about this very problem, so ask of others
            others = [change for change in self._changes if change.altered(layer.asked) is not layer.asked]
            return any(self._improved(change, [layer]) for change in others)
        if any(self._improved(change, [layer]) for change in self._changes):
            return True
        upgraded = (trial for change in self._releases for trial in self._improved(change, [layer]))
        return any(trial.total_ms < layer.total_ms / 2 for trial in upgraded)

    def setting(self, variables: Mapping[str, str | None]) -> Change:
        remedy = Remedy.setting(variables, self._case.windows)
        return Change(remedy, self._mirror.what_if(variables=variables), 1.0)

    @cached_property
    def fast(self) -> Change | None:
        """None if that is the mode already."""
        if self._mirror.find_mode == "FAST":
            return None
        return self.setting({FIND_MODE: "FAST"} | dict.fromkeys({FIND_ENFORCE} & self._case.variables.keys()))

    def side_effects(self, change: Change) -> list[Trial] | None:
        """The layers that a setting makes slower. None if it leaves one with no solver."""
        if change not in self._side_effects:
            layers = [layer for layer in self._case.layers if layer.solver and layer.predicted]
            trials = [self._trial(change, layer) for layer in layers]
            slower = [
                trial
                for trial in filter(None, trials)
                if _is_new(trial) and trial.total_ms * _WORTHWHILE > trial.layer.total_ms
            ]
            self._side_effects[change] = slower if all(trials) else None
        return self._side_effects[change]

    def upgrade(self, rocm: str) -> str:
        """Names MIOpen's version too, where that tells whether one has the release."""
        releases = [self._mirror.release.rocm, *self._mirror.later_releases()]
        versions = [name.miopen_text if (name := ReleaseName.parse(one)) else "" for one in releases]
        at = releases.index(rocm)
        newer = [version for version in versions[at:] if version not in ("", versions[at - 1])]
        return f"Upgrade to ROCm {rocm} or later" + (f" (MIOpen {newer[0]} will do)" if newer else "")

    @cached_property
    def _changes(self) -> list[Change]:
        mirror = self._mirror
        changes = [
            *filter(None, [self.fast]),
            *(
                self.setting({name: "1" if value.lower() in _OFF else None})
                for name, value in self._case.variables.items()
                if name.startswith(("MIOPEN_DEBUG_", "MIOPEN_CONV_", FIND_MODE))
            ),
            Change(Remedy(_TO_NCHW), mirror, 0.98, _replacing("layout", ["NHWC"], "NCHW")),
            Change(Remedy(_TO_NHWC), mirror, 0.9, _replacing("layout", ["NCHW"], "NHWC")),
            Change(Remedy(_TO_FP16), mirror, 0.9, _replacing("dtype", ["bf16", "fp32"], "fp16")),
        ]
        return changes + [Change(Remedy(NEWER_WHEEL), self._case.with_ck, 0.95)] * (
            mirror is not self._case.with_ck
        )

    @cached_property
    def _releases(self) -> list[Change]:
        mirror = self._mirror
        return [
            Change(Remedy(self.upgrade(r)), mirror.what_if(rocm=r), 0.85) for r in mirror.later_releases()
        ]

    def _improved(self, change: Change, layers: Sequence[Outcome]) -> list[Trial]:
        return [trial for layer in layers if (trial := self._trial(change, layer)) and _is_better(trial)]

    def _trial(self, change: Change, layer: Outcome) -> Trial | None:
        if layer.seen.entries and FIND_MODE in change.remedy.variables and layer.solver and layer.time_ms:
            return Trial(layer, layer.solver, layer.time_ms, layer.estimated)  # its record serves in any mode
        if (change, layer) not in self._trials:
            problem = change.altered(layer.asked)
            self._trials[change, layer] = self._asked(change.mirror, layer, problem) if problem else None
        return self._trials[change, layer]

    def _asked(self, mirror: Mirror, layer: Outcome, problem: ConvProblem, parts: int = 1) -> Trial | None:
        is_same = problem is layer.asked
        twin = None if is_same else self._measured.get(problem.key)
        if twin and twin.solver and twin.time_ms:
            return Trial(layer, twin.solver, twin.time_ms * parts, parts > 1)
        if (winner := mirror.find(problem, layer.times if is_same else None).winner) is None:
            return None
        time_ms = winner.time_ms * parts
        if winner.estimated and layer.measured_ms and layer.solver and not layer.naive:
            # A measurement that beats its estimate shows the card to be faster, though not past its peak.
            scale = layer.measured_ms / self._mirror.estimate_ms(layer.asked, layer.solver)
            time_ms = min(time_ms, max(time_ms * scale, mirror.ideal_ms(problem) * parts / _BEST_SHARE))
        return Trial(layer, winner.solver, time_ms, winner.estimated or parts > 1)

    def _split(self, layers: Sequence[Outcome]) -> Iterator[tuple[Change, list[Trial]]]:
        """The fewest parts that bring each layer within a better solver's limits."""
        found: list[tuple[Trial, str, int]] = []
        for layer in layers:
            needed = (self._mirror.gemm_workspace(layer.asked) or (0, 0))[0]
            if max(needed, layer.asked.traffic) >= _SPLIT_FROM_BYTES:
                tried = (
                    (trial, axis, parts)
                    for axis, parts, piece in _pieces(layer.asked.canonical())
                    if (trial := self._asked(self._mirror, layer, piece, parts)) and _is_better(trial)
                )
                found += filter(None, [next(tried, None)])
        if found:
            axes, parts = figures.listed(axis for _, axis, _ in found), max(parts for *_, parts in found)
            action = f"Split the input's {axes} into {parts} parts, as a tiled VAE decode does"
            yield Change(Remedy(action), self._mirror, 0.7), [trial for trial, _, _ in found]

    def _remedy(self, change: Change, trials: Sequence[Trial], among: int) -> Remedy | None:
        before, after = sum(t.layer.total_ms for t in trials), sum(t.total_ms for t in trials)
        guessed_before, guessed_after = (
            any(t.layer.estimated for t in trials),
            any(t.estimated for t in trials),
        )
        solvers = figures.listed((t.solver for t in sorted(trials, key=lambda t: -t.layer.total_ms)), 2)
        asked = f"the {MOST_ASKED:,} costliest" if among > MOST_ASKED else f"{among:,}"
        some = f"{len(trials):,} of " * (len(trials) < min(among, MOST_ASKED))
        effect = solvers + f" for {some}{asked} layers" * (len(trials) < among)
        effect += f", {figures.duration(after, guessed_after)}"
        if before:
            effect += f" instead of {figures.duration(before, guessed_before)}"
            effect += f", {figures.number(float(f'{before / after:.2g}'))}x faster"
        effect += figures.ESTIMATE if guessed_before or guessed_after else " (measured)"
        saved_ms = before - after if before else 1 / after
        if change.remedy.variables:
            if (slower := self.side_effects(change)) is None or (before and lost_ms(slower) >= saved_ms):
                return None
            effect += drawback(slower)
        if change.mirror.find_mode != "FAST" == self._mirror.find_mode:
            effect += ", after a search"
        return attrs.evolve(change.remedy, effect=effect, saved_ms=saved_ms)


def lost_ms(slower: Sequence[Trial]) -> float:
    return sum(trial.total_ms - trial.layer.total_ms for trial in slower)


def drawback(slower: Sequence[Trial]) -> str:
    """A clause to append to an effect."""
    if not slower:
        return ""
    solver = "the naive solver" if any(is_naive(trial.solver) for trial in slower) else "a slower solver"
    layers = figures.counted(len(slower), "layer", "get")
    return f"; but {layers} {solver}, which adds {figures.marked(lost_ms(slower), True)}"


def _is_new(trial: Trial) -> bool:
    """A pick that the mirror expects anyway is not the change's doing, unless the input has measured it."""
    layer = trial.layer
    return trial.solver != layer.solver and (trial.solver != layer.predicted or not trial.estimated)


def _is_better(trial: Trial) -> bool:
    if (before := trial.layer.time_ms) is None:
        return _is_new(trial)
    return _is_new(trial) and not is_naive(trial.solver) and trial.time_ms < before * _WORTHWHILE


def _replacing(field: str, old: Sequence[str], new: str) -> Callable[[ConvProblem], ConvProblem | None]:
    return lambda problem: problem.replace(**{field: new}) if getattr(problem, field) in old else None


def _pieces(problem: ConvProblem) -> Iterator[tuple[str, int, ConvProblem]]:
    """An axis, a number of parts along it, and the largest part with its overlap. Fewest parts first."""
    names = ("depth", "height", "width")[-problem.rank :]
    for parts in _PARTS:
        for axis in [axis for axis, side in enumerate(problem.out_size) if side >= parts][:1]:
            reach = problem.dilation[axis] * (problem.filter[axis] - 1) + 1 - 2 * problem.pad[axis]
            side = (math.ceil(problem.out_size[axis] / parts) - 1) * problem.stride[axis] + reach
            with suppress(BadProblem):  # of a problem that only MIOpen's keys can name
                size = (*problem.size[:axis], max(side, 1), *problem.size[axis + 1 :])
                yield names[axis], parts, problem.replace(size=size)
