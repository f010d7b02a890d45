"""How MIOpen names a device, and the database files that belong to one."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Literal

import attrs

LARGEST_DECIMAL_COUNT = 64
MOST_UNITS = 4096

_DEVICE = re.compile(
    r"(?P<architecture>gfx(?:[6-9]|1\d)\d[0-9a-f])(?P<features>(?:_nosramecc|_sramecc)?(?:_xnack)?)"
    r"(?P<modes>(?::(?:sramecc|xnack)[+-]){0,2})(?:[_:](?P<decimal>\d{1,4})|(?P<hex>[0-9a-f]{2,3}))?",
    re.ASCII,
)
_COMPRESSED = re.compile(r"\.(bz2|gz|xz)$")
_BACKEND = r"\.(?P<backend>hip|opencl)"
_VERSIONED = rf"(?:{_BACKEND})?(?:\.(?P<version>.+))?"
# What follows the base name, with the kind of database and whether it is a user's.
_ENDINGS: list[tuple[str, Literal["find", "perf"], bool]] = [
    (rf"(?:{_BACKEND})?\.fdb\.txt", "find", False),
    (rf"{_VERSIONED}\.ufdb\.txt", "find", True),
    (r"\.db(?:\.txt)?", "perf", False),
    (rf"{_VERSIONED}\.udb\.txt|(?:_\d\.\d\.\d)?\.udb", "perf", True),
]


@attrs.frozen
class MiopenDevice:
    """`units` is the count in a database's name: CUs, but pairs of them on RDNA. Zero is unknown."""

    architecture: str
    units: int = 0
    features: str = ""  # such as "_xnack"

    @classmethod
    def parse(cls, text: str) -> MiopenDevice | None:
        """From "gfx90a", "gfx90a:110", a base name such as "gfx90a6e", or "gfx90a:sramecc+:xnack-"."""
        if not (match := _DEVICE.fullmatch(text.lower())):
            return None
        units = int(match["hex"], 16) if match["hex"] else int(match["decimal"] or 0)
        least = LARGEST_DECIMAL_COUNT + 1 if match["hex"] else 1 if match["decimal"] else 0
        features = match["features"] or "_xnack" * ("xnack+" in match["modes"])
        return cls(match["architecture"], units, features) if least <= units <= MOST_UNITS else None

    @property
    def base_name(self) -> str:
        count = f"{self.units:x}" if self.units > LARGEST_DECIMAL_COUNT else f"_{self.units}"
        return self.architecture + self.features + (count if self.units else "")

    def covers(self, other: MiopenDevice) -> bool:
        """Whether `other` is this device, taking an unknown count for any."""
        return self in (other, attrs.evolve(other, units=0))


@attrs.frozen
class MiopenFile:
    """What a file's name says about it."""

    path: Path
    kind: Literal["find", "perf"]
    user: bool
    device: MiopenDevice | None
    _opencl: bool = False
    _version: tuple[int, ...] = ()

    @classmethod
    def named(cls, path: Path) -> MiopenFile | None:
        """None unless the name ends as one of MIOpen's does, perhaps compressed."""
        name = _COMPRESSED.sub("", path.name.lower())
        for ending, kind, user in _ENDINGS:
            if match := re.fullmatch(rf"(?P<base>[^.]*?)(?:{ending})", name):
                found = match.groupdict()
                version = tuple(map(int, re.findall(r"\d{1,9}", found.get("version") or "")[:3]))
                device = MiopenDevice.parse(match["base"])
                return cls(path, kind, user, device, found.get("backend") == "opencl", version)
        return None

    @classmethod
    def within(cls, directory: Path) -> list[MiopenFile]:
        """The databases of any device in a directory, by name; none if it cannot be listed."""
        try:
            named = [cls.named(directory / name) for name in sorted(os.listdir(directory))]
        except OSError:
            return []
        return [file for file in named if file is not None and file.device is not None]

    @classmethod
    def find_db_among(cls, files: list[MiopenFile], base_name: str, *, user: bool) -> MiopenFile | None:
        """The one that MIOpen would read."""
        fitting = [
            file
            for file in files
            if (file.kind, file.user) == ("find", user) and file.device and file.device.base_name == base_name
        ]
        return max(fitting, key=lambda file: file._preference, default=None)

    @property
    def _preference(self) -> tuple[bool, tuple[int, ...], bool]:
        """Greater for HIP's file than for OpenCL's, and for that of a later release."""
        return not self._opencl, self._version, not self.compressed

    @property
    def compressed(self) -> bool:
        return _COMPRESSED.search(self.path.name.lower()) is not None
