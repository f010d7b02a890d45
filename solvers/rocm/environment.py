"""The MIOPEN_* variables that bear on selection, read as MIOpen reads them."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import miopen_py as mi
from solvers.rocm import catalogue

FIND_MODE, FIND_ENFORCE = "MIOPEN_FIND_MODE", "MIOPEN_FIND_ENFORCE"
ONLY_SOLVER = "MIOPEN_DEBUG_FIND_ONLY_SOLVER"
USER_DB_PATH, SYSTEM_DB_PATH = "MIOPEN_USER_DB_PATH", "MIOPEN_SYSTEM_DB_PATH"

_ALTERNATE_FP16 = "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"
_NO_FIND_DB = "MIOPEN_DEBUG_DISABLE_FIND_DB"
_FALLBACK = "MIOPEN_DEBUG_CONV_IMMED_FALLBACK"
_TUNANET = "MIOPEN_DEBUG_ENABLE_AI_IMMED_MODE_FALLBACK"
_FORCED_FALLBACK = "MIOPEN_DEBUG_FORCE_IMMED_MODE_FALLBACK"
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
_ENFORCEMENTS = {1: "NONE", 2: "DB_UPDATE", 3: "SEARCH", 4: "SEARCH_DB_UPDATE", 5: "DB_CLEAN"}


class Environment:
    """Raises `BadSetting` for a value that would stop MIOpen."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self.disabled_algorithms = {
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
        self.enforced = self._named(FIND_ENFORCE, _ENFORCEMENTS, "NONE") != "NONE"
        chosen_mode = self._named(FIND_MODE, _FIND_MODES, "DYNAMIC_HYBRID")
        self.find_mode = "NORMAL" if self.enforced else chosen_mode
        self.only_solvers = self._only_solvers()
        alternate = {"0": (), "1": ("fwd", "bwd", "wrw")}
        self.alternate_fp16 = alternate.get(variables.get(_ALTERNATE_FP16, "").strip(), ("bwd", "wrw"))

    def setting(self, name: str) -> str:
        return f"{name}={self._variables[name]}"

    def is_set(self, name: str) -> bool:
        return bool(self._variables.get(name))

    def directory(self, name: str) -> Path | None:
        return Path(os.path.expanduser(self._variables[name])).absolute() if self.is_set(name) else None

    def without_each(self) -> dict[str, Environment]:
        """For each setting that can change a pick, the environment without it."""
        names = [*_ALGORITHMS.values(), _NO_FIND_DB, _FALLBACK, _TUNANET, _ALTERNATE_FP16]
        kept = {name: self._variables[name] for name in names if name in self._variables}
        return {
            self.setting(name): Environment({other: kept[other] for other in kept if other != name})
            for name in kept
        }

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
            raise mi.BadSetting(
                f"{name} must be one of {choices} or its number, not {self._variables[name]!r}"
            )
        if int(value) not in numbered:
            warnings.warn(f"{self.setting(name)} is out of range; using {default}", mi.Warning, stacklevel=2)
        return numbered.get(int(value), default)

    def _only_solvers(self) -> list[str]:
        names = {str(number): f"solver {number}" for number in range(1, catalogue.LAST_ID + 1)}
        names |= {str(solver.id): solver.name for solver in catalogue.SOLVERS}
        words = [word for word in self._variables.get(ONLY_SOLVER, "").split(";") if word]
        if unknown := [word for word in words if word not in names and word not in catalogue.NAMES]:
            raise mi.BadSetting(
                f"{ONLY_SOLVER} names {unknown[0]!r}, no solver of MIOpen {catalogue.VERSION}"
            )
        return [names.get(word, word) for word in words]
