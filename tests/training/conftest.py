import csv
import itertools
from pathlib import Path

import pytest

CONFIGS = Path(__file__).parent / "configs"
TOY = ["task=shortest", "workload=nothing"]


@pytest.fixture
def plan(tmp_path):
    """Plans a run of the toy task, in a new folder."""
    from duetto.training.planning import plan_run

    numbers = itertools.count()

    def make(*words):
        made = plan_run([*TOY, f"hydra.run.dir={tmp_path / str(next(numbers))}", *words], CONFIGS)
        made.save()
        return made

    return make


@pytest.fixture
def train():
    """Runs a plan, and gives its progress."""
    from duetto.actors.training import launch
    from duetto.policies.training.run import TrainingRun

    return lambda plan, watch=lambda done, result: None: launch.train(TrainingRun(plan), None, watch)


@pytest.fixture
def curve():
    """Reads one curve of a run, as (steps, value) pairs."""

    def read(folder, name):
        with (Path(folder) / "curves.csv").open() as file:
            return [(int(row["steps"]), float(row["value"])) for row in csv.DictReader(file) if row["curve"] == name]

    return read
