"""MIOpen's find-dbs that lie at hand: in the handle's `system_db`, and where the variables point."""

from __future__ import annotations

from pathlib import Path

import attrs

import miopen_py as mi
from miopen_py.internal import ReleaseName, serving
from solvers.rocm import environment

_VARIABLES = {environment.USER_DB_PATH: True, environment.SYSTEM_DB_PATH: False}  # whether it is the user's


def at_hand(request: mi.TargetRequest) -> list[mi.MiopenFile]:
    directories = [environment.directory(request.environ, name) for name in _VARIABLES]
    files: list[mi.MiopenFile | None] = []
    for place in filter(None, [request.system_db, *directories]):
        files += [mi.MiopenFile.named(place), *mi.MiopenFile.within(place)]
    return [file for file in files if file is not None]


@attrs.frozen
class Files:
    """`user` and `system` are those that the variables give; the store opens `system_db` itself."""

    user: Path | None
    system: Path | None
    notes: list[str]  # what is read, and what is passed over

    @classmethod
    def of(cls, request: mi.TargetRequest, device: mi.MiopenDevice, release: ReleaseName | None) -> Files:
        found: dict[bool, Path | None] = {True: None, False: None}
        notes: list[str] = []
        passed_over: dict[str, str] = {}
        for name, user in _VARIABLES.items():
            if (directory := environment.directory(request.environ, name)) is None:
                continue
            files = [file for file in mi.MiopenFile.within(directory) if file.user == user]
            chosen = serving.choose([file for file in files if not file.compressed], device, release)
            file = next(iter(chosen.files), None)
            found[user] = file.path if file else None
            has = file.path.name if file else f"no find-db of {device.base_name}"
            unread = ", for which system_db stands in" if file and not user and request.system_db else ""
            notes.append(f"{name}={request.environ[name]} has {has}{unread}")
            packed = serving.choose([file for file in files if file.compressed], device, release).files
            passed_over |= {file.path.name: "compressed, which MIOpen cannot read" for file in packed}
            passed_over |= chosen.passed_over | serving.unrecognised(directory)
        if request.system_db is not None:
            passed_over |= serving.choose(
                mi.MiopenFile.within(request.system_db), device, release
            ).passed_over
            passed_over |= serving.unrecognised(request.system_db)
        notes += [f"{name} is passed over: it is {reason}" for name, reason in passed_over.items()]
        return cls(found[True], found[False], notes)
