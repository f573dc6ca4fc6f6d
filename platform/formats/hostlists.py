"""Slurm's short way to name many hosts, as in `gpu[01-04,09],login1`."""

import re

import hostlist

from duetto.platform.errors import InputError
from duetto.platform.topology import MAX_NODES


def expand_hosts(text: str) -> list[str]:
    # The library bounds each range, but not how many of them a list has.
    hosts = 0
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        choices = 1
        for bracket in re.findall(r"\[(.*?)\]", name):
            spans = re.findall(r"(\d{1,9})-(\d{1,9})", bracket)
            choices *= bracket.count(",") + 1 + sum(abs(int(last) - int(first)) for first, last in spans)
        hosts += choices
    if hosts > MAX_NODES:
        raise InputError(f"{text[:60]!r} names more than the limit of {MAX_NODES:,} nodes")
    try:
        return [host.strip() for host in hostlist.expand_hostlist(text)]
    except (hostlist.BadHostlist, RecursionError, ValueError) as error:
        raise InputError(f"{text[:60]!r} is not a list of hosts ({error})") from error
