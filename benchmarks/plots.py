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

from benchmarks.agents import baseline

IMAGES = Path(__file__).resolve().parents[1] / "docs/images"
LEARNT, HAND_WRITTEN, GREY = "#c2410c", "#1d4e89", "#777777"
CURVES = {"resumable": ("Jobs that can stop", LEARNT), "overloaded": ("Jobs that cannot", HAND_WRITTEN)}
STAGES = {"ppo": ("PPO, from random weights", "decisions"), "polish": ("Then the evolution strategy", "jobs")}
PANELS = {
    "resume": ("Jobs that can stop, with exact estimates", ("planner", "srpt", "las", "market", "dual")),
    "known": ("Jobs that cannot, with exact estimates", ("fifo", "sjf", "planner", "priced", "dual")),
}


def new_figure(panels: int, same_scale: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    axes = list(figure.subplots(1, panels, squeeze=False, sharey=same_scale)[0])
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.axhline(1, color=GREY, linewidth=0.8, linestyle=":")
    axes[0].set_ylabel("Mean completion time over planner's")
    return figure, axes


def learning_curve(folder: Path) -> Figure:
    """Each stage has its own validation cases, so its curve does not continue the other's."""
    figure, panels = new_figure(len(STAGES), same_scale=True)
    for axes, (stage, (title, unit)) in zip(panels, STAGES.items(), strict=True):
        rows = list(csv.DictReader((folder / stage / "curves.csv").read_text().splitlines()))
        for family, (label, colour) in CURVES.items():
            own = [row for row in rows if row["curve"] == f"validation/{family}_mean_jct"]
            steps, values = [int(row["steps"]) / 1000 for row in own], [float(row["value"]) for row in own]
            axes.plot(steps, values, marker="o", markersize=4, color=colour, label=label)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel(f"Thousands of simulated {unit}")
    panels[-1].legend(frameon=False, loc="center right")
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
            offset = (0, 8) if is_learnt else (0, -17)
            axes.annotate(policy, point, offset, textcoords="offset points", color=colour, ha="center")
        axes.margins(0.15)
        axes.locator_params("x", nbins=5)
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
