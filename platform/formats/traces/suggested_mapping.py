"""Proposes a column mapping for a table of unknown format, from its columns' names. The user checks it before use."""

import json
import re
from collections.abc import Sequence

from duetto.platform.formats.tables.layout import Layout, key

_WHEN = "(?:time|at|date|datetime|timestamp|ts)?"
_COUNT = "(?:n|num|nb|total|alloc|allocated|req|requested)?{}(?:num|count|total|alloc|allocated|req|requested|used)?"
_RESOURCES = {
    "nodes": _COUNT.format("(?:nodes|hosts)") + "|node(?:num|count)",
    "total_cpus": _COUNT.format("(?:cpus?|cores?|procs?|processors|slots)"),
    "total_gpus": _COUNT.format("gpus?"),
    "total_memory": _COUNT.format("(?:mem|memory|ram)"),
}
_OTHERS = {
    "id": "(?:job)?(?:id|number|no)|job",
    "submit": f"(?:job|time)?(?:submit|submitted|submission|arrival|queued|created|creation|qtime){_WHEN}",
    "start": f"(?:job|time)?(?:start|started|begin|began){_WHEN}",
    "end": f"(?:job|time)?(?:end|ended|finish|finished|completed|completion|stop){_WHEN}",
    "runtime": "(?:run|elapsed|exec|execution)(?:time|seconds)|duration|elapsed",
    "limit": "(?:time|wall|walltime|wallclock)?limit|(?:req|requested)(?:wall)?time",
    "user": "user(?:name|id)?|uid|owner",
    "name": "(?:job)?name",
    "partition": "partition|queue(?:name)?",
}
_SIZE_UNIT = "(?:[kmgt]i?b)?"


def resource_columns(layout: Layout) -> list[str]:
    """The columns that seem to say what a job held."""
    return [
        name for name in layout.names if re.fullmatch(f"(?:{'|'.join(_RESOURCES.values())}){_SIZE_UNIT}", key(name))
    ]


def suggest_mapping(layouts: Sequence[Layout]) -> str | None:
    """One line of YAML, or None if no header seems to have a submission time and a run time."""
    for layout in layouts:
        columns = {}
        for field, pattern in (_OTHERS | _RESOURCES).items():
            unit = f"({_SIZE_UNIT})" if field == "total_memory" else "()"
            matches = ((name, re.fullmatch(f"(?:{pattern}){unit}", key(name))) for name in layout.names)
            for name, match in matches:
                if match:
                    quoted = name if re.fullmatch(r"\w[\w ]*", name) else json.dumps(name)
                    columns[field] = f"{{column: {quoted}, unit: {match[1][0].upper()}iB}}" if match[1] else quoted
                    break
        if "submit" in columns and ("runtime" in columns or {"start", "end"} <= set(columns)):
            return f"columns: {{{', '.join(f'{field}: {source}' for field, source in columns.items())}}}"
    return None
