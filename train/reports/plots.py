"""A chart as an image: a grid of panels with one legend."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from teachercache.results.rendering import BLUE, GREY, ORANGE, plot_style, render
from teachercache.train.reports.figures import CURVES, SENTENCES, Chart, Point
from teachercache.train.reports.study import MODES, PERPLEXITY

_COLOURS = dict(zip(MODES.values(), [GREY, BLUE, ORANGE, "#2a8c6a"], strict=True))
_MARKERS = "osD^vPX"
_DASHES = ["--", ":", "-."]
_TITLES = {"blimp": "BLiMP", "zorro": "Zorro", "linzen": "Linzen", "logit_kl": "logit KL"}
_LOGARITHMIC = {PERPLEXITY, "attention_loss", "averaged_attention_loss"}
_NO_ACCURACY = {*_LOGARITHMIC, *CURVES.values(), "logit_kl"}


def draw(chart: Chart, methods: Sequence[str]) -> bytes:
    """Render a chart as PNG. `methods` lists all of the study's methods, so each keeps its colour in every plot."""
    panels: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for point in chart.points:
        panels[point.panel][point.method].append(point)
    palette = matplotlib.colormaps["tab10" if len(methods) <= 10 else "tab20"]
    styles: dict[str, dict[str, Any]] = {
        method: {"color": _COLOURS.get(method) or palette(i % palette.N), "marker": _MARKERS[i % len(_MARKERS)]}
        for i, method in enumerate(methods)
    }
    shown = [method for method in methods if any(method in lines for lines in panels.values())]
    teachers: dict[str, Any] = dict(zip(dict.fromkeys(x.run for x in chart.teachers), cycle(_DASHES)))
    groups = {panel.partition(": ")[0] for panel in panels}  # `kind: which` panels make a row of each kind
    widest = 4 if len(groups) == len(panels) <= 16 else 6
    columns = min(len(panels) // len(groups) if len(groups) < len(panels) else len(panels), widest)
    rows = math.ceil(len(panels) / columns)
    width, height = (1.9, 1.6) if columns > 4 else (2.7, 2.3)
    with plot_style():
        figure = Figure((max(width * columns, 6), height * rows + 0.5))
        curves: dict[str, Axes] = {}  # the sizes of one curve share a scale
        for number, (panel, lines) in enumerate(panels.items(), 1):
            kind = panel.partition(": ")[0]
            axes = figure.add_subplot(rows, columns, number, sharey=curves.get(kind))
            if kind in CURVES.values():
                curves[kind] = axes
            _panel(axes, chart, {method: lines[method] for method in shown if method in lines}, styles)
            for teacher in (each for each in chart.teachers if each.panel == panel):
                axes.axhline(teacher.value, color="black", linestyle=teachers[teacher.run], linewidth=0.9)
            title = ": ".join(_TITLES.get(part, part.replace("_", " ")) for part in panel.split(": "))
            title = textwrap.fill(title, int(width * 13))
            axes.set_title(title, loc="left", fontsize=8 if columns > 4 else 9.5)
            if number > len(panels) - columns and chart.x != "mode":
                axes.set_xlabel(chart.x)
            _scale(axes, set(panel.split(": ")))
        handles = [Line2D([], [], label=method, markersize=4, **styles[method]) for method in shown]
        handles += [
            Line2D([], [], color="black", linestyle=dashes, linewidth=0.9, label=f"teacher: {Path(name).name[-40:]}")
            for name, dashes in teachers.items()
        ]
        longest = max(len(str(handle.get_label())) for handle in handles)
        fit = max(int(figure.get_figwidth() / (0.6 + 0.065 * longest)), 1)
        across = fit if longest > 24 else len(handles)
        figure.legend(handles=handles, loc="outside upper left", ncols=across, frameon=False)
        return render(figure, "png")


def _panel(axes: Axes, chart: Chart, lines: Mapping[str, list[Point]], styles: Mapping[str, dict]) -> None:
    for method, line in lines.items():
        line = sorted(line, key=lambda point: point.x)
        x = [point.x for point in line]
        y = [point.value for point in line]
        style = styles[method]
        if not chart.banded:
            axes.plot(x, y, linestyle="", markersize=5, alpha=0.8, **style)
            continue
        axes.plot(x, y, linewidth=1.3, markersize=3.5 if len(line) <= 12 else 0, **style)
        low = [point.value if point.low is None else point.low for point in line]
        high = [point.value if point.high is None else point.high for point in line]
        if len(line) == 1:
            axes.vlines(x, low, high, color=style["color"], alpha=0.4, linewidth=3)
        axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    places = sorted({point.x for line in lines.values() for point in line})
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if chart.x == "mode":
        axes.set_xticks([])
        axes.margins(x=0.2)
    elif chart.x in (SENTENCES, "α"):
        if places[0]:
            axes.set_xscale("log")
        else:  # an α of 0
            axes.set_xscale("symlog", linthresh=places[1])
        label = EngFormatter(sep="") if chart.x == SENTENCES else "{:g}".format
        ticks = places if len(places) <= 5 else places[::2]
        axes.set_xticks(ticks, [label(float(place)) for place in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _scale(axes: Axes, names: set[str]) -> None:
    """Set up the y axis after drawing. `names` are the parts of the panel's title, one of which is its metric."""
    low, high = axes.dataLim.intervaly
    if not names & _NO_ACCURACY:
        axes.axhline(0.5, color=GREY, alpha=0.4, linewidth=0.7, zorder=0)
        axes.set_ylim(min(low, 0.5) - 0.02, max(high, 0.5) + 0.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    elif names & _LOGARITHMIC and 0 < 3 * low < high:  # a narrower range would have no ticks
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=[1, 2, 5] if high < 200 * low else [1]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:,g}"))
        axes.yaxis.set_minor_locator(NullLocator())
