"""Reads a batch script, and the options in its #SBATCH lines."""

import os
import re
import sys

from duetto.platform.api.limits import FILES_BYTES
from duetto.slurm.job_options import SBATCH, refuse_heterogeneous
from duetto.slurm.messages import BAD_OPTION, CommandError, warn
from duetto.slurm.parsing import Options

_PREFIX = "#SBATCH"
_OTHER_SCHEDULERS = re.compile(r"#(PBS|BSUB|SLURM)\s+-")
_MISPLACED = re.compile(r"\s*#SBATCH\s+-")


def read_script(path: str | None) -> bytes:
    """The content of the file, or of standard input."""
    try:
        with open(sys.stdin.fileno() if path is None else path, "rb") as file:  # noqa: PTH123
            script = file.read(FILES_BYTES + 1)
    except OSError as error:
        raise CommandError(f"Unable to open file {path}: {error.strerror}") from error
    if len(script) > FILES_BYTES:
        raise CommandError(f"Batch script is larger than the limit of {FILES_BYTES >> 20} MiB")
    if not script.strip():
        raise CommandError("Batch script is empty!")
    if script.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise CommandError("Batch script begins with a byte order mark; save it as UTF-8 without one")
    if not script.startswith(b"#!"):
        raise CommandError(
            "This does not look like a batch script. The first line must start with #! followed by the path to an "
            "interpreter, as in #!/bin/sh"
        )
    if b"\0" in script:
        raise CommandError("Batch script contains a NUL character")
    if b"\r\n" in script or b"\r" in script.partition(b"\n")[0]:
        raise CommandError(r"Batch script contains DOS line breaks (\r\n) instead of expected UNIX line breaks (\n)")
    return script


def directives(script: bytes, *, ignore_others: bool = False) -> Options:
    """As in Slurm, they end at the first command. Lines that look like options but are not read get a warning."""
    words: list[str] = []
    unread, foreign, has_ended = [], [], False
    for number, line in enumerate(os.fsdecode(script).split("\n"), 1):
        if line.startswith(_PREFIX) and not has_ended:
            words += _words(line.removeprefix(_PREFIX), number)
        elif _MISPLACED.match(line):
            unread.append(number)
        elif _OTHER_SCHEDULERS.match(line) and not (has_ended or ignore_others):
            foreign.append(number)
        elif line.strip() and not line.lstrip().startswith("#"):
            has_ended = True
    if unread:
        warn(f"line {unread[0]} is ignored: as in Slurm, #SBATCH counts only unindented and before the first command")
    if foreign:
        warn(f"line {foreign[0]} is ignored: only #SBATCH lines are read")
    options, others = SBATCH.parse(words)
    refuse_heterogeneous(others)
    if others:
        raise CommandError(f"Invalid directive found in batch script: {others[0]!a:.100}", BAD_OPTION)
    return options


def _words(line: str, number: int) -> list[str]:
    """These are not a shell's rules: `#` begins a comment even inside a word, and `\\` works inside any quotes."""
    words: list[list[str]] = []
    quote, is_escaped, is_in_word = "", False, False
    for char in line:
        if not quote and char in " \t\v\f\r":
            is_in_word = is_escaped = False
            continue
        if char == "#" and not quote and not is_escaped:
            break
        if not is_in_word:
            words.append([])
            is_in_word = True
        if is_escaped or not (char == "\\" or char in (quote or "'\"")):
            words[-1].append(char)
            is_escaped = False
        elif char == "\\":
            is_escaped = True
        else:
            quote = "" if quote else char
    if quote:
        raise CommandError(f"line {number}: Unmatched `{quote}` in [{line:.100}]")
    return ["".join(word) for word in words]
