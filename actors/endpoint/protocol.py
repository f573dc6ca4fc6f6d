"""The Open Inference Protocol's messages, with its extension for binary tensors."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct
from numpy.typing import NDArray

from duetto.platform.chains.devices import quoted
from duetto.platform.chains.signatures import Arrays, Signature, TensorSpec
from duetto.platform.errors import DuettoError, InputError

HEADER_LENGTH = "Inference-Header-Content-Length"
VERSION = "1"  # Every model has this one version.

_DATATYPES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind}{bits}".upper() for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
}
_ELEMENTS = {"b": bool, "i": int, "u": int, "f": float}
_Size = Annotated[int, Meta(ge=0, le=2**40)]


class _TensorParameters(Struct, frozen=True):
    binary_data_size: _Size | None = None
    binary_data: bool | None = None
    classification: int = 0
    shared_memory_region: str = ""

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            raise ValueError("the classification and shared-memory extensions are not offered")


class _Input(Struct, frozen=True):
    name: str
    datatype: str
    shape: Annotated[tuple[_Size, ...], Meta(max_length=32)]
    data: Raw = Raw()
    parameters: _TensorParameters = _TensorParameters()


class _Output(Struct, frozen=True):
    name: str
    parameters: _TensorParameters = _TensorParameters()


class _RequestParameters(Struct, frozen=True):
    binary_data_output: bool = False


class _Request(Struct, frozen=True):
    inputs: Annotated[list[_Input], Meta(max_length=4096)]
    outputs: Annotated[list[_Output], Meta(max_length=4096)] = []
    id: str | None = None
    parameters: _RequestParameters = _RequestParameters()


class InferenceRequest(NamedTuple):
    id: str | None
    arrays: Arrays
    outputs: dict[str, bool]  # Each output that is asked for is sent in binary, or else as JSON.


class InferenceMessage(NamedTuple):
    """A body is its JSON header, followed by the bytes of its binary tensors."""

    header: bytes
    tensors: list[memoryview]

    def joined(self) -> bytes:
        return b"".join([self.header, *self.tensors])


def metadata(name: str, signature: Signature) -> dict[str, Any]:
    def described(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
        return [
            {
                "name": spec.name,
                "datatype": _DATATYPES[spec.dtype],
                "shape": [size if isinstance(size, int) else -1 for size in spec.shape],
            }
            for spec in specs
        ]

    tensors = {"inputs": described(signature.inputs), "outputs": described(signature.outputs)}
    return {"name": name, "versions": [VERSION], "platform": "duetto", **tensors}


def require_servable(name: str, signature: Signature) -> None:
    for spec in (*signature.inputs, *signature.outputs):
        if spec.dtype not in _DATATYPES:
            raise InputError(f"{name!r} cannot be served: its tensor {spec.name!r} has the type {spec.dtype}")


def read_request(body: bytearray, header_length: int | None, signature: Signature) -> InferenceRequest:
    """Raise `InputError` unless the request fits the signature. Binary inputs are views of the body."""
    view, length = memoryview(body), len(body) if header_length is None else header_length
    if length > len(body):
        raise InputError(f"{HEADER_LENGTH} is {length:,}, but the body has only {len(body):,} bytes")
    try:
        request = msgspec.json.decode(view[:length], type=_Request)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise InputError(f"the request is not an inference request: {error}") from error
    specs = {spec.name: spec for spec in signature.inputs}
    if sorted(names := [each.name for each in request.inputs]) != sorted(specs):
        raise InputError(f"the request has the inputs {quoted(names)[:500]}; the model takes {quoted(specs)}")
    signature.check_shapes({each.name: each.shape for each in request.inputs})
    arrays, rest = {}, view[length:]
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size
        arrays[tensor.name] = _array(tensor, specs[tensor.name], None if size is None else rest[:size])
        rest = rest[size or 0 :]
    if rest:
        raise InputError(f"the body has {len(rest):,} bytes after its last tensor")
    return InferenceRequest(request.id, arrays, _wanted_outputs(request, signature))


def write_response(model: str, request: InferenceRequest, arrays: Arrays) -> InferenceMessage:
    tensors, binary = _written({name: arrays[name] for name in request.outputs}, request.outputs)
    header = {"model_name": model, "model_version": VERSION, "outputs": tensors}
    return InferenceMessage(msgspec.json.encode(header | ({} if request.id is None else {"id": request.id})), binary)


def write_request(arrays: Arrays) -> InferenceMessage:
    """Send the inputs in binary, and ask for every output in binary."""
    tensors, binary = _written(arrays, dict.fromkeys(arrays, True))
    return InferenceMessage(
        msgspec.json.encode({"inputs": tensors, "parameters": {"binary_data_output": True}}), binary
    )


def _array(tensor: _Input, spec: TensorSpec, content: memoryview | None) -> NDArray[Any]:
    subject, dtype, count = f"the input {tensor.name!r}", np.dtype(spec.dtype), math.prod(tensor.shape)
    if tensor.datatype != _DATATYPES[spec.dtype]:
        raise InputError(f"{subject} has the type {tensor.datatype[:40]}; the model takes {_DATATYPES[spec.dtype]}")
    if (content is None) != bool(len(tensor.data)):
        raise InputError(f"{subject} needs either `data` or `binary_data_size`")
    if content is None:
        values = _from_json(tensor, dtype, subject)
        if values.shape not in (tensor.shape, (count,)):
            raise InputError(f"{subject} has {values.size:,} values, which do not fill its shape {list(tensor.shape)}")
        return values.reshape(tensor.shape)
    if not len(content) == tensor.parameters.binary_data_size == count * dtype.itemsize:
        raise InputError(f"{subject} has {len(content):,} bytes, and its shape needs {count * dtype.itemsize:,}")
    values = np.frombuffer(content, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(content, dtype)
    return values.reshape(tensor.shape)


def _from_json(tensor: _Input, dtype: np.dtype[Any], subject: str) -> NDArray[Any]:
    """The values may be in one flat list, or nested as the shape is."""
    is_nested = bytes(memoryview(tensor.data)[1:256]).lstrip().startswith(b"[")
    kind: Any = _ELEMENTS[dtype.kind]
    for _ in range(len(tensor.shape) if is_nested else 1):
        kind = list[kind]
    try:
        with np.errstate(over="raise"):
            return np.array(msgspec.json.decode(tensor.data, type=kind), dtype)
    except (msgspec.DecodeError, ValueError, ArithmeticError) as error:
        raise InputError(f"{subject} does not hold {tensor.datatype} values in its shape: {error}") from error


def _wanted_outputs(request: _Request, signature: Signature) -> dict[str, bool]:
    names, in_binary = [spec.name for spec in signature.outputs], request.parameters.binary_data_output
    wanted = {}
    for output in request.outputs or map(_Output, names):
        if output.name not in names:
            raise InputError(f"the model has no output {output.name[:200]!r}; it gives {quoted(names)}")
        wanted[output.name] = in_binary if output.parameters.binary_data is None else output.parameters.binary_data
    return wanted


def _written(arrays: Arrays, in_binary: dict[str, bool]) -> tuple[list[dict[str, Any]], list[memoryview]]:
    tensors, binary = [], []
    for name, array in arrays.items():
        if (datatype := _DATATYPES.get(array.dtype.name)) is None:
            raise DuettoError(f"{name!r} has the type {array.dtype}, which cannot be sent")
        tensor: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        flat = array.ravel()
        if in_binary[name]:
            tensor["parameters"] = {"binary_data_size": array.nbytes}
            binary.append(flat.view(np.uint8).data)
        else:
            # msgspec would write NaN and infinity as null, while the protocol's clients read them by name.
            tensor["data"] = flat.tolist() if np.isfinite(flat).all() else Raw(json.dumps(flat.tolist()))
        tensors.append(tensor)
    return tensors, binary
