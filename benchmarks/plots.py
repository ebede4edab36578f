"""Draws the results as PNG files. It needs matplotlib."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.findings import Plot, Results


def draw(results: Results, folder: Path) -> None:
    _draw_targets(results, folder / "targets.png")
    for outcome in results.outcomes.values():
        for plot in outcome.findings:
            if isinstance(plot, Plot):
                _draw_lines(plot, folder / f"{plot.name}.png")


def _draw_targets(results: Results, path: Path) -> None:
    rows = [row for outcome in results.outcomes.values() for row in outcome.rows]
    bars = [(row, row.value / row.limit) for row in reversed(rows) if row.limit and row.value is not None]
    if not bars:
        return
    figure = Figure(figsize=(10, 1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#5bb5a2" if row.met else "#d6334c" for row, _ in bars]
    axes.barh([row.label for row, _ in bars], [share for _, share in bars], color=colours)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("the result over its limit (less is better)")
    figure.savefig(path)


def _draw_lines(plot: Plot, path: Path) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for label, points in plot.lines.items():
        axes.plot([x for x, _ in points], [y for _, y in points], label=label, marker="o" if len(points) < 30 else "")
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label, ylim=(0, None))
    axes.legend()
    figure.savefig(path)
