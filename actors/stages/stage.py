"""The actor that runs steps on one leased device."""

import ctypes
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ray import cloudpickle

from duetto.actors.stages.holder import Offer
from duetto.actors.stages.trays import Tray
from duetto.platform.errors import DuettoError
from duetto.policies.pipelines.packing import Packed
from duetto.policies.pipelines.programs import described
from duetto.policies.pipelines.units import Unit

Key = tuple[int, int]
"""A step: the number of its program, and its place there."""


class ItemError(DuettoError):
    """One item failed. `kernel` is where, if that is known, and `trace` is the traceback from the stage."""

    def __init__(self, message: str, kernel: str | None = None, trace: str = "") -> None:
        super().__init__(message)
        self.kernel, self.trace = kernel, trace


class Parcel(NamedTuple):
    """An item on its way."""

    packed: Packed
    seconds: tuple[float, ...] = ()  # that each stage so far has spent on it
    error: ItemError | None = None
    tray: Tray | None = None  # has its buffers; without one they go through Ray's object store

    @classmethod
    def of(cls, packed: Packed, tray: Tray | None) -> "Parcel":
        return cls(Packed(packed.pickled), tray=tray.holding(packed.buffers)) if tray else cls(packed)

    def contents(self) -> Packed:
        return Packed(self.packed.pickled, self.tray.contents(), private=True) if self.tray else self.packed


class StageActor:
    def __init__(self, unit: Unit, offer: Offer, import_paths: Sequence[str]) -> None:
        lease = socket.socket(socket.AF_UNIX)
        lease.connect(offer["socket"])
        threading.Thread(target=_end_with, args=(lease,), daemon=True).start()
        os.environ.update(offer["variables"], OMP_NUM_THREADS=str(unit.threads))
        sys.path[:0] = [path for path in import_paths if path not in sys.path]
        self._unit = unit
        self._steps: dict[Key, tuple[str, Callable[[Any], Any]]] = {}
        unit.enter()
        _keep_freed_memory()

    def pid(self) -> int:
        return os.getpid()

    def reaches(self, tray: Tray) -> bool:
        return tray.is_at(tray.path)

    def load(self, steps: Mapping[Key, bytes], unwanted: Collection[Key]) -> str | None:
        """Returns the cause, if a step cannot be loaded."""
        for key in unwanted:
            self._steps.pop(key, None)
        try:
            for key, packed in steps.items():
                step = cloudpickle.loads(packed)
                self._steps[key] = step.name, self._unit.prepare(step)
        except Exception as error:
            return described(error)
        self._unit.enter()  # again, now that the steps may have brought torch in
        return None

    def run(self, keys: Sequence[Key], pace: float, parcel: Parcel) -> Parcel:
        """Apply the steps, and take at least `pace` seconds over it."""
        if parcel.error:
            return parcel
        start = time.perf_counter()
        name = self._steps[keys[0]][0]
        try:
            value = self._unit.unpack(parcel.contents())
            for key in keys:
                name, function = self._steps[key]
                value = function(value)
            result = Parcel.of(self._unit.pack(value), parcel.tray)
        except Exception as error:
            return Parcel(Packed(), error=ItemError(f"{name} raised {described(error)}", name, traceback.format_exc()))
        time.sleep(max(0.0, start + pace - time.perf_counter()))
        return result._replace(seconds=(*parcel.seconds, time.perf_counter() - start))


def _keep_freed_memory() -> None:
    """Or glibc gives each item's tensors back to the kernel, and the next item pays a fault for every page."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 256 * 2**20)
    mallopt(mmap_threshold, 32 * 2**20)


def _end_with(lease: socket.socket) -> None:
    try:
        lease.recv(1)
    finally:
        os._exit(1)  # the device is somebody else's now
