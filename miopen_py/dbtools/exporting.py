"""Writes the records of gfx targets as the files that MIOpen looks for."""

from __future__ import annotations

import bz2
import filecmp
import gzip
import lzma
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import attrs

from finddb import Parameters
from finddb.database import FindDb, TargetSummary
from miopen_py.errors import BadSetting, DatabaseError, DatabaseWarning
from miopen_py.io.writing import replacing
from miopen_py.miopen import find_db, perf_db
from miopen_py.miopen.names import MiopenDevice, MiopenFile

_COMPRESSORS: dict[str, Callable[..., IO[Any] | Any]] = {".bz2": bz2.open, ".gz": gzip.open, ".xz": lzma.open}


@attrs.frozen
class Exported:
    file: str
    target: str
    records: int  # one for each key
    backup: str | None  # where a different file of that name was kept


def export(
    database: FindDb,
    path: Path,
    target: str | None = None,
    user_version: str | None = None,
    sqlite: bool = False,
) -> list[Exported]:
    """`path` is a directory, or one file whose name says which kind it is."""
    targets = [
        summary
        for summary in database.summary()
        if MiopenDevice.parse(summary.target) and target in (None, summary.target)
    ]
    if not targets:
        raise DatabaseError(f"the find-db {database.location} has no record of {target or 'a gfx target'}")
    if not path.is_dir() and (
        MiopenFile.named(path) or path.suffix in (".txt", *_COMPRESSORS) or path.exists()
    ):
        return [_export_one(database, path, targets)]
    files = [(path / name, t.target) for t in targets for name in _names(t, user_version, sqlite)]
    return [_write(database, file, base_name) for file, base_name in files]


def _names(summary: TargetSummary, user_version: str | None, sqlite: bool) -> Iterator[str]:
    find, perf = ".HIP.fdb.txt", ".db" if sqlite else ".db.txt"
    if user_version is not None:
        if not (parts := re.fullmatch(r"(\d+)[._](\d+)[._](\d+)(?:[._]([\w.-]*))?", user_version)):
            raise BadSetting(f"--user takes MIOpen's version, such as 3.3.0.abc123def, not {user_version!r}")
        stem = ".HIP." + "_".join(parts.groups(""))
        find, perf = f"{stem}.ufdb.txt", "_1.1.0.udb" if sqlite else f"{stem}.udb.txt"
    if summary.records:
        yield summary.target + find
    if summary.parameters:
        yield summary.target + perf


def _export_one(database: FindDb, path: Path, targets: list[TargetSummary]) -> Exported:
    named = MiopenFile.named(path)
    own = named.device.base_name if named and named.device else None
    fitting = [summary for summary in targets if summary.target == own] or targets
    if len(fitting) > 1:
        names = ", ".join(summary.target for summary in fitting)
        raise DatabaseError(f"one file holds one GPU: give a directory, or --target with one of {names}")
    (summary,) = fitting
    kind = named.kind if named else "find"
    if not (summary.records if kind == "find" else summary.parameters):
        raise DatabaseError(
            f"the find-db {database.location} has nothing for a {kind}-db of {summary.target}"
        )
    if own != summary.target:
        message = f"on {summary.target}, MIOpen does not look for a file named {path.name}"
        warnings.warn(message, DatabaseWarning, stacklevel=2)
    return _write(database, path, summary.target)


def _write(database: FindDb, path: Path, target: str) -> Exported:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DatabaseError(f"cannot write in {path.parent}: {error.strerror}") from None
    backup = None
    with replacing(path) as draft:
        count = _fill(draft, database, target)
        if path.is_file() and path.stat().st_size and not filecmp.cmp(path, draft, shallow=False):
            backup = shutil.copyfile(path, f"{path}.bak")
    return Exported(str(path), target, count, backup)


def _fill(path: Path, database: FindDb, target: str) -> int:
    named = MiopenFile.named(path)
    opener = _COMPRESSORS.get(path.suffix, open)
    if named is None or named.kind == "find":
        lines: Iterator[str] = filter(None, map(find_db.line, database.records(target)))
    elif ".txt" in path.suffixes:
        lines = perf_db.lines(database.scan(Parameters, target))
    else:
        plain = path.with_name("perf.sqlite")
        count = perf_db.write_sqlite(database.scan(Parameters, target), plain)
        with plain.open("rb") as source, opener(path, "wb") as file:
            shutil.copyfileobj(source, file)
        return count
    with opener(path, "wb") as file:
        return sum(file.write(line.encode()) > 0 for line in lines)
