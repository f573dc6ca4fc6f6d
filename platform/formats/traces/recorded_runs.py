"""The `runs` column of an exported history, such as `10-70@v100|200-260@k80`: when and on what a job really ran."""

import polars as pl

from duetto.platform.formats.tables.cells import Cells

_RUN = r"^\s*(?P<start>\d+(?:\.\d+)?)\s*-\s*(?P<end>\d+(?:\.\d+)?)\s*(?:@(?P<model>.*?))?(?: \[.*\])?\s*$"


def summarise_runs(cells: Cells, column: str, submit: pl.Series) -> pl.DataFrame:
    """Each job's recorded `wait`, the time for which it `held` devices, its `stops`, and the model that it `ran_on`."""
    runs = cells.text(column).str.split("|").list.eval(pl.element().str.extract_groups(_RUN))
    start, end = (pl.element().struct.field(name).cast(pl.Float64) for name in ("start", "end"))
    in_order = ((end >= start) & (start >= end.shift(fill_value=0))).fill_null(False)
    cells.refuse(column, ~runs.list.eval(in_order).list.all(), "is not a list of runs in order, as in 0-60@v100|90-120")
    held = runs.list.eval(end - start).list.sum()
    return pl.DataFrame(
        {
            "wait": (runs.list.eval(end).list.last() - submit - held).round(6).clip(0),
            "held": held.round(6),
            "stops": runs.list.len() - 1,
            "ran_on": runs.list.last().struct.field("model").replace("", None),
        }
    )
