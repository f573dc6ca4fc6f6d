"""Reading an ONNX file, and building the model that computes a part of its graph."""

import heapq
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from duetto.platform.chains.signatures import Signature, TensorSpec
from duetto.platform.errors import InputError

LIMIT_KEY = "duetto.greatest."  # In a model's metadata, this and a dimension's name give its greatest size.
_MAX_FILE_BYTES = 2**31
_NUMPY_KINDS = "biuf"


class OnnxGraph:
    """An operation is a node that depends on the inputs. Any other node is copied into each part that needs it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._model = _read(path)
        graph = self._model.graph
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        stored = {*self.weights, *(tensor.values.name for tensor in graph.sparse_initializer)}
        self.inputs = [value for value in graph.input if value.name not in stored]
        self.outputs = list(graph.output)
        self.nodes = self._in_order(graph.node)
        self.nodes = self._needed([value.name for value in self.outputs], ())
        self.variables = {value.name for value in self.inputs}  # These values differ from one request to the next.
        self.operations = []
        for node in self.nodes:
            if node.op_type.startswith("Random") or not self.variables.isdisjoint(read_by(node)):
                self.operations.append(node)
                self.variables.update(written_by(node))
        if not self.inputs or not self.operations:
            raise InputError(f"{path}: the model computes nothing from its inputs")
        self.data_folder, self.data_files = self._locate_external_data()

    def signature(self) -> Signature:
        inputs = tuple(self._spec(value) for value in self.inputs)
        limits = {
            entry.key.removeprefix(LIMIT_KEY): (1, int(entry.value))
            for entry in self._model.metadata_props
            if entry.key.startswith(LIMIT_KEY) and entry.value.isdecimal()
        }
        return Signature(inputs, tuple(self._spec(value) for value in self.outputs), limits)

    def part(self, inputs: Sequence[ValueInfoProto], outputs: Sequence[str], added: Sequence[NodeProto] = ()) -> bytes:
        """Return a model that computes these values from those, with any `added` nodes after the graph's own."""
        wanted = [*outputs, *(name for node in added for name in node.input)]
        nodes = [*self._needed(wanted, {value.name for value in inputs}), *added]
        read = {*outputs, *(name for node in nodes for name in read_by(node))}
        inner = {name for node in nodes for name in node.output}.difference(outputs)
        source = self._model.graph
        described = {value.name: value for value in (*source.value_info, *source.output)}
        # From version 4 of the format, weights need not be listed among the inputs.
        model = onnx.ModelProto(ir_version=max(self._model.ir_version, 4))
        model.opset_import.extend(self._model.opset_import)
        model.functions.extend(self._model.functions)
        model.metadata_props.extend(self._model.metadata_props)
        graph = model.graph
        graph.name = source.name
        graph.node.extend(nodes)
        graph.input.extend(value for value in inputs if value.name in read)
        graph.output.extend(described.get(name) or ValueInfoProto(name=name) for name in outputs)
        graph.value_info.extend(value for name, value in described.items() if name in inner)
        graph.initializer.extend(tensor for name, tensor in self.weights.items() if name in read)
        graph.sparse_initializer.extend(each for each in source.sparse_initializer if each.values.name in read)
        return model.SerializeToString()

    def stored_weights(self, operations: Iterable[NodeProto]) -> list[TensorProto]:
        """List the weights that these operations use, whether directly or through nodes such as DequantizeLinear."""
        constants = {name for node in operations for name in read_by(node)} - self.variables
        constants.update([name for node in self._needed(constants, ()) for name in read_by(node)])
        return [self.weights[name] for name in constants & self.weights.keys()]

    def _needed(self, outputs: Iterable[str], given: Collection[str]) -> list[NodeProto]:
        wanted, nodes = {name for name in outputs if name not in given}, []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.output):
                nodes.append(node)
                wanted.update(name for name in read_by(node) if name not in given)
        return nodes[::-1]

    def _in_order(self, nodes: Sequence[NodeProto]) -> list[NodeProto]:
        """Keep the file's order where possible. Some tools write nodes before those that they depend on."""
        writers = {name: number for number, node in enumerate(nodes) for name in written_by(node)}
        sorter = TopologicalSorter(
            {number: [writers[name] for name in read_by(node) if name in writers] for number, node in enumerate(nodes)}
        )
        try:
            sorter.prepare()
        except CycleError:
            raise InputError(f"{self.path}: the graph has a cycle") from None
        ready: list[int] = []
        ordered = []
        while sorter.is_active():
            for number in sorter.get_ready():
                heapq.heappush(ready, number)
            sorter.done(number := heapq.heappop(ready))
            ordered.append(nodes[number])
        return ordered

    def _locate_external_data(self) -> tuple[Path, list[Path]]:
        """Follow links, of which a Hugging Face cache is made, but never to a file outside the model's own folder."""
        entries = [each for tensor in _tensors(self._model.graph) for each in tensor.external_data]
        entries = [entry for entry in entries if entry.key == "location"]
        files = {entry.value: (self.path.parent / entry.value).resolve() for entry in entries}
        for location, file in files.items():
            if not file.is_file():
                raise InputError(f"{self.path} keeps its weights in {location!r}, which is not beside it")
        for folder in (self.path.parent.resolve(), self.path.resolve().parent):
            if all(file.is_relative_to(folder) for file in files.values()):
                for entry in entries:
                    entry.value = str(files[entry.value].relative_to(folder))
                return folder, sorted(set(files.values()))
        raise InputError(f"{self.path} keeps weights outside its own folder; copy them beside it")

    def _spec(self, value: ValueInfoProto) -> TensorSpec:
        tensor = value.type.tensor_type
        known = tensor.elem_type in helper.get_all_tensor_dtypes()
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if known else None
        if dtype is None or dtype.kind not in _NUMPY_KINDS or dtype.isbuiltin != 1:
            raise InputError(f"{self.path}: {value.name!r} is not a tensor of numbers or booleans that numpy can hold")
        shape = (
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else _identifier(size.dim_param) or _identifier(f"{value.name}_{axis}")
            for axis, size in enumerate(tensor.shape.dim)
        )
        return TensorSpec(value.name, dtype.name, tuple(shape))


def read_by(node: NodeProto) -> list[str]:
    """List the values that a node reads, including those that the body of an If or a Loop takes from outside."""
    names = [name for name in node.input if name]
    for body in _bodies(node):
        own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        used = [*(name for inner in body.node for name in read_by(inner)), *(value.name for value in body.output)]
        names += [name for name in used if name not in own]
    return names


def written_by(node: NodeProto) -> list[str]:
    return [name for name in node.output if name]


def _read(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size >= _MAX_FILE_BYTES:
            raise InputError(f"{path} is over ONNX's limit of 2 GiB; save its weights as external data")
        model = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise InputError(f"{path} is not an ONNX model, or is incomplete")
    return model


def _bodies(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for body in _bodies(node):
            yield from _tensors(body)


def _identifier(text: str) -> str:
    """A dimension's name becomes a feature's name. Names such as `?` and `None` mean only that the size is unknown."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    if name.lower() in ("", "none", "unk", "unknown") or name.isdecimal():
        return ""
    return name if name.isidentifier() and name != "constant" else f"size_{name}"
