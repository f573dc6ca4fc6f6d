"""Sweeps, for `train -m` and `simulate -m`: the runs that Hydra's overrides stand for, and the table of results."""

import itertools
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from duetto.config import CONFIG_MODULE, hydra_errors, hydra_overrides
from duetto.platform.errors import InputError
from duetto.platform.formats.outputs import output_file
from duetto.platform.formats.traces.writer import Cell, write_csv

MAX_RUNS = 1000
TABLE = "results.csv"


class SweepRun(NamedTuple):
    words: tuple[str, ...]  # its overrides, with one value each
    label: str  # those of them that vary
    folder: Path


class ConfigSweeps(NamedTuple):
    """How the overrides of one of `conf/`'s top-level configs become runs and folders."""

    name: str
    config_dir: Path | None = None
    for_hydra: Callable[[Sequence[str]], Sequence[str]] = list  # for a command that takes words which Hydra does not

    def runs(self, words: Sequence[str]) -> list[SweepRun]:
        """A run for each combination of the listed values, and of those in `hydra.sweeper.params`."""
        axes = _options(words)
        typed = {word.partition("=")[0] for word in words}
        params, folder = self._settings([options[0] for options in axes], "sweeper.params", "sweep.dir")
        axes += _options([f"{key}={values}" for key, values in (params or {}).items() if key not in typed])
        if math.prod(map(len, axes)) > MAX_RUNS:
            raise InputError(f"a sweep may have at most {MAX_RUNS:,} runs")
        runs = []
        for number, chosen in enumerate(itertools.product(*axes)):
            [subdir] = self._settings([*chosen, f"hydra.job.num={number}"], "sweep.subdir")
            label = " ".join(word for word, options in zip(chosen, axes, strict=True) if len(options) > 1)
            runs.append(SweepRun(chosen, label, Path(folder, str(subdir))))
        if len({run.folder for run in runs}) < len(runs):
            raise InputError("hydra.sweep.subdir gives several runs the same folder")
        return runs

    def run_folder(self, words: Sequence[str]) -> Path:
        """Hydra's folder for a single run. Words that describe a sweep are refused."""
        refuse_sweep(words)
        params, folder = self._settings(words, "sweeper.params", "run.dir")
        if params:
            raise InputError("this config describes a sweep: add -m to run it")
        return Path(folder)

    def _settings(self, words: Sequence[str], *keys: str) -> list[Any]:
        overrides = hydra_overrides(self.for_hydra(words), config_dir=self.config_dir)
        with hydra_errors(), hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
            settings = hydra.compose(self.name, overrides, return_hydra_config=True).hydra
            return [OmegaConf.select(settings, key) for key in keys]


def refuse_sweep(words: Sequence[str]) -> None:
    for word, options in zip(words, _options(words), strict=True):
        if len(options) > 1:
            raise InputError(f"{word!r} lists several values: add -m to sweep over them, or quote the value")


def sweep_folder(run_folders: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([folder.absolute().parent for folder in run_folders]))


def write_table(folder: Path, rows: Sequence[Mapping[str, Cell]]) -> Path:
    """Leaves a sweep's results in its folder. Each `key=value` in a row's `run` also gets a column of its own."""
    spread = [{"run": row["run"], **_varied(str(row["run"])), **row} for row in rows]
    columns = list(dict.fromkeys(column for row in spread for column in row))
    with output_file(folder / TABLE) as file:
        write_csv(file, columns, ([*map(row.get, columns)] for row in spread))
    return folder / TABLE


def _varied(label: str) -> dict[str, Cell]:
    """A value may have spaces, so it goes on until the next `key=`."""
    return dict(re.findall(r"[+~]*([\w.@/-]+)=(.*?)(?= [+~]*[\w.@/-]+=|$)", label))


def _options(words: Sequence[str]) -> list[list[str]]:
    """For each word, the overrides that it stands for: `seed=range(2)` gives `seed=0` and `seed=1`."""
    axes = []
    with hydra_errors(), hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        for word in words:
            key, _, value = word.partition("=")
            override = parser.parse_override(word) if "," in value or "(" in value else None
            if override is None or not override.is_sweep_override():
                axes.append([word])
                continue
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1))
            if not values:
                raise InputError(f"{word!r} lists no values")
            axes.append([f"{key}={value}" for value in values])
    return axes
