"""Serialising items for stages. Large arrays stay outside the pickle, so that a transfer copies them only twice."""

import io
import pickle
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.typing import NDArray


class Serialised(NamedTuple):
    """Unless `is_copy` is set, the arrays are views of the original value."""

    pickled: bytes
    arrays: tuple[NDArray[np.uint8], ...]
    is_copy: bool = False

    @property
    def size(self) -> int:
        return len(self.pickled) + sum(map(len, self.arrays))

    def copy(self) -> "Serialised":
        return Serialised(self.pickled, tuple(array.copy() for array in self.arrays))


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Tensors are pickled as arrays, because torch would copy them several times into the pickle itself."""
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # The tensor may be sparse, or of a type that numpy lacks.
                return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)


def serialise(value: Any) -> Serialised:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(value)
    return Serialised(file.getvalue(), tuple(np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers))


def deserialise(item: Serialised) -> Any:
    """Return a value that the caller may change. The item must come from this same program, as it is unpickled."""
    return pickle.loads(item.pickled, buffers=(item if item.is_copy else item.copy()).arrays)
