"""A mix file that is running on a board, and follows edits to the file. `colocate run` and `serve` both use it."""

import logging
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from duetto.actors.endpoint.protocol import require_servable
from duetto.actors.stages.board_runner import BoardRunner, BoardSettings
from duetto.client import Client
from duetto.platform.chains.files import read_mix
from duetto.platform.chains.kernels import Network
from duetto.platform.chains.signatures import Arrays, Signature
from duetto.platform.errors import DuettoError, InputError
from duetto.policies.colocation.estimator import Estimator
from duetto.policies.colocation.planner import PLAN_BUDGET
from duetto.policies.colocation.scoring import Budget
from duetto.policies.inference.models import Model, reopen_model
from duetto.policies.inference.programs import Step

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
_GOALS = ("priority", "min_throughput", "max_throughput", "latency_target")  # These change without reloading.

Overrides = Mapping[str, Mapping[str, float]]
"""These take the place of the file's values, by network and then by field."""


class RunningMix:
    """A network with no `source` is emulated, unless the mix is being served."""

    def __init__(
        self,
        client: Client,
        path: Path,
        overrides: Overrides,
        settings: BoardSettings,
        *,
        allow_pickle: bool,
        is_served: bool,
    ) -> None:
        self._path, self._overrides, self._allow_pickle, self._is_served = path, overrides, allow_pickle, is_served
        self._applied = self._seen = _stamp(path)
        networks = self._read()
        self._models, steps = self._open(networks)
        self.runner = BoardRunner(client, list(networks.values()), steps, settings)
        self._publish(networks)

    def example(self, name: str) -> Any:
        return model.example if (model := self._models.get(name)) else None

    def submit(self, name: str, arrays: Arrays) -> Future[Arrays]:
        return self.runner.submit(name, arrays)

    def plan(self) -> dict[str, Any]:
        return self.runner.describe()

    def follow_edits(self, announce: Callable[[str], None]) -> None:
        """Apply an edit once the file is the same as at the previous call, so that it is not half written."""
        before, self._seen = self._seen, _stamp(self._path)
        if self._seen is None or self._seen != before or self._seen == self._applied:
            return
        self._applied = self._seen
        wanted, current = self._read(), self.runner.running()
        new = {name: each for name, each in wanted.items() if not _has_same_code(each, current.get(name))}
        leaving = [each.changed(min_throughput=0) for name, each in current.items() if name not in wanted]
        changed = [name for name, each in wanted.items() if each != current.get(name)]
        models, steps = self._open(new)
        if changed:
            self.runner.change([*wanted.values(), *leaving], steps)
        self._models = {name: model for name, model in self._models.items() if name not in new} | models
        self._publish(wanted)
        for network in leaving:
            self.runner.remove(network.name)
            self._models.pop(network.name, None)
            announce(f"{network.name} was removed")
        for name in changed:
            announce(f"{name} was {'changed' if name in current else 'added'}")

    def close(self) -> None:
        self.runner.close()

    def _read(self) -> dict[str, Network]:
        return {each.name: each.changed(**self._overrides.get(each.name, {})) for each in read_mix(self._path)}

    def _open(self, networks: Mapping[str, Network]) -> tuple[dict[str, Model], dict[str, list[Step]]]:
        real = [network for network in networks.values() if network.source or self._is_served]
        models = {network.name: reopen_model(network, self._allow_pickle) for network in real}
        for name, model in models.items() if self._is_served else ():
            require_servable(name, model.signature)
        emulated = {name: [Step(kernel.name) for kernel in each.kernels] for name, each in networks.items()}
        return models, emulated | {name: model.steps for name, model in models.items()}

    def _publish(self, names: Collection[str]) -> None:
        self.signatures: Mapping[str, Signature] = {
            name: model.signature for name, model in self._models.items() if name in names
        }


@contextmanager
def open_backend(
    client: Client,
    *,
    mix: str,
    overrides: Overrides,
    node: str,
    dynamic: bool,
    budget: float | None,
    estimator: str | None,
    allow_pickle: bool,
    patience: float,
) -> Iterator[RunningMix]:
    """Run the mix inside an endpoint's job, once its models have been measured on their devices."""
    search = Budget(seconds=budget) if budget else PLAN_BUDGET
    settings = BoardSettings(node, dynamic, search, Estimator.read(estimator) if estimator else None, None, patience)
    stopping = threading.Event()
    with closing(
        RunningMix(client, Path(mix), overrides, settings, allow_pickle=allow_pickle, is_served=True)
    ) as running:
        running.runner.calibrate({name: running.example(name) for name in running.signatures})
        try:
            running.runner.check_promises()
        except InputError as error:
            # An endpoint that is coming back has clients, which are better served slowly than not at all.
            if os.environ.get("DUETTO_ATTEMPT", "1") == "1":
                raise InputError(f"as measured on the board, {error}") from error
            log.warning("as measured on the board, %s", error)
        threading.Thread(target=_follow, args=(running, stopping), name="duetto-mix-file", daemon=True).start()
        try:
            yield running
        finally:
            stopping.set()


def _follow(running: RunningMix, stopping: threading.Event) -> None:
    while not stopping.wait(POLL_SECONDS):
        try:
            running.follow_edits(log.info)
        except DuettoError as error:
            log.warning("the edit to the mix was not applied: %s", error)
        except Exception:
            log.exception("the edit to the mix was not applied")


def _has_same_code(network: Network, other: Network | None) -> bool:
    return other is not None and network.changed(**{field: getattr(other, field) for field in _GOALS}) == other


def _stamp(path: Path) -> tuple[int, ...] | None:
    """There is no file for a moment while an editor replaces it."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
