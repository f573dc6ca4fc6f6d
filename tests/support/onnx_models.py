"""Small ONNX models with seeded weights, and ONNX Runtime's own answer for a file."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from duetto.policies.inference.backends import onnx_runtime

VOCABULARY = 50


class Builder:
    """`builder.MatMul(a, b)` adds a node and returns its output's name. An array argument becomes a weight."""

    def __init__(self):
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)

    def __getattr__(self, operation):
        def add(*inputs, name=None, **attributes):
            output = name or f"{operation}-{len(self.nodes)}"
            self.nodes.append(helper.make_node(operation, list(map(self._named, inputs)), [output], **attributes))
            return output

        return add

    def normal(self, *shape):
        return (self.random.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)

    def save(self, path, inputs, outputs, **options):
        values = [[helper.make_tensor_value_info(*each) for each in side] for side in (inputs, outputs)]
        graph = helper.make_graph(self.nodes, "test", *values, self.weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path, **options)
        return path

    def _named(self, value):
        if isinstance(value, str):
            return value
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"weight-{len(self.weights)}"))
        return self.weights[-1].name


def write_encoder(path, layers=4, width=32, **options):
    """A transformer from `input_ids` and `attention_mask` to `hidden` and `pooled`. It also returns `embedded`."""
    add = Builder()
    hidden = add.Gather(add.normal(VOCABULARY, width) * 7, "input_ids", name="embedded")
    padding = add.Sub(np.float32(1), add.Cast("attention_mask", to=TensorProto.FLOAT))
    bias = add.Unsqueeze(add.Mul(padding, np.float32(-1e4)), [1])
    for _ in range(layers):
        query, key, value = (add.MatMul(hidden, add.normal(width, width)) for _ in range(3))
        attention = add.Softmax(add.Add(add.MatMul(query, add.Transpose(key, perm=[0, 2, 1])), bias))
        mixed = add.MatMul(add.MatMul(attention, value), add.normal(width, width))
        hidden = add.LayerNormalization(add.Add(hidden, mixed), np.ones(width, np.float32))
        wide = add.Relu(add.MatMul(hidden, add.normal(width, 4 * width)))
        hidden = add.Add(hidden, add.MatMul(wide, add.normal(4 * width, width)))
    add.ReduceMean(add.Identity(hidden, name="hidden"), axes=[1], keepdims=0, name="pooled")
    inputs = [(name, TensorProto.INT64, ["batch", "sequence"]) for name in ("input_ids", "attention_mask")]
    outputs = [(name, TensorProto.FLOAT, ["batch", "sequence", width]) for name in ("hidden", "embedded")]
    return add.save(path, inputs, [*outputs, ("pooled", TensorProto.FLOAT, ["batch", width])], **options)


def tokens(batch, sequence, vocabulary=VOCABULARY):
    """The first sequence is padded, so that a mask that was lost would change the output."""
    mask = np.ones((batch, sequence), np.int64)
    mask[0, 1 + sequence // 2 :] = 0
    return {"input_ids": np.random.default_rng(sequence).integers(0, vocabulary, mask.shape), "attention_mask": mask}


def uncut(path):
    """Return the file as a function of named arrays, run by a plain session."""
    settings = onnx_runtime().SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnx_runtime().InferenceSession(str(path), settings, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_outputs()]
    return lambda arrays: dict(zip(names, session.run(None, arrays), strict=True))


def assert_same(found, expected, tolerance=1e-4):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=tolerance, atol=tolerance, strict=True)
