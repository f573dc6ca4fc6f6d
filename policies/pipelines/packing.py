"""Items as they travel between stages. Large arrays stay outside the pickle, so a hand-over copies them only twice."""

import io
import pickle
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from ray import cloudpickle


class Packed(NamedTuple):
    """Unless `private`, the buffers are views of the value that was packed, or of Ray's object store."""

    pickled: bytes = b""
    buffers: tuple[NDArray[np.uint8], ...] = ()
    private: bool = False

    @property
    def size(self) -> int:
        return len(self.pickled) + sum(map(len, self.buffers))

    def copy(self) -> "Packed":
        return Packed(self.pickled, tuple(buffer.copy() for buffer in self.buffers))


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        """Torch would write a tensor into the pickle, by way of several copies."""
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):  # sparse, or of a type that numpy lacks
                return torch.from_numpy, (value.numpy(),)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def pack(value: Any) -> Packed:
    file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(value)  # type: ignore[no-untyped-call]
    return Packed(file.getvalue(), tuple(np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers))


def unpack(packed: Packed) -> Any:
    """A value of the caller's own, which it may change. Only ever given what this same program packed."""
    return pickle.loads(packed.pickled, buffers=(packed if packed.private else packed.copy()).buffers)
