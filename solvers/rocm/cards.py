"""AMD's cards by name, with the figures that estimates need."""

from __future__ import annotations

import re

import attrs

import miopen_py as mi
from miopen_py.internal import Card

# By architecture, the usual card first: name, HIP's count, GHz, GB/s and GiB. An APU has its largest share.
_FIGURES: dict[str, list[tuple[str, int, float, int, int]]] = {
    "gfx803": [("R9 Nano", 64, 1.0, 500, 4)],
    "gfx900": [("MI25", 64, 1.5, 480, 16)],
    "gfx906": [("MI50", 60, 1.7, 1000, 32), ("MI60", 64, 1.8, 1000, 32), ("Radeon VII", 60, 1.75, 1000, 16)],
    "gfx908": [("MI100", 120, 1.5, 1200, 32)],
    "gfx90a": [("MI210", 104, 1.7, 1600, 64), ("MI250", 104, 1.7, 1600, 64), ("MI250X", 110, 1.7, 1600, 64)],
    "gfx942": [
        ("MI300X", 304, 2.1, 5300, 192),
        ("MI325X", 304, 2.1, 6000, 256),
        ("MI300A", 228, 2.1, 5300, 128),
    ],
    "gfx950": [("MI350X", 256, 2.2, 8000, 288), ("MI355X", 256, 2.4, 8000, 288)],
    "gfx1030": [
        ("RX 6800 XT", 36, 2.2, 500, 16),
        ("RX 6800", 30, 2.1, 512, 16),
        ("RX 6900 XT", 40, 2.25, 512, 16),
        ("RX 6950 XT", 40, 2.31, 576, 16),
        ("PRO W6800", 30, 2.32, 512, 32),
    ],
    "gfx1031": [("RX 6700 XT", 20, 2.58, 384, 12), ("RX 6750 XT", 20, 2.6, 432, 12)],
    "gfx1032": [("RX 6600 XT", 16, 2.59, 256, 8), ("RX 6600", 14, 2.49, 224, 8)],
    "gfx1100": [
        ("RX 7900 XTX", 48, 2.5, 960, 24),
        ("RX 7900 XT", 42, 2.4, 800, 20),
        ("RX 7900 GRE", 40, 2.25, 576, 16),
        ("PRO W7900", 48, 2.5, 864, 48),
        ("PRO W7800", 35, 2.5, 576, 32),
    ],
    "gfx1101": [
        ("RX 7800 XT", 30, 2.43, 624, 16),
        ("RX 7700 XT", 27, 2.54, 432, 12),
        ("PRO W7700", 24, 2.6, 576, 16),
    ],
    "gfx1102": [("RX 7600", 16, 2.66, 288, 8), ("RX 7600 XT", 16, 2.76, 288, 16)],
    "gfx1103": [("Radeon 780M", 6, 2.7, 90, 32), ("Radeon 760M", 4, 2.6, 90, 32)],
    "gfx1150": [("Radeon 890M", 8, 2.9, 120, 32), ("Radeon 880M", 6, 2.9, 120, 32)],
    "gfx1151": [("Radeon 8060S", 20, 2.9, 256, 96), ("Radeon 8050S", 16, 2.8, 256, 96)],
    "gfx1152": [("Radeon 860M", 4, 3.0, 120, 32)],
    "gfx1200": [("RX 9060 XT", 16, 3.13, 320, 16), ("RX 9060", 14, 2.99, 288, 8)],
    "gfx1201": [
        ("RX 9070 XT", 32, 2.97, 640, 16),
        ("RX 9070", 28, 2.52, 640, 16),
        ("RX 9070 GRE", 24, 2.79, 432, 12),
        ("AI PRO R9700", 32, 2.92, 640, 32),
    ],
}
CARDS = [Card(name, architecture, *rest) for architecture, rows in _FIGURES.items() for name, *rest in rows]  # type: ignore[arg-type]

# Records of these are stored under the bare architecture when no count is given, and must stay reachable.
_UNCOUNTED = ("gfx1031", "gfx1032", "gfx1103", "gfx1152")
_LEAST_ASSUMED_GIGABYTES = 16


def named(text: str) -> Card | None:
    """The card that a text such as "AMD Radeon RX 7900 XTX" or "7900xtx" names."""
    found = []
    for card in CARDS:
        model = re.sub(r"^(RX|Radeon|(AI )?PRO) ", "", card.name).replace(" ", "").lower()
        spaced = r"[\s_-]?".join(model)
        if match := re.search(rf"(?<![0-9w]){spaced}(?![0-9a-z]|[\s_-](xt|gre))", text.lower()):
            found.append((match.start(), -len(model), card.name, card))
    return attrs.evolve(min(found)[-1], named=True) if found else None


def usual_count(architecture: str) -> int:
    """Zero if there is none."""
    return _FIGURES[architecture][0][1] if architecture in _FIGURES and architecture not in _UNCOUNTED else 0


def assumed(device: mi.MiopenDevice) -> Card:
    """The usual card with that count. It gets the most memory of any, so that none is wrongly found short."""
    family = [card for card in CARDS if card.architecture == device.architecture]
    alike = [card for card in family if device.units in (0, card.units)]
    nearest = (alike or family or [Card("", device.architecture, 32, 2.0, 600, 0, known=False)])[0]
    return attrs.evolve(
        nearest,
        name=nearest.name if alike else device.base_name,
        units=device.units or nearest.units,
        gigabytes=max(_LEAST_ASSUMED_GIGABYTES, *(card.gigabytes for card in alike or [nearest])),
    )
