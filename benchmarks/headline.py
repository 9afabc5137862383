"""Draw docs/distil.md's picture from stored scores: a student beside another model, on benchmarks and caches."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from teachercache import sql

SCORES = """
SELECT run, benchmark AS panel, 100 * avg(correct::INT) AS value FROM pair_scores GROUP BY ALL
UNION ALL SELECT run, parse_filename(cache), kl FROM agreements
"""
TITLES = {"blimp": "BLiMP, % right", "zorro": "Zorro, % right"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs=2, metavar="LABEL=RUN", help="the student, and the model to compare it with")
    parser.add_argument("--caches", nargs="+", default=[], help="the names of held-out caches' folders")
    parser.add_argument("--results", default="results")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    labels, runs = zip(*(each.split("=", 1) for each in options.runs), strict=True)
    values = {(row["run"], row["panel"]): row["value"] for row in sql(SCORES, options.results).to_pylist()}
    panels = TITLES | {name: f"KL to the teacher on {name}\n(lower is better)" for name in options.caches}
    figure = Figure((2.4 * len(panels) + 1, 1.7), dpi=120, layout="constrained")
    largest_kl = max((values[run, name] for run in runs for name in options.caches), default=0)
    for axes, (panel, title) in zip(figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        bars = axes.barh(labels, [values[run, panel] for run in runs], color=["#1f6fb2", "#a9b1ba"])
        axes.bar_label(bars, fmt="%.1f" if panel in TITLES else "%.2f", padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xlim=(0, 1.2 * (100 if panel in TITLES else largest_kl)), xticks=[], ylim=(1.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(options.out)


if __name__ == "__main__":
    main()
