"""Naming the arrays in a program's items and results, so that an endpoint can serve a program like a model."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import tree

from duetto.platform.chains.devices import CPU_CORE
from duetto.platform.chains.signatures import Arrays, Signature, TensorSpec
from duetto.platform.errors import InputError
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.programs import Program, error_summary

_MOST_SAMPLES = 64


class ProgramSignature:
    """The signature is found by running the program's samples. A dimension varies if it differs between them."""

    def __init__(self, program: Program) -> None:
        samples = program.samples() if program.samples else ()
        run = LocalDevice(CPU_CORE, "cpu", ()).prepare(*program.steps)
        inputs: list[list[TensorSpec]] = []
        outputs = []
        for item in itertools.islice(samples, _MOST_SAMPLES):
            arrays = named_arrays(item, "input")
            if len(arrays) != len(tree.flatten(item)):
                raise InputError("only a program whose items consist of arrays or dense tensors can be served")
            if not inputs:
                self._template, self.example = item, arrays
            inputs.append(_specs(arrays))
            try:
                outputs.append(_specs(named_arrays(run(self.item(arrays)), "output")))
            except Exception as error:
                raise InputError(f"the program fails on one of its samples: {error_summary(error)}") from error
        if not inputs or not outputs[0]:
            raise InputError("to be served, a program needs `samples`, and must return arrays or tensors")
        names: dict[tuple[int | str, ...], str] = {}
        self.signature = Signature(_merged(inputs, names), _merged(outputs, names))

    def item(self, arrays: Arrays) -> Any:
        """Return a copy of the arrays, in the structure and the types of the program's items."""
        leaves = [
            np.array(arrays[name]) if isinstance(leaf, np.ndarray) else sys.modules["torch"].tensor(arrays[name])
            for name, leaf in zip(self.example, tree.flatten(self._template), strict=True)
        ]
        return tree.unflatten_as(self._template, leaves)


def named_arrays(value: Any, default: str) -> Arrays:
    """An array is named for its key, or else as in `output` and `output_0`. Any other value is left out."""
    torch, arrays = sys.modules.get("torch"), {}
    for path, leaf in tree.flatten_with_path(value):
        if torch and torch.is_tensor(leaf) and leaf.layout == torch.strided:
            leaf = (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)
        if isinstance(leaf, np.ndarray | np.number):
            arrays["_".join(map(str, path if path and isinstance(path[0], str) else (default, *path)))] = np.asarray(
                leaf
            )
    return arrays


def _specs(arrays: Arrays) -> list[TensorSpec]:
    return [TensorSpec(name, array.dtype.name, array.shape) for name, array in arrays.items()]


def _merged(samples: Sequence[list[TensorSpec]], names: dict[tuple[int | str, ...], str]) -> tuple[TensorSpec, ...]:
    """Dimensions that are equal in every sample get one name."""
    if len({tuple((spec.name, spec.dtype, len(spec.shape)) for spec in specs) for specs in samples}) > 1:
        raise InputError("the program's samples or results differ in their names, types or numbers of dimensions")
    merged = []
    for first, *others in zip(*samples, strict=True):
        shape = (
            names.setdefault(sizes, f"{first.name}_{axis}") if len(set(sizes)) > 1 else sizes[0]
            for axis, sizes in enumerate(zip(*(spec.shape for spec in (first, *others)), strict=True))
        )
        merged.append(TensorSpec(first.name, first.dtype, tuple(shape)))
    return tuple(merged)
