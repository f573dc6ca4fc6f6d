"""A model's named inputs and outputs, and the check of a request against them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from duetto.platform.chains.devices import quoted
from duetto.platform.errors import InputError

Arrays = dict[str, NDArray[Any]]

UNLIMITED = 2**62  # This is the greatest size of a dimension that has only a least size.
MAX_EXAMPLE_BYTES = 2**30
_IMAGE_SHAPE = (1, 3, 224, 224)
_SEQUENCE_LENGTH = 128


class TensorSpec(Struct, frozen=True):
    """`dtype` is numpy's name for the type. A dimension that varies has a name, and equal names have equal sizes."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{_written(self.shape)}"


class Signature(Struct, frozen=True):
    """`limits` has the least and the greatest size of a varying dimension. One without limits is at least 1."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...] = ()
    limits: Mapping[str, tuple[int, int]] = {}

    @property
    def dimensions(self) -> list[str]:
        """List the inputs' varying dimensions."""
        return list(dict.fromkeys(size for spec in self.inputs for size in spec.shape if isinstance(size, str)))

    def check(self, arrays: Mapping[str, Any]) -> dict[str, int]:
        """Return the size of each varying dimension, or raise `InputError` if the model does not take these arrays."""
        names = [spec.name for spec in self.inputs]
        if not isinstance(arrays, Mapping):
            raise InputError(f"the model takes arrays by name ({quoted(names)}), not a {type(arrays).__name__}")
        if unknown := [name for name in arrays if name not in names]:
            raise InputError(f"the model has no input {unknown[0]!r}; it takes {quoted(names)}")
        for spec in self.inputs:
            if spec.name not in arrays:
                raise InputError(f"the input {spec.name!r} is missing; the model takes {quoted(names)}")
            if not isinstance(array := arrays[spec.name], np.ndarray):
                raise InputError(f"the input {spec.name!r} is a {type(array).__name__}, not a numpy array")
            if array.dtype != spec.dtype:
                raise InputError(f"the input {spec.name!r} has the type {array.dtype}; the model takes {spec.dtype}")
        return self.check_shapes({name: array.shape for name, array in arrays.items()})

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for spec in self.inputs:
            shape = shapes[spec.name]
            problem = f"the input {spec.name!r} has the shape {_written(shape)}; the model takes {_written(spec.shape)}"
            if len(shape) != len(spec.shape):
                raise InputError(problem)
            for size, wanted in zip(shape, spec.shape, strict=True):
                if isinstance(wanted, int):
                    if size != wanted:
                        raise InputError(problem)
                elif sizes.setdefault(wanted, size) != size:
                    raise InputError(f"{problem}, and {wanted} is {sizes[wanted]} elsewhere in the inputs")
                elif not self.allows(wanted, size):
                    least, greatest = self._range(wanted)
                    bound = f"at least {least}" if size < least else f"at most {greatest}"
                    raise InputError(f"{problem}, where {wanted} is {bound}")
        return sizes

    def allows(self, dimension: str, size: int) -> bool:
        least, greatest = self._range(dimension)
        return least <= size <= greatest

    def example(self, sizes: Mapping[str, int] | None = None) -> Arrays:
        """Make seeded inputs. A dimension that `sizes` leaves out is as in one image, or one sequence of 128."""
        chosen = dict(sizes or {})
        for spec in self.inputs:
            is_image = len(spec.shape) == len(_IMAGE_SHAPE)
            for axis, dimension in enumerate(spec.shape):
                if isinstance(dimension, str):
                    usual = _IMAGE_SHAPE[axis] if is_image else _SEQUENCE_LENGTH if axis else 1
                    least, greatest = self._range(dimension)
                    chosen.setdefault(dimension, int(min(max(usual, least), greatest)))
        random = np.random.default_rng(0)
        return {spec.name: _filled(spec, _sized(spec, chosen), random) for spec in self.inputs}

    def resized(self, example: Arrays, sizes: Mapping[str, int]) -> Arrays:
        """Repeat or shorten the example along these dimensions, so that its values stay valid for the model."""
        chosen = self.check(example) | dict(sizes)
        resized = {}
        for spec in self.inputs:
            array = example[spec.name]
            for axis, size in enumerate(_sized(spec, chosen)):
                array = array.take(np.arange(size), axis, mode="wrap")
            resized[spec.name] = array
        self.check(resized)
        return resized

    def _range(self, dimension: str) -> tuple[float, float]:
        return self.limits.get(dimension, (1, math.inf))


def _sized(spec: TensorSpec, sizes: Mapping[str, int]) -> tuple[int, ...]:
    shape = tuple(sizes[size] if isinstance(size, str) else size for size in spec.shape)
    if math.prod(shape) * np.dtype(spec.dtype).itemsize > MAX_EXAMPLE_BYTES:
        raise InputError(f"an example of {spec.name!r} with the shape {_written(shape)} is over the limit of 1 GiB")
    return shape


def _filled(spec: TensorSpec, shape: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
    """Integers are often indices into a table of unknown size, so they are only 0 and 1."""
    if "mask" in spec.name.lower():
        return np.ones(shape, spec.dtype)
    if "type_id" in spec.name.lower():
        return np.zeros(shape, spec.dtype)
    if np.issubdtype(spec.dtype, np.floating):
        return random.standard_normal(shape, np.float32).astype(spec.dtype)
    return random.integers(0, 256 if spec.dtype == "uint8" else 2, shape, np.uint8).astype(spec.dtype)


def _written(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"
