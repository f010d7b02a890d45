"""Paths and files. An exception from a signal handler is never taken for a missing one."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from miopen_py.errors import tolerating


def exists(path: str | Path) -> bool:
    """`os.path.exists` would take a signal handler's `TimeoutError` for a no."""
    return os.access(path, os.F_OK, effective_ids=os.access in os.supports_effective_ids)


def own_temporary_path(name: str) -> Path:
    """The same for all of this user's processes. On Windows the folder itself is the user's."""
    import tempfile

    user = "" if sys.platform == "win32" else f"{os.getuid()}-"
    return Path(tempfile.gettempdir(), f"miopen-py-{user}{name}")


def text_of(path: Path) -> str:
    """Empty if it cannot be read."""
    with tolerating(OSError):
        return path.read_text(errors="replace").strip()
    return ""
