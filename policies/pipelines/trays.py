"""Files in memory that carry an item between processes of one machine."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from duetto.policies.pipelines.packing import Packed


class Tray(NamedTuple):
    """One item has it from start to end, and each stage replaces what is on it."""

    descriptor: int

    def put(self, packed: Packed) -> None:
        with self._rewound() as file:
            pickle.dump((packed.pickled, [len(buffer) for buffer in packed.buffers]), file)
            file.writelines(buffer.data for buffer in packed.buffers)

    def take(self) -> Packed:
        """A copy, since a step may keep its input for longer than the item has the tray."""
        with self._rewound() as file:
            pickled, sizes = pickle.load(file)
            buffers = tuple(np.empty(size, np.uint8) for size in sizes)
            for buffer in buffers:
                file.readinto(buffer.data)  # type: ignore[attr-defined]
        return Packed(pickled, buffers, private=True)

    def _rewound(self) -> BinaryIO:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        return os.fdopen(self.descriptor, "r+b", closefd=False)


class Trays:
    """Trays are used again, since fresh pages cost more than the copy. Threads may share this."""

    def __init__(self) -> None:
        self._spare: list[Tray] = []
        self._closed = False

    @contextmanager
    def borrowed(self) -> Iterator[Tray]:
        try:
            tray = self._spare.pop()
        except IndexError:
            tray = Tray(os.memfd_create("duetto-tray"))
        try:
            yield tray
        except BaseException:
            os.close(tray.descriptor)  # a stage may yet write to it
            raise
        self._spare.append(tray)
        if self._closed:
            self.close()

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                os.close(self._spare.pop().descriptor)
