"""How ROCm's releases and MIOpen's versions name each other."""

from __future__ import annotations

import re
from functools import total_ordering

import attrs

Rocm = tuple[int, int]
Miopen = tuple[int, int, int]

# The first ROCm release with each version of MIOpen.
_FIRST: dict[Miopen, Rocm] = {
    (3, 0, 0): (6, 0),
    (3, 1, 0): (6, 1),
    (3, 2, 0): (6, 2),
    (3, 3, 0): (6, 3),
    (3, 4, 0): (6, 4),
    (3, 5, 0): (7, 0),
    (3, 5, 1): (7, 1),
    (3, 5, 2): (7, 14),
    (3, 6, 0): (10, 0),
    (3, 6, 1): (10, 1),
    (3, 6, 2): (10, 2),
}
# Five releases call their MIOpen 3.5.1, and this is the one that most people have.
_USUAL = _FIRST | {(3, 5, 1): (7, 2)}
# Early builds of this release called their MIOpen 3.6.0.
_EARLY_BUILD = ((7, 13), (3, 6, 0))
_OLDEST_ROCM_MAJOR = 4  # a smaller first number is MIOpen's

_VERSION = re.compile(
    r"(?:rocm|miopen|hip)?[ _-]?v?(\d{1,3})(?:[._](\d{1,3}|x))?(?:[._](\d{1,9}))?([._+a-z-].*)?"
)


@total_ordering
@attrs.frozen
class ReleaseName:
    """Outside the releases that we know, one of the two numbers is missing."""

    rocm: Rocm | None
    miopen: Miopen | None

    @classmethod
    def of_rocm(cls, rocm: Rocm) -> ReleaseName:
        known = min(_FIRST.values()) <= rocm <= max(_FIRST.values())
        return cls(
            rocm, max(version for version, first in _FIRST.items() if first <= rocm) if known else None
        )

    @classmethod
    def of_miopen(cls, miopen: Miopen) -> ReleaseName:
        if not min(_USUAL) <= miopen <= max(_USUAL):
            return cls(None, miopen)
        return cls.of_rocm(_USUAL[max(version for version in _USUAL if version <= miopen)])

    @classmethod
    def parse(cls, text: str) -> ReleaseName | None:
        """From ROCm's or HIP's version ("7.2", "7.2.53211") or MIOpen's ("3.5.1.abc", "3_5_1_")."""
        if not (match := _VERSION.fullmatch(text.strip().lower())):
            return None
        major, minor, patch = (int(part) if part and part != "x" else 0 for part in match.groups()[:3])
        if match[4] and not match[3]:
            return None
        if major >= _OLDEST_ROCM_MAJOR:
            return cls.of_rocm((major, minor))
        return cls.of_miopen((major, minor, patch)) if major and match[2] else None

    @classmethod
    def logged(cls, miopen: str | None = None, hip: str | None = None) -> ReleaseName | None:
        """HIP's version tells apart the releases of one MIOpen. Where the two disagree, MIOpen's counts."""
        by_miopen, by_hip = (cls.parse(text or "") for text in (miopen, hip))
        if by_miopen is None or by_hip is None:
            return by_miopen or by_hip
        return by_hip if by_hip.miopen and by_hip.shares_files_with(by_miopen) else by_miopen

    def shares_files_with(self, other: ReleaseName) -> bool:
        """Whether this release reads a user database that is named for the other."""
        return self.miopen == other.miopen or self.miopen is None or (self.rocm, other.miopen) == _EARLY_BUILD

    @property
    def place(self) -> Rocm:
        """Its place among ROCm's releases."""
        if self.rocm is not None:
            return self.rocm
        return (0, 0) if self.miopen is not None and self.miopen < min(_FIRST) else (999, 0)

    @property
    def miopen_text(self) -> str:
        return ".".join(map(str, self.miopen or ()))

    def __lt__(self, other: ReleaseName) -> bool:
        return (self.place, self.miopen or ()) < (other.place, other.miopen or ())

    def __str__(self) -> str:
        """What `parse` reads back."""
        return spelled(self.rocm) if self.rocm else self.miopen_text

    def label(self) -> str:
        if self.rocm is None:
            return f"MIOpen {self.miopen_text}"
        return f"ROCm {self}" + (f" (MIOpen {self.miopen_text})" if self.miopen else "")


def spelled(rocm: Rocm) -> str:
    return f"{rocm[0]}.{rocm[1]}"
