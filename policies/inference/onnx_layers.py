"""Describing an ONNX operation as a layer, from the shapes that it had on the example."""

import math
from collections.abc import Mapping

from onnx import NodeProto

from duetto.platform.chains.layers import Layer, LayerKind

_VIEWS = {"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"}
_LARGEST_SIZE_LIST = 8


def layer_of(node: NodeProto, shapes: Mapping[str, tuple[int, ...]]) -> Layer | None:
    """Return None for an operation that does no real work, such as reshaping or arithmetic on sizes."""
    name = node.op_type
    inputs = [_shape(shapes.get(each, ())) for each in node.input] or [()]
    output = _shape(shapes.get(node.output[0], ()))
    if name in _VIEWS or max(map(math.prod, (inputs[0], output))) <= _LARGEST_SIZE_LIST:
        return None
    first, weights = inputs[0], max(inputs[1:], key=math.prod, default=())
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if "Conv" in name and len(weights) > 2:
        grouped = "group" in attributes and attributes["group"].i > 1
        kind: LayerKind = "depthwise" if grouped and weights[1] == 1 else "conv"
        stride = attributes["strides"].ints[0] if "strides" in attributes else 1
        return Layer(kind, first, output, weights, stride, math.prod(weights[1:]))
    if ("MatMul" in name or "Gemm" in name) and first:
        return Layer("linear", first, output, weights, depth=first[-1])
    if ("Attention" in name or name in ("LSTM", "GRU", "RNN")) and output:
        return Layer("linear", first, output, weights, depth=math.prod(weights) // max(output[-1], 1))
    if "Pool" in name or name.startswith("Reduce"):
        depth = max(math.prod(first) // max(math.prod(output), 1), 1)
        return Layer("pool", first, output, stride=math.isqrt(depth), depth=depth)
    if name.startswith("Gather"):  # It reads only the rows that it returns.
        return Layer("elementwise", output, output)
    return Layer("norm" if "Norm" in name else "elementwise", first, output)


def _shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(shape) <= 8 else (math.prod(shape),)
