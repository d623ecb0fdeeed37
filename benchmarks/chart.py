"""Draws docs/speedups.svg from the tables of docs/performance.md, so that the two agree."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"


def read_speedups() -> dict[str, float]:
    """The rows of the summary: a measure, a peer, and a speed-up such as `3.1x`."""
    text = (DOCS / "performance.md").read_text()
    rows = re.findall(r"^\| ([^|]+) \| ([^|]+) \| ([\d.]+)x \|", text, re.MULTILINE)
    return {f"{what}, against {peer}".replace("`", ""): float(ratio) for what, peer, ratio in rows}


def main() -> None:
    speedups = read_speedups()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opbridge", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(9, 0.6 + 0.28 * len(speedups)), layout="constrained")
    colours = ["#2a6f97" if ratio >= 1 else "#bc4749" for ratio in speedups.values()]
    bars = axes.barh(
        list(speedups), [ratio - 1 for ratio in speedups.values()], left=1, color=colours
    )
    axes.bar_label(bars, [f"{ratio:g}x" for ratio in speedups.values()], padding=3)
    axes.set(xscale="log", xlabel="opbridge's speed-up", xlim=(0.6, 2 * max(speedups.values())))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speedups.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
