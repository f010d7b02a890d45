"""Reads a table's rows by its header. A row has a key, a driver command, or a problem's fields."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from miopen_py.errors import BadProblem
from miopen_py.io import typography
from miopen_py.miopen import pasted
from miopen_py.problems.keys import kind_with
from miopen_py.workloads import cells, lines

_DELIMITERS = "\t;|,"
_LONGEST_HEADER = 2000
_WORD = re.compile(r"""(?:"[^"]*"|\([^()]*\)|\[(?:[^\[\]]|\[[^\[\]]*\])*\]|\S)+""")
_HAS_VALUES = re.compile(r"(?<![\w(])\d+(?![\w)%])|-\d|\{")
_EMPTY = ("", "-", "none", "null")
_STARTS_NUMBER = re.compile(r"[-+(\[ ]*\d")
_OPENS_LIST = re.compile(r"\s*[(\[][-(\[ ]*\d")
_FLAG = re.compile(r"--?[^\d\s]")
_COMMAND = re.compile(rf"(\S*{pasted.DRIVER}\S* +)?(conv|CB?AInfer)\w* +-\S+ +\S")
_FLAG_FIELDS = ("transposed", "constant_weights", "bias", "residual", "weighted", "stochastic_rounding")
_LIST_FIELDS = ("size", "filter", "stride", "pad", "pad_end", "dilation", "output_pad", "feature_table_map")


def _synonyms(**names: str) -> dict[str, str]:
    return {word: name for name, words in names.items() for word in (name, *words.split())}


_COLUMNS = _synonyms(
    key="keys find_db_key problem_key command commands cmd driver_command miopendriver_command",
    count="counts calls call_count num_calls n_calls occurrences repeat repeats frequency freq qty quantity",
    note="notes name layer layer_name layer_id module op node model network comment comments "
    "remark remarks description problem label id index idx no number row unnamed_0 solver source wti "
    "workspace time time_ms ms flops gflops tflops",
)
_AXES = {
    f"{field}.{axis}": " ".join(form.format(axis, word) for form in forms.split())
    for field, forms in {
        "size": "{0} {1} in_{0} in_{1} input_{0} input_{1} size_{0}",
        "filter": "fil_{0} filter_{0} filter_{1} kernel_{0} kernel_{1} k{0} k_{0}",
        "stride": "stride_{0} conv_stride_{0} {0}stride",
        "pad": "pad_{0} padding_{0}",
        "dilation": "dilation_{0}",
    }.items()
    for axis, word in (("d", "depth"), ("h", "height"), ("w", "width"))
}
_FIELDS = _synonyms(
    n="batch batch_size batchsize",
    c="in_channels input_channels cin c_in",
    k="out_channels output_channels cout c_out",
    size="input_size in_size",
    filter="kernel kernel_size filter_size",
    stride="strides",
    pad="padding pads",
    dilation="dilations",
    groups="g group group_count",
    dtype="data_type",
    output_pad="output_padding",
    **_AXES,
)
# These mean the filter's sides only as a pair.
_FILTER_LETTERS = ({"r": "filter.h", "s": "filter.w"}, {"y": "filter.h", "x": "filter.w"})


class Row(NamedTuple):
    problem: str | dict[str, Any]  # a key or a command, or else fields
    calls: int
    doubt: str = ""


