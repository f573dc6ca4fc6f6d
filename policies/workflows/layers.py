"""Symphony's network, written once in operations that numpy arrays and torch tensors share.

Any leading dimensions are batch dimensions.
"""

from collections.abc import Callable, Mapping
from typing import Any

from duetto.policies.workflows.observation import FEATURES

Array = Any
Arrays = Mapping[str, Array]

DEFAULT_WIDTH = 16

DIRECT_GAIN = 8.0
"""The linear paths are scaled by this, so that they can give large logits at the same learning rate as the rest."""


def matrix_shapes(width: int) -> dict[str, tuple[int, int]]:
    """Each matrix has a bias too, named NAME_bias. The names are those of the weights in policy files."""
    wide = 2 * width
    return {
        "neighbour": (FEATURES["neighbours"], width),
        "resource": (FEATURES["resources"], width),
        "unit": (3 * width, wide),
        "child": (FEATURES["children"], width),
        "task": (FEATURES["tasks"], width),
        "task_out": (width, wide),
        "pair": (FEATURES["pairs"], wide),
        "context": (FEATURES["context"], wide),
        "lstm_input": (wide, 4 * width),
        "lstm_state": (width, 4 * width),
        "memory": (width, wide),
        "head": (wide, wide),
        "score": (wide, 1),
        "direct": (FEATURES["pairs"], 1),
        "others": (wide, 2),  # The first output is for waiting. The second is unused, and is kept for older files.
        "others_direct": (FEATURES["context"], 2),
        "critic": (wide, wide),
        "value": (wide, 1),
    }


def _dense(weights: Arrays, name: str, inputs: Array) -> Array:
    return inputs @ weights[name] + weights[name + "_bias"]


def _relu(values: Array) -> Array:
    return values.clip(0)


def encode(weights: Arrays, seen: Arrays) -> tuple[Array, Array]:
    """An embedding of each pair, and a summary of the decision."""
    # The topology's graph network sends messages from running tasks to their resources, and on to the free device.
    edges, shape = seen["edges"], seen["resources"].shape[:-1]
    flat_edges = edges.reshape(*shape[:-2], shape[-2] * shape[-1], edges.shape[-1])
    messages = (flat_edges @ _relu(_dense(weights, "neighbour", seen["neighbours"]))).reshape(*shape, -1)
    resources = _relu(_dense(weights, "resource", seen["resources"]) + messages)
    devices = _dense(weights, "unit", resources.reshape(*shape[:-1], -1))
    # The task graph's network sends them from children to the waiting task.
    children = (_relu(_dense(weights, "child", seen["children"])) * seen["children"][..., :1]).sum(-2)
    tasks = _dense(weights, "task_out", _relu(_dense(weights, "task", seen["tasks"]) + children))
    present = seen["mask"][..., 1:, None]
    pairs = _relu(_dense(weights, "pair", seen["pairs"]) + devices + tasks) * present
    return pairs, _relu(_dense(weights, "context", seen["context"]) + pairs.sum(-2) / present.sum(-2).clip(1))


def lstm_step(
    weights: Arrays, summary: Array, hidden: Array, cell: Array, tanh: Callable[[Array], Array]
) -> tuple[Array, Array]:
    width = hidden.shape[-1]
    sums = _dense(weights, "lstm_input", summary) + _dense(weights, "lstm_state", hidden)
    gates = 0.5 + 0.5 * tanh(0.5 * sums[..., : 3 * width])
    cell = gates[..., :width] * cell + gates[..., width : 2 * width] * tanh(sums[..., 3 * width :])
    return gates[..., 2 * width :] * tanh(cell), cell


def heads(weights: Arrays, seen: Arrays, pairs: Array, summary: Array, hidden: Array) -> tuple[Array, Array, Array]:
    """The logit of waiting, those of the pairs, and the value."""
    situation = summary + _dense(weights, "memory", hidden)
    scores = _dense(weights, "score", _relu(_dense(weights, "head", pairs) + situation[..., None, :]))
    scores = scores + DIRECT_GAIN * _dense(weights, "direct", seen["pairs"])
    wait = _dense(weights, "others", situation) + DIRECT_GAIN * _dense(weights, "others_direct", seen["context"])
    value = _dense(weights, "value", _relu(_dense(weights, "critic", situation)))
    return wait[..., :1], scores[..., 0], value[..., 0]
