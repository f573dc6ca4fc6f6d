"""Files in memory that carry an item's arrays between processes of one machine.

Ray's object store takes milliseconds of processor time for each large object, and a small board has no core to spare.
"""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

Buffers = Sequence[NDArray[np.uint8]]


class Tray(NamedTuple):
    """One item has it from start to end, and each stage replaces what is on it."""

    path: str
    name: str  # tells it from a later file with the same descriptor
    sizes: tuple[int, ...] = ()

    def is_at(self, path: str) -> bool:
        """False on another machine, in another container, or for another Unix user."""
        with suppress(OSError):
            return self.name in Path(path).readlink().name
        return False

    def holding(self, buffers: Buffers) -> "Tray":
        with self._opened() as file:
            file.writelines(buffer.data for buffer in buffers)
        return self._replace(sizes=tuple(map(len, buffers)))

    def contents(self) -> tuple[NDArray[np.uint8], ...]:
        with self._opened() as file:
            return tuple(np.fromfile(file, np.uint8, size) for size in self.sizes)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with Path(self.path).open("r+b") as file:
            if not self.is_at(f"/proc/self/fd/{file.fileno()}"):
                raise FileNotFoundError("the item has been given up")
            yield file


class Trays:
    """Trays are used again, since fresh pages cost more than the copy. Threads may share this."""

    def __init__(self) -> None:
        self._spare: list[tuple[int, Tray]] = []
        self._closed = False

    @contextmanager
    def borrowed(self) -> Iterator[Tray]:
        try:
            descriptor, tray = self._spare.pop()
        except IndexError:
            descriptor = os.memfd_create(name := f"duetto-{uuid.uuid4()}")
            tray = Tray(f"/proc/{os.getpid()}/fd/{descriptor}", name)
        try:
            yield tray
        except BaseException:
            os.close(descriptor)  # a stage may yet write to it
            raise
        self._spare.append((descriptor, tray))
        if self._closed:
            self.close()

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                os.close(self._spare.pop()[0])
