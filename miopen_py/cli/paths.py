"""Checks a command's output files before it does any work."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import click

from miopen_py import settings
from miopen_py.errors import Error
from miopen_py.handle import Handle
from miopen_py.miopen.names import MiopenFile

_ROLES = {"workload": "the workload", "plugin": "a plug-in"}


def check_outputs(handle: Handle, *outputs: str | Path | None) -> None:
    """Each must be writable, and neither another output nor an input.

    The inputs are the handle's find-dbs, and every file that another parameter of the command names.
    """
    taken = dict(_inputs(handle, outputs))
    for path in filter(None, outputs):
        real = os.path.realpath(os.path.expanduser(path))
        if _is_stream(path):
            continue
        if role := taken.get(identity := _identity(real)):
            raise click.UsageError(f"{path} is {role}, and would be overwritten")
        if identity == _stream_identity(sys.__stdout__) and not str(path).startswith(("/dev/", "/proc/")):
            raise click.UsageError(f"{path} is standard output, and would be overwritten")
        taken[identity] = "another output"
        # Files are replaced whole, which is a write to their folder.
        if not os.path.isdir(folder := os.path.dirname(real)):
            raise Error(f"cannot write {path}: there is no folder {folder}")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise Error(f"cannot write {path}: its folder is read-only")


def _inputs(handle: Handle, outputs: tuple[Any, ...]) -> Iterator[tuple[Hashable, str]]:
    for name, given in click.get_current_context().params.items():
        for value in given if isinstance(given, tuple) else [given]:
            if not isinstance(value, str | Path) or any(value is output for output in outputs):
                continue
            if str(value) == "-":
                yield _stream_identity(sys.stdin), "standard input"
            elif os.path.isfile(file := os.path.expanduser(value)):
                yield _identity(file), _ROLES.get(name, "an input")
    store = handle.engine.store
    for path in filter(None, (location.path for location in (store.location, *store.others))):
        files = [f"{path}{suffix}" for suffix in ("", "-wal", "-shm", "-journal")]
        with suppress(OSError):  # unless it is a folder of databases
            files += [str(f) for f in path.iterdir() if f.name == settings.BUNDLE_DB or MiopenFile.named(f)]
        yield from ((_identity(file), "a find-db") for file in files)


def _identity(path: str) -> Hashable:
    """The same for every name of one file, whether or not it exists yet."""
    try:
        status = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _stream_identity(stream: IO[Any] | None) -> Hashable:
    with suppress(OSError, ValueError):
        if stream is not None:
            status = os.fstat(stream.fileno())
            return status.st_dev, status.st_ino
    return None


def _is_stream(path: str | Path) -> bool:
    with suppress(OSError):
        mode = os.stat(path).st_mode
        return stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)
    return False
