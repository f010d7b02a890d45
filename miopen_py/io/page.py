"""One self-contained HTML page: headings, lists, a sortable table and a bar chart.

Every string is escaped; only `Markup`, which these functions return, goes in as it is.
"""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence

import attrs

from miopen_py.io import tables

_STYLE = """
:root { color-scheme: light dark; --accent: #3b73c4; --warning: #c8561a; --rule: #8884; }
body { font: 14px/1.45 system-ui, sans-serif; margin: 2em auto; padding: 0 1.5em; max-width: 110em; }
h1 { font-size: 1.5em; } h2 { font-size: 1.15em; margin-top: 1.8em; }
.scrolls { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; }
th, td { padding: .3em .6em; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top; }
td { overflow-wrap: anywhere; min-width: 4.5em; }
th button { all: unset; cursor: pointer; white-space: nowrap; }
th button:focus-visible { outline: 2px solid var(--accent); }
th[aria-sort=ascending] button::after { content: " \\25B2"; }
th[aria-sort=descending] button::after { content: " \\25BC"; }
.number, td[data-value] { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.flagged { color: var(--warning); }
summary { cursor: pointer; white-space: nowrap; }
pre { font: 12px monospace; padding: .8em; background: color-mix(in srgb, Canvas 93%, gray); overflow: auto; }
/* An opened row's text runs under the other columns, and does not widen its own. */
td pre { position: relative; box-sizing: border-box; width: min(94vw, 126em); margin-right: -126em; }
svg { width: 100%; max-width: 1160px; font-size: 13px; fill: currentColor; }
svg .measured { fill: var(--accent); }
svg .estimated { fill: url(#hatching); stroke: var(--warning); }
svg line { stroke: var(--warning); stroke-width: 3; }
"""
_SCRIPT = """
for (const header of document.querySelectorAll("th")) header.addEventListener("click", () => {
  const numeric = header.classList.contains("number"), was = header.getAttribute("aria-sort");
  const descending = was ? was === "ascending" : numeric;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const cell = row => row.cells[header.cellIndex];
  const value = row => Number(cell(row).dataset.value ?? -Number.MAX_VALUE);
  const words = new Intl.Collator(undefined, {numeric: true});
  const order = (a, b) =>
    numeric ? value(a) - value(b) : words.compare(cell(a).textContent, cell(b).textContent);
  const body = header.closest("table").tBodies[0];
  for (const row of [...body.rows].sort((a, b) => descending ? order(b, a) : order(a, b))) body.append(row);
});
"""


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
    digest = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{_tag('title', title).html}\n<style>{_STYLE}</style>\n</head>\n<body>\n"
        + "\n".join(map(_html, [_tag("h1", title), *parts]))
        + f"\n<script>{_SCRIPT}</script>\n</body>\n</html>\n"
    )


def heading(text: str) -> Markup:
    return _tag("h2", text)


def paragraph(text: str) -> Markup:
    return _tag("p", text)


def bullets(items: Iterable[Content]) -> Markup:
    return _tag("ul", *(_tag("li", item) for item in items))


def preformatted(text: str) -> Markup:
    return _tag("pre", Markup("\n".join(map(_html, text.split("\n")))))


def details(summary: str, *parts: Content) -> Markup:
    """`parts` are shown when the summary is clicked."""
    return _tag("details", _tag("summary", summary), *parts)


def table(headers: Sequence[str], rows: Iterable[Sequence[Content | Cell]]) -> Markup:
    """A click on a header sorts by that column."""
    cells = [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in rows]
    numeric = [any(row[column].value is not None for row in cells) for column in range(len(headers))]
    head = [
        _tag("th", _tag("button", header), attributes=' class="number"' * is_numeric)
        for header, is_numeric in zip(headers, numeric, strict=True)
    ]
    body = [_tag("tr", *map(_cell, row)) for row in cells]
    sortable = _tag("table", _tag("thead", _tag("tr", *head)), _tag("tbody", *body))
    return _tag("div", sortable, attributes=' class="scrolls"')


def bar_chart(title: str, bars: Sequence[Bar]) -> Markup:
    """Horizontal bars, in the order given."""
    longest = max((bar.value for bar in bars), default=0) or 1
    shapes = []
    for index, bar in enumerate(bars):
        top, length = 22 * index, 520 * max(bar.value, 0) / longest
        kind = "estimated" if bar.estimated else "measured"
        shapes += [
            _tag("text", bar.label, attributes=f' x="430" y="{top + 14}" text-anchor="end"'),
            _tag("rect", attributes=f' class="{kind}" x="440" y="{top}" width="{length:.1f}" height="18"'),
            _tag("text", bar.text, attributes=f' x="{446 + length:.1f}" y="{top + 14}"'),
        ]
    frame = f' role="img" viewBox="0 0 1160 {22 * len(bars)}"'
    return _tag("svg", _tag("title", title), _HATCHING, *shapes, attributes=frame)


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
