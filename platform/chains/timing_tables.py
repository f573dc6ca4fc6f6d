"""Reading CSV tables of kernel and layer times that were measured elsewhere."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from duetto.platform.chains.fitting import Sample
from duetto.platform.chains.kernels import Kernel, Network
from duetto.platform.errors import InputError
from duetto.platform.formats.tables.cells import Cells, Spelling
from duetto.platform.formats.tables.layout import key, possible_layouts
from duetto.platform.formats.tables.rows import LINE, read_rows, refuse_overfull
from duetto.platform.formats.tables.text import open_text

MAX_ROWS = 200_000
_SIZES = ("output_bytes", "memory")


def read_table(path: Path, names: Sequence[str], numbers: Sequence[str], optional: Sequence[str] = ()) -> Cells:
    """Read a small table that has these columns of text and of numbers. Any other columns hold numbers too."""
    with open_text(path) as file:
        layout = next((layout for layout in possible_layouts(file.head) if layout.has(*names, *numbers)), None)
        if layout is None:
            raise InputError(f"{path}: no row names the columns {', '.join([*names, *numbers])}")
        known = {key(name): name for name in (*names, *numbers, *optional)}
        columns = [known.get(key(name), name.lower()) for name in layout.names if name]
        frames = []
        for frame in read_rows(file, layout, columns, comment="#"):
            refuse_overfull(file, layout, frame)
            frames.append(frame.select(LINE, *columns))
            if sum(map(len, frames)) > MAX_ROWS:
                raise InputError(f"{path}: longer than the limit of {MAX_ROWS:,} rows")
    if not sum(map(len, frames)):
        raise InputError(f"{path}: the table has no rows")
    values = [name for name in columns if name not in names]
    return Cells(path, pl.concat(frames), Spelling(semicolons=layout.separator == ";"), values)


def read_samples(path: str | Path) -> list[Sample]:
    """Each row is a timing, with `kernel`, `model`, `seconds`, optional sizes, and a column for each feature."""
    cells = read_table(Path(path), ("kernel", "model"), ("seconds",), _SIZES)
    features = [name for name in cells.frame.columns if name not in (LINE, "kernel", "model", "seconds", *_SIZES)]
    amounts = _checked_amounts(cells, ("kernel", "model"), features)
    rows = zip(cells.text("kernel"), cells.text("model"), *amounts.values(), strict=True)
    return [
        Sample(kernel, model, dict(zip(features, values, strict=True)), seconds, output_bytes, memory)
        for kernel, model, seconds, output_bytes, memory, *values in rows
    ]


def read_layer_table(path: Path) -> list[Network]:
    """Each row is one block on one model, with `network`, `kernel`, `model`, `seconds` and perhaps `output_bytes`."""
    names = ("network", "kernel", "model")
    cells = read_table(path, names, ("seconds",), ("output_bytes",))
    amounts = _checked_amounts(cells, names, ())
    repeated = ~cells.frame.select(pl.struct(names).is_first_distinct()).to_series()
    cells.refuse("kernel", repeated, "has a second time on the same model")
    blocks: dict[str, dict[str, Kernel]] = defaultdict(dict)
    rows = zip(*map(cells.text, names), amounts["seconds"], amounts["output_bytes"], strict=True)
    for network, name, model, seconds, size in rows:
        known = blocks[network].get(name, Kernel(name, {}))
        blocks[network][name] = Kernel(name, {**known.seconds, model: seconds}, max(size, known.output_bytes))
    return [Network(name, tuple(kernels.values())) for name, kernels in blocks.items()]


def _checked_amounts(cells: Cells, names: Sequence[str], features: Sequence[str]) -> dict[str, pl.Series]:
    """Return the seconds, the two sizes and the features, after checking that nothing is missing or negative."""
    for column in names:
        cells.refuse(column, cells.text(column).is_null(), "is missing")
    amounts = {
        "seconds": cells.duration("seconds"),
        **{name: cells.size(name).fill_null(0) for name in _SIZES},
        **{name: cells.number(name) for name in features},
    }
    for name, values in amounts.items():
        for wrong, cause in ((values.is_null(), "is missing"), (values < 0, "is negative")):
            for kernel in cells.text("kernel").filter(wrong).head(1):
                cells.refuse(name, wrong, f"{cause}, for kernel {kernel!r}")
    return amounts
