"""Draws the evaluation's two plots: python -m benchmarks.plots TRAINING_FOLDER RESULTS.json

The folder is what `make policy` writes, and the results are those of `python -m benchmarks.agents --results`.
"""

import argparse
import csv
import json
from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from benchmarks.agents import baseline

IMAGES = Path(__file__).resolve().parents[1] / "docs/images"
LEARNT, HAND_WRITTEN, GREY = "#c2410c", "#1d4e89", "#777777"
CURVES = {"resumable": ("Jobs that can stop", LEARNT), "overloaded": ("Jobs that cannot", HAND_WRITTEN)}
PANELS = {
    "resume": ("Jobs that can stop, with exact estimates", ("planner", "srpt", "las", "market", "dual")),
    "known": ("Jobs that cannot, with exact estimates", ("fifo", "sjf", "planner", "priced", "dual")),
}


def new_figure(panels: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    axes = list(figure.subplots(1, panels, squeeze=False)[0])
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.axhline(1, color=GREY, linewidth=0.8, linestyle=":")
        each.set_yscale("log")
        each.yaxis.set_major_formatter(ScalarFormatter())
        each.yaxis.set_minor_formatter(NullFormatter())
    axes[0].set_ylabel("Mean completion time over planner's")
    return figure, axes


def learning_curve(folder: Path) -> Figure:
    figure, (axes,) = new_figure(1)
    points: dict[str, list[tuple[float, float]]] = {family: [] for family in CURVES}
    elapsed = 0.0
    for stage, label in (("ppo", "PPO"), ("polish", "Evolution strategy")):
        rows = list(csv.DictReader((folder / stage / "curves.csv").read_text().splitlines()))
        axes.axvline(elapsed, color=GREY, linewidth=0.8)
        axes.annotate(label, (elapsed, 1), (6, -12), xycoords=("data", "axes fraction"), textcoords="offset points")
        for family, curve in points.items():
            own = (row for row in rows if row["curve"] == f"validation/{family}_mean_jct")
            curve += [(elapsed + int(row["steps"]) / 1e6, float(row["value"])) for row in own]
        elapsed += int(rows[-1]["steps"]) / 1e6
    for family, (label, colour) in CURVES.items():
        axes.plot(*zip(*points[family], strict=True), marker="o", markersize=4, color=colour, label=label)
    values = [value for curve in points.values() for _, value in curve]
    axes.set_yticks([tick for tick in (0.25, 0.5, 1, 2, 4, 8, 16, 32) if min(values) / 2 < tick < 2 * max(values)])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xlabel(
        "Millions of decisions, from random weights (simulated, on generated clusters kept out of training)"
    )
    axes.legend(frameon=False)
    return figure


def completion_against_wait(results: dict) -> Figure:
    figure, panels = new_figure(len(PANELS))
    for axes, (kind, (title, policies)) in zip(panels, PANELS.items(), strict=True):
        scenarios = [name for name in results if name.startswith(kind) and results[name].keys() >= set(policies)]
        for policy in policies:
            point = [ratio(results, policy, scenarios, name) for name in ("max_wait", "mean_jct")]
            is_learnt = policy == "dual"
            colour = LEARNT if is_learnt else HAND_WRITTEN
            axes.scatter(*point, color=colour, marker="*" if is_learnt else "o", s=130 if is_learnt else 36, zorder=3)
            offset = (0, 8) if is_learnt else (0, -13)
            axes.annotate(policy, point, offset, textcoords="offset points", color=colour, ha="center")
        low, high = axes.get_ylim()
        axes.set_yticks([tick for tick in (0.7, 0.8, 0.9, 1, 1.2, 1.5, 2, 2.5, 3) if low / 1.1 < tick < high * 1.1])
        axes.margins(0.15)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel(f"Longest wait over planner's ({len(scenarios)} simulated scenarios)")
    return figure


def ratio(results: dict, policy: str, scenarios: list[str], figure: str) -> float:
    pairs = ((name, *baseline(policy, name, figure)) for name in scenarios)
    return geometric_mean(results[name][policy][figure] / results[twin][rival][figure] for name, twin, rival in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path)
    parser.add_argument("results", type=Path)
    options = parser.parse_args()
    learning_curve(options.training).savefig(IMAGES / "learning.png")
    completion_against_wait(json.loads(options.results.read_text())).savefig(IMAGES / "policies.png")


if __name__ == "__main__":
    main()
