"""Numbers, durations, sizes and dates, as Slurm reads and writes them."""

import math
import os
import re
import time
from datetime import datetime, timedelta

from duetto.slurm.messages import BAD_OPTION, CommandError
from duetto.slurm.parsing import Options

MEGABYTE = 1024**2
STANDARD_TIME = "%Y-%m-%dT%H:%M:%S"

_DURATION = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})", re.ASCII)
_SIZE = re.compile(r"(\d{1,15})(?:([kmgt])b?)?", re.ASCII)
_FROM_NOW = re.compile(r"now(?:([+-]\d{1,9})\s*([a-z]*))?", re.ASCII)
_UNITS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_NAMED_HOURS = {"midnight": "0:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_CLOCK = re.compile(r"[t\s-]?(\d{1,2}):(\d\d)(?::(\d\d))?\s*(am|pm)?", re.ASCII)
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y")


def invalid(name: str, text: str, advice: str) -> CommandError:
    return CommandError(f"Invalid --{name} specification {text!r:.100}: {advice}", BAD_OPTION)


def whole_number(text: str, name: str, least: int = 1) -> int:
    if not re.fullmatch(r"[+-]?\d{1,9}", text.strip(), re.ASCII) or int(text) < least:
        raise CommandError(f"Invalid numeric value {text!r:.100} for --{name}")
    return int(text)


def number(options: Options, name: str, least: int = 1) -> int | None:
    return whole_number(options[name], name, least) if name in options else None


def parse_time_limit(text: str) -> int | None:
    """The limit in seconds, rounded up to whole minutes, or None if there is none."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return None
    if not (match := _DURATION.fullmatch(text.strip())):
        raise invalid("time", text, "write minutes, M:S, H:M:S, D-H, D-H:M or D-H:M:S")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) * 60 or None


def parse_megabytes(text: str, name: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise invalid(name, text, "write a whole number of megabytes, or add K, M, G or T")
    return math.ceil(int(match[1]) * 1024.0 ** ("kmgt".index(match[2] or "m") - 1))


def parse_moment(text: str, name: str, *, past: bool = False) -> float:
    """The Unix time. Unless it is in the `past`, a time with no date is the next such time."""
    cleaned, now = text.strip().lower(), datetime.now()
    try:
        if offset := _FROM_NOW.fullmatch(cleaned):
            unit = next(seconds for word, seconds in _UNITS.items() if word.startswith(offset[2] or ""))
            return now.timestamp() + int(offset[1] or 0) * unit
        for word, hour in _NAMED_HOURS.items():
            cleaned = cleaned.replace(word, hour)
        clock = _CLOCK.search(cleaned)
        date = _CLOCK.sub("", cleaned, count=1).strip()
        hours, minutes, seconds = (int(part or 0) for part in clock.groups()[:3]) if clock else (0, 0, 0)
        if clock and clock[4]:
            hours = hours % 12 + 12 * (clock[4] == "pm")
        day = now if clock and not date else _day(date, now)
        moment = day.replace(hour=hours, minute=minutes, second=seconds, microsecond=0)
        return (moment + timedelta(days=not date and not past and moment < now)).timestamp()
    except (ValueError, StopIteration):
        raise invalid(name, text, "write it as in 2027-01-05T08:00, 18:00, tomorrow or now+2hours") from None


def _day(text: str, now: datetime) -> datetime:
    if text in ("today", "tomorrow"):
        return now + timedelta(days=text == "tomorrow")
    if short := re.fullmatch(r"\d\d([/.]?)\d\d", text):
        text += f"{short[1]}{now:%y}"
    for form in _DATES:
        try:
            return datetime.strptime(text, form)
        except ValueError:
            continue
    raise ValueError(text)


def duration_text(seconds: float | None, *, short: bool = False) -> str:
    """Such as `1-02:03:04` or `00:03:04`, which is `3:04` if it is `short`."""
    if seconds is None:
        return "UNLIMITED"
    minutes, rest = divmod(max(int(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or not short:
        return (f"{days}-" if days else "") + f"{hours:02}:{minutes:02}:{rest:02}"
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def moment_text(moment: float | None, unknown: str = "Unknown") -> str:
    if not moment:
        return unknown
    form = os.environ.get("SLURM_TIME_FORMAT", "")
    return time.strftime(form if "%" in form else STANDARD_TIME, time.localtime(moment))


def size_text(size: float, unit: str = "") -> str:
    """Such as `100M` or `1.50G`. Without a `unit`, it takes the largest that gives a multiple of a half."""
    amount, power = size / 1024, 0
    while "KMGTP"[power] != (unit or "P") and (unit or (amount >= 1024 and amount % 512 == 0)):
        amount, power = amount / 1024, power + 1
    return (f"{amount:.0f}" if amount == int(amount) else f"{amount:.2f}") + "KMGTP"[power] if size else "0"


def is_appending(options: Options) -> bool:
    mode = options.get("open-mode", "truncate")
    if mode[:1].lower() not in ("a", "t"):
        raise invalid("open-mode", mode, "choose append or truncate")
    return mode[0].lower() == "a"
