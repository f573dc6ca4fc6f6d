"""Running training plans on Ray: one with its learner in this process, or several at once as tasks."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from duetto.actors import ray_start
from duetto.actors.training.pool import ActorPool, Surroundings, cluster_slots, unwrapped
from duetto.platform.errors import DuettoError
from duetto.policies.training.plans import TrainingPlan
from duetto.policies.training.progress import TrainingProgress
from duetto.policies.training.rollouts import InProcess
from duetto.policies.training.run import TrainingRun, Watcher

EMBEDDED_CPUS_PER_RUN = 8  # as many as PPO's default rollouts, so that a larger machine trains the same policy


def cluster(address: str | None, runs: int) -> AbstractContextManager[None]:
    """The Ray cluster at `address`, or else one on this machine."""
    if address:
        return ray_start.attached(address)
    return ray_start.embedded(min(len(psutil.Process().cpu_affinity()), EMBEDDED_CPUS_PER_RUN * runs))


def train(run: TrainingRun, address: str | None, watch: Watcher) -> TrainingProgress:
    """With `trainer.actors=0`, Ray is not started."""
    if run.settings.trainer.actors == 0 and not address:
        return run.train(InProcess(run.worker), watch)
    with cluster(address, runs=1):
        return _train_on(cluster_slots(), run, watch)


def sweep(
    plans: Sequence[TrainingPlan], at_once: int | None
) -> Iterator[tuple[TrainingPlan, TrainingProgress | DuettoError]]:
    """Each plan with its outcome, as they finish. The runs share out the CPUs of the cluster, which must be up.

    Learners stay on this node, whose disk holds their folders. One that is lost resumes from its checkpoint.
    """
    slots, here = cluster_slots(), ray.get_runtime_context().get_node_id()
    lanes = min(len(plans), at_once or max(1, slots.count(here)))
    placement = NodeAffinitySchedulingStrategy(here, soft=False)
    task = ray.remote(max_calls=1)(_trial).options(num_cpus=0, max_retries=2, scheduling_strategy=placement)
    waiting = iter(plans)
    running: dict[ray.ObjectRef[Any], tuple[int, TrainingPlan]] = {}

    def start_next(lane: int) -> None:
        if plan := next(waiting, None):
            share = slots[lane * len(slots) // lanes : (lane + 1) * len(slots) // lanes] or [here]
            running[task.remote(plan, share, Surroundings.here())] = lane, plan

    for lane in range(lanes):
        start_next(lane)
    while running:
        [ready], _ = ray.wait(list(running))
        lane, plan = running.pop(ready)
        start_next(lane)
        try:
            yield plan, ray.get(ready)
        except RayError as error:
            cause = unwrapped(error) if isinstance(error, RayTaskError) else error
            yield plan, DuettoError(str(cause).strip().splitlines()[-1])


def _trial(plan: TrainingPlan, slots: list[str], surroundings: Surroundings) -> TrainingProgress:
    surroundings.enter()
    run = TrainingRun(plan)
    if run.settings.trainer.actors is None and slots == [ray.get_runtime_context().get_node_id()]:
        slots = []  # one actor would only take turns with the learner on the same CPU
    return _train_on(slots, run, watch=lambda done, result: None)


def _train_on(slots: list[str], run: TrainingRun, watch: Watcher) -> TrainingProgress:
    actors = run.settings.trainer.actors
    nodes = slots if actors is None else list(itertools.islice(itertools.cycle(slots), actors))
    if not nodes:
        return run.train(InProcess(run.worker), watch)
    with closing(ActorPool(run.settings.task, nodes)) as pool:
        return run.train(pool, watch)
