"""Slurm's patterns for the names of output files, such as `%x-%j.out`."""

import re
from collections.abc import Callable, Mapping

from duetto.client import literal_path

NO_INDEX = 4294967294
"""What `%a` gives outside an array."""

_PATTERN = re.compile(r"(%[0-9]{0,9}[%AaJjNnstux])")
_WIDEST = 10
_PLACEHOLDERS = {"A": "array", "a": "index", "J": "id", "j": "id", "N": "node", "u": "user", "x": "name"}


def with_placeholders(pattern: str, *, is_array: bool) -> str:
    """The pattern for a batch script's file, as the service takes it."""
    known: dict[str, str | int] = {"n": 0, "t": 0, "s": "batch", **({} if is_array else {"a": NO_INDEX})}

    def field(letter: str, width: int) -> str:
        if letter in known:
            return _padded(known[letter], width)
        return "{" + _PLACEHOLDERS[letter] + (f":0{width}" if width and letter in "AaJj" else "") + "}"

    return _replaced(pattern, field, literal_path)


def filled(pattern: str, values: Mapping[str, str | int]) -> str:
    """The name of a task's file. A value cannot lead to another folder."""
    return _replaced(pattern, lambda letter, width: _padded(values[letter], width).replace("/", "_"), str)


def is_per_task(pattern: str) -> bool:
    return "\\" not in pattern and any(field.endswith("t") for field in _PATTERN.findall(pattern))


def _replaced(pattern: str, field: Callable[[str, int], str], literal: Callable[[str], str]) -> str:
    if "\\" in pattern:  # In Slurm, a backslash anywhere turns all the patterns off.
        return literal(re.sub(r"\\(.?)", r"\1", pattern))
    pieces = _PATTERN.split(pattern)
    pieces[0::2] = map(literal, pieces[0::2])
    pieces[1::2] = ["%" if p[-1] == "%" else field(p[-1], min(int(p[1:-1] or 0), _WIDEST)) for p in pieces[1::2]]
    return "".join(pieces)


def _padded(value: str | int, width: int) -> str:
    return str(value).zfill(width) if isinstance(value, int) else value
