"""Rollout actors, spread over a Ray cluster and replaced when they are lost."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ray
import torch
from ray.exceptions import ActorUnschedulableError, ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from duetto.platform.errors import DuettoError
from duetto.policies.training.rollouts import RolloutWorker, Workers

T = TypeVar("T")
log = logging.getLogger(__name__)

MAX_LOSSES_PER_CALL = 3  # beyond this, the call itself is what kills the actors


class Surroundings(NamedTuple):
    """What lets another process find the user's relative paths and modules."""

    directory: Path
    import_path: list[str]

    @classmethod
    def here(cls) -> "Surroundings":
        return cls(Path.cwd(), sys.path)

    def enter(self) -> None:
        if self.directory.is_dir():
            os.chdir(self.directory)
        sys.path.extend(entry for entry in self.import_path if entry not in sys.path)


class RolloutActor:
    def __init__(self, task_config: dict[str, Any], surroundings: Surroundings) -> None:
        surroundings.enter()
        torch.set_num_threads(1)
        self._task_config = task_config
        self._worker: RolloutWorker | None = None

    def run(self, call: Callable[[RolloutWorker], T]) -> T:
        # Built here, because an error in a constructor would look like the loss of the actor.
        self._worker = self._worker or RolloutWorker(self._task_config)
        return call(self._worker)


def cluster_slots() -> list[str]:
    """A node's id for each CPU of the cluster, in an order of which any stretch is spread evenly."""
    cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]}
    slots = sorted(((number + 0.5) / count, node) for node, count in cpus.items() for number in range(count))
    return [node for _, node in slots] or list(cpus)


class _Call(NamedTuple):
    number: int
    function: Callable[[RolloutWorker], Any]
    losses: int = 0


class ActorPool(Workers):
    def __init__(self, task_config: dict[str, Any], nodes: Sequence[str]) -> None:
        """One actor for each entry of `nodes`. It goes elsewhere if that node is gone."""
        self._task_config = task_config
        self._nodes = list(nodes)
        self.size = len(nodes)
        self._actors = [self._start(node) for node in nodes]

    def run(self, calls: Iterable[Callable[[RolloutWorker], T]]) -> Iterator[tuple[int, T]]:
        waiting = (_Call(number, function) for number, function in enumerate(calls))
        running: dict[ray.ObjectRef[Any], tuple[int, _Call]] = {}

        def send(slot: int, call: _Call | None) -> None:
            if call is not None:
                running[self._actors[slot].run.remote(call.function)] = slot, call

        for slot in range(len(self._actors)):
            send(slot, next(waiting, None))
        while running:
            [ready], _ = ray.wait(list(running))
            slot, call = running.pop(ready)
            try:
                result = ray.get(ready)
            except RayTaskError as error:
                raise unwrapped(error) from None
            except (RayActorError, ActorUnschedulableError, ObjectLostError, OutOfMemoryError) as error:
                if call.losses == MAX_LOSSES_PER_CALL:
                    raise DuettoError(f"rollout actors keep dying: {' '.join(str(error).split())}") from error
                self._replace(slot)
                send(slot, call._replace(losses=call.losses + 1))
            else:
                yield call.number, result
                send(slot, next(waiting, None))

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _replace(self, slot: int) -> None:
        log.warning("a rollout actor was lost; another takes over its work")
        ray.kill(self._actors[slot])
        if self._nodes[slot] not in (alive := cluster_slots()):
            self._nodes[slot] = alive[slot % len(alive)]
        self._actors[slot] = self._start(self._nodes[slot])
        self.replaced += 1

    def _start(self, node: str) -> Any:
        # No CPU is reserved: the runs of a sweep would deadlock, each holding some and waiting for more.
        # Ray places such an actor at random unless its affinity is hard.
        placement = NodeAffinitySchedulingStrategy(node, soft=False)
        actor_class = ray.remote(RolloutActor).options(num_cpus=0, scheduling_strategy=placement)
        return actor_class.remote(self._task_config, Surroundings.here())


def unwrapped(error: RayTaskError) -> BaseException:
    """A message for the user as it was raised. Any other error keeps its remote traceback."""
    return error.cause if isinstance(error.cause, DuettoError) else error
