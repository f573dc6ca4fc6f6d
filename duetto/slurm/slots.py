"""Lets the steps of one job share its CPUs and GPUs.

Each CPU and GPU is one byte of a file, which a step locks. So whatever ends `srun` also frees what it held.
"""

import fcntl
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from duetto.slurm.layout import JobResources, Need, StepLayout
from duetto.slurm.messages import CommandError, tell

_COUNTER_BYTES = 8  # The file begins with the next step's number, and whoever locks that may choose slots.
_PAUSE = 0.2


class Part(NamedTuple):
    """What a step has on one node. CPUs and GPUs are positions among the job's."""

    node: str
    tasks: int
    cpus: Sequence[int]
    gpus: Sequence[int]


class Slots:
    """Without a `folder`, no other step is known."""

    def __init__(self, job: JobResources, folder: str | None) -> None:
        self._job = job
        path = f"{folder}/slurm_steps"
        is_shared = folder and os.access(folder, os.W_OK)
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600) if is_shared else os.memfd_create("steps")

    def take(self, layout: StepLayout, *, overlap: bool, patience: float, quiet: bool) -> tuple[int, list[Part]]:
        """Wait for room. Returns the step's number and its parts, in the order of the job's nodes."""
        began = time.monotonic()
        while True:
            with self._choosing():
                if parts := self._choose(layout, overlap):
                    return self._next_number(), parts
            if time.monotonic() - began > patience:
                raise CommandError("Unable to create step: Requested nodes are busy")
            if not quiet:
                quiet = True
                tell("step creation temporarily disabled, retrying (other steps hold its CPUs or GPUs; see --overlap)")
            time.sleep(_PAUSE)

    def _choose(self, layout: StepLayout, overlap: bool) -> list[Part] | None:
        parts: list[Part] = []
        for node in [*layout.required, *layout.others]:
            if len(parts) == len(layout.needs):
                break
            if part := self._part(node, layout.needs[len(parts)], overlap):
                parts.append(part)
            elif node in layout.required:
                break
        if len(parts) == len(layout.needs):
            return sorted(parts, key=lambda part: self._job.nodes.index(part.node))
        fcntl.lockf(self._file, fcntl.LOCK_UN, 0, _COUNTER_BYTES)
        return None

    def _part(self, node: str, need: Need, overlap: bool) -> Part | None:
        job = self._job
        every_gpu = range(job.gpus if need.gpus is None else need.gpus)
        if overlap:
            return Part(node, need.tasks, range(need.cpus), every_gpu)
        first = _COUNTER_BYTES + job.nodes.index(node) * (job.cpus + job.gpus)
        cpus, gpus = self._lock(first, job.cpus, need.cpus), self._lock(first + job.cpus, job.gpus, need.gpus or 0)
        if len(cpus) == need.cpus and len(gpus) == (need.gpus or 0):
            return Part(node, need.tasks, cpus, every_gpu if need.gpus is None else gpus)
        fcntl.lockf(self._file, fcntl.LOCK_UN, job.cpus + job.gpus, first)
        return None

    def _lock(self, first: int, count: int, wanted: int) -> list[int]:
        locked: list[int] = []
        for position in range(count):
            if len(locked) == wanted:
                break
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + position)
            except (BlockingIOError, PermissionError):
                continue
            locked.append(position)
        return locked

    def _next_number(self) -> int:
        number = int.from_bytes(os.pread(self._file, _COUNTER_BYTES, 0))
        os.pwrite(self._file, (number + 1).to_bytes(_COUNTER_BYTES), 0)
        return number

    @contextmanager
    def _choosing(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX, _COUNTER_BYTES)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, _COUNTER_BYTES)
