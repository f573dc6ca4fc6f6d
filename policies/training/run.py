"""One training run: imitation, then reinforcement learning, with validation and checkpoints along the way."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from duetto.platform.errors import InputError
from duetto.policies.files import Description, PolicyFile, read_policy_file, write_policy_file
from duetto.policies.training.a3c import train_a3c
from duetto.policies.training.checkpoints import restore_checkpoint, save_checkpoint
from duetto.policies.training.curves import Curves
from duetto.policies.training.es import train_es
from duetto.policies.training.imitation import imitate
from duetto.policies.training.learner import Learner, choose_device, load_weights
from duetto.policies.training.plans import BEST, CHECKPOINT, IMITATION, LAST, TrainingPlan
from duetto.policies.training.ppo import train_ppo
from duetto.policies.training.progress import TrainingBudget, TrainingProgress, Validation
from duetto.policies.training.rollouts import Report, RolloutWorker, Workers, validate_on_all
from duetto.policies.training.settings import ES, PPO
from duetto.policies.training.task import TrainingTask

SECONDS_BETWEEN_CHECKPOINTS = 10

Watcher = Callable[[float, Validation | None], None]
"""Told the share of the run that is done, and the result if there has just been a validation."""


class TrainingRun:
    def __init__(self, plan: TrainingPlan) -> None:
        """Checks all that can be checked before any actor starts. Continues from the folder's checkpoint, if any."""
        self._plan = plan
        self.settings = settings = plan.settings()
        self._trainer = trainer = settings.trainer
        torch.set_num_threads(trainer.threads)
        self.worker = RolloutWorker(settings.task)
        self._task = task = self.worker.task
        if trainer.imitation.share and type(task).demonstrate is TrainingTask.demonstrate:
            raise InputError(f"{task.kind} has no teacher to imitate; set trainer.imitation.share=0")
        if isinstance(trainer, ES) and type(task).cost is TrainingTask.cost:
            raise InputError(f"trainer=es needs a task that has a `cost`, which this {task.kind} task has not")
        if task.validation_cases() < 1:
            raise InputError("the task has no validation cases, so no best checkpoint could be chosen")

        torch.manual_seed(settings.seed)
        device = choose_device(trainer.device)
        self._learner = Learner(task.network(), device, trainer.max_gradient_norm, trainer.averaging)
        self._parent: Description | None = None
        if (plan.folder / CHECKPOINT).exists():
            self._progress = restore_checkpoint(plan.folder / CHECKPOINT, self._learner)
            if (plan.folder / BEST).exists():
                self._parent = read_policy_file(plan.folder / BEST).description.parent
        else:
            self._progress = TrainingProgress()
            if settings.start_from is not None:
                self._parent = self._load(Path(settings.start_from))

    def train(self, workers: Workers, watch: Watcher) -> TrainingProgress:
        progress = self._progress
        self._workers, self._watch, self._saved_at = workers, watch, time.monotonic()
        self._budget = TrainingBudget(self._trainer, self.settings.seed, progress)
        with closing(Curves(self._plan.folder, progress.steps, progress.curves_bytes)) as self._curves:
            if progress.phase == "start":
                if self._trainer.validate_first or self._parent:
                    self._validate()
                progress.phase = "imitation"
                self._checkpoint()
            if progress.phase == "imitation":
                self._run_phase()
                if progress.best is not None and progress.best.steps < progress.steps:
                    self._load(self._plan.folder / BEST)
                self._learner.reset_optimizer()
                progress.phase = "reinforcement"
            self._run_phase()
            self._checkpoint()
        if progress.best is None:
            raise InputError("trainer.time ran out before anything was learnt")
        return progress

    def _run_phase(self) -> None:
        progress = self._progress
        while not self._budget.phase_over() or progress.validated_at < progress.steps:
            for report in self._updates():
                progress.updates += 1
                self._plot(progress.phase, report.learner)
                self._plot("rollout", report.rollout | {"actors_replaced": self._workers.replaced})
                if time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                    self._checkpoint()
                self._watch(self._budget.done, None)
            if progress.validated_at < progress.steps:
                self._validate()

    def _updates(self) -> Iterator[Report]:
        if self._progress.phase == "imitation":
            return imitate(self._learner, self._workers, self._budget, self._trainer)
        if isinstance(self._trainer, PPO):
            return train_ppo(self._learner, self._workers, self._budget, self._trainer)
        if isinstance(self._trainer, ES):
            return train_es(self._learner, self._workers, self._budget, self._trainer)
        return train_a3c(self._learner, self._workers, self._budget, self._trainer)

    def _validate(self) -> None:
        progress, weights = self._progress, self._learner.policy_weights()
        validation = validate_on_all(self._workers, weights, self._task.validation_cases())
        result = Validation(progress.phase, progress.steps, validation)
        self._plot("validation", validation)
        progress.validated_at = progress.steps
        progress.first = progress.first or result

        names = [LAST]
        if progress.best is None or result.score < progress.best.score:
            progress.best = result
            names += (
                [BEST, IMITATION] if self._trainer.imitation.share and progress.phase != "reinforcement" else [BEST]
            )
        policy = PolicyFile(self._describe(result), weights)
        for name in names:
            write_policy_file(self._plan.folder / name, policy)
        self._checkpoint()
        self._watch(self._budget.done, result)

    def _describe(self, result: Validation) -> Description:
        about: dict[str, Any] = self._task.describe()
        return Description(
            kind=self._task.kind,
            network=about["network"],
            training_data=about["training_data"],
            config=self._plan.config,
            command=self._plan.command,
            checkpoint={"phase": result.phase, "steps": result.steps, "validation": result.validation},
            parent=self._parent,
        )

    def _load(self, path: Path) -> Description:
        policy = read_policy_file(path, self._task.kind)
        try:
            load_weights(self._learner.network, self._task.upgraded(policy.weights))
        except RuntimeError as error:
            mine, theirs = self._task.describe()["network"], policy.description.network
            raise InputError(f"{path}: its network is {theirs}, which does not fit the task's {mine}") from error
        return policy.description

    def _plot(self, group: str, values: dict[str, float]) -> None:
        self._curves.add(group, values, self._progress.steps, self._budget.seconds)

    def _checkpoint(self) -> None:
        self._progress.seconds, self._progress.curves_bytes = self._budget.seconds, self._curves.size
        save_checkpoint(self._plan.folder / CHECKPOINT, self._learner, self._progress)
        self._saved_at = time.monotonic()
