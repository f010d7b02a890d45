"""Turns the rows that `cpu_layers --save` kept into a page and a plot for each instruction set.

python -m benchmarks.cpu_report
"""

from __future__ import annotations

import json
from pathlib import Path

import matplotlib.pyplot as plt
from tabulate import tabulate

from benchmarks.cpu_layers import LAYOUTS, RESULTS, Row, speedup, table

DOCS = Path(__file__).parent.parent / "docs" / "performance"
DIRECTIONS = {"fwd": "Forward", "bwd": "Backward data", "wrw": "Backward weights"}
COLOURS = {"NHWC": "#0072b2", "NCHW": "#e69f00"}
SMALLEST_MS, LEAST_RATIO = 0.2, 0.9

INTRODUCTION = """# CPU figures with {isa}, layer by layer

`python -m benchmarks.cpu_report` writes this page from `benchmarks/results/cpu/{isa}/`. The hardware and the
method are in [Performance](../performance.md). A ratio is PyTorch's time over ours.
"Of peak" is the direct method's arithmetic at the FMA rate measured in the same rounds, so Winograd can
exceed 100%.
"3x3 stride 1" stands for three taps along every axis, so it covers 3x3x3 and the 1D filters of three taps.

![The ratio of each layer of ResNet-50, in three directions and both layouts](cpu-{isa}.png)
"""


def load(folder: Path) -> dict[str, list[Row]]:
    paths = sorted(folder.glob("*.jsonl"), key=lambda path: (not path.name.startswith("resnet50"), path.stem))
    return {path.stem: [json.loads(line) for line in path.read_text().splitlines()] for path in paths}


def totals(runs: dict[str, list[Row]]) -> str:
    def columns(rows: list[Row], layout: str) -> list[float | None]:
        winograds = [row for row in rows if row["is_3x3"]]
        sizeable = [speedup([row], layout) for row in rows if row["ms"][layout] > SMALLEST_MS]
        milliseconds = sum(row["count"] * row["ms"][layout] for row in rows)
        return [
            milliseconds,
            speedup(rows, layout),
            speedup(winograds, layout) if winograds else None,
            min(sizeable),
        ]

    headers = [
        "Run",
        *(h for layout in LAYOUTS for h in (f"{layout} ms", "Ratio", "3x3 stride 1", "Slowest layer")),
    ]
    lines = [
        [name, *(cell for layout in LAYOUTS for cell in columns(rows, layout))] for name, rows in runs.items()
    ]
    return tabulate(lines, headers, tablefmt="github", floatfmt=".2f")


def misses(runs: dict[str, list[Row]]) -> str:
    sizeable = [
        (name, row["layer"], layout, speedup([row], layout))
        for name, rows in runs.items()
        for row in rows
        for layout in LAYOUTS
        if row["ms"][layout] > SMALLEST_MS
    ]
    slow = [line for line in sizeable if line[-1] < LEAST_RATIO]
    text = (
        f"Of {len(sizeable):,} layers above {SMALLEST_MS} ms, the number below {LEAST_RATIO}x is {len(slow)}."
    )
    listed = tabulate(slow, ["Run", "Layer", "Layout", "Ratio"], tablefmt="github", floatfmt=".2f")
    return f"{text}\n\n{listed}" if slow else text


def plot(runs: dict[str, list[Row]], isa: str) -> None:
    figure, panels = plt.subplots(1, len(DIRECTIONS), figsize=(12, 7), sharex=True, sharey=True)
    for panel, (direction, title) in zip(panels, DIRECTIONS.items(), strict=True):
        rows = runs[f"resnet50-{direction}-batch8"]
        for shift, layout in zip((-0.2, 0.2), LAYOUTS, strict=True):
            places, ratios = [i + shift for i in range(len(rows))], [speedup([row], layout) for row in rows]
            label = f"{layout}: {speedup(rows, layout):.2f}x in all"
            panel.barh(places, ratios, 0.4, color=COLOURS[layout], label=label)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xlabel="PyTorch's time over ours")
        panel.set_yticks(range(len(rows)), [row["layer"] for row in rows], fontsize=8)
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=2, fontsize=8, frameon=False)
    panels[0].invert_yaxis()
    figure.suptitle(f"ResNet-50, fp32, batch 8, untuned, {isa}")
    figure.tight_layout()
    figure.savefig(DOCS / f"cpu-{isa}.png", dpi=90)


def main() -> None:
    for folder in sorted(RESULTS.iterdir()):
        isa, runs = folder.name, load(folder)
        sections = [f"## {name}\n\n{table(rows, 'github')}\n" for name, rows in runs.items()]
        overview = f"## Totals\n\n{totals(runs)}\n\n{misses(runs)}\n"
        (DOCS / f"cpu-{isa}.md").write_text("\n".join([INTRODUCTION.format(isa=isa), overview, *sections]))
        plot(runs, isa)
        print(f"# {isa}\n\n{overview}")


if __name__ == "__main__":
    main()
