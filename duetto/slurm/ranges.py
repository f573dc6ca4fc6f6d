"""Slurm's short ways to write lists of hosts, indices and counts. Every job loads this, so it imports little."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby


def hosts_text(hosts: Iterable[str]) -> str:
    """Such as `gpu-[08-10],login`. The order is kept, since the first host is the one that runs the script."""
    parts = []
    for prefix, group in groupby((_split(host) for host in hosts), key=lambda pair: pair[0] if pair[1] else None):
        pairs = list(group)
        if prefix is None or len(pairs) == 1:
            parts += ["".join(pair) for pair in pairs]
        else:
            parts.append(f"{prefix}[{ranges_text([digits for _, digits in pairs])}]")
    return ",".join(parts)


def host_order(host: str) -> tuple[str, int]:
    prefix, digits = _split(host)
    return prefix, int(digits or -1)


def ranges_text(numbers: Sequence[str]) -> str:
    """Such as `1-3,7`. Leading zeros are kept."""
    runs: list[list[str]] = []
    for text in numbers:
        if runs and text == f"{int(runs[-1][1]) + 1:0{len(runs[-1][0])}}":
            runs[-1][1] = text
        else:
            runs.append([text, text])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)


def counts_text(counts: Iterable[int]) -> str:
    """Such as `4(x2),3`."""
    groups = ((count, len(list(same))) for count, same in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in groups)


def spread(total: int, places: int) -> list[int]:
    """Shares that are as even as possible, with the larger ones first."""
    return [total // places + (place < total % places) for place in range(places)]


def expanded(text: str) -> list[str]:
    """The hosts of a list, which may be separated by commas or by spaces."""
    from duetto.platform.formats.hostlists import expand_hosts

    return expand_hosts(",".join(text.split()))


def _split(host: str) -> tuple[str, str]:
    digits = re.search(r"[0-9]{0,18}\Z", host)
    assert digits
    return host[: digits.start()], digits[0]
