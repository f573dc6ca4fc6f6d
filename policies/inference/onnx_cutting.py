"""Cutting an ONNX model into blocks, and checking that they give the uncut model's outputs."""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from duetto.platform.chains.layers import Layer
from duetto.platform.chains.signatures import Arrays, Signature, TensorSpec
from duetto.platform.errors import InputError
from duetto.policies.inference import cut_points
from duetto.policies.inference.backends import BackendError, Provider
from duetto.policies.inference.cut_points import Crossing, Operation, UncutWarning
from duetto.policies.inference.onnx_blocks import FileVersions, OnnxBlock
from duetto.policies.inference.onnx_graphs import OnnxGraph, read_by, written_by
from duetto.policies.inference.onnx_layers import layer_of
from duetto.policies.inference.programs import error_summary

_CROSSING_TYPES = {
    f"tensor({name.lower()})": getattr(TensorProto, name)
    for name in "BOOL DOUBLE FLOAT FLOAT16 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()  # noqa: SIM905
}
_LARGEST_SIZE_LIST = 8
_TOLERANCE = 1e-3  # This is relative to an output's largest value. Fusing other operations changes the rounding.


class CutModel(NamedTuple):
    blocks: list[OnnxBlock]
    sizes: tuple[int, ...]
    layers: list[tuple[Layer, ...]]


class OnnxCutter:
    def __init__(self, graph: OnnxGraph, signature: Signature, name: str) -> None:
        self._graph, self._signature, self._name = graph, signature, name
        uses = [(read_by(node), written_by(node)) for node in graph.operations]
        inputs, outputs = ([value.name for value in values] for values in (graph.inputs, graph.outputs))
        self._live = list(cut_points.live_values(inputs, uses, outputs))
        self._types = {value.name: value for value in graph.inputs}

    def cut(self, example: Arrays) -> CutModel:
        """Choose the cuts from the shapes that the example gives."""
        try:
            self._infer_types()
        except BackendError as error:  # A model that was compiled for an accelerator has no form for the CPU.
            return self._uncut(str(error), ())
        try:
            shapes = self._shapes(example)
            expected = self._blocks([])[0](example)
        except Exception as error:  # ONNX Runtime's exceptions have no common base.
            given = ", ".join(str(TensorSpec(name, each.dtype.name, each.shape)) for name, each in example.items())
            raise InputError(
                f"{self._name} fails on {given}; give another --example. {error_summary(error)}"
            ) from error
        layers = [layer_of(node, shapes) for node in self._graph.operations]
        cuts = cut_points.choose_cuts(self._operations(layers, shapes))
        if not cuts:
            return self._uncut("there is no point between two layers with weights where only tensors cross", layers)
        blocks = self._blocks(cuts)
        try:
            _require_equal(blocks, example, expected)
        except Exception as error:
            return self._uncut(error_summary(error), layers)
        ends = itertools.pairwise([0, *cuts, len(layers)])
        sizes = cut_points.block_sizes(cuts, len(layers))
        return CutModel(blocks, sizes, [_described(layers[first:stop]) for first, stop in ends])

    def cut_as_recorded(self, sizes: Sequence[int]) -> CutModel:
        if cuts := cut_points.recorded_cuts(sizes, len(self._graph.operations), self._name):
            self._infer_types()
        if not all(name in self._types for place in cuts for name in self._live[place - 1]):
            raise InputError(f"{self._name} cannot be cut where its profile says; profile it again")
        return CutModel(self._blocks(cuts), tuple(sizes), [])

    def _uncut(self, cause: str, layers: Sequence[Layer | None]) -> CutModel:
        warnings.warn(f"{self._name} cannot be cut, and runs whole: {cause}", UncutWarning, stacklevel=3)
        return CutModel(self._blocks([]), (len(self._graph.operations),), [_described(layers)])

    def _infer_types(self) -> None:
        """Ask ONNX Runtime, because the onnx library does not know the operations that optimisers add."""
        names = [name for node in self._graph.nodes for name in written_by(node)]
        for value in self._session(names).get_outputs():
            if number := _CROSSING_TYPES.get(value.type):
                # An empty shape may be that of a scalar or an unknown one, so it is left unknown.
                self._types[value.name] = helper.make_tensor_value_info(value.name, number, value.shape or None)

    def _shapes(self, example: Arrays) -> dict[str, tuple[int, ...]]:
        """Only the shapes are outputs, so that the run need not keep every tensor."""
        nodes = [helper.make_node("Shape", [name], [f"{name}/duetto/shape"]) for name in self._types]
        session = self._session([node.output[0] for node in nodes], nodes)
        found = session.run(None, {value.name: example[value.name] for value in session.get_inputs()})
        stored = {name: tuple(tensor.dims) for name, tensor in self._graph.weights.items()}
        return stored | {name: tuple(shape.tolist()) for name, shape in zip(self._types, found, strict=True)}

    def _session(self, outputs: Sequence[str], added: Sequence[Any] = ()) -> Any:
        model = self._graph.part(self._graph.inputs, outputs, added)
        return Provider().open_session(model, self._graph.data_folder, optimised=False)

    def _operations(self, layers: Sequence[Layer | None], shapes: dict[str, tuple[int, ...]]) -> list[Operation]:
        crossings = {name: _crossing(value, shapes[name]) for name, value in self._types.items()}
        operations = []
        for node, layer, live in zip(self._graph.operations, layers, self._live, strict=True):
            constants = [shapes.get(name, ()) for name in read_by(node) if name not in self._graph.variables]
            has_weights = any(sum(size > 1 for size in shape) > 1 for shape in constants)
            crossing = None
            if all(name in crossings for name in live):
                carried = [crossings[name] for name in live]
                crossing = Crossing(sum(each.tensors for each in carried), sum(each.size for each in carried))
            operations.append(Operation(layer.estimated_cost if layer else 0.0, has_weights, crossing))
        return operations

    def _blocks(self, cuts: Sequence[int]) -> list[OnnxBlock]:
        graph = self._graph
        inputs, outputs = ([value.name for value in values] for values in (graph.inputs, graph.outputs))
        crossing = itertools.pairwise([inputs, *(self._live[place - 1] for place in cuts), outputs])
        ends = itertools.pairwise([0, *cuts, len(graph.operations)])
        return [
            OnnxBlock(
                graph.path.absolute(),
                FileVersions.of(graph),
                tuple((name, self._types[name].SerializeToString()) for name in entering),
                tuple(leaving),
                sum(_bytes(each.data_type, each.dims) for each in graph.stored_weights(graph.operations[first:stop])),
                None if first else self._signature,
            )
            for (entering, leaving), (first, stop) in zip(crossing, ends, strict=True)
        ]


