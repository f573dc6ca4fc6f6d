"""Turns the overrides of `duetto train` into plans, by Hydra's rules for sweeps and output directories."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from msgspec import structs
from omegaconf import OmegaConf

from duetto.config import Config, compose, hydra_errors, plain
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data
from duetto.platform.formats.topologies import topology_from_config
from duetto.policies.files import read_policy_file
from duetto.policies.training.plans import BEST, CHECKPOINT, CONFIG, TrainingPlan
from duetto.sweeps import ConfigSweeps

_AS_PRICES = {
    "dual": [],
    "finetune": ["trainer.time=15m"],
    "general": [
        *("task.families={gpu:0.74,team:0.15,batch:0.11}", "task.validation_cases=60"),
        *("trainer.steps=1400000", "trainer.validate_every=700000"),
    ],
}
"""For each task that trained such a network in the first release, the overrides that make `prices` the same."""

Adapt = Callable[[Config], Config]
"""Changes each run's config once it is composed."""


def plan_run(words: Sequence[str], config_dir: Path | None, adapt: Adapt = dict) -> TrainingPlan:
    return plan_in(run_folder(words, config_dir), words, config_dir, adapt)


def run_folder(words: Sequence[str], config_dir: Path | None) -> Path:
    return _unused(ConfigSweeps("train", config_dir, _with_task_for_start).run_folder(words))


def plan_sweep(words: Sequence[str], config_dir: Path | None, adapt: Adapt = dict) -> list[TrainingPlan]:
    runs = ConfigSweeps("train", config_dir, _with_task_for_start).runs(words)
    return [
        structs.replace(plan_in(_unused(run.folder), run.words, config_dir, adapt), label=run.label) for run in runs
    ]


def plan_resumption(folder: Path, words: Sequence[str], config_dir: Path | None = None) -> list[TrainingPlan]:
    """The run in the folder, or the runs of the sweep in it, with the trainer's settings changed by `words`."""
    configs = [folder / CONFIG] if (folder / CONFIG).exists() else sorted(folder.glob(f"*/{CONFIG}"))
    if not configs:
        raise InputError(f"{folder}: holds no training run to resume")
    for word in words:
        if not word.startswith("trainer.") or "=" not in word:
            raise InputError(f"{word!r}: a resumed run can change only settings of its trainer, as in trainer.steps=N")
    sys.path += [str(place.absolute()) for place in (config_dir, Path()) if place]  # for a task of the user's own
    plans = []
    for plan in (TrainingPlan.load(config.parent.absolute()) for config in configs):
        with hydra_errors():
            changes = OmegaConf.from_dotlist(list(words))
            trainer = plain(OmegaConf.merge({"trainer": plan.config["trainer"]}, changes))  # type: ignore[arg-type]
        command = f"{plan.command} && {_typed_command()}" if words else plan.command
        plans.append(structs.replace(plan, config=plan.config | trainer, command=command))
    return plans


def plan_in(folder: Path, words: Sequence[str], config_dir: Path | None, adapt: Adapt) -> TrainingPlan:
    config = adapt(compose("train", _with_task_for_start(words), config_dir=config_dir))
    # Spelt out, because an actor on another machine has neither this one's files nor its devices.
    topology = as_plain_data(topology_from_config(config["topology"]))
    if config["task"].get("topology") == config["topology"]:
        config["task"]["topology"] = topology
    return TrainingPlan(folder.absolute(), config, _typed_command())


def _unused(folder: Path) -> Path:
    if (folder / CHECKPOINT).exists() or (folder / BEST).exists():
        raise InputError(f"{folder} already holds a training run; choose another folder, or continue it with --resume")
    return folder


def _typed_command() -> str:
    return shlex.join(["duetto", *sys.argv[1:]])


def _with_task_for_start(words: Sequence[str]) -> list[str]:
    """A policy file of the first release holds a network that sets prices, which only the task `prices` can train."""
    values = {word.lstrip("+").partition("=")[0]: word.partition("=")[2] for word in words}
    task, start = values.get("task", "dual"), values.get("start_from", "null")
    if task not in _AS_PRICES or start == "null":
        return list(words)
    with hydra_errors():
        path = Path(str(OverridesParser.create().parse_override(f"start_from={start}").value()))
    if not (os.path.isfile(path) and "architecture" in read_policy_file(path).description.network):  # noqa: PTH113
        return list(words)
    return ["task=prices", *_AS_PRICES[task], *(word for word in words if not word.startswith("task="))]
