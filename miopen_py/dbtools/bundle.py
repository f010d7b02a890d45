"""Writes a find-db and the compiled kernels of its records into one directory, to ship."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import attrs

import finddb
from finddb.database import FindDb
from miopen_py.dbtools.merging import merge
from miopen_py.dbtools.sources import opened
from miopen_py.errors import BadProblem, Error
from miopen_py.execution.solution import Solution
from miopen_py.handle import Handle
from miopen_py.io import tables
from miopen_py.io.skips import Skips
from miopen_py.problems.keys import problem_of_key
from miopen_py.settings import BUNDLE_DB, BUNDLE_KERNELS


@attrs.frozen
class BundleReport:
    directory: str
    target: str
    records: int  # of all targets
    problems: int  # of this target, whose kernels are included
    kernels: int

    def __str__(self) -> str:
        return (
            f"Wrote {tables.counted(self.records, 'record')}, "
            f"and {tables.counted(self.kernels, 'kernel')} for "
            f"{tables.counted(self.problems, 'problem')} on {self.target}.\n"
            f"Use it with system_db or MIOPEN_PY_SYSTEM_DB={self.directory}"
        )


def bundle(handle: Handle, directory: Path) -> BundleReport:
    """All or nothing. An earlier bundle is replaced; any other contents are refused."""
    try:
        _check_replaceable(handle, directory)
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".miopen-py-", dir=directory.parent) as scratch:
            (draft := Path(scratch, "new")).mkdir()
            records, keys = _copy_database(handle, draft / BUNDLE_DB)
            problems, kernels = (0, 0) if handle.target.selection_only else _compile(handle, draft, keys)
            for path in (draft, *draft.rglob("*")):
                path.chmod(0o755 if path.is_dir() else 0o444)
            if directory.exists():
                directory.rename(Path(scratch, "old"))
            shutil.move(draft, directory)
    except OSError as error:
        raise Error(f"cannot write the bundle {directory}: {error.strerror}") from None
    return BundleReport(str(directory), handle.target.identity.name, records, problems, kernels)


def _check_replaceable(handle: Handle, directory: Path) -> None:
    held = set(os.listdir(directory)) if directory.exists() else set()
    database = handle.engine.store.location.path
    # A bundle's database is read-only, which tells it from someone's working one of the same name.
    is_bundle = BUNDLE_DB in held and held <= {BUNDLE_DB, BUNDLE_KERNELS}
    if held and not (is_bundle and not (directory / BUNDLE_DB).stat().st_mode & 0o222):
        raise Error(f"{directory} is neither empty nor a bundle; choose another directory")
    if database is not None and database.resolve().is_relative_to(directory):
        raise Error(f"{directory} holds the find-db that is being bundled; choose another directory")


def _copy_database(handle: Handle, path: Path) -> tuple[int, list[str]]:
    """How many records there are, and the keys of those that this hardware can use."""
    hardware = handle.engine.store.hardware
    with ExitStack() as stack:
        source = stack.enter_context(handle.engine.store.user_database())
        copy = stack.enter_context(closing(FindDb(finddb.Location(path))))
        others = [stack.enter_context(opened(where.text, Skips())) for where in handle.engine.store.others]
        records = merge([source, *others], copy)["records"]["added"]
        with copy.transaction() as transaction:  # a user's record hides the system's
            transaction.put(finddb.Record, source.records() if others else ())
        keys = {record.key: None for record in copy.records() if hardware.can_use(record.hardware)}
    if not keys:
        raise Error(f"the find-db {handle.db} has no record for {hardware.name}: tune first")
    return records, list(keys)


def _compile(handle: Handle, draft: Path, keys: list[str]) -> tuple[int, int]:
    """Every recorded solution, at every thread count up to the handle's, since a plan can depend on it."""
    problems, kernels, identities = set(), 0, set()
    settings = {
        "db": ":memory:",
        "system_db": draft / BUNDLE_DB,
        "cache_dir": draft / BUNDLE_KERNELS,
        "mode": "fast",
    }
    for threads in range(handle.threads, 0, -1):
        with handle.replace(**settings, threads=threads) as user:
            if user.target.identity in identities:
                break  # this target does not depend on threads
            identities.add(user.target.identity)
            for key in keys:
                try:
                    problem = problem_of_key(key)
                except BadProblem:  # a problem type of someone else's
                    continue
                ranking = user.engine.dispatcher.ranking(problem)
                for choice in list(ranking.recorded()) or filter(None, [ranking.best()]):
                    Solution(ranking.filters.ctx, problem, choice).compile()
                    problems.add(key)
            kernels += user.stats.compiles
    return len(problems), kernels
