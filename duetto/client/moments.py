"""Points in time, as people type them."""

import re
import time
from datetime import datetime, timedelta

from duetto.platform.errors import InputError
from duetto.platform.units import parse_delay

_TIME_OF_DAY = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?")


def parse_moment(text: str, now: float | None = None) -> float:
    """The Unix time of `2027-01-05 08:00`, of the next `18:00`, or of `2h` from now. The zone is local unless given."""
    now = time.time() if now is None else now
    if (delay := parse_delay(text)) is not None:
        return now + delay
    if clock := _TIME_OF_DAY.fullmatch(text.strip()):
        hour, minute, second = (int(part or 0) for part in clock.groups())
        today = datetime.fromtimestamp(now).replace(hour=hour, minute=minute, second=second, microsecond=0)
        return (today + timedelta(days=today.timestamp() < now)).timestamp()
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError, OSError):
        raise InputError(f"{text!r:.100} is not a time; write it as in 2027-01-05T08:00, 18:00, 2h or now") from None
