"""One line of a workload file: keys, each with an optional count, or a JSON object of a problem's fields."""

from __future__ import annotations

import json
import re
import unicodedata
from typing import Any

import attrs

from miopen_py.conv import fields, keys
from miopen_py.conv.problem import ConvProblem
from miopen_py.errors import BadProblem
from miopen_py.workloads.workload import directions

_FIELDS = attrs.fields_dict(ConvProblem).keys()
_REQUIRED = ("n", "c", "k", "size", "filter")
_FUSION_FIELDS = ("bias", "residual", "activation", "alpha", "beta", "gamma")
_NOTES = ("kind", "name", "comment")
# What word processors and spreadsheets make of a key's characters.
_TYPOGRAPHY = {
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-"),
    **dict.fromkeys([0x200B, 0xFEFF, 0x1A], ""),
    **dict.fromkeys([0x2018, 0x2019], "'"),
    **dict.fromkeys([0x201C, 0x201D], '"'),
    0xD7: "x",
}
_SEPARATORS = re.compile(r"""[\s,;|"'`]+""")
_KEY_LIKE = re.compile(r"\d+(-\d+){2,3}-\d+x|(-[^-]*){8}\dx\d", re.IGNORECASE)


def parse_line(line: str) -> list[tuple[ConvProblem, int]] | None:
    """The line's problems with their counts: none for a blank or a comment, and None for other text."""
    line = unicodedata.normalize("NFKC", line).translate(_TYPOGRAPHY).strip()
    if line.startswith("{"):
        return _from_json(line.removesuffix(","))
    # In MIOpen's find-db files, entries follow the key after "=".
    words = [word for word in _SEPARATORS.split(re.split("[#=]", line, maxsplit=1)[0]) if word]
    found = [word for word in words if _KEY_LIKE.search(word[: keys.LONGEST_KEY])]
    if not found:
        return None if words else []
    others = [word for word in words if word not in found]
    counts = [word for word in others if re.fullmatch(r"[-+]?\d[\d.]*", word)]
    if counts and (len(counts) > 1 or len(found) > 1):
        raise BadProblem("it is unclear which number counts which key: give one key and one count a line")
    if counts and not re.fullmatch(r"\d{1,10}(\.0)?", counts[0]):
        raise BadProblem(f"the count must be a whole number, not {counts[0][:20]}")
    count = fields.integer("the count", int(float(counts[0])), 1) if counts else 1
    return [(ConvProblem.from_key(word), count) for word in found]


def _from_json(line: str) -> list[tuple[ConvProblem, int]]:
    try:
        given: dict[str, Any] = {name.strip().lower(): value for name, value in json.loads(line).items()}
    except (ValueError, RecursionError) as error:
        raise BadProblem(f"not a JSON object on one line ({error})") from None
    count = fields.integer("count", given.pop("count", 1), 1)
    if "key" in given:
        return [(ConvProblem.from_key(given["key"]), count)]
    if unknown := given.keys() - {*_FIELDS, *_FUSION_FIELDS, *_NOTES}:
        raise BadProblem(f"unknown field {min(unknown)!r}; the fields are {', '.join(_FIELDS)}")
    if missing := [name for name in _REQUIRED if name not in given]:
        raise BadProblem(f"the field {missing[0]} is missing")
    convolution = {name: value for name, value in given.items() if name in _FIELDS}
    fusion = {name: value for name, value in given.items() if name in _FUSION_FIELDS}
    problems = [
        ConvProblem(**{**convolution, "direction": one}) for one in directions(given.get("direction", "fwd"))
    ]
    return [(problem.fuse(**fusion) if fusion else problem, count) for problem in problems]


def format_line(problem: ConvProblem, count: int) -> str:
    """The key where that gives the problem back, else JSON."""
    if ConvProblem.from_key(problem.key) == problem:
        return problem.key if count == 1 else f"{problem.key} {count}"
    described = {name: getattr(problem, name) for name in _FIELDS}
    if problem.fusion is not None:
        described |= problem.fusion.arguments()
    return json.dumps({**described, "count": count})
