"""Imports our two sibling packages, whose plain names a user's own file can shadow."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from miopen_py import system
from miopen_py.errors import Error


@cache
def sibling(name: str) -> ModuleType:
    """Import `solvers` or `finddb`, without running anything else of that name."""
    expected = Path(__file__).resolve().parents[2] / name
    spec = sys.modules[name].__spec__ if name in sys.modules else importlib.util.find_spec(name)
    if spec is None:
        raise Error(
            f"miopen-py's package `{name}` is missing from {expected.parent}: install miopen-py again"
        )
    found = spec.origin or next(iter(spec.submodule_search_locations or ()), name)
    if Path(found).resolve().parent != expected:
        raise Error(
            f"{found} hides miopen-py's own package `{name}`: rename it, or run from another directory"
        )
    with system.no_fork:
        return importlib.import_module(name)
