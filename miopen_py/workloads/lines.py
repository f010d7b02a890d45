"""One line of a workload file: keys, each with an optional count, or a JSON object of a problem's fields."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from typing import Any

import attrs

from miopen_py.contracts import fields
from miopen_py.contracts.listed import ListedProblem
from miopen_py.contracts.problem import Problem
from miopen_py.errors import BadProblem
from miopen_py.io import typography
from miopen_py.io.reading import LONGEST_LINE
from miopen_py.problems.conv import keys
from miopen_py.problems.conv.fusion import Fusion
from miopen_py.problems.keys import kind_with, problem_of_key, registered_type
from miopen_py.workloads import cells
from miopen_py.workloads.overrides import directions

Counted = list[tuple[Problem, int]]

_NOTES = ("kind", "name", "comment")
_CELL_ENDS = re.compile(r"[,;|\t]")
_SEPARATORS = re.compile(r"""[\s,;|"'`*()\[\]=]+""")
_CONVOLUTION_KEY = re.compile(r"\d+(-\d+){2,3}-\d+x|(-[^-]*){8}\dx\d", re.IGNORECASE)
_AS_SAVED = re.compile(r"(\d+-\d+-\d+-(?:\d+-)?\d+x[\w-]*+)(?: (\d+))?")
_THOUSANDS = re.compile(r"""(?<![^\s"';|])\d{1,3}(,\d{3}){1,3}(?![^\s"';|])""")
_TRAILING_COMMA = re.compile(r",\s*(?=[}\]]|$)")
_LIST_MARK = re.compile(r"^\(?\d+[.)]\s")
_COUNT_WORD = re.compile(r"[-x]|counts?:?|calls?:?|times|", re.IGNORECASE)


def has_key(text: str) -> bool:
    return "-" in text and bool(_AS_SAVED.fullmatch(text) or _keys(_SEPARATORS.split(text)))


def _keys(words: list[str]) -> list[str]:
    """Damaged ones too. A word such as pool-1 is a layer's name, and no key."""
    return [word for word in words if _CONVOLUTION_KEY.search(word[: keys.LONGEST_KEY]) or _has_prefix(word)]


def _has_prefix(word: str) -> bool:
    if registered_type(word) is None:
        return False
    with contextlib.suppress(BadProblem):
        return problem_of_key(word) is not None
    return bool(re.search(r"\dx\d|\dtables|-(fp|bf)\d", word))


def parse_line(line: str) -> Counted:
    """The line's problems with their counts; none for a comment or other text."""
    line = typography.plain(line).strip()
    if saved := _AS_SAVED.fullmatch(line):
        return [(problem_of_key(saved[1]), cells.count(saved[2]) if saved[2] else 1)]
    if line.lstrip("[ ").startswith("{"):
        return [counted for described in _objects(line) for counted in from_fields(described)]
    # In MIOpen's find-db files, entries follow the key after "=".
    text = re.split(r'#|=(?!")', _LIST_MARK.sub("", line), maxsplit=1)[0]
    text = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)
    by_cell = [_SEPARATORS.split(cell) for cell in _CELL_ENDS.split(text)]
    found = [key for words in by_cell for key in _keys(words)]
    counts = [word for words in by_cell for word in _counts(words)] if found else []
    if found and (failed := cells.FAILED.search(line)):
        counts = [failed[0]]
    if counts and (len(counts) > 1 or len(found) > 1):
        raise BadProblem("it is unclear which number counts which key: give one key and one count a line")
    count = cells.count(counts[0]) if counts else 1
    return [(problem_of_key(word), count) for word in found]


def _counts(words: list[str]) -> list[str]:
    """The numbers of one cell, but for those in a name, as in "conv 17"."""
    found, is_name = [], False
    for word in words:
        if not cells.NUMBER.fullmatch(word):
            is_name = not _keys([word]) and (is_name or not _COUNT_WORD.fullmatch(word))
        elif not is_name:
            found.append(word)
    return found


def _objects(text: str) -> list[dict[str, Any]]:
    """One JSON object or an array of them, perhaps with the bracket of a longer array."""
    try:
        found = json.loads(f"[{_TRAILING_COMMA.sub('', text).strip('[] ')}]")
        return [{name.strip().lower(): cells.tidied(value) for name, value in one.items()} for one in found]
    except (ValueError, RecursionError, AttributeError) as error:
        raise BadProblem(f"not a JSON object ({error})") from None


@functools.cache
def field_names(kind: Any) -> set[str]:
    return {*attrs.fields_dict(kind), *attrs.fields_dict(Fusion)}


def from_fields(given: dict[str, Any]) -> Counted:
    count = fields.integer("count", given.pop("count", 1), 1)
    if "key" in given:
        return [(problem_of_key(given["key"]), count)]
    kind = kind_with(given)
    described = {name: value for name, value in given.items() if name not in _NOTES}
    ways = directions(given.get("direction", "fwd"), kind)
    return [(kind._from_described({**described, "direction": one}), count) for one in ways]


def format_line(problem: Problem, count: int) -> str:
    """The key where that gives the problem back, else JSON."""
    with contextlib.suppress(BadProblem):
        if _keys(_SEPARATORS.split(problem.key)) == [problem.key] and problem_of_key(problem.key) == problem:
            return problem.key if count == 1 else f"{problem.key} {count}"
    if not isinstance(problem, ListedProblem):
        raise BadProblem(f"{problem.label()} cannot be saved, since its key does not give it back")
    line = json.dumps({**problem._described(), "count": count})
    if len(line) >= LONGEST_LINE:
        raise BadProblem(f"{problem.label()} is too long for a workload's line of {LONGEST_LINE} characters")
    return line
