"""The actor that runs steps on one leased device."""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ray import cloudpickle

from duetto.actors.stages.hatches import Hatch
from duetto.actors.stages.holder import Offer
from duetto.platform.errors import DuettoError
from duetto.policies.pipelines.packing import Packed
from duetto.policies.pipelines.programs import described
from duetto.policies.pipelines.trays import Tray
from duetto.policies.pipelines.units import Unit, keep_freed_memory

Key = tuple[int, int]
"""A step: the number of its program, and its place there."""


class ItemError(DuettoError):
    """One item failed. `kernel` is where, if that is known, and `trace` is the traceback from the stage."""

    def __init__(self, message: str, kernel: str | None = None, trace: str = "") -> None:
        super().__init__(message)
        self.kernel, self.trace = kernel, trace


class Parcel(NamedTuple):
    """An item on its way."""

    packed: Packed = Packed()  # empty if the item is on a tray
    seconds: tuple[float, ...] = ()  # that each stage so far has spent on it
    error: ItemError | None = None


class StageActor:
    """Items come through its hatch from a caller on this machine, and otherwise by `run`."""

    def __init__(self, unit: Unit, offer: Offer, import_paths: Sequence[str]) -> None:
        lease = socket.socket(socket.AF_UNIX)
        lease.connect(offer["socket"])
        _end_after(lambda: lease.recv(1))  # the device is somebody else's then
        os.environ.update(offer["variables"], OMP_NUM_THREADS=str(unit.threads))
        sys.path[:0] = [path for path in import_paths if path not in sys.path]
        self._unit = unit
        self._steps: dict[Key, tuple[str, Callable[[Any], Any]]] = {}
        self._device = threading.Lock()
        self._entered: set[int] = set()  # the threads that have, since the last loading
        unit.enter()
        keep_freed_memory()
        self._hatch = Hatch()
        _end_after(lambda: self._hatch.serve(lambda tray, request: self._run_on(tray, *request)))

    def hatch(self) -> str:
        return self._hatch.address

    def load(self, steps: Mapping[Key, bytes], unwanted: Collection[Key]) -> str | None:
        """Returns the cause, if a step cannot be loaded."""
        with self._device:
            self._entered.clear()  # the steps may bring torch in, whose settings are by thread
            for key in unwanted:
                self._steps.pop(key, None)
            try:
                for key, packed in steps.items():
                    step = cloudpickle.loads(packed)
                    self._steps[key] = step.name, self._unit.prepare(step)
            except Exception as error:
                return described(error)
        return None

    def run(self, keys: Sequence[Key], pace: float, parcel: Parcel) -> Parcel:
        """Apply the steps, and take at least `pace` seconds over it."""
        return parcel if parcel.error else self._run_on(None, keys, pace, parcel)

    def _run_on(self, tray: Tray | None, keys: Sequence[Key], pace: float, parcel: Parcel) -> Parcel:
        with self._device:
            if threading.get_ident() not in self._entered:
                self._entered.add(threading.get_ident())
                self._unit.enter()
            start = time.perf_counter()
            name = None
            try:
                name = self._steps[keys[0]][0]
                value = self._unit.unpack(tray.take() if tray else parcel.packed)
                for key in keys:
                    name, function = self._steps[key]
                    value = function(value)
                packed = self._unit.pack(value)
                if tray:
                    tray.put(packed)
            except Exception as error:
                return Parcel(error=ItemError(f"{name} raised {described(error)}", name, traceback.format_exc()))
            if pace:
                time.sleep(max(0.0, start + pace - time.perf_counter()))
            return Parcel(Packed() if tray else packed, (*parcel.seconds, time.perf_counter() - start))


def _end_after(work: Callable[[], object]) -> None:
    """Do it on another thread, and end the process when it returns or fails."""

    def work_and_end() -> None:
        try:
            work()
        finally:
            os._exit(1)

    threading.Thread(target=work_and_end, daemon=True).start()
