"""Draw a run's speed-ups, each with its target."""

from matplotlib import rc_context
from matplotlib.figure import Figure

_MET, _MISSED = "#2a6fb0", "#d9822b"


def draw(run, path):
    """Write an SVG. Rows that need only equal a peer are left out, unless there are no others."""
    targeted = [result for result in run.results if result.faster]
    shown = [result for result in targeted if result.faster > 1] or targeted
    if not shown:
        raise SystemExit("No result has a speed target, so there is nothing to chart.")
    ratios, rows = [result.theirs / result.ours for result in shown], range(len(shown))
    figure = Figure(figsize=(9.5, 1.3 + 0.27 * len(shown)), layout="constrained")
    axes = figure.subplots()
    colours = [_MISSED if result.verdict == "missed" else _MET for result in shown]
    axes.barh(rows, [ratio - 1 for ratio in ratios], left=1, height=0.62, color=colours)
    targets = [result.faster for result in shown]
    axes.scatter(targets, rows, marker="|", s=190, color="black", zorder=3)
    for row, ratio in enumerate(ratios):
        axes.text(max(ratio, targets[row]) * 1.06, row, f"{ratio:.1f}×", va="center", size=9)
    axes.set_yticks(rows, [f"{result.work}  vs  {result.against}" for result in shown], size=9)
    axes.set_xscale("log")
    ticks = [tick * 10**power for power in range(-1, 4) for tick in (1, 3)]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xlim(min(1, *ratios), max(ratios + targets) * 1.7)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        "Times as fast. Black: target. Blue: met, or at the limit. Orange: missed.", size=9
    )
    figure.suptitle(
        "Quick mode: not a measurement" if run.quick else run.machine.split(";")[0], size=10
    )
    # A fixed salt and no date make equal results give an equal file.
    with rc_context({"svg.hashsalt": "streamlda", "svg.fonttype": "none"}):
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
