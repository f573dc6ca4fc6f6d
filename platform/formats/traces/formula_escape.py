"""Keeps users' text from being run as a formula when a CSV that Duetto wrote is opened in a spreadsheet."""

import re

ESCAPED = r"^'('*[=+\-@\t\r])"
"""Matches text that `as_cell` changed; the group is what it began with."""

_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def as_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text
