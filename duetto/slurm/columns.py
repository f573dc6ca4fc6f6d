"""The format strings of squeue and sinfo, such as `%.18i %j` for -o and `JobID:10,Name` for -O."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from duetto.cli.output import printable
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Options
from duetto.slurm.ranges import host_order
from duetto.slurm.values import number

Row = TypeVar("Row")

_SHORT = re.compile(r"%(\.?)(#|[0-9]{0,4})([^%]?)([^%]*)")
_LONG = re.compile(r"([^:]*)(?::(\.?)([0-9]{0,4})(.*))?", re.DOTALL)
_USUAL_WIDTH = 20


class Field(NamedTuple, Generic[Row]):
    """`letter` is its name for -o, if it has one, and `names` are those for -O."""

    letter: str
    names: str
    title: str
    value: Callable[[Row], object]
    order: Callable[[Row], object] | None = None  # By default, rows are sorted by the value.


class OutputColumn(NamedTuple, Generic[Row]):
    field: Field[Row]
    width: int | None  # None is as wide as its widest cell, and 0 is no padding.
    is_right: bool
    suffix: str


def shown(value: object) -> str:
    """Users' text cannot start a line of its own or drive a terminal."""
    text = str(value)
    return text if text.isprintable() else printable(text)


class Table(Generic[Row]):
    def __init__(self, fields: Sequence[Field[Row]], short: str, long: str | None) -> None:
        self._by_letter = {field.letter: field for field in fields if field.letter}
        self._prefix = ""
        if long:
            by_name = {name.lower(): field for field in fields for name in field.names.split()}
            self.columns = [_long_column(item, by_name) for item in long.split(",") if item]
        elif short == "%all":
            self.columns = [OutputColumn(field, 0, False, "|" * (field is not fields[-1])) for field in fields]
        else:
            self._prefix = short.partition("%")[0]
            self.columns = [
                OutputColumn(self._field(letter), None if width == "#" else int(width or 0), bool(dot), suffix)
                for dot, width, letter, suffix in _SHORT.findall(short)
                if letter
            ]

    def sorted(self, rows: Iterable[Row], keys: str) -> list[Row]:
        """`keys` are letters, each with `-` before it if it is to descend."""
        ordered = list(rows)
        for sign, letter in reversed(re.findall(r"([+-]?)([A-Za-z])", keys)):
            field = self._field(letter)
            key = field.order or field.value
            ordered.sort(key=lambda row: _comparable(key(row)), reverse=sign == "-")
        return ordered

    def show(self, rows: Callable[[], Iterable[Row]], options: Options) -> None:
        """Print it once, or again and again for --iterate."""
        pause, header = number(options, "iterate"), "noheader" not in options
        while True:
            present = rows()
            if header and (pause or "long" in options):
                print(time.ctime())
            self._print(present, header=header)
            if not pause:
                return
            print(flush=True)
            time.sleep(pause)

    def _print(self, rows: Iterable[Row], *, header: bool) -> None:
        lines = [[shown(column.field.value(row)) for column in self.columns] for row in rows]
        if header:
            lines.insert(0, [column.field.title for column in self.columns])
        widths = [
            max((len(line[place]) for line in lines), default=0) if column.width is None else column.width
            for place, column in enumerate(self.columns)
        ]
        for line in lines:
            cells = map(_cell, line, self.columns, widths)
            sys.stdout.write(f"{self._prefix}{''.join(cells)}\n")

    def _field(self, letter: str) -> Field[Row]:
        if letter not in self._by_letter:
            raise CommandError(f"Invalid format specification: {letter}; choose from {''.join(self._by_letter)}")
        return self._by_letter[letter]


def _long_column(item: str, fields: dict[str, Field[Row]]) -> OutputColumn[Row]:
    match = _LONG.fullmatch(item)
    assert match
    name, dot, width, suffix = match.groups()
    if name.strip().lower() not in fields:
        raise CommandError(f"Invalid format specification: {name:.100}; choose from {', '.join(fields)}")
    return OutputColumn(
        fields[name.strip().lower()], _USUAL_WIDTH if width is None else int(width or 0), bool(dot), suffix or ""
    )


def _cell(text: str, column: OutputColumn[Row], width: int) -> str:
    if width:
        text = text[:width].rjust(width) if column.is_right else text[:width].ljust(width)
    return text + column.suffix


def _comparable(value: object) -> tuple[str, float]:
    return ("", value) if isinstance(value, int | float) else host_order(str(value))
