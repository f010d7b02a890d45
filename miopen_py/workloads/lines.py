"""One line of a workload file: keys, each with an optional count, or a JSON object of a problem's fields."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any

from miopen_py.contracts import fields
from miopen_py.contracts.listed import ListedProblem
from miopen_py.errors import BadProblem
from miopen_py.io import typography
from miopen_py.io.reading import LONGEST_LINE
from miopen_py.problems.conv import keys
from miopen_py.problems.keys import kind_with, problem_of_key
from miopen_py.workloads.overrides import directions

_NOTES = ("kind", "name", "comment")
_SEPARATORS = re.compile(r"""[\s,;|"'`*()\[\]]+""")
_KEY_LIKE = re.compile(r"\d+(-\d+){2,3}-\d+x|(-[^-]*){8}\dx\d|^emb-\d", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d[\d.]*(e[-+]?\d+)?|nan|inf|infinity)|n/a", re.IGNORECASE)
_FAILED_CELL = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)")  # and so no comment
_THOUSANDS = re.compile(r"""(?<![^\s"';|])\d{1,3}(,\d{3}){1,3}(?![^\s"';|])""")
_TRAILING_COMMA = re.compile(r",\s*(?=[}\]]|$)")


def parse_line(line: str) -> list[tuple[ListedProblem, int]]:
    """The line's problems with their counts; none for a comment or other text."""
    line = typography.plain(line).strip()
    if line.lstrip("[ ").startswith("{"):
        return [counted for described in _objects(line) for counted in _from_json(described)]
    # In MIOpen's find-db files, entries follow the key after "=".
    text = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), re.split("[#=]", line, maxsplit=1)[0])
    words = _SEPARATORS.split(text)
    found = [word for word in words if _KEY_LIKE.search(word[: keys.LONGEST_KEY])]
    counts = [word for word in words if _NUMBER.fullmatch(word)] if found else []
    if found and (failed := _FAILED_CELL.search(line)):
        raise BadProblem(f"the spreadsheet's {failed[0]} is no count")
    if counts and (len(counts) > 1 or len(found) > 1):
        raise BadProblem("it is unclear which number counts which key: give one key and one count a line")
    count = fields.integer("the count", _tidied(counts[0]), 1) if counts else 1
    return [(problem_of_key(word), count) for word in found]


def _objects(text: str) -> list[dict[str, Any]]:
    """One JSON object or an array of them, perhaps with the bracket of a longer array."""
    try:
        found = json.loads(f"[{_TRAILING_COMMA.sub('', text).strip('[] ')}]")
        return [{name.strip().lower(): _tidied(value) for name, value in one.items()} for one in found]
    except (ValueError, RecursionError, AttributeError) as error:
        raise BadProblem(f"not a JSON object ({error})") from None


def _tidied(value: Any) -> Any:
    """Spreadsheets write 8 as 8.0, "8" or 8E+00, and pad their words. "1.000" stays text: it is ambiguous."""
    if isinstance(value, list):
        return [_tidied(item) for item in value]
    if isinstance(value, str):
        value = value.strip()
        if re.fullmatch(r"[-+]?\d{1,15}(\.(?!\d{3}$)\d{1,15})?(e[-+]?\d\d?)?", value, re.IGNORECASE):
            value = float(value)
        elif value.lower() in ("true", "false"):
            return value.lower() == "true"
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _from_json(given: dict[str, Any]) -> list[tuple[ListedProblem, int]]:
    count = fields.integer("count", given.pop("count", 1), 1)
    if "key" in given:
        return [(problem_of_key(given["key"]), count)]
    kind = kind_with(given)
    described = {name: value for name, value in given.items() if name not in _NOTES}
    ways = directions(given.get("direction", "fwd"), kind)
    return [(kind._from_described({**described, "direction": one}), count) for one in ways]


def format_line(problem: ListedProblem, count: int) -> str:
    """The key where that gives the problem back, else JSON."""
    with contextlib.suppress(BadProblem):
        if problem_of_key(problem.key) == problem:
            return problem.key if count == 1 else f"{problem.key} {count}"
    line = json.dumps({**problem._described(), "count": count})
    if len(line) >= LONGEST_LINE:
        raise BadProblem(f"{problem.label()} is too long for a workload's line of {LONGEST_LINE} characters")
    return line
