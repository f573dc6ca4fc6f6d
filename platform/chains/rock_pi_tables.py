"""Reading the LW-GA project's tables of per-layer times on a Rock Pi board."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from duetto.platform.chains.kernels import Kernel, Network
from duetto.platform.chains.timing_tables import read_table
from duetto.platform.errors import InputError
from duetto.platform.formats.tables.layout import possible_layouts
from duetto.platform.formats.tables.text import open_text

ROCK_PI_UNITS = {"B": "big", "L": "little", "G": "gpu"}
ROCK_PI_NETWORKS = {
    "alex": "alexnet",
    "google": "googlenet",
    "mobile": "mobilenet",
    "res50": "resnet50",
    "squeeze": "squeezenet",
}

FrequencyLevel = tuple[int, int]
"""The first is the unit's own level. The second is that of the big cores which drive the GPU, or −1 for a CPU."""


def is_rock_pi(path: Path) -> bool:
    with open_text(path) as file:
        return any(layout.has("Graph", "Component", "Freq_Host") for layout in possible_layouts(file.head))


class RockPiTables:
    """This reads `Layers.csv`, and `Transfers.csv` if it lies beside it. The first layer includes loading the input."""

    def __init__(self, layers: Path) -> None:
        self._seconds: dict[str, dict[int, dict[str, dict[FrequencyLevel, float]]]] = {}
        self._transfers: dict[tuple[str, int], dict[str, dict[str, float]]] = defaultdict(dict)
        self._path = layers
        for graph, unit, _, layer, level, host, seconds in _rows(layers, ("Component", "Metric"), "Freq", "Freq_Host"):
            levels = self._seconds.setdefault(graph, {}).setdefault(layer, {}).setdefault(unit, {})
            levels[level, host] = levels.get((level, host), 0.0) + seconds
        if (transfers := layers.with_name("Transfers.csv")).exists():
            for graph, source, target, layer, seconds in _rows(transfers, ("Src", "Dest")):
                self._transfers[graph, layer - 1].setdefault(source, {})[target] = seconds

    def networks(self) -> list[Network]:
        """Return every network, with each unit at its highest frequency."""
        return [self.network(graph) for graph in self._seconds]

    def network(self, graph: str, levels: Sequence[FrequencyLevel] | None = None) -> Network:
        """If `levels` is given, each layer has times only for the units that were measured at its level."""
        layers = self._seconds[graph]
        if sorted(layers) != list(range(len(layers))):
            raise InputError(f"{self._path}: the layers of {graph!r} are not numbered from 0 without gaps")
        kernels = []
        for number, units in sorted(layers.items()):
            chosen = {unit: levels[number] if levels else max(times) for unit, times in units.items()}
            seconds = {unit: units[unit][level] for unit, level in chosen.items() if level in units[unit]}
            kernels.append(Kernel(f"layer-{number}", seconds, transfers=self._transfers.get((graph, number), {})))
        return Network(ROCK_PI_NETWORKS.get(graph, graph), tuple(kernels))


def _rows(path: Path, names: tuple[str, str], *levels: str) -> list[tuple[Any, ...]]:
    """Each row has the graph, the two named columns, the layer, the frequency levels and the seconds."""
    cells = read_table(path, ("Graph", *names), ("Layer", *levels, "Time"))
    texts = [cells.text("Graph"), *(cells.text(name).replace(ROCK_PI_UNITS) for name in names)]
    numbers = [*(cells.number(name).cast(pl.Int64) for name in ("Layer", *levels)), cells.number("Time") / 1000]
    for column in (*texts, *numbers):
        cells.refuse(column.name, column.is_null(), "is missing")
    cells.refuse("Time", numbers[-1] < 0, "is negative")
    return list(zip(*texts, *numbers, strict=True))
