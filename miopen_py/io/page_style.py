"""The look and behaviour that every page has."""

STYLE = """
:root { color-scheme: light dark; --accent: #3b73c4; --warning: #c8561a; --bad: #d03434; --good: #2e8b57;
  --rule: #8884; --shade: color-mix(in srgb, Canvas 94%, gray); }
body { font: 14px/1.5 system-ui, sans-serif; margin: 2em auto; padding: 0 1.5em; max-width: 98em; }
h1 { font-size: 1.55em; margin-bottom: .3em; line-height: 1.25; }
h2 { font-size: 1.2em; margin: 2em 0 .5em; }
h3 { font-size: 1.08em; margin: 0 0 .5em; }
h1, h3, p, li, dd { overflow-wrap: anywhere; }
.aside, dt { color: color-mix(in srgb, CanvasText 62%, Canvas); }
section { border: 1px solid var(--rule); border-left: 5px solid var(--tone, var(--rule)); border-radius: 6px;
  padding: .9em 1.1em; margin: 1em 0; break-inside: avoid; }
section.bad { --tone: var(--bad); } section.warning { --tone: var(--warning); }
section.good { --tone: var(--good); }
dl { display: grid; grid-template-columns: 4em minmax(0, 1fr); gap: .4em .8em; margin: 0; }
dd, dd p, dd ul, section > p { margin: 0; }
code, pre { font: 12.5px/1.45 ui-monospace, monospace; background: var(--shade); border-radius: 4px; }
code { padding: .2em .45em; box-decoration-break: clone; }
dd code { user-select: all; }
pre { padding: .8em; overflow: auto; }
input { font: inherit; padding: .35em .6em; width: min(26em, 90%); }
.scrolls { overflow-x: auto; container-type: inline-size; }
table { border-collapse: collapse; width: 100%; }
th, td { padding: .3em .55em; border-bottom: 1px solid var(--rule); text-align: left; vertical-align: top; }
td { overflow-wrap: break-word; }
tbody tr:hover { background: var(--shade); }
th button { all: unset; cursor: pointer; white-space: nowrap; }
th button:focus-visible { outline: 2px solid var(--accent); }
th[aria-sort=ascending] button::after { content: " \\25B2"; }
th[aria-sort=descending] button::after { content: " \\25BC"; }
.number, td[data-value] { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.flagged { color: var(--warning); min-width: 8em; }
summary { cursor: pointer; }
td summary { white-space: nowrap; }
/* An opened row's text runs under the other columns, and does not widen its own. */
td pre { position: relative; box-sizing: border-box; width: 98cqw; margin-right: -98cqw; }
svg { width: 100%; max-width: 1160px; font-size: 13px; fill: currentColor; }
svg .measured { fill: var(--accent); }
svg .estimated { fill: url(#hatching); stroke: var(--accent); }
svg line { stroke: var(--accent); stroke-width: 3; }
"""
SCRIPT = """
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
for (const box of document.querySelectorAll("input")) box.addEventListener("input", () => {
  const words = box.value.toLowerCase().split(/\\s+/);
  const rows = [...box.closest("div").querySelector("tbody").rows];
  for (const row of rows) row.hidden = !words.every(word => row.dataset.keywords.includes(word));
  const shown = rows.filter(row => !row.hidden).length;
  box.nextElementSibling.value = shown < rows.length ? `${shown} of ${rows.length}` : "";
});
"""
