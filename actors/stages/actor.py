"""The Ray actor that runs steps on one leased device."""

import ctypes
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from ray import cloudpickle

from duetto.actors.stages.lease_job import LeaseDetails
from duetto.actors.stages.shared_buffers import SharedBuffer
from duetto.actors.stages.sockets import StageSocket
from duetto.platform.errors import DuettoError
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.programs import error_summary
from duetto.policies.inference.serialisation import Serialised

T = TypeVar("T")

StepKey = tuple[int, int]
"""A step is identified by the number of its program and its position in that program."""


class ItemError(DuettoError):
    """One item failed. `kernel` names the step, if it is known, and `trace` is the traceback from the stage."""

    def __init__(self, message: str, kernel: str | None = None, trace: str = "") -> None:
        super().__init__(message)
        self.kernel, self.trace = kernel, trace


class StaleRouteError(DuettoError):
    """The route includes a lost device or a step that has been unloaded, so the item needs a new route."""


class StageActor:
    """A caller on the same machine sends items through the stage's socket. Any other caller uses `run`."""

    def __init__(self, device: LocalDevice, details: LeaseDetails, import_paths: Sequence[str]) -> None:
        lease = socket.socket(socket.AF_UNIX)
        lease.connect(details["socket"])
        _exit_after(lambda: lease.recv(1))  # Once the lease ends, the device may belong to another job.
        os.environ.update(details["variables"], OMP_NUM_THREADS=str(device.threads))
        sys.path[:0] = [path for path in import_paths if path not in sys.path]
        self._device = device
        self._steps: dict[StepKey, tuple[str, Callable[[Any], Any]]] = {}
        self._lock = threading.Lock()
        self._pinned_threads: set[int] = set()
        device.pin()
        _keep_freed_memory()
        self._socket = StageSocket()
        _exit_after(lambda: self._socket.serve(self._run_in_buffer))

    def address(self) -> str:
        return self._socket.address

    def load(self, pickled: Mapping[StepKey, bytes], unwanted: Collection[StepKey]) -> str | None:
        """Drop the unwanted steps and load the new ones. If any fails, load none of them and return the cause."""
        with self._lock:
            self._pinned_threads.clear()  # The steps may import torch, which each thread has to set up.
            for key in unwanted:
                self._steps.pop(key, None)
            try:
                steps = {key: cloudpickle.loads(content) for key, content in pickled.items()}
                self._steps |= {key: (step.name, self._device.prepare(step)) for key, step in steps.items()}
            except Exception as error:
                return error_summary(error)
        return None

    def run(
        self, keys: Sequence[StepKey], min_seconds: float, item: Serialised | DuettoError
    ) -> tuple[Serialised | DuettoError, float]:
        """Return the output and the seconds taken. An error from an earlier stage is passed on."""
        if isinstance(item, DuettoError):
            return item, 0.0
        return self._apply(keys, min_seconds, lambda: item, lambda output: output)

    def _run_in_buffer(self, buffer: SharedBuffer, request: tuple[Sequence[StepKey], float]) -> object:
        return self._apply(*request, buffer.read, buffer.write)

    def _apply(
        self,
        keys: Sequence[StepKey],
        min_seconds: float,
        read: Callable[[], Serialised],
        write: Callable[[Serialised], T],
    ) -> tuple[T | DuettoError, float]:
        with self._lock:
            if not all(key in self._steps for key in keys):
                return StaleRouteError("a step was unloaded before the item reached it"), 0.0
            if threading.get_ident() not in self._pinned_threads:
                self._pinned_threads.add(threading.get_ident())
                self._device.pin()
            start, name = time.perf_counter(), self._steps[keys[0]][0]
            try:
                value = self._device.deserialise(read())
                for key in keys:
                    name, function = self._steps[key]
                    value = function(value)
                output = write(self._device.serialise(value))
            except Exception as error:
                return ItemError(f"{name} raised {error_summary(error)}", name, traceback.format_exc()), 0.0
            if min_seconds:
                time.sleep(max(0.0, start + min_seconds - time.perf_counter()))
            return output, time.perf_counter() - start


def _keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the kernel, which would cost the next item a fault for each page."""
    trim_threshold, mmap_threshold = -1, -3  # These numbers are defined in malloc.h.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 256 * 2**20)
    mallopt(mmap_threshold, 32 * 2**20)


def _exit_after(work: Callable[[], object]) -> None:
    """Do the work on another thread, and end the process when it returns or fails."""

    def work_and_exit() -> None:
        try:
            work()
        finally:
            os._exit(1)

    threading.Thread(target=work_and_exit, daemon=True).start()
