"""The example of a model's inputs, which is read from an .npz file or made from the model's signature."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from duetto.platform.chains.signatures import MAX_EXAMPLE_BYTES, Arrays, Signature
from duetto.platform.errors import InputError

_ADVICE = "save one array for each input, as in numpy.savez(FILE, input_ids=ids, attention_mask=mask)"


def read_example(path: Path) -> Arrays:
    """Nothing is unpickled."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if archive.zip and sum(member.file_size for member in archive.zip.infolist()) > MAX_EXAMPLE_BYTES:
                raise InputError(f"{path}: its arrays are over the limit of 1 GiB")
            arrays = dict(archive)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not an .npz file of numeric arrays; {_ADVICE}") from error
    if not arrays or not all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in arrays.values()):
        raise InputError(f"{path} is not an .npz file of numeric arrays; {_ADVICE}")
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def fitted_example(signature: Signature, example: Arrays | None, shape: tuple[int, ...], name: str) -> Arrays:
    """Check the user's example, or make one. `shape` is the shape of the first input, if the user gave one."""
    first = signature.inputs[0]
    try:
        if example is None:
            sizes = Signature((first,), limits=signature.limits).check_shapes({first.name: shape}) if shape else {}
            return signature.example(sizes)
        if len(example) == len(signature.inputs) == 1:
            example = dict(zip([first.name], example.values(), strict=True))
        example = with_types(example, {spec.name: spec.dtype for spec in signature.inputs})
        signature.check(example)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return {spec.name: example[spec.name] for spec in signature.inputs}


def with_types(example: Arrays, types: Mapping[str, str]) -> Arrays:
    """Convert arrays to the model's types where the values survive, as numpy saves float64 and int64 by default."""
    converted = dict(example)
    for name in example.keys() & types.keys():
        array, wanted = example[name], np.dtype(types[name])
        if wanted.kind == "f" or (array.dtype.kind != "f" and np.array_equal(array.astype(wanted), array)):
            converted[name] = array.astype(wanted, copy=False)
    return converted
