"""Turns a block of text cells into numbers. What cannot be read is refused with its line, column and value."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import polars as pl

from duetto.platform.errors import InputError
from duetto.platform.formats.tables.dates import is_date, is_day_first, needs_order, parse_dates, parse_in_format
from duetto.platform.formats.tables.rows import LINE
from duetto.platform.units import parse_duration, parse_size

BLANKS = ("-", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "\\n")
"""What stands for a missing number or date."""

_LARGEST = 2.0**62
_CLOCK = r"^(?:[0-9]+-[0-9]|[0-9])?[0-9]:[0-5][0-9]:[0-5][0-9]$"
_MARKS = {"point": (r"\.", ","), "comma": (",", r"\.")}  # the decimal mark, and the one between thousands


@dataclass
class Spelling:
    """How one file writes numbers and dates: given by the user, or learnt from the first values that show it."""

    decimal: Literal["point", "comma"] | None = None
    date_format: str | None = None
    day_first: bool | None = None
    semicolons: bool = False  # where cells are separated so, 1.234 may well be over a thousand


class Cells:
    """A frame of `read_rows`. `values` names the columns that hold numbers or dates, rather than free text."""

    def __init__(
        self, path: Path, frame: pl.DataFrame, spelling: Spelling, values: Sequence[str], blanks: Sequence[str] = BLANKS
    ) -> None:
        self.path, self.frame, self._spelling, self._blanks = path, frame, spelling, blanks
        self._blank = f"(?i-u)^(?:{'|'.join(map(re.escape, blanks))})$"
        self._without_blanks: dict[str, pl.Series] = {}
        self._values = [name for name in values if name in frame.columns]

    def text(self, column: str) -> pl.Series:
        """The column as written; all null if the file lacks it."""
        if column in self.frame.columns:
            return self.frame[column]
        return pl.repeat(None, self.frame.height, dtype=pl.String, eager=True).alias(column)

    def over(self, frame: pl.DataFrame) -> "Cells":
        """Other rows of the same file."""
        return Cells(self.path, frame, self._spelling, self._values, self._blanks)

    def rewritten(self, column: pl.Series) -> "Cells":
        """The same cells, with one column replaced or added."""
        return self.over(self.frame.with_columns(column))

    def number(self, column: str) -> pl.Series:
        return self._checked(column, self._numbers(column), "is not a number")

    def duration(self, column: str, unit: float = 1) -> pl.Series:
        """Seconds, from a number of `unit` seconds or from text such as `2h` and `1-12:00:00`."""
        seconds = self._durations(column, unit)
        return self._checked(column, seconds, "is not a duration, such as 90, 2h or 1:30:00")

    def size(self, column: str, unit: float = 1) -> pl.Series:
        """Bytes, from a number of `unit` bytes or from text such as `16GiB`."""
        sizes = self._or_parsed(column, self._numbers(column) * unit, parse_size)
        return self._checked(column, sizes, "is not a size, such as 512M or 16GiB")

    def holds_dates(self, column: str) -> bool:
        """Whether the column's first value is a date."""
        first = self._given(column).drop_nulls().head(1)
        if self._spelling.date_format is not None:
            return self._dates(first).count() > 0
        return any(not text.replace(".", "", 1).isdigit() and is_date(text) for text in first)

    def instant(self, column: str, unit: float = 1) -> pl.Series:
        """Seconds since 1970 for a column of dates; otherwise as `duration`."""
        if not self.holds_dates(column):
            return self._checked(column, self._durations(column, unit), "is not a number of seconds or a date")
        text = self._given(column)
        if self._spelling.date_format is None and self._spelling.day_first is None:
            self._learn_date_order(column, text)
        return self._checked(column, self._dates(text), "is not a date, as others in its column are")

    def refuse(self, column: str, wrong: pl.Series, cause: str) -> None:
        """Raises for the first row where `wrong` is true, if there is one."""
        if wrong.any():
            row = wrong.fill_null(False).arg_true()[0]
            value = self.text(column)[row]
            shown = "" if value is None else f"{value[:60]!r} "
            raise InputError(f"{self.path}, line {self.frame[LINE][row]}, {column}: {shown}{cause}")

    def _given(self, column: str) -> pl.Series:
        if column not in self._without_blanks:
            text = self.text(column)
            blank = text.str.contains(self._blank).fill_null(False)
            self._without_blanks[column] = text.set(blank, None) if blank.any() else text
        return self._without_blanks[column]

    def _checked(self, column: str, values: pl.Series, cause: str) -> pl.Series:
        if values.null_count() > self.text(column).null_count():
            self.refuse(column, values.is_null() & self._given(column).is_not_null(), cause)
        self.refuse(column, values.abs() >= _LARGEST, "is too large")  # polars counts NaN as large too
        return values

    def _numbers(self, column: str) -> pl.Series:
        text = self._given(column)
        values = text.cast(pl.Float64, strict=False)
        spelling = self._spelling
        if values.count() == text.count() and spelling.decimal != "comma" and not spelling.semicolons:
            return values
        if spelling.decimal is None:
            self._learn_decimal_mark(column, text)
        mark, between = _MARKS[spelling.decimal or "point"]
        group = rf"(?:{between}|[\s'’])"  # noqa: RUF001
        grouped = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:{mark}\d*)?$").fill_null(False)
        text = text.str.replace_all(group, "").zip_with(grouped, text)
        return text.str.replace(mark, ".").cast(pl.Float64, strict=False)

    def _learn_decimal_mark(self, column: str, text: pl.Series) -> None:
        if not text.str.contains("[.,]" if self._spelling.semicolons else ",").any():
            return
        everything = pl.concat([self.frame[name].alias("") for name in {column, *self._values}])
        shown: list[Literal["point", "comma"]] = [
            name for name in ("point", "comma") if everything.str.contains(_only_with_mark(*_MARKS[name])).any()
        ]
        if len(shown) == 1:
            self._spelling.decimal = shown[0]
            return
        marks = "[.,]" if self._spelling.semicolons and not shown else ","
        doubtful = text.str.contains(rf"^[+-]?[1-9]\d{{0,2}}{marks}\d{{3}}$")
        self.refuse(column, doubtful, "has a decimal mark or a thousands mark; say trace.decimal=point or =comma")

    def _durations(self, column: str, unit: float) -> pl.Series:
        text = self._given(column)
        if not text.str.contains(":", literal=True).any():
            return self._or_parsed(column, self._numbers(column) * unit, parse_duration)
        # Slicing from the end is several times quicker than a regular expression's groups.
        clock = pl.first().str
        days, hours = clock.head(-9).str.strip_suffix("-"), clock.head(-6).str.tail(2)
        parts = (days, hours, clock.slice(-5, 2), clock.tail(2))
        days, hours, minutes, rest = (part.cast(pl.Float64, strict=False) for part in parts)
        total = ((days.fill_null(0) * 24 + hours) * 60 + minutes) * 60 + rest
        seconds = text.to_frame().select(pl.when(clock.contains(_CLOCK)).then(total)).to_series()
        if seconds.count() < text.count():
            seconds = seconds.fill_null(self._numbers(column) * unit)
        return self._or_parsed(column, seconds, parse_duration)

    def _or_parsed(self, column: str, values: pl.Series, parse: Callable[[str], float]) -> pl.Series:
        """Fills the gaps in `values` with a slower parser, up to the first cell that it too cannot read."""
        if values.null_count() == self.text(column).null_count():
            return values
        text, parsed = self._given(column), {}
        for cell in text.filter(values.is_null()).drop_nulls().unique(maintain_order=True):
            try:
                parsed[cell] = float(parse(cell.replace(",", ".") if self._spelling.decimal == "comma" else cell))
            except InputError:
                break
        return (
            values.fill_null(text.replace_strict(parsed, default=None, return_dtype=pl.Float64)) if parsed else values
        )

    def _dates(self, text: pl.Series) -> pl.Series:
        if (date_format := self._spelling.date_format) is None:
            return parse_dates(text, self._spelling.day_first)
        try:
            return parse_in_format(text, date_format)
        except pl.exceptions.PolarsError as error:
            raise InputError(f"trace.date_format: {date_format!r} is not a strptime format for dates") from error

    def _learn_date_order(self, column: str, text: pl.Series) -> None:
        if needs_order(text.drop_nulls()[0]):
            everything = pl.concat([self.frame[name].alias("") for name in {column, *self._values}])
            self._spelling.day_first = is_day_first(everything)
            if self._spelling.day_first is None:
                self.refuse(
                    column, text.is_not_null(), "has its day or its month first; say trace.day_first=true or =false"
                )


def _only_with_mark(mark: str, between: str) -> str:
    """Matches the numbers that can be read only if `mark` is the decimal mark."""
    return (
        rf"^[+-]?(?:\d*{mark}(?:\d{{1,2}}|\d{{4,}})|(?:0|\d{{4,}}){mark}\d+"
        rf"|\d{{1,3}}(?:(?:{between}|[\s'])\d{{3}})+{mark}\d+|\d{{1,3}}(?:{between}\d{{3}}){{2,}})(?:[eE][+-]?\d+)?$"
    )
