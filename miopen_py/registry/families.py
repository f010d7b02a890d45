"""Finds the built-in target families, loading only the one that is asked for."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence

from miopen_py.contracts.solver import Solver
from miopen_py.contracts.target import Target, TargetRequest
from miopen_py.errors import BadSetting
from miopen_py.registry.packages import sibling

_PACKAGE = "solvers"


def open_target(request: TargetRequest) -> Target:
    families = sibling(_PACKAGE).MIOPEN_PY_FAMILIES
    for family, (pattern, _) in families.items():
        if re.fullmatch(pattern, request.name):
            return importlib.import_module(f"{_PACKAGE}.{family}").open_target(request)
    examples = ", ".join(examples for _, examples in families.values())
    raise BadSetting(f"unknown target {request.name!r}; targets look like: {examples}")


def builtin_solvers(family: str) -> Sequence[type[Solver]]:
    if family not in sibling(_PACKAGE).MIOPEN_PY_FAMILIES:
        return ()
    return importlib.import_module(f"{_PACKAGE}.{family}").SOLVERS
