"""The plots of attribution reports and studies, as SVG."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from teachercache.attribution.methods.verdict import Evidence
from teachercache.results.rendering import BLUE, GREY, plot_style, render


@plot_style()
def leads(evidence: Sequence[Evidence], names: Sequence[str]) -> bytes:
    """A panel for each test, with each candidate's lead and its interval. `names` run from the top down."""
    tests = list(dict.fromkeys(row.test for row in evidence))
    figure = Figure((9, 1.1 + 0.38 * len(names)))
    panels = figure.subplots(1, len(tests), sharey=True, squeeze=False)[0]
    for row in evidence:
        panel = panels[tests.index(row.test)]
        colour = BLUE if row.low > 0 else GREY
        panel.hlines(names.index(row.candidate), row.low, row.high, colour, linewidth=2)
        panel.plot(row.lead, names.index(row.candidate), "o", color=colour, markersize=4)
    for test, panel in zip(tests, panels, strict=True):
        panel.axvline(0, color="black", linewidth=0.6)
        panel.set(title=test, ylim=(len(names) - 0.5, -0.5))
        panel.set_yticks(range(len(names)), _short(names))
    figure.supxlabel("lead over the best rival", fontsize=9)
    return render(figure, "svg")


@plot_style()
def grids(panels: Mapping[str, np.ndarray], rows: Sequence[str], columns: Sequence[str]) -> bytes:
    """Plot heatmaps of values from 0 to 1, all with the same rows and columns."""
    across = min(len(panels), 3)
    down = -(-len(panels) // across)
    figure = Figure((2 + across * (0.4 + 0.42 * len(columns)), 1.6 + down * (0.4 + 0.36 * len(rows))))
    for number, (title, values) in enumerate(panels.items()):
        panel = figure.add_subplot(down, across, number + 1, title=title)
        panel.pcolormesh(values, cmap="Blues", vmin=0, vmax=1)
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if value > 0.6 else "black"
            panel.text(column + 0.5, row + 0.5, f"{value:.2f}", ha="center", va="center", color=colour, fontsize=8)
        ticks = np.arange(len(columns)) + 0.5
        panel.set_xticks(ticks, _short(columns), rotation=40, ha="right", rotation_mode="anchor")
        panel.set_yticks(np.arange(len(rows)) + 0.5, _short(rows))
        panel.tick_params(length=0, labelleft=number % across == 0, labelbottom=number + across >= len(panels))
        panel.spines[:].set_visible(False)
        panel.invert_yaxis()
    return render(figure, "svg")


@plot_style()
def perplexities(students: Mapping[str, tuple[str, np.ndarray]], models: Sequence[str]) -> bytes:
    """Box plots of perplexity (Figure 2). `students` gives each one's true teacher and (answers, models) values."""
    figure = Figure((9, 0.8 + len(students) * (0.45 + 0.25 * len(models))))
    panels = figure.subplots(len(students), sharex=True, squeeze=False)[:, 0]
    for panel, (student, (teacher, values)) in zip(panels, students.items(), strict=True):
        options = {"orientation": "horizontal", "showfliers": False, "patch_artist": True, "widths": 0.6}
        boxes = panel.boxplot(values, tick_labels=_short(models), medianprops={"color": "white"}, **options)
        for box, model in zip(boxes["boxes"], models, strict=True):
            box.set(facecolor=BLUE if model == teacher else GREY, linewidth=0)
        panel.set_title(f"answers of {student}", loc="left", fontsize=9)
        panel.invert_yaxis()
    panels[-1].set(xlabel="perplexity of an answer under each candidate", xlim=(1, None))
    return render(figure, "svg")


@plot_style()
def roc_curves(panels: Mapping[str, Mapping[str, tuple[np.ndarray, np.ndarray, float]]]) -> bytes:
    """ROC curves (Figure 3). For each measure and teacher, `panels` has the false and true positive rates and AUC."""
    figure = Figure((4.4 * len(panels), 3.8))
    for panel, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        lines = [panel.plot(false, true, linewidth=1.2)[0] for false, true, _ in curves.values()]
        labels = [f"{name}: {area:.2f}" for name, (*_, area) in zip(_short(list(curves)), curves.values(), strict=True)]
        panel.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=0.8)
        panel.legend(lines, labels, title="area under the curve", frameon=False, fontsize=8, loc="lower right")
        panel.set(title=title, xlabel="false positive rate", ylabel="true positive rate")
    return render(figure, "svg")


@plot_style()
def true_and_other(students: Mapping[str, tuple[float, float]]) -> bytes:
    """Bar chart (Figure 5) of each student's mean cosine with its teacher and with the other candidates."""
    figure = Figure((9, 1 + 0.5 * len(students)))
    panel = figure.add_subplot(xlabel="mean cosine between bags of words")
    heights = np.arange(len(students))
    true, other = zip(*students.values(), strict=True)
    panel.bar_label(panel.barh(heights - 0.2, true, 0.4, color=BLUE, label="its teacher"), fmt="%.3f", padding=3)
    panel.bar_label(panel.barh(heights + 0.2, other, 0.4, color=GREY, label="the others"), fmt="%.3f", padding=3)
    panel.set_yticks(heights, _short(list(students)))
    panel.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return render(figure, "svg")


def _short(names: Sequence[str]) -> list[str]:
    """Shorten names to leave room for the plot, and blank out control characters, which SVG cannot hold."""
    plain = ("".join(char if char.isprintable() else " " for char in name) for name in names)
    return [textwrap.fill(name if len(name) <= 60 else name[:59] + "…", 30) for name in plain]
