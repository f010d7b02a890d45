"""One self-contained HTML page: headings, lists, boxes, tables that sort and filter, and bar charts.

Every string is escaped; only `Markup`, which these functions return, goes in as it is.
"""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from typing import Literal

import attrs

from miopen_py.io import tables
from miopen_py.io.page_style import SCRIPT, STYLE


@attrs.frozen
class Markup:
    html: str


Content = str | Markup


@attrs.frozen
class Cell:
    """With a `value`, a cell is right-aligned and sorts by it. A `flagged` one stands out."""

    content: Content
    value: float | None = None
    flagged: bool = False


@attrs.frozen
class Bar:
    """`text` is the value as printed. An `estimated` bar is hatched."""

    label: str
    value: float
    text: str
    estimated: bool = False


def document(title: str, *parts: Content) -> str:
    """The whole page. Its policy lets no script run but its own, and nothing load."""
    digest = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{_tag('title', title).html}\n<style>{STYLE}</style>\n</head>\n<body>\n"
        + "\n".join(map(_html, [_tag("h1", title), *parts]))
        + f"\n<script>{SCRIPT}</script>\n</body>\n</html>\n"
    )


def heading(text: str) -> Markup:
    return _tag("h2", text)


def paragraph(*parts: Content) -> Markup:
    return _tag("p", *parts)


def aside(text: str) -> Markup:
    """In a fainter colour."""
    return _tag("span", text, attributes=' class="aside"')


def code(text: str) -> Markup:
    return _tag("code", text)


def box(title: str, *parts: Content, tone: Literal["bad", "warning", "good", "plain"] = "plain") -> Markup:
    return _tag("section", _tag("h3", title), *parts, attributes=f' class="{tone}"')


def fields(pairs: Iterable[tuple[str, Sequence[Content]]]) -> Markup:
    """Names on the left, and their values beside them."""
    return _tag("dl", *(tag for name, parts in pairs for tag in (_tag("dt", name), _tag("dd", *parts))))


def bullets(items: Iterable[Content]) -> Markup:
    return _tag("ul", *(_tag("li", item) for item in items))


def preformatted(text: str) -> Markup:
    return _tag("pre", Markup("\n".join(map(_html, text.split("\n")))))


def details(summary: str, *parts: Content) -> Markup:
    """`parts` are shown when the summary is clicked."""
    return _tag("details", _tag("summary", summary), *parts)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[Content | Cell]], keywords: Sequence[str] = ()
) -> Markup:
    """A click on a header sorts by that column. With `keywords` for each row, a box filters by them."""
    cells = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in rows]
    numeric = [any(row[column].value is not None for row in cells) for column in range(len(headers))]
    head = [
        _tag("th", _tag("button", header), attributes=' class="number"' * is_numeric)
        for header, is_numeric in zip(headers, numeric, strict=True)
    ]
    marks = [f' data-keywords="{_html(words.lower())}"' for words in keywords] or [""] * len(cells)
    body = [_tag("tr", *map(_cell, row), attributes=mark) for row, mark in zip(cells, marks, strict=True)]
    sortable = _tag("table", _tag("thead", _tag("tr", *head)), _tag("tbody", *body))
    return _tag("div", *[_FILTER] * bool(keywords), _tag("div", sortable, attributes=' class="scrolls"'))


def bar_chart(title: str, bars: Sequence[Bar]) -> Markup:
    """Horizontal bars, in the order given."""
    longest = max((bar.value for bar in bars), default=0) or 1
    left = min(430, 8 * max((len(bar.label) for bar in bars), default=0) + 10)
    shapes = []
    for index, bar in enumerate(bars):
        top, length = 24 * index, 520 * max(bar.value, 0) / longest
        kind = "estimated" if bar.estimated else "measured"
        shapes += [
            _tag("text", bar.label, attributes=f' x="{left}" y="{top + 14}" text-anchor="end"'),
            _tag(
                "rect",
                attributes=f' class="{kind}" x="{left + 10}" y="{top}" width="{length:.1f}" height="18"',
            ),
            _tag("text", bar.text, attributes=f' x="{left + 16 + length:.1f}" y="{top + 14}"'),
        ]
    frame = f' role="img" viewBox="0 0 1160 {24 * len(bars)}"'
    return _tag("svg", _tag("title", title), _HATCHING, *shapes, attributes=frame)


_FILTER = Markup(
    '<p><input type="search" placeholder="Filter by solver, finding, size, type..." aria-label="Filter">'
    ' <output class="aside"></output></p>'
)
_HATCHING = Markup(
    '<pattern id="hatching" width="6" height="6" patternUnits="userSpaceOnUse" patternTransform="rotate(45)">'
    '<line x1="3" y1="0" x2="3" y2="6"></line></pattern>'
)


def _cell(cell: Cell) -> Markup:
    value = "" if cell.value is None else f' data-value="{float(cell.value)!r}"'
    return _tag("td", cell.content, attributes=value + ' class="flagged"' * cell.flagged)


def _tag(name: str, *children: Content, attributes: str = "") -> Markup:
    return Markup(f"<{name}{attributes}>{''.join(map(_html, children))}</{name}>")


def _html(content: Content) -> str:
    return content.html if isinstance(content, Markup) else html.escape(tables.printable(content))
