"""Checks a handle's arguments and works out their defaults."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from miopen_py import system
from miopen_py.errors import BadSetting, tolerating

MODES = ("fast", "hybrid", "frozen", "normal")
HEURISTICS = ("wti", "tunanet", "learned")
MOST_THREADS = 1024

# A bundle is a directory with these two in it.
BUNDLE_DB = "find.db"
BUNDLE_KERNELS = "kernels"


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    raise BadSetting(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def count(name: str, value: Any, least: int, most: float = math.inf) -> int:
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or not least <= value <= most:
        bounds = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
        raise BadSetting(f"{name} must be a whole number {bounds}, not {value!r}")
    return int(value)


def seconds(name: str, value: Any, *, zero_allowed: bool) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (value > 0 or (zero_allowed and value == 0))):
        raise BadSetting(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise BadSetting(f"{name} must be True or False, not {value!r}")
    return bool(value)


def names(name: str, value: Any) -> frozenset[str]:
    """Lower-case names, from one comma-separated string or from many."""
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(item, str) for item in items):
        raise BadSetting(f"{name} must be a list of names, not {value!r}")
    return frozenset(word.strip().lower() for item in items for word in item.split(",") if word.strip())


def location(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fsdecode(value) or "\0" in os.fsdecode(value):
        raise BadSetting(f"{name} must be a path, a database URL or ':memory:', not {value!r}")
    if re.search(r"(^|\s)(host|password|dbname)\s*=", os.fsdecode(value)):
        raise BadSetting(f"{name} must give a PostgreSQL server as a URL: postgresql://user@host/database")
    return os.fsdecode(value)


def default_db() -> str:
    return str(_user_directory("user_data_dir", ".local/share") / BUNDLE_DB)


def default_cache_dir() -> Path:
    return _user_directory("user_cache_dir", ".cache")


def _user_directory(kind: str, below_home: str) -> Path:
    """A user with no home is treated as Docker does it, with "/" for one: what cannot be written warns."""
    with system.no_fork:
        import platformdirs

    with tolerating(RuntimeError):
        if (directory := Path(getattr(platformdirs, kind)("miopen-py", appauthor=False))).is_absolute():
            return directory
    return Path("/", below_home, "miopen-py")


def threads(value: Any, environ: Mapping[str, str]) -> int:
    if value is None:
        return min(system.default_threads(environ), MOST_THREADS)
    return count("threads", value, 1, MOST_THREADS)
