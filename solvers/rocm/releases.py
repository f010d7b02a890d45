"""What differs between ROCm's releases, apart from the solvers' own conditions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import attrs

import miopen_py as mi
from miopen_py.internal import ChosenRelease, ReleaseName, Rocm, serving

ALWAYS: Rocm = (0, 0)
NEVER: Rocm = (9999, 0)
TF32_SINCE: Rocm = (7, 11)


@attrs.frozen(eq=False)
class Release:
    rocm: Rocm
    exact: bool = False  # whether its rules were checked against the library or its databases
    between: Rocm | None = None  # of a release known only from the changelog: whose rules it starts from
    last_solver_id: int = 156
    gemm_ceiling: bool = True
    trust_verify: bool = False
    # Whose TunaNet each architecture uses; "" stands for all others.
    tunanets: Mapping[str, str] = attrs.field(factory=dict)
    readable_tunanets: tuple[str, ...] = ("gfx908", "gfx90a", "gfx942")
    abandons_naive: bool = False  # whether a search stops timing it once it has lost

    @property
    def name(self) -> ReleaseName:
        return ReleaseName.of_rocm(self.rocm)

    def tunanet(self, architecture: str) -> str | None:
        return self.tunanets.get(architecture) or self.tunanets.get("")


def _history() -> list[Release]:
    own = {name: name for name in ("gfx908", "gfx90a", "gfx942")}
    changes: dict[Rocm, dict[str, object]] = {
        (6, 3): {"exact": True, "tunanets": own | {"": "gfx908"}},
        (6, 4): {"exact": True, "last_solver_id": 184},
        (7, 0): {"between": (6, 4)},
        (7, 1): {
            "between": (7, 2),
            "trust_verify": True,
            "tunanets": own | {"gfx950": "gfx942", "": "gfx908"},
        },
        (7, 2): {"exact": True},
        (7, 11): {"gemm_ceiling": False},
        (7, 12): {"last_solver_id": 185},
        (7, 13): {"last_solver_id": 216},
        (7, 14): {"tunanets": own | {"gfx950": "gfx950"}, "readable_tunanets": ("gfx908", "gfx90a")},
        (10, 0): {"last_solver_id": 219, "abandons_naive": True},
        (10, 1): {"last_solver_id": 220},
    }
    releases = [Release(ALWAYS)]
    for rocm, changed in changes.items():
        releases.append(attrs.evolve(releases[-1], rocm=rocm, **{"exact": False, "between": None} | changed))  # type: ignore[arg-type]
    return releases[1:]


RELEASES = _history()
FIRST, NEWEST_EXACT = RELEASES[0], [release for release in RELEASES if release.exact][-1]

# The release from which AMD ships a system find-db, for the cards that lacked one in the first.
_FIND_DB_SINCE: dict[str, Rocm] = {
    **dict.fromkeys(
        ("gfx900_56", "gfx900_64", "gfx906_60", "gfx906_64", "gfx90878", "gfx90a68", "gfx90a6e"), FIRST.rocm
    ),
    **dict.fromkeys(("gfx942130", "gfx1030_36"), FIRST.rocm),
    "gfx942e4": (7, 2),
    "gfx950100": (7, 14),
    **dict.fromkeys(("gfx1100_48", "gfx1102_16", "gfx1201_32"), (10, 0)),
    **dict.fromkeys(("gfx1151_20", "gfx1200_16"), (10, 1)),
}


def first_with_find_db(device: mi.MiopenDevice) -> Rocm | None:
    """A card with none of its own gets that of its architecture, once MIOpen takes the nearest count."""
    kin = (since for name, since in _FIND_DB_SINCE.items() if name.startswith(device.architecture))
    borrowed = min((max(since, serving.NEAREST_COUNT_SINCE) for since in kin), default=None)
    return _FIND_DB_SINCE.get(device.base_name, borrowed)


def rules_of(name: ReleaseName) -> Release:
    """The changelog dates each change, so a release that we lack has the rules of the one before it."""
    return next((release for release in reversed(RELEASES) if release.rocm <= name.place), FIRST)


def chosen(
    name: ReleaseName, source: Literal["given", "log", "database", "default"], why: str
) -> ChosenRelease:
    rules = rules_of(name)
    nearest = ReleaseName.of_rocm(rules.between or rules.rocm)
    return ChosenRelease(name, source, why, str(nearest), exact=rules.exact and name.rocm == rules.rocm)
