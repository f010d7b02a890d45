"""The MIOPEN_* variables that bear on selection, read as MIOpen reads them."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import miopen_py as mi
from miopen_py.internal import ReleaseName, Rocm, serving
from solvers.rocm import catalogue
from solvers.rocm.base import DIRECT_MAX_SIZE
from solvers.rocm.releases import TF32_SINCE, Release

FIND_MODE, FIND_ENFORCE = "MIOPEN_FIND_MODE", "MIOPEN_FIND_ENFORCE"
ONLY_SOLVER = "MIOPEN_DEBUG_FIND_ONLY_SOLVER"
USER_DB_PATH, SYSTEM_DB_PATH = "MIOPEN_USER_DB_PATH", "MIOPEN_SYSTEM_DB_PATH"
TF32 = "MIOPEN_TF32_OVERRIDE"

_ALTERNATE_FP16 = "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"
_NO_FIND_DB = "MIOPEN_DEBUG_DISABLE_FIND_DB"
_FALLBACK = "MIOPEN_DEBUG_CONV_IMMED_FALLBACK"
_TUNANET = "MIOPEN_DEBUG_ENABLE_AI_IMMED_MODE_FALLBACK"
_FORCED_FALLBACK = "MIOPEN_DEBUG_FORCE_IMMED_MODE_FALLBACK"
_NAIVE_TIMEOUT, _NAIVE_TIMEOUT_FACTOR = "MIOPEN_NAIVE_TIMEOUT", "MIOPEN_NAIVE_TIMEOUT_FACTOR"
_IGNORING = {serving.SYSTEM: "MIOPEN_DEBUG_DISABLE_SYSTEM_DB", serving.USER: "MIOPEN_DEBUG_DISABLE_USER_DB"}
# The variables that older releases do not read.
_SINCE: dict[str, Rocm] = {
    TF32: TF32_SINCE,
    DIRECT_MAX_SIZE: (7, 13),
    **dict.fromkeys((_NAIVE_TIMEOUT, _NAIVE_TIMEOUT_FACTOR), (10, 0)),
    **dict.fromkeys(_IGNORING.values(), (10, 1)),
}
_ALGORITHMS = {
    "GEMM": "MIOPEN_DEBUG_CONV_GEMM",
    "Direct": "MIOPEN_DEBUG_CONV_DIRECT",
    "Winograd": "MIOPEN_DEBUG_CONV_WINOGRAD",
    "FFT": "MIOPEN_DEBUG_CONV_FFT",
    "ImplicitGEMM": "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM",
}
# Each step of selection, with the variables and values that turn it off.
_STEPS = {
    "find-db": [(_NO_FIND_DB, True)],
    "tunanet": [(_FALLBACK, False), (_TUNANET, False)],
    "learned": [(_FALLBACK, False)],
    "wti": [(_FALLBACK, False)],
}
_TRUE = ("1", "yes", "on", "true", "enable", "enabled")
_FALSE = ("0", "no", "off", "false", "disable", "disabled")
_FIND_MODES = {1: "NORMAL", 2: "FAST", 3: "HYBRID", 4: "NORMAL", 5: "DYNAMIC_HYBRID"}
_VERIFYING_MODES = {6: "TRUST_VERIFY", 7: "TRUST_VERIFY_FULL"}
_ENFORCEMENTS = {1: "NONE", 2: "DB_UPDATE", 3: "SEARCH", 4: "SEARCH_DB_UPDATE", 5: "DB_CLEAN"}


def directory(environ: Mapping[str, str], name: str) -> Path | None:
    return Path(os.path.expanduser(environ[name])).absolute() if environ.get(name) else None


def switch_of(solver: mi.Solver | type[mi.Solver], release: Release) -> str | None:
    """The variable that turns off this solver alone."""
    switch = getattr(solver, "switch", "")
    readable = switch and release.rocm >= getattr(solver, "switch_since", release.rocm)
    return f"MIOPEN_DEBUG_{switch}" if readable else None


class Environment:
    """Raises `BadSetting` for a value that would stop MIOpen."""

    def __init__(self, environ: Mapping[str, str], release: Release) -> None:
        early = {name: since for name, since in _SINCE.items() if name in environ and release.rocm < since}
        self.unread = [
            f"{name} has no effect before ROCm {ReleaseName.of_rocm(since)}" for name, since in early.items()
        ]
        variables = {name: value for name, value in environ.items() if name not in early}
        self._variables, self._release = variables, release
        self._switches = {switch_of(s, release) or "" for s in catalogue.SOLVERS} | {
            "MIOPEN_DEBUG_CONV_HIPCONV"
        }
        self._switched_off = {
            name: mi.Refusal(f"disabled by {self.setting(name)}")
            for name in sorted(self._switches)
            if self._flag(name) is False
        }
        self._disabled_algorithms = {
            algorithm: mi.Refusal(f"disabled by {self.setting(name)}")
            for algorithm, name in _ALGORITHMS.items()
            if self._flag(name) is False
        }
        self.skipped_steps = {
            step: mi.Refusal(f"turned off by {self.setting(name)}")
            for step, switches in _STEPS.items()
            for name, off in switches
            if self._flag(name) is off
        }
        self.accepts_fallback = self._flag(_FORCED_FALLBACK) is True
        self.ignored_origins = {origin for origin, name in _IGNORING.items() if self._flag(name)}
        self.tf32 = self._flag(TF32) is True
        self.direct_max_size = self._count(DIRECT_MAX_SIZE, 0)
        abandons_naive = release.abandons_naive and self._flag(_NAIVE_TIMEOUT) is not False
        # How many times the best time a search lets naive run.
        self.naive_budget = (
            max(self._count(_NAIVE_TIMEOUT_FACTOR, 300), 1) / 100 if abandons_naive else math.inf
        )
        enforcement = self._named(FIND_ENFORCE, _ENFORCEMENTS, "NONE")
        self.enforced, self.tunes = enforcement != "NONE", enforcement.startswith("SEARCH")
        modes = _FIND_MODES | _VERIFYING_MODES if release.trust_verify else _FIND_MODES
        chosen_mode = self._named(FIND_MODE, modes, "DYNAMIC_HYBRID")
        self.find_mode = "NORMAL" if self.enforced else chosen_mode
        self.only_solvers = self._only_solvers()
        alternate = {"0": (), "1": ("fwd", "bwd", "wrw")}
        self.alternate_fp16 = alternate.get(variables.get(_ALTERNATE_FP16, "").strip(), ("bwd", "wrw"))

    def setting(self, name: str) -> str:
        return f"{name}={self._variables[name]}"

    def is_set(self, name: str) -> bool:
        return bool(self._variables.get(name))

    def disabled(self, solver: mi.Solver) -> mi.Refusal | None:
        if self._switched_off and (name := switch_of(solver, self._release)) in self._switched_off:
            return self._switched_off[name]
        return self._disabled_algorithms.get(solver.algorithm)

    def without_each(self) -> dict[str, dict[str, str]]:
        """For each setting that can change a pick, the others."""
        names = [*_ALGORITHMS.values(), *self._switched_off, _NO_FIND_DB, _FALLBACK, _TUNANET]
        kept = {
            n: self._variables[n] for n in (*names, _ALTERNATE_FP16, DIRECT_MAX_SIZE) if n in self._variables
        }
        return {self.setting(name): {other: kept[other] for other in kept if other != name} for name in kept}

    def _count(self, name: str, default: int) -> int:
        value = self._variables.get(name, "").strip()
        if not re.fullmatch(r"[0-9]{0,20}|0[xX][0-9a-fA-F]{1,16}", value):
            raise mi.BadSetting(f"{name} must be a whole number, not {value!r}")
        return int(value, 16 if "x" in value.lower() else 10) if value else default

    def _flag(self, name: str) -> bool | None:
        if (value := self._variables.get(name)) is None:
            return None
        if value.lower() not in _TRUE + _FALSE:
            raise mi.BadSetting(f"{name} must be one of {', '.join(_TRUE + _FALSE)}, not {value!r}")
        return value.lower() in _TRUE

    def _named(self, name: str, numbered: dict[int, str], default: str) -> str:
        value = self._variables.get(name, "").strip().upper() or default
        if value in numbered.values():
            return value
        if not re.fullmatch(r"[-+]?[0-9]{1,20}", value):
            choices = ", ".join(dict.fromkeys(numbered.values()))
            newer = f", which {self._release.name.label()} lacks" * (value in _VERIFYING_MODES.values())
            raise mi.BadSetting(
                f"{name} must be one of {choices} or its number, not {self._variables[name]!r}{newer}"
            )
        if int(value) not in numbered:
            warnings.warn(f"{self.setting(name)} is out of range; using {default}", mi.Warning, stacklevel=2)
        return numbered.get(int(value), default)

    def _only_solvers(self) -> list[str]:
        numbers = range(1, self._release.last_solver_id + 1)
        names = {str(number): catalogue.NAMES_BY_ID.get(number, f"solver {number}") for number in numbers}
        words = [word for word in self._variables.get(ONLY_SOLVER, "").split(";") if word]
        known = catalogue.NAMES | {
            word for word in words if word.removeprefix("Transposed") in catalogue.NAMES
        }
        if unknown := [word for word in words if word not in names and word not in known]:
            release = self._release.name.label()
            raise mi.BadSetting(f"{ONLY_SOLVER} names {unknown[0]!r}, no solver of {release}")
        return [names.get(word, word) for word in words]
