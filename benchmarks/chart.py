"""The benchmark's ratios as a chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import CaseResult


def draw_chart(rows: Sequence[CaseResult], path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "peakbox"})
    chart = Figure(figsize=(7, 1 + 0.32 * len(rows)), layout="constrained")
    axes = chart.subplots()
    bars = axes.barh(
        [row.title for row in rows], [row.under_load.ratio for row in rows], color="#2a6fb0"
    )
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("HTTP throughput relative to the fastest peer")
    axes.set_title("; ".join(dict.fromkeys(row.cpu for row in rows)), fontsize=9)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    chart.savefig(path, metadata={"Date": None, "Creator": None})
