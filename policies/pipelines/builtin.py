"""The built-in programs: GCN, GIN and a sliding-window transformer, with seeded and untrained weights."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from duetto.platform.chains.graph_files import read_graph
from duetto.platform.chains.kernels import Features
from duetto.platform.errors import InputError
from duetto.policies.inference.programs import Program, Step

CLASSES = 8
HEAD_WIDTH = 32
_GRAPH_LAYERS = 3
_TRANSFORMER_LAYERS = 2
_MAX_NUMBERS = 2**29  # No tensor of a generated item may be larger than this.
_DEFAULTS = {"rows": 2000, "nonzeros": 20_000, "width": 128, "sequence": 1024, "window": 64}


class GraphItem(NamedTuple):
    """The adjacency matrix is in compressed sparse rows, and `values` has a row for each node."""

    row_starts: Tensor
    columns: Tensor
    weights: Tensor
    values: Tensor
    nonzeros: int  # This count leaves out the self-loops.


class SequenceItem(NamedTuple):
    """A token attends to those up to `window` places from it."""

    values: Tensor
    window: int
    projected: Tensor | None = None


def graph_item(adjacency: sparse.csr_array, width: int, *, normalised: bool) -> GraphItem:
    """Add self-loops and seeded values to the graph. For a GCN, the matrix is normalised by the degrees."""
    matrix = sparse.csr_array(adjacency + sparse.eye_array(adjacency.shape[0]))
    if normalised:
        scale = sparse.diags_array(matrix.sum(axis=1) ** -0.5)
        matrix = sparse.csr_array(scale @ matrix @ scale)
    indices = (torch.from_numpy(part.astype(np.int32)) for part in (matrix.indptr, matrix.indices))
    weights = torch.from_numpy(matrix.data.astype(np.float32))
    return GraphItem(next(indices), next(indices), weights, _seeded(0, matrix.shape[0], width), adjacency.nnz)


def _seeded(seed: int, rows: int, columns: int) -> Tensor:
    if rows * columns > _MAX_NUMBERS:
        raise InputError(f"{rows:,} rows of width {columns:,} are more than the limit of {_MAX_NUMBERS:,} numbers")
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


@functools.lru_cache(maxsize=32)
def _weight(seed: int, inputs: int, outputs: int, device: torch.device) -> Tensor:
    return (_seeded(seed, inputs, outputs) / math.sqrt(inputs)).to(device)


def _dense(values: Tensor, seed: int, outputs: int) -> Tensor:
    return values @ _weight(seed, values.shape[1], outputs, values.device)


def _spmm(graph: GraphItem) -> GraphItem:
    # `embedding_bag` computes this product without torch's sparse tensors, which are still in beta.
    values = functional.embedding_bag(
        graph.columns, graph.values, graph.row_starts[:-1], mode="sum", per_sample_weights=graph.weights
    )
    return graph._replace(values=values)


def _gemm(seed: int, graph: GraphItem) -> GraphItem:
    return graph._replace(values=_dense(graph.values, seed, graph.values.shape[1]).relu_())


def _classify(graph: GraphItem) -> Tensor:
    return _dense(graph.values, 99, CLASSES)


def _graph_steps(dense_layers: int) -> Iterator[Step]:
    for layer in range(1, _GRAPH_LAYERS + 1):
        yield Step(f"spmm-{layer}", _spmm)
        for part in range(dense_layers):
            last = (layer, part) == (_GRAPH_LAYERS, dense_layers - 1)
            name = f"gemm-{layer}{'ab'[part] if dense_layers > 1 else ''}"
            yield Step(name, _classify if last else functools.partial(_gemm, 10 * layer + part))


def _graph_features(graph: GraphItem) -> Features:
    rows, width = graph.values.shape
    return {"rows": rows, "nonzeros": graph.nonzeros, "width": width}


def _make_graph(normalised: bool, path: Path | None, features: Features) -> GraphItem:
    width = _size(features, "width")
    if path:
        return graph_item(read_graph(path), width, normalised=normalised)
    rows = _size(features, "rows")
    edges = _size(features, "nonzeros")
    ends = np.random.default_rng(0).integers(rows, size=(2, edges))
    adjacency = sparse.csr_array((np.ones(edges), tuple(ends)), shape=(rows, rows))
    return graph_item(adjacency, width, normalised=normalised)


def _graph_samples(normalised: bool) -> Iterator[GraphItem]:
    for rows, degree, width in itertools.product((500, 1500, 4000), (3, 50), (32, 128, 384)):
        yield _make_graph(normalised, None, {"rows": rows, "nonzeros": rows * degree, "width": width})


def _project(seed: int, tokens: SequenceItem) -> SequenceItem:
    width = tokens.values.shape[1]
    return tokens._replace(projected=_dense(functional.layer_norm(tokens.values, [width]), seed, 3 * width))


def _attend(tokens: SequenceItem) -> SequenceItem:
    """Each chunk of one window attends to itself and its neighbours, so the cost is linear in the length."""
    assert tokens.projected is not None
    (length, width), window = tokens.values.shape, min(tokens.window, len(tokens.values))
    padding = -length % window
    heads = tokens.projected.view(length, 3, width // HEAD_WIDTH, HEAD_WIDTH).permute(1, 2, 0, 3)
    queries = functional.pad(heads[0], (0, 0, 0, padding)).unflatten(1, (-1, window))
    keys, values = functional.pad(heads[1:], (0, 0, window, window + padding)).unfold(2, 3 * window, window).mT
    places = torch.arange(-window, length + padding + window, device=heads.device)
    seen = places.unfold(0, 3 * window, window)[:, None, :]
    seeing = places[window:-window].view(-1, window, 1)
    mask = ((seen - seeing).abs() <= window) & (seen >= 0) & (seen < length)
    mixed = functional.scaled_dot_product_attention(queries, keys, values, mask[None])
    return SequenceItem(tokens.values + mixed.flatten(1, 2)[:, :length].transpose(0, 1).flatten(1), tokens.window)


def _feed_forward(seed: int, tokens: SequenceItem) -> SequenceItem:
    width = tokens.values.shape[1]
    hidden = functional.gelu(_dense(functional.layer_norm(tokens.values, [width]), seed, 4 * width))
    return tokens._replace(values=tokens.values + _dense(hidden, seed + 1, width))


def _transformer_steps() -> Iterator[Step]:
    for layer in range(1, _TRANSFORMER_LAYERS + 1):
        yield Step(f"project-{layer}", functools.partial(_project, 10 * layer))
        yield Step(f"attend-{layer}", _attend)
        yield Step(f"feed-forward-{layer}", functools.partial(_feed_forward, 10 * layer + 1))


def _token_features(tokens: SequenceItem) -> Features:
    sequence, width = tokens.values.shape
    return {"sequence": sequence, "window": tokens.window, "width": width}


def _make_tokens(path: Path | None, features: Features) -> SequenceItem:
    if path:
        raise InputError("the transformer reads no file; give --feature sequence=N, window=N and width=N")
    if (width := _size(features, "width")) % HEAD_WIDTH:
        raise InputError(f"the transformer's width is a multiple of {HEAD_WIDTH}, not {width}")
    return SequenceItem(_seeded(0, _size(features, "sequence"), width), _size(features, "window"))


def _token_samples() -> Iterator[SequenceItem]:
    for sequence, window, width in itertools.product((256, 768, 2048), (16, 128), (64, 128, 256)):
        yield _make_tokens(None, {"sequence": sequence, "window": window, "width": width})


def _size(features: Features, name: str) -> int:
    size = features.get(name, _DEFAULTS[name])
    if not 1 <= size <= 10**8:
        raise InputError(f"{name} must be from 1 to 100,000,000, not {size:g}")
    return round(size)


def _graph_program(dense_layers: int, *, normalised: bool) -> Program:
    samples, make = functools.partial(_graph_samples, normalised), functools.partial(_make_graph, normalised)
    return Program(_graph_steps(dense_layers), _graph_features, samples, make)


gcn = _graph_program(1, normalised=True)
gin = _graph_program(2, normalised=False)
transformer = Program(_transformer_steps(), _token_features, _token_samples, _make_tokens)
