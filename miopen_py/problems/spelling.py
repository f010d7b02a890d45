"""How the fields of an operation are spelt in its key: in lower case, with no minus sign or space."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Spelling(NamedTuple):
    write: Callable[[Any], str]
    read: Callable[[str], Any]  # raises ValueError or KeyError


def listed(item: Spelling, separator: str) -> Spelling:
    return Spelling(
        lambda values: separator.join(map(item.write, values)),
        lambda text: tuple(map(item.read, text.split(separator))) if text else (),
    )


def optional(item: Spelling) -> Spelling:
    return Spelling(
        lambda value: "none" if value is None else item.write(value),
        lambda text: None if text == "none" else item.read(text),
    )


def record(kind: Callable[..., Any], **fields: Spelling) -> Spelling:
    """An object's fields between colons. Empty ones at the end are left out."""

    def read(text: str) -> Any:
        parts = text.split(":")
        parts += [""] * (len(fields) - len(parts))
        return kind(*(field.read(part) for field, part in zip(fields.values(), parts, strict=True)))

    def write(value: Any) -> str:
        return ":".join([field.write(getattr(value, name)) for name, field in fields.items()]).rstrip(":")

    return Spelling(write, read)


WORD = Spelling(str, str)
INTEGER = Spelling(str, int)
FLAG = Spelling(lambda value: "01"[value], {"0": False, "1": True}.__getitem__)
REAL = Spelling(
    lambda value: repr(value).removesuffix(".0").replace("-", "m").replace("+", ""),
    lambda text: float(text.replace("m", "-")),
)
INTEGERS = listed(INTEGER, "x")
REALS = listed(REAL, "x")
