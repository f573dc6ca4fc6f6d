"""Reads a job log, detecting its format from its content unless it is named."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from duetto.platform.errors import InputError
from duetto.platform.formats.packaged import packaged_files
from duetto.platform.formats.tables.layout import SPACES, Layout, key, possible_layouts
from duetto.platform.formats.tables.rows import LINE
from duetto.platform.formats.tables.text import TextFile, open_text
from duetto.platform.formats.traces.columns import REQUIRED, read_mapped, read_own_csv
from duetto.platform.formats.traces.gavel import find_gavel, read_gavel
from duetto.platform.formats.traces.log import JobLog
from duetto.platform.formats.traces.mapping import ColumnMapping, packaged_mappings, read_mapping
from duetto.platform.formats.traces.sacct import COMMAND, find_sacct, missing_fields, read_sacct
from duetto.platform.formats.traces.sacct import FIELDS as SACCT_FIELDS
from duetto.platform.formats.traces.settings import TraceSettings
from duetto.platform.formats.traces.slurm_table import find_slurm_table, read_slurm_table
from duetto.platform.formats.traces.source import Source
from duetto.platform.formats.traces.suggested_mapping import resource_columns, suggest_mapping
from duetto.platform.formats.traces.swf import find_swf, looks_like_swf, read_swf

_READERS = {
    "csv": read_own_csv,
    "swf": read_swf,
    "sacct": read_sacct,
    "slurm-db": read_slurm_table,
    "gavel": read_gavel,
}
_EXPECTED = {
    "csv": "no header with id, submit and runtime",
    "swf": "no row of SWF's 18 numbers",
    "sacct": f"no header from sacct; name the columns with --fields, or export the log with: {COMMAND}",
    "slurm-db": "no header with id_job, time_submit, time_start and time_end",
    "gavel": "no row of Gavel's 7 fields",
}


def format_names() -> list[str]:
    return [*_READERS, *packaged_files("format")]


def read_trace(path: str | Path, settings: TraceSettings | None = None) -> JobLog:
    """The log at `path`. Every row of it is a job in the table, a step of one, or counted as skipped."""
    with open_text(Path(path)) as file:
        return read_open_trace(file, settings or TraceSettings())


def read_open_trace(file: TextFile, settings: TraceSettings) -> JobLog:
    layouts = list(possible_layouts(file.head))
    name = settings.format or _detect_format(file, layouts, settings)
    if name.lower() in _READERS:
        name = name.lower()
        if (layout := _find(name, layouts, settings)) is None:
            raise InputError(f"{file.path}: {_EXPECTED[name]}")
        log = _READERS[name](Source(file, layout, settings))
    else:
        mapping = _mapping(name)
        layout = _with_columns(layouts, mapping.needs(), settings.fields or mapping.header)
        if layout is None:
            raise InputError(f"{file.path}: no header with the columns that {name} needs: {', '.join(mapping.needs())}")
        log = read_mapped(Source(file, layout, settings), name, mapping)
    table = log.table.drop(LINE)
    table = table.drop(column.name for column in table if not column.count())
    log.table = table if table["submit"].is_sorted() else table.sort("submit", maintain_order=True)
    return log


def _find(name: str, layouts: Sequence[Layout], settings: TraceSettings) -> Layout | None:
    if name == "csv":
        return _with_columns(layouts, REQUIRED, settings.fields)
    if name == "sacct":
        return find_sacct(layouts, settings.fields)
    return {"slurm-db": find_slurm_table, "swf": find_swf, "gavel": find_gavel}[name](layouts)


def _with_columns(layouts: Sequence[Layout], columns: Sequence[str], fields: Sequence[str]) -> Layout | None:
    """The header that has the most of these columns, so that an error can say which it lacks."""
    best = max(layouts, key=lambda layout: sum(map(layout.has, columns)), default=None)
    if best and sum(map(best.has, columns)) >= (len(columns) if fields else 1):
        return best
    return next((layout.with_header(fields) for layout in layouts if len(layout.names) == len(fields)), None)


def _detect_format(file: TextFile, layouts: Sequence[Layout], settings: TraceSettings) -> str:
    if any(layout.has(*REQUIRED) for layout in layouts):
        return "csv"
    if file.head[0].lstrip().startswith(("{", "[")):
        raise InputError(f"{file.path}: JSON is not read as a log; from Slurm, export it with: {COMMAND}")
    known = {name: [*mapping.needs(), *mapping.marks] for name, mapping in packaged_mappings().items()}
    matches = [name for name, columns in known.items() if any(layout.has(*columns) for layout in layouts)]
    if len(matches) > 1:
        raise InputError(f"{file.path}: its columns fit several formats; choose --format {' or '.join(matches)}")
    if matches:
        return matches[0]
    if find_slurm_table(layouts):
        return "slurm-db"
    sacct = find_sacct(layouts, settings.fields)
    if sacct and not missing_fields(sacct) and not _has_other_resources(sacct):
        return "sacct"
    if not settings.fields and looks_like_swf(layouts, file.head):
        return "swf"
    if find_gavel(layouts):
        return "gavel"
    if settings.fields:
        return "sacct" if sacct and not _has_other_resources(sacct) else "csv"
    if suggestion := suggest_mapping(layouts):
        raise InputError(
            f"{file.path}: its columns are not those of a format that Duetto knows. Check this mapping (bare numbers "
            f"count as seconds and bytes), save it as mapping.yaml, and add --format mapping.yaml:\n{suggestion}"
        )
    return _nearest_format(file, layouts, known)


def _has_other_resources(layout: Layout) -> bool:
    """Whether the table gives what its jobs held in columns that sacct does not have, which its reader would miss."""
    if any(map(layout.has, ("AllocTRES", "ReqTRES"))):
        return False
    return any(key(name) not in map(key, SACCT_FIELDS) for name in resource_columns(layout))


def _nearest_format(file: TextFile, layouts: Sequence[Layout], known: Mapping[str, Sequence[str]]) -> str:
    """The format whose reader can best say what the file lacks."""
    if (sacct := find_sacct(layouts)) and {"JobID", "JobIDRaw"} & set(sacct.names):
        return "sacct"
    if any(sum(map(layout.has, REQUIRED)) > 1 for layout in layouts):
        return "csv"
    for name, columns in known.items():
        if len(columns) > 5 and any(sum(map(layout.has, columns)) > len(columns) / 2 for layout in layouts):
            return name
    tables = [layout for layout in layouts if layout.separator != SPACES]
    first = f" (it starts {', '.join(tables[0].names[:8])[:120]!r})" if tables else ""
    raise InputError(
        f"{file.path}: not a job log that Duetto knows{first}. A trace needs the columns id, submit and runtime; "
        "for other columns give --format MAPPING.yaml, and for a file without a header, --fields"
    )


def _mapping(name: str) -> ColumnMapping:
    path = packaged_files("format").get(name.lower(), Path(name))
    if not os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises for a name that is too long)
        raise InputError(f"format {name!r} is neither a mapping file nor one of {', '.join(format_names())}")
    return read_mapping(path)
