"""Training on a job log: its earliest jobs train, the next choose the checkpoint, and the latest may be held out."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from duetto.config import Config
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data, validate
from duetto.replay import Inputs
from duetto.replay.descriptions import describe_skipped, replay_notes
from duetto.replay.inputs import FROM_LOG
from duetto.replay.scenario import Scenario, load_scenarios

VALIDATION_SHARE = 0.2  # of the jobs that are not held out
LEAST_JOBS = 20


@dataclass
class LogSource:
    inputs: Inputs  # its overrides are those of `trace`
    use_topology: bool  # or else draft one from the log
    held_out: float = 0.0
    notes: list[str] = field(default_factory=list)  # what reading the log assumed, once it has been read
    _scenarios: dict[str | None, Scenario] = field(default_factory=dict)

    def scenario(self, config: Config) -> Scenario:
        """The whole log, on the topology of this training config."""
        name = config["choices"]["topology"] if self.use_topology else None
        if name not in self._scenarios:
            [scenario] = load_scenarios(self.inputs, [self.inputs.config(name, None)])
            skipped = describe_skipped(scenario.log.skipped if scenario.log else {})
            self.notes += [*replay_notes(scenario), *skipped]
            if len(scenario.jobs) < LEAST_JOBS:
                raise InputError(
                    f"{scenario.source} has {len(scenario.jobs)} jobs; training needs at least {LEAST_JOBS}"
                )
            self._scenarios[name] = scenario
        return self._scenarios[name]

    def latest(self, config: Config) -> Scenario:
        """The jobs that training never sees."""
        scenario = self.scenario(config)
        return replace(scenario, jobs=scenario.jobs[self._seen(scenario) :])

    def apply(self, config: Config) -> Config:
        """The training config, with the log as its workload."""
        task = config["task"]
        if "workload" not in task or any(task.get("families", {}).values()):
            raise InputError(f"the task {config['choices']['task']} draws its own problems, and cannot train on a log")
        scenario = self.scenario(config)
        seen = self._seen(scenario)
        trained = round(seen * (1 - VALIDATION_SHARE))
        workload = {
            "_target_": "duetto.platform.workloads.windows.Windows",
            "file": str(Path(str(self.inputs.trace)).absolute()),
            "trace": as_plain_data(self.inputs.trace_settings(self.inputs.config(None, None))),
            "jobs": validate(config["window"], Annotated[int, Meta(ge=1)], "window"),  # type: ignore[arg-type]
            "rows": [0, trained],
        }
        parts = {"topology": as_plain_data(scenario.topology), "workload": workload}
        task = task | parts | {"validation_workload": workload | {"rows": [trained, seen]}}
        choices = config["choices"] | {"workload": scenario.source}
        return config | {"task": task, "workload": workload, "topology": parts["topology"], "choices": choices}

    def _seen(self, scenario: Scenario) -> int:
        return round(len(scenario.jobs) * (1 - self.held_out))


def split_words(inputs: Inputs, held_out: float = 0.0) -> tuple[LogSource, list[str]]:
    """The log with the overrides that say how to read it, and the other overrides, which are for training."""
    reading = [word for word in inputs.overrides if word.startswith("trace.")]
    words = [word for word in inputs.overrides if word not in [*reading, f"topology={FROM_LOG}"]]
    for word in words:
        if word.lstrip("+~").startswith(("workload", "topology.")):
            raise InputError(f"{word!r} cannot be used with a log, which is the workload; give a topology as a whole")
    source = LogSource(
        replace(inputs, overrides=reading), any(word.startswith("topology=") for word in words), held_out
    )
    return source, words
