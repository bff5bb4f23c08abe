"""Draws the `models` table: `python -m benchmarks.chart docs/benchmarks.json docs/benchmarks.svg`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks import peer


def draw(table: dict[str, Any]) -> Figure:
    rows, figure = table["rows"], Figure((8, 4.8), layout="constrained")
    axes = figure.add_subplot()
    for column, name, shift, color in (("ours", "bi_compile", -0.2, "#1f6feb"), (peer.NAME, peer.NAME, 0.2, "#9aa4af")):
        measured = {place: row for place, row in enumerate(rows) if f"{column}, µs" in row}
        ratios = [row[f"{column}, µs"] / row["stock, µs"] for row in measured.values()]
        if ratios:
            bars = axes.barh([place + shift for place in measured], ratios, 0.4, color=color, label=name)
            axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8, bbox={"color": "white", "pad": 0.5})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(rows)), [row["workload"] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel(f"Time over stock torch.compile, {table['machine']['device']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bi_compile"}):
        draw(json.loads(arguments.json.read_text())["models"]).savefig(arguments.svg, metadata={"Date": None})


if __name__ == "__main__":
    main()
