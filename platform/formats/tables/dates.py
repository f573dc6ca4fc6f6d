"""Dates in the formats that logs and spreadsheets use."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

import polars as pl

_SLASHED = r"^(\d{1,2})([/.-])(\d{1,2})[/.-]\d{2}"
_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%a, %d %b %Y"),
)
_TIME = re.compile(
    r"(?P<gap>T|,? +)\d{1,2}:\d\d(?P<seconds>:\d\d(?P<fraction>\.\d+)?)?(?P<half> ?[AaPp][Mm])?"
    r"(?:(?P<offset> ?(?:Z|[+-]\d\d(?::?\d\d)?))|(?P<utc> (?:UTC|GMT)))?$"
)
_OTHERS = ("%a %b %d %H:%M:%S %Y", "%Y%m%dT%H%M%S", "%Y%m%dT%H%M%S%z")
_MOST_FORMATS = 8  # in one column


def is_day_first(dates: pl.Series) -> bool | None:
    """Whether the day comes first in dates such as 01/02/2024; None if none of them shows it."""
    parts = dates.str.extract_groups(_SLASHED).struct.unnest().drop_nulls()
    if (parts["1"].cast(pl.Int8) > 12).any() or (parts["2"] == ".").any():
        return True
    return False if (parts["3"].cast(pl.Int8) > 12).any() else None


def needs_order(text: str) -> bool:
    return re.match(_SLASHED, text) is not None


def is_date(text: str) -> bool:
    return needs_order(text) or _format_of(text, None) is not None


def parse_dates(text: pl.Series, day_first: bool | None) -> pl.Series:
    """Seconds since 1970, taking dates without a zone as UTC; null from the first date that cannot be read."""
    seconds, unread = pl.Series(text.name, [None], pl.Float64).new_from_index(0, len(text)), text.drop_nulls()
    for _ in range(_MOST_FORMATS):
        if unread.is_empty() or (date_format := _format_of(unread[0], day_first)) is None:
            break
        seconds = seconds.fill_null(parse_in_format(text, date_format))
        if seconds.count() == text.count():
            break
        unread = text.filter(seconds.is_null()).drop_nulls()
    return seconds


def parse_in_format(text: pl.Series, date_format: str) -> pl.Series:
    """Seconds since 1970, for dates in one `strptime` format."""
    date_format = date_format.replace(".%f", "%.f").replace("%z", "%#z")
    dates = text.str.to_datetime(date_format, time_unit="us", strict=False, cache=False)
    microseconds = dates.dt.epoch("us")  # below 0 where polars took 24 for a year under %Y
    return microseconds.to_frame().select(pl.when(pl.first() >= 0).then(pl.first() / 1e6)).to_series()


def _format_of(sample: str, day_first: bool | None) -> str | None:
    days = list(_DAYS)
    if day_first is not None:
        order = ("%d", "%m") if day_first else ("%m", "%d")
        days += [mark.join((*order, year)) for mark in "/.-" for year in ("%Y", "%y")]
    if not (time := _TIME.search(sample)):
        return _first_that_reads(sample, (*days, *_OTHERS))
    if (day := _first_that_reads(sample[: time.start()], tuple(days))) is None:
        return None
    parts = {"seconds": ":%S", "fraction": ".%f", "half": " %p", "offset": " %z", "utc": time["utc"]}
    rest = "".join(date_format for part, date_format in parts.items() if time[part])
    return f"{day}{time['gap']}{'%I' if time['half'] else '%H'}:%M{rest}"


@lru_cache(256)
def _first_that_reads(sample: str, formats: tuple[str, ...]) -> str | None:
    for date_format in formats:
        with suppress(ValueError):
            datetime.strptime(sample, date_format)
            return date_format
    return None
