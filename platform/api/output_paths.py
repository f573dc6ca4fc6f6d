"""The paths of a job's output files, with placeholders such as `{id}` and `{index:04}`."""

import os
import re
from collections.abc import Mapping

from duetto.platform.errors import InputError

NUMBERS = ("id", "array", "index", "rank", "attempt")
TEXTS = ("node", "name", "user")

_PART = re.compile(rb"\{\{|\}\}|\{(\w+)(?::0?(\d{1,2}))?\}|[{}]")


def literal_path(text: str) -> str:
    """The text with its braces doubled, so that none of it is taken for a placeholder."""
    return text.replace("{", "{{").replace("}", "}}")


def check_path(pattern: bytes) -> None:
    expand_path(pattern, dict.fromkeys(NUMBERS, 0) | dict.fromkeys(TEXTS, b""))


def expand_path(pattern: bytes, values: Mapping[str, int | bytes]) -> bytes:
    """A value is never expanded again, and it cannot lead to another folder."""

    def replace(match: re.Match[bytes]) -> bytes:
        if match[0] in (b"{{", b"}}"):
            return match[0][:1]
        value = values.get((match[1] or b"").decode())
        if isinstance(value, int):
            return b"%0*d" % (int(match[2] or 0), value)
        if value is None or match[2]:
            known = ", ".join(f"{{{name}}}" for name in NUMBERS + TEXTS)
            raise InputError(
                f"{os.fsdecode(match[0])!r:.100} in the path of an output file is not a placeholder; "
                f"use {known}, or double a brace that is part of the name"
            )
        return b"_" * len(value) if value in (b".", b"..") else re.sub(rb"[/\0]", b"_", value)

    return _PART.sub(replace, pattern)