class Header:
    def __init__(self, names: list[str], delimiter: str, is_indented: bool) -> None:
        self._delimiter, self._is_indented = delimiter, is_indented
        letters = next((pair for pair in _FILTER_LETTERS if pair.keys() <= set(names)), {})
        self._names = [letters.get(name) or _COLUMNS.get(name or "note", name) for name in names]
        known = lines.field_names(kind_with(names)) | _FIELDS.keys() | lines.field_names(kind_with(()))
        self._fields = known.intersection(self._names)
        self._unknown = [n for n in self._names if n not in self._fields and n not in _COLUMNS]
        self._has_fields = len(self._fields) > 2 or set(kind_with(names)._required) <= self._fields

    @classmethod
    def of(cls, line: str) -> Header | None:
        """None for a title, or any other line. NumPy writes a header as a comment."""
        if len(line) > _LONGEST_HEADER or _HAS_VALUES.search(line.replace("Unnamed: 0", "")):
            return None
        line = typography.plain(line)
        for delimiter in (*(one for one in _DELIMITERS if one in line), " "):
            found = _split(line.removeprefix("#"), delimiter)
            names = [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in found]
            header = cls(names, delimiter, line.startswith("  "))
            may_be_prose = delimiter == " " or line.startswith("#")
            if header._has_fields and (not may_be_prose or len(header._unknown) < len(header._fields)):
                return header
            is_wholly_known = not header._unknown and (len(names) > 1 or header._names == ["key"])
            if any(names) and (is_wholly_known or (not may_be_prose and {"key", "count"} & {*header._names})):
                return header
        return None

    def row(self, line: str) -> Row | None:
        """None if the line is of another form."""
        found = _split(typography.plain(line), self._delimiter)
        if self._is_indented and self._delimiter == " " and len(found) == len(self._names) + 1:
            del found[0]  # pandas prints its index under no name
        if len(found) < 2 or (self._delimiter == " " and len(found) != len(self._names)):
            return None
        pairs = zip(self._names, found, strict=False)
        named = [(name, cell) for name, cell in pairs if cell.lower() not in _EMPTY]
        places = {"key"} if "key" in self._names else {"note", *self._unknown}
        listed = [cell for name, cell in named if name in places and is_problem(cell)]
        if not listed:
            numbers = sum(
                name in self._fields and _STARTS_NUMBER.match(cell) is not None for name, cell in named
            )
            if not self._has_fields or numbers < 2 or any(map(is_problem, found)):
                return None
        if any(found[len(self._names) :]):
            if listed and self._names[-1] != "count":
                return None  # a command that is itself split, or a note with the delimiter in it
            raise BadProblem(f"it has {len(found)} cells, but the header has {len(self._names)}")
        counts = {cells.count(cell) for name, cell in named if name == "count"}
        if len(counts) > 1:
            raise BadProblem("two columns give a count, and they differ")
        count, unused = (
            min(counts, default=1),
            [(name, cell) for name, cell in named if name in self._unknown],
        )
        if not listed:
            doubt = f"the column {unused[0][0]} is no field, and is not used" if unused else ""
            return Row(_described([pair for pair in named if pair[0] in self._fields]), count, doubt)
        numeric = [name for name, cell in unused if isinstance(cells.scalar(cell), int)]
        unsure = numeric and "count" not in self._names
        return Row(
            listed[0],
            count,
            f"the column {numeric[0]} is not used; name it count if it is one" if unsure else "",
        )

    def is_unfinished(self, line: str) -> bool:
        """Whether a quoted cell goes on in the next line."""
        before, quote, _ = line.replace('""', "").rpartition('"')
        return bool(quote) and before.count('"') % 2 == 0 and before[-1:] in ("", self._delimiter)

    def starts_row(self, line: str) -> bool:
        return '"' not in line and (
            is_problem(line) or len(_split(line, self._delimiter)) == len(self._names)
        )


def counted_command(line: str) -> Row | None:
    """A driver command with a count beside it, under no header."""
    if "MIOpen(" in line or "-" not in line or not ("conv" in line or "AInfer" in line or not line.isascii()):
        return None
    line = typography.plain(line).rstrip()
    for delimiter in (one for one in _DELIMITERS if one in line):
        found = _split(line, delimiter)
        commands = [cell for cell in found if _COMMAND.match(cell)]
        counts = [cell for cell in found if not isinstance(cells.scalar(cell), str | bool)]
        # `cat -n` puts a padded number and a tab before each line.
        if len(commands) == len(counts) == 1 and not re.match(r" +\d+\t", line):
            return Row(commands[0], cells.count(counts[0]))
    flag, value, after = ["", "", *line.rsplit(maxsplit=3)][-3:]
    is_count = after.isdecimal() and _FLAG.match(flag) and not _FLAG.match(value)
    return Row(line[: -len(after)], cells.count(after)) if is_count and _COMMAND.match(line) else None


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return [cells.bare(word) for word in _WORD.findall(line)]
    try:
        found = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return list(
        map(cells.bare, _with_brackets_whole(found, delimiter) if "(" in line or "[" in line else found)
    )


def _with_brackets_whole(found: list[str], delimiter: str) -> Iterator[str]:
    """People type (56, 56) without the quotes that CSV asks for."""
    pieces, depth = [], 0
    for cell in found:
        pieces.append(cell)
        if depth or _OPENS_LIST.match(cell):
            depth += sum(map(cell.count, "([")) - sum(map(cell.count, ")]"))
        if depth <= 0:
            yield delimiter.join(pieces)
            pieces, depth = [], 0
    yield from pieces


def is_problem(cell: str) -> bool:
    return pasted.DRIVER in cell or lines.has_key(cell) or bool(pasted.NAMELESS.match(cell))


def _described(named: list[tuple[str, str]]) -> dict[str, Any]:
    kind = kind_with([name for name, _ in named])
    own, described = lines.field_names(kind), {}
    for column, cell in named:
        name = column if column in own else _FIELDS.get(column, column)
        if name in described:
            raise BadProblem(f"two columns give {name}")
        if name in _FLAG_FIELDS:
            described[name] = cells.flag(cell)
        elif name in _LIST_FIELDS or cell.startswith(("(", "[")):
            described[name] = cells.sides(name, cell)
        else:
            described[name] = cells.scalar(cell)
    for field in dict.fromkeys(name.partition(".")[0] for name in list(described) if "." in name):
        axes = "".join(axis for axis in "dhw" if f"{field}.{axis}" in described)
        if field in described:
            raise BadProblem(f"two columns give {field}")
        if not "dhw".endswith(axes):
            raise BadProblem(f"{field} is given for {' and '.join(axes)} only")
        described[field] = [described.pop(f"{field}.{axis}") for axis in axes]
    return described
