"""The load generator of `duetto colocate run`, which keeps every network busy and follows edits to the mix file."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from duetto.cli.output import printable, warn
from duetto.colocate import Colocation, Network
from duetto.platform.errors import DuettoError

_TICK_SECONDS = 0.25


class LoadGenerator:
    def __init__(self, path: Path, read: Callable[[], list[Network]], allow_pickle: bool) -> None:
        self._path, self._read, self._allow_pickle = path, read, allow_pickle
        self._examples: dict[str, Any] = {}
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self.networks = {network.name: network for network in read()}
        self._modified_at = path.stat().st_mtime_ns
        self.models = {name: self._model(network) for name, network in self.networks.items()}
        self.failed = 0

    @contextmanager
    def started(self, running: Colocation) -> Iterator[None]:
        self._running = running
        for name in self.networks:
            self._start_requests(name)
        try:
            yield
        finally:
            self._stopping.set()

    def run_for(self, seconds: float, progress: Callable[[float], None], *, watch: bool) -> None:
        """Return when the time is over, or on Ctrl-C."""
        start = time.monotonic()
        with suppress(KeyboardInterrupt):
            while (passed := time.monotonic() - start) < seconds:
                progress(passed)
                time.sleep(min(_TICK_SECONDS, seconds - passed))
                try:
                    if watch and self._path.stat().st_mtime_ns != self._modified_at:
                        self._modified_at = self._path.stat().st_mtime_ns
                        self._apply_edit({network.name: network for network in self._read()})
                except FileNotFoundError:  # An editor is replacing the file.
                    pass
                except DuettoError as error:
                    warn(f"the edit was not applied in full: {error}")

    def _apply_edit(self, wanted: dict[str, Network]) -> None:
        for name, network in list(self.networks.items()):
            if name not in wanted or wanted[name].changed(priority=network.priority) != network:
                self._running.remove(name)
                del self.networks[name]
                print(f"{printable(name)} was removed")
            elif wanted[name].priority != network.priority:
                self._running.set_priority(name, wanted[name].priority)
                self.networks[name] = wanted[name]
                print(f"{printable(name)} now has priority {wanted[name].priority:g}")
        for name in [name for name in wanted if name not in self.networks]:
            self._running.add(wanted[name], self._model(wanted[name]))
            self.networks[name] = wanted[name]
            self._start_requests(name)
            print(f"{printable(name)} was added")

    def _model(self, network: Network) -> Any:
        if network.source is None:
            return None
        from duetto.policies.inference.model_loading import load_model

        model, self._examples[network.name] = load_model(
            network.source, network.input_shape, allow_pickle=self._allow_pickle
        )
        return model

    def _start_requests(self, name: str) -> None:
        def send_requests() -> None:
            with suppress(DuettoError):  # The network has been removed.
                while not self._stopping.is_set():
                    self._running.submit(name, self._examples.get(name)).add_done_callback(self._count_failure)

        threading.Thread(target=send_requests, daemon=True).start()

    def _count_failure(self, future: Future[Any]) -> None:
        if error := future.exception():
            with self._lock:
                self.failed += 1
                if self.failed == 1:
                    warn(f"a request failed: {error}")
