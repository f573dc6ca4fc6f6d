"""Files in memory that hold an item while it passes between the processes of one machine."""

import os
import pickle
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from duetto.platform.shared_memory import create_memory_file
from duetto.policies.inference.serialisation import Serialised


class SharedBuffer(NamedTuple):
    """An item keeps one buffer for its whole route, and each stage overwrites the content with its output."""

    descriptor: int

    def write(self, item: Serialised) -> None:
        with self._rewound() as file:
            pickle.dump((item.pickled, [len(array) for array in item.arrays]), file)
            file.writelines(array.data for array in item.arrays)

    def read(self) -> Serialised:
        """Return a copy, because a step may keep its input after the buffer has been reused."""
        with self._rewound() as file:
            pickled, sizes = pickle.load(file)
            arrays = tuple(np.empty(size, np.uint8) for size in sizes)
            for array in arrays:
                file.readinto(array.data)  # type: ignore[attr-defined]
        return Serialised(pickled, arrays, is_copy=True)

    def close(self) -> None:
        os.close(self.descriptor)

    def _rewound(self) -> BinaryIO:
        os.lseek(self.descriptor, 0, os.SEEK_SET)
        return os.fdopen(self.descriptor, "r+b", closefd=False)


class SharedBufferPool:
    """Buffers are reused, because allocating pages costs more than copying into them. The pool is thread-safe."""

    def __init__(self) -> None:
        self._free: list[SharedBuffer] = []
        self._closed = False

    def take(self) -> SharedBuffer:
        try:
            return self._free.pop()
        except IndexError:
            return SharedBuffer(create_memory_file("duetto-item"))

    def give_back(self, buffer: SharedBuffer) -> None:
        self._free.append(buffer)
        if self._closed:
            self.close()

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._free.pop().close()