def _crossing(value: ValueInfoProto, shape: tuple[int, ...]) -> Crossing:
    """A size or a list of sizes costs almost nothing to carry, so it does not count as a tensor."""
    number = value.type.tensor_type.elem_type
    if number == TensorProto.INT64 and len(shape) <= 1 and math.prod(shape) <= _LARGEST_SIZE_LIST:
        return Crossing(0, _bytes(number, shape))
    return Crossing(1, _bytes(number, shape))


def _bytes(type_number: int, shape: Sequence[int]) -> int:
    return math.prod(shape) * helper.tensor_dtype_to_np_dtype(type_number).itemsize


def _described(layers: Sequence[Layer | None]) -> tuple[Layer, ...]:
    return tuple(layer for layer in layers if layer) or (Layer("elementwise", (), ()),)


def _require_equal(blocks: Sequence[OnnxBlock], example: Arrays, expected: Arrays) -> None:
    values = example
    for block in blocks:
        values = block(values)
    for name, wanted in expected.items():
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)) if wanted.dtype.kind == "f" else 0.0
        rounding = max(_TOLERANCE, 10 * float(np.finfo(wanted.dtype).eps)) if largest else 0.0
        if values[name].shape != wanted.shape or not np.allclose(values[name], wanted, 0, rounding * largest, True):
            raise ValueError(f"its blocks give another {name!r} than the whole model")
