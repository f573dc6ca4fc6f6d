"""Durations, sizes and fractional amounts, as people type and read them."""

import math
import re

from duetto.platform.errors import InputError

MILLI = 1000
"""CPUs and GPUs are counted in thousandths, so that all amounts are integers."""

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_SECONDS_PER = {"us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION_PART = re.compile(rf"({_NUMBER})\s*({'|'.join(_SECONDS_PER)})\s*")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_DAYS_AND_HOURS = re.compile(r"(\d+)-(\d+)(?::([0-5]\d))?")
_TWO_PARTS = re.compile(r"(\d+):([0-5]\d)")
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(i?b?)|b)?")


class Seconds(float):
    """A duration in a file: seconds, or text with a unit."""


class Bytes(int):
    """A size in a file: bytes, or text with a unit."""


def parse_duration(text: str, *, bare_is_seconds: bool = False) -> float:
    """Seconds in `90s`, `1h30m`, `1:30:00`, `2-12` or `2-12:00:00`. Only files may have a bare number."""
    cleaned = text.strip().lower()
    if clock := _CLOCK.fullmatch(cleaned):
        days, hours, minutes, rest = (float(part or 0) for part in clock.groups())
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    elif days_and_hours := _DAYS_AND_HOURS.fullmatch(cleaned):
        days, hours, minutes = (float(part or 0) for part in days_and_hours.groups())
        seconds = ((days * 24 + hours) * 60 + minutes) * 60
    elif two_parts := _TWO_PARTS.fullmatch(cleaned):
        first, second = (part.lstrip("0") or "0" for part in two_parts.groups())
        readings = [f"{first}{large}" + f"{second}{small}" * (second != "0") for large, small in ("ms", "hm")]
        raise InputError(
            f"{text!r} could be minutes and seconds, as in Slurm, or hours and minutes; write {' or '.join(readings)}"
        )
    elif bare_is_seconds and re.fullmatch(_NUMBER, cleaned):
        seconds = float(cleaned)
    elif cleaned and not _DURATION_PART.sub("", cleaned):
        seconds = sum(float(amount) * _SECONDS_PER[unit] for amount, unit in _DURATION_PART.findall(cleaned))
    else:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise InputError(f"{text!r} is not a duration; give it a unit, as in 90s, 2h or 1:30:00")
    return seconds


def parse_delay(text: str) -> float | None:
    """The seconds from now in `2h`, `+2h`, `now+2h` or `now`. It is None for any other way to give a time."""
    cleaned = text.strip().lower()
    if cleaned == "now":
        return 0.0
    cleaned = cleaned.removeprefix("now").strip().removeprefix("+").strip()
    return parse_duration(cleaned) if cleaned and not _DURATION_PART.sub("", cleaned) else None


def parse_size(text: str) -> int:
    """Bytes in `512M`, `16GiB` or `4096`. As in Slurm, `G` is binary; only `GB` is decimal."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise InputError(f"{text!r} is not a size; write it as in 512M or 16GiB")
    amount, prefix, suffix = match.groups()
    power = "kmgtp".index(prefix) + 1 if prefix else 0
    size: float = float(amount) * (1000 if suffix == "b" else 1024) ** power
    if size >= 2**62:
        raise InputError(f"{text!r} is too large a size")
    return round(size)


def format_duration(seconds: float) -> str:
    """The duration in the largest unit that keeps it readable, such as `3.2 h`."""
    for unit, least in (("d", 2 * 86400), ("h", 7200), ("min", 120), ("s", 1), ("ms", 1e-3)):
        if abs(seconds) >= least:
            amount = seconds / _SECONDS_PER[unit]
            return f"{amount:,.0f} {unit}" if abs(amount) >= 100 else f"{amount:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us" if seconds else "0 s"


def format_size(size: float) -> str:
    """The size in binary units, such as `1.5 GiB`."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.4g} {unit}"
    return f"{size:.0f} B"
