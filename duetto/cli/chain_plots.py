"""Plots of a pipeline's Pareto front and of a mix's mapping."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from duetto.cli.output import printable
from duetto.cli.pipeline_output import BASELINES
from duetto.platform.chains.pipeline_cost import Plan
from duetto.platform.errors import InputError

_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#666666")


def plot_front(front: Sequence[Plan], marked: Mapping[str, Plan | None], path: Path) -> None:
    """The first of `marked` is the chosen plan."""
    with _figure(path, 7.5, 4.8) as figure:
        axes = figure.subplots()
        counts = sorted({plan.devices for plan in front})
        for number, devices in enumerate(counts):
            points = [(plan.throughput, plan.energy) for plan in front if plan.devices == devices]
            colour = matplotlib.colormaps["viridis"](0.9 * number / max(len(counts) - 1, 1))
            axes.plot(*zip(*points, strict=True), "o", color=colour, label=f"{devices} device{'s' * (devices > 1)}")
        for (name, plan), shape in zip(marked.items(), "os^D", strict=False):
            if plan:
                label = BASELINES.get(name, f"chosen ({name})")
                colour_of_edge = "#333333" if name in BASELINES else "#D55E00"
                axes.plot(plan.throughput, plan.energy, shape, ms=13, mfc="none", mec=colour_of_edge, label=label)
        axes.set(xlabel="Throughput (items per second)", ylabel="Energy (joules per item)")
        axes.set_title("Plans that no other beats in throughput, energy and devices", loc="left")
        axes.grid(alpha=0.25)
        figure.legend(loc="outside right upper", frameon=False, labelspacing=0.9)


def plot_mapping(report: Mapping[str, Any], path: Path) -> None:
    """Draw each network's blocks in their units' colours, and its throughput beside that of using only the GPU."""
    networks = report["networks"]
    colours = dict(zip(report["utilization"], _COLOURS, strict=False))
    with _figure(path, 10, 1.9 + 0.55 * len(networks)) as figure:
        blocks, rates = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        for row, network in enumerate(networks):
            total, left = sum(network["seconds"]) or 1, 0.0
            for unit, seconds in zip(network["units"], network["seconds"], strict=True):
                blocks.barh(row, seconds / total, 0.6, left, color=colours[unit], edgecolor="white", linewidth=0.6)
                left += seconds / total
            for shift, key, colour in ((-0.17, "throughput", "#333333"), (0.17, "throughput_on_gpu", "#BBBBBB")):
                rates.bar_label(rates.barh(row + shift, network[key], 0.32, color=colour), fmt="%.3g", padding=3)
            rates.plot([network["min_throughput"]] * 2, [row - 0.4, row + 0.4], color="#D55E00")
        labels = [f"{printable(network['name'])[:30]} ({network['priority']:.3g})" for network in networks]
        blocks.set_yticks(range(len(networks)), labels)
        blocks.set(
            xticks=[], xlim=(0, 1), xlabel="Blocks, as shares of the network's time", ylabel="Network (priority)"
        )
        blocks.invert_yaxis()
        rates.set(xlabel="Requests per second")
        rates.margins(x=0.15)
        keys = {**{printable(unit): colour for unit, colour in colours.items()}, "": "none"}
        keys |= {"this mapping": "#333333", "all on the GPU": "#BBBBBB", "floor": "#D55E00"}
        handles = [Patch(color=colour) for colour in keys.values()]
        figure.legend(handles, list(keys), loc="outside upper center", ncols=len(keys), frameon=False)


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """The figure is saved when the block ends. Names are drawn as plain text, never as mathematics."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a plot's name ends in .png, .svg or .pdf")
    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style):
        figure = Figure((width, height), dpi=130, layout="constrained")
        yield figure
        try:
            figure.savefig(path)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
