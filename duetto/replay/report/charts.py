"""The report's charts, as SVG images. Users' text never goes into them: legends are HTML."""

import base64
import io
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from duetto.replay.timings import Floats, Timings

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "duetto",  # the same comparison gives the same page
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8bfca",
    "axes.labelcolor": "#566070",
    "xtick.color": "#566070",
    "ytick.color": "#566070",
    "axes.grid": True,
    "grid.color": "#e9ecf1",
}
_TICKS = {1: "1 s", 10: "10 s", 60: "1 min", 600: "10 min", 3600: "1 h", 21600: "6 h", 86400: "1 d", 604800: "7 d"}
_TICKS |= {60 * 86400: "60 d", 365 * 86400: "1 y"}
_BINS = 120
_LAST_DATE = 2**33


class Line(NamedTuple):
    colour: str
    dashed: bool
    bold: bool
    timings: Timings


def distribution(lines: Sequence[Line], of: str) -> str:
    """The part of jobs whose `jct` or `wait` is at most each time."""
    samples = [np.sort(getattr(line.timings, of)) for line in lines]
    least = max(min(sample[0] for sample in samples), 1)
    most = max(max(sample[-1] for sample in samples), 60 * least)
    times = np.geomspace(least, most * 1.1, 200)
    with mpl.rc_context(_STYLE):
        axes = _axes(4.9, 3)
        for line, sample in zip(lines, samples, strict=True):
            _draw(axes, line, times, np.searchsorted(sample, times, side="right") / len(sample))
        axes.set(xscale="log", xlim=(times[0], times[-1]), ylim=(0, 1.02), ylabel="of jobs")
        ticks = {time: label for time, label in _TICKS.items() if times[0] <= time <= times[-1]}
        axes.set_xticks(list(ticks), list(ticks.values()))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _image(axes)


def over_time(lines: Sequence[Line], amounts: Floats, capacity: float, origin: float | None, *, narrow: bool) -> str:
    """Two panels: the part of the cluster in use, and the jobs waiting. `amounts` are by job number."""
    first = min(line.timings.submit.min() for line in lines)
    last = max((line.timings.submit + line.timings.jct).max() for line in lines)
    edges = np.linspace(first, max(last, first + 1), _BINS + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=(4.4 if narrow else 10.2, 4), layout="constrained")
        used, waiting = figure.subplots(2, sharex=True, height_ratios=(3, 2))
        if origin is not None and 0 <= origin + last < _LAST_DATE:
            across = np.array([datetime.fromtimestamp(origin + time, UTC) for time in middles])
            waiting.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=6 if narrow else 12))  # type: ignore[no-untyped-call]
            waiting.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        else:
            units = (("days", 86400), ("hours", 3600), ("minutes", 60))
            unit, size = next((each for each in units if last - first > 3 * each[1]), ("seconds", 1))
            across = (middles - first) / size
            waiting.set_xlabel(f"{unit} since the first submission")
        for line in lines:
            timings = line.timings
            runs = timings.runs
            _draw(used, line, across, mean_in_bins(runs.start, runs.end, amounts[runs.jobs], edges) / capacity)
            _draw(waiting, line, across, waiting_jobs(timings, edges))
        used.set(ylabel="in use", ylim=(0, max(1.04, used.get_ylim()[1])))
        used.yaxis.set_major_formatter(PercentFormatter(1))
        waiting.set(ylabel="jobs waiting", xlim=(across[0], across[-1]), ylim=(0, max(1, waiting.get_ylim()[1])))
        waiting.yaxis.set_major_formatter(FuncFormatter(lambda jobs, _: f"{jobs:,.10g}"))
        return _image(used)


def waiting_jobs(timings: Timings, edges: Floats) -> Floats:
    """The mean number, in each bin, of jobs that are waiting for their first run or between two."""
    unfinished = mean_in_bins(timings.submit, timings.submit + timings.jct, np.ones(len(timings.jobs)), edges)
    running = mean_in_bins(timings.runs.start, timings.runs.end, np.ones(len(timings.runs.jobs)), edges)
    return np.maximum(unfinished - running, 0).round(6)


def mean_in_bins(starts: Floats, ends: Floats, amounts: Floats, edges: Floats) -> Floats:
    """The mean, between each edge and the next, of the sum of the amounts that are held from start to end."""
    times = np.concatenate([starts, ends])
    order = np.argsort(times)
    times, held = times[order], np.concatenate([amounts, -amounts])[order].cumsum()
    integral = np.concatenate([[0], (held[:-1] * np.diff(times)).cumsum()])
    return np.asarray(np.diff(np.interp(edges, times, integral)) / np.diff(edges))


def _axes(width: float, height: float) -> Axes:
    return Figure(figsize=(width, height), layout="constrained").subplots()


def _draw(axes: Axes, line: Line, across: Floats, up: Floats) -> None:
    style = (0, (3, 2)) if line.dashed else "-"
    axes.plot(across, up, color=line.colour, linestyle=style, linewidth=1.9 if line.bold else 1, zorder=2 + line.bold)


def _image(axes: Axes) -> str:
    content = io.BytesIO()
    axes.get_figure(root=True).savefig(content, format="svg", metadata={"Date": None, "Creator": None})  # type: ignore[union-attr]
    return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
