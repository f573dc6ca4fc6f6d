"""What a Slurm job held, from its trackable resources (TRES) or the older fields that stand in for them."""

import polars as pl

from duetto.platform.formats.tables.cells import Cells
from duetto.platform.formats.tables.rows import LINE

RESOURCE_FIELDS = (
    *("AllocTRES", "ReqTRES", "AllocGRES", "ReqGRES", "NNodes", "AllocNodes", "ReqNodes"),
    *("NCPUS", "AllocCPUS", "ReqCPUS", "ReqMem"),
)
TOTALS = ("total_cpus", "total_memory", "total_gpus", "total_fpgas", "total_shards")
_MOST_REMEMBERED = 50_000
_MIB = 1024**2
_MPS_PER_GPU = 100  # sites count `gres/mps` in percent of a GPU
_PLAUSIBLE_MEMORY = 2.0**50  # per node; some versions of Slurm print a flag bit as part of ReqMem


class ResourceParser:
    """Gives `nodes`, `TOTALS`, `models` and `ran_on`.

    What a job was given counts before what it asked for, but it is held to a GPU model only if it asked for one.
    """

    def __init__(self) -> None:
        self._parsed = pl.DataFrame()  # a log has few distinct requests, so each is parsed once

    def parse(self, cells: Cells) -> pl.DataFrame:
        if not (fields := [field for field in RESOURCE_FIELDS if field in cells.frame.columns]):
            return _parse(cells)
        new = cells.frame.select(LINE, *fields).unique(fields, keep="first", maintain_order=True)
        if 0 < self._parsed.height < _MOST_REMEMBERED:
            new = new.join(self._parsed, fields, "anti", nulls_equal=True, maintain_order="left")
            if new.height:
                self._parsed = pl.concat([self._parsed, new.drop(LINE).hstack(_parse(cells.over(new)))], rechunk=True)
        else:
            self._parsed = new.drop(LINE).hstack(_parse(cells.over(new)))
        return (
            cells.frame[fields].join(self._parsed, fields, "left", nulls_equal=True, maintain_order="left").drop(fields)
        )


def _parse(cells: Cells) -> pl.DataFrame:
    nodes = _first(_count(cells, "NNodes", "AllocNodes"), _tres(cells, "node"), _count(cells, "ReqNodes")).fill_null(1)
    cpus = _first(_count(cells, "NCPUS", "AllocCPUS"), _tres(cells, "cpu"), _count(cells, "ReqCPUS")).fill_null(nodes)
    memory = _first(_tres(cells, "mem"), _requested_memory(cells, nodes, cpus))
    gpus, fpgas, shards, mps = (_devices(cells, kind, nodes) for kind in ("gpu", "fpga", "shard", "mps"))
    given = _models(cells.text("AllocTRES").fill_null(cells.text("AllocGRES")))
    return pl.DataFrame(
        {
            "nodes": nodes,
            "total_cpus": cpus,
            "total_memory": memory.set((memory / nodes > _PLAUSIBLE_MEMORY).fill_null(False), None),
            "total_gpus": gpus.fill_null((mps / _MPS_PER_GPU).clip(upper_bound=1)),
            "total_fpgas": fpgas,
            "total_shards": shards,
            "models": _models(cells.text("ReqTRES").fill_null(cells.text("ReqGRES"))).list.join("|"),
            "ran_on": given.list.join("|").replace("", None),
        }
    )


def _first(*choices: pl.Series) -> pl.Series:
    """Slurm writes 0 for what it did not track."""
    return pl.select(pl.coalesce(pl.when(choice > 0).then(choice) for choice in choices)).to_series()


def _count(cells: Cells, *fields: str) -> pl.Series:
    """Counts are abbreviated as sizes are (`2K`), and a job that waits may give a range (`2-4`)."""
    return _first(*(cells.rewritten(cells.text(field).str.replace(r"-\d+$", "")).size(field) for field in fields))


def _tres(cells: Cells, name: str) -> pl.Series:
    def amount(field: str) -> pl.Series:
        text = cells.text(field).str.extract(rf"(?i)(?:^|,)\s*{name}=([^,]*)")
        return cells.rewritten(text).size(field, _MIB if name == "mem" else 1)

    return _first(amount("AllocTRES"), amount("ReqTRES"))


def _requested_memory(cells: Cells, nodes: pl.Series, cpus: pl.Series) -> pl.Series:
    """`4Gn` is per node and `500Mc` per CPU. Since Slurm 21.08 there is no suffix, and it is the job's total."""
    text = cells.text("ReqMem").str.to_lowercase()
    amount = cells.rewritten(text.str.extract(r"^(\d{1,9}(?:\.\d+)?[kmgt]?)[nc?]?$")).size("ReqMem", _MIB)
    each = pl.when(text.str.ends_with("n")).then(nodes).when(text.str.ends_with("c")).then(cpus).otherwise(1)
    return amount * pl.select(each).to_series()


def _devices(cells: Cells, kind: str, nodes: pl.Series) -> pl.Series:
    def total(field: str, pattern: str) -> pl.Series:
        found = cells.text(field).str.extract_all(f"(?i){pattern}")
        return found.list.eval(pl.element().str.extract(r"[=:](\d+)$").cast(pl.Float64).fill_null(1)).list.sum()

    by_model = rf"gres/{kind}:[^=,]+=\d+"
    gres = rf"\b{kind}\b(?::[^,(]+)?"
    return _first(
        _tres(cells, f"gres/{kind}"),
        total("AllocTRES", by_model),
        total("ReqTRES", by_model),
        total("AllocGRES", gres),
        total("ReqGRES", gres) * nodes,
    )


def _models(tres: pl.Series) -> pl.Series:
    found = tres.str.extract_all(r"(?i)\b(?:gpu|shard|mps):[^=:,]+[=:]")
    return found.list.eval(pl.element().str.extract(r":(.+).$"))
