"""Has a separate program check schedules, where the data folder has one. It is not part of Duetto."""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks import scenarios
from benchmarks.data import SHARED
from duetto.platform.core.policy import Policy
from duetto.platform.core.rules import NO_RULES, Rules
from duetto.platform.simulation.results import ScheduleRow
from duetto.platform.simulation.simulator import simulate

_TOOLS = SHARED / "tools"


@contextmanager
def referee_folder() -> Iterator[Path | None]:
    """The referee's own copies of the scenarios; None if there is no referee."""
    if not (_TOOLS / "referee.py").exists():
        print(f"There is no referee in {_TOOLS}, so only the simulator checks the schedules.", file=sys.stderr)
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, _TOOLS / "scenarios.py", folder], check=True)
        yield Path(folder)


def refereed(name: str, policy: Policy, folder: Path | None, rules: Rules = NO_RULES) -> dict[str, float]:
    """The simulator's figures, once the referee has accepted the schedule and agrees with them."""
    topology, trace = scenarios.build(name)
    result = simulate(trace, topology, policy, rules)
    metrics = result.metrics()
    if folder is None:
        return metrics
    with tempfile.NamedTemporaryFile("w", newline="") as schedule:
        csv.writer(schedule).writerows([ScheduleRow._fields, *result.schedule()])
        schedule.flush()
        verdict = subprocess.check_output([sys.executable, _TOOLS / "referee.py", folder / name, schedule.name])
    for figure, value in json.loads(verdict).items():
        if abs(metrics[figure] - value) > 0.01:
            raise SystemExit(f"{name}: {figure} is {metrics[figure]}, but the referee finds {value}")
    return metrics
