"""Draws a simulated schedule: a row for each CPU or device that was used, and a bar for each task."""

from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from duetto.platform.errors import InputError

FORMATS = (".png", ".svg", ".pdf")
_MOST_LABELLED_ROWS = 80
_MOST_NAMED_TASKS = 60
_LETTERS_ACROSS = 170
_COLOURS = [colormaps["tab10"](number) for number in range(10)]


def check_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"{path}: a chart's name must end in one of {', '.join(FORMATS)}")


def draw_gantt(result: dict[str, Any], title: str, path: Path) -> None:
    """`result` is a simulation's summary. Colours are workflows or, for a single one, kernels."""
    tasks, stream = result["tasks"], len(result["workflows"]) > 1
    held = [
        (task, (node, field.removesuffix("s"), number))
        for task in tasks
        for node, share in task["allocation"].items()
        for field, numbers in share.items()
        for number in numbers
    ]
    rows = {place: row for row, place in enumerate(sorted({place for _, place in held}))}
    names = [f"{number}: {workflow['name']}" for number, workflow in enumerate(result["workflows"])]
    groups = [names[task["workflow"]] if stream else task["kernel"] for task, _ in held]
    colours = {group: _COLOURS[number % len(_COLOURS)] for number, group in enumerate(dict.fromkeys(groups))}

    figure = Figure(figsize=(12, 1.6 + 0.28 * min(len(rows), _MOST_LABELLED_ROWS)), layout="constrained")
    axes = figure.subplots()
    bars = [
        [
            (task[edge], rows[place] + side)
            for edge, side in (("start", -0.4), ("end", -0.4), ("end", 0.4), ("start", 0.4))
        ]
        for task, place in held
    ]
    axes.add_collection(
        PolyCollection(bars, facecolors=[colours[g] for g in groups], edgecolors="white", linewidths=0.3)
    )
    span = result["makespan"] or 1
    for task, place in held if len(tasks) <= _MOST_NAMED_TASKS else ():
        if len(task["id"]) < _LETTERS_ACROSS * (task["end"] - task["start"]) / span:
            middle = (task["start"] + task["end"]) / 2
            axes.text(middle, rows[place], _literal(task["id"]), ha="center", va="center", color="white", size=7)
    labelled = list(rows)[:: 1 + len(rows) // _MOST_LABELLED_ROWS]
    axes.set_yticks(
        [rows[place] for place in labelled], [_literal("{} {}{}".format(*place)) for place in labelled], size=8
    )
    axes.set(xlim=(0, span), ylim=(len(rows) - 0.4, -0.6), xlabel="seconds", title=_literal(title))
    if len(colours) <= len(_COLOURS) and (stream or len(colours) < len(tasks)):
        patches = [Patch(color=colour) for colour in colours.values()]
        figure.legend(
            patches, [_literal(group[:30]) for group in colours], loc="outside lower center", ncols=5, fontsize=8
        )
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _literal(text: str) -> str:
    """Escapes a name, so that matplotlib does not read it as a formula."""
    return "".join(char if char.isprintable() else "?" for char in text).replace("$", r"\$")
