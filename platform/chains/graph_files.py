"""Reading graphs from Matrix Market files and edge lists."""

import io
import re
from pathlib import Path

import numpy as np
from scipy import io as scipy_io
from scipy import sparse

from duetto.platform.errors import InputError
from duetto.platform.formats.tables.text import open_text

MAX_ROWS = 50_000_000
_SEPARATOR = re.compile(r"[\s,;]+")


def read_graph(path: str | Path) -> sparse.csr_array:
    """Return the adjacency matrix, with all weights set to 1. An edge list is undirected. The file may be gzipped."""
    path = Path(path)
    with open_text(path) as file:
        text = "".join(block for _, block in file.blocks(0, quoted=False)).strip() + "\n"
    try:
        graph = _matrix_market(text) if text[:14].lower() == "%%matrixmarket" else _edge_list(text, path)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}: {error}") from error
    graph.data = np.ones(graph.nnz, np.float32)
    return graph


def _matrix_market(text: str) -> sparse.csr_array:
    content = text.encode()
    rows, columns, entries, *_ = scipy_io.mminfo(io.BytesIO(content))
    if rows != columns or not 0 < rows <= MAX_ROWS:
        raise ValueError(f"a graph is a square matrix of 1 to {MAX_ROWS:,} rows, and this is {rows:,} by {columns:,}")
    if entries > len(content):
        raise ValueError(f"the header promises {entries:,} entries, more than the file can hold")
    return sparse.csr_array(scipy_io.mmread(io.BytesIO(content), spmatrix=False))


def _edge_list(text: str, path: Path) -> sparse.csr_array:
    if path.name.lower().endswith((".mtx", ".mtx.gz")):
        raise ValueError("a Matrix Market file starts with %%MatrixMarket")
    ends: list[str] = []
    for number, line in enumerate(io.StringIO(text), 1):
        words = [word.strip('"') for word in _SEPARATOR.split(line) if word.strip('"')]
        if words and not words[0].startswith(("#", "%")):
            if len(words) not in (2, 3):
                raise ValueError(f"line {number}: an edge is two ids and perhaps a weight, not {line.strip()[:40]!r}")
            ends += words[:2]
    if len(ends) > 2 and not any(map(str.isdecimal, ends[:2])) and all(map(str.isdecimal, ends[2:])):
        del ends[:2]  # The first line is a header, such as `source,target`.
    if not ends:
        raise ValueError("there are no edges")
    numbers = {name: number for number, name in enumerate(sorted(set(ends), key=lambda name: (len(name), name)))}
    sources, targets = np.array([numbers[name] for name in ends]).reshape(-1, 2).T
    directed = sparse.csr_array((np.ones(len(sources)), (sources, targets)), shape=(len(numbers), len(numbers)))
    return sparse.csr_array(directed + directed.T)
