"""`sinfo`: lists partitions and nodes."""

import os
from collections.abc import Callable
from typing import NamedTuple

from duetto.client import Client
from duetto.slurm import CLUSTER
from duetto.slurm.cluster import WHOLE_CLUSTER, SlurmNode, check_cluster_name, cluster_nodes, partitions, time_limits
from duetto.slurm.columns import Field, Table
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Options, Parser, listed
from duetto.slurm.ranges import expanded, host_order, hosts_text
from duetto.slurm.values import duration_text

PARSER = Parser(
    "[OPTIONS]",
    """M:clusters|cluster= d:dead o:format= O:Format= i:iterate= R:list-reasons l:long N:Node n:nodes= h:noheader
    p:partition= r:responding S:sort= t:states= s:summarize""",
    "a:all e:exact federation hide local noconvert v:verbose",
    {"json=? yaml=?": "use `duetto nodes --json`", "T:reservation": "Duetto has no advance reservations"},
)
_USUAL = "%9P %.5a %.10l %.6D %.6t %N"
_LONG = "%9P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N"
_BY_NODE = "%#N  %.6D %.9P %6t"
_BY_NODE_LONG = "%#N  %.6D %.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"
_SUMMARY = "%9P %.5a %.10l %.16F %N"
_REASONS = "%20E %9u %19H %N"
_SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "drained": "drain", "draining": "drng"}
_STATE_FILTERS = {
    **{state: {state} for state in ("idle", "down", "maint", "drained", "draining", "mixed")},
    **{"alloc": {"allocated", "mixed"}, "allocated": {"allocated", "mixed"}, "mix": {"mixed"}, "drng": {"draining"}},
    **{"drain": {"drained", "draining"}, "no_respond": {"down"}},
    **{state: set() for state in ("comp", "completing", "fail", "future", "planned", "reserved", "resv", "unknown")},
}
_SUMMED = ("NODES", "NODELIST", "CPUS(A/I/O/T)", "NODES(A/I)", "NODES(A/I/O/T)")


class _Group(NamedTuple):
    """One line: the nodes that are alike in every column that does not add them up."""

    partition: str
    nodes: list[SlurmNode]


def _each(value: Callable[[SlurmNode], object]) -> Callable[[_Group], object]:
    return lambda group: value(group.nodes[0])


def _counts(group: _Group, *, of_cpus: bool) -> list[int]:
    """Those that are allocated, idle and otherwise, and the total."""
    total = sum(node.cpus if of_cpus else 1 for node in group.nodes)
    busy = sum(node.cpus - node.free_cpus if of_cpus else node.is_busy for node in group.nodes)
    usable = [node for node in group.nodes if node.state in ("idle", "mixed", "allocated")]
    idle = sum(node.free_cpus if of_cpus else not node.is_busy for node in usable)
    return [busy, idle, total - busy - idle, total]


def _slashed(counts: list[int]) -> str:
    return "/".join(map(str, counts))


def _fields(usual: float | None, longest: float | None) -> list[Field[_Group]]:
    return [
        Field("a", "Available", "AVAIL", lambda _: "up"),
        Field("A", "NodeAI", "NODES(A/I)", lambda g: _slashed(_counts(g, of_cpus=False)[:2])),
        Field("b", "features_act", "ACTIVE_FEATURES", _each(lambda n: ",".join(n.features) or "(null)")),
        Field("c", "CPUs", "CPUS", _each(lambda n: n.cpus)),
        Field("C", "CPUsState", "CPUS(A/I/O/T)", lambda g: _slashed(_counts(g, of_cpus=True))),
        Field("d", "Disk", "TMP_DISK", lambda _: 0),
        Field("D", "Nodes", "NODES", lambda g: len(g.nodes)),
        Field("e", "FreeMem", "FREE_MEM", _each(lambda n: n.free_megabytes if n.megabytes else "N/A")),
        Field("E", "Reason", "REASON", _each(lambda n: n.reason or "none")),
        Field("f", "Features", "AVAIL_FEATURES", _each(lambda n: ",".join(n.features) or "(null)")),
        Field("F", "NodeAIOT", "NODES(A/I/O/T)", lambda g: _slashed(_counts(g, of_cpus=False))),
        Field("g", "Groups", "GROUPS", lambda _: "all"),
        Field("G", "Gres", "GRES", _each(SlurmNode.gres)),
        Field("h", "OverSubscribe", "OVERSUBSCRIBE", lambda _: "NO"),
        Field("H", "TimeStamp", "TIMESTAMP", lambda _: "Unknown"),
        Field("l", "Time", "TIMELIMIT", lambda _: duration_text(longest, short=True) if longest else "infinite"),
        Field("L", "DefaultTime", "DEFAULTTIME", lambda _: duration_text(usual, short=True) if usual else "n/a"),
        Field("m", "Memory", "MEMORY", _each(lambda n: n.megabytes or 0)),
        Field("n", "NodeHost", "HOSTNAMES", _each(lambda n: n.name)),
        Field("N", "NodeList", "NODELIST", lambda g: hosts_text(node.name for node in g.nodes)),
        Field("o", "NodeAddr", "NODE_ADDR", _each(lambda n: n.address)),
        Field("O", "CPUsLoad", "CPU_LOAD", lambda _: "N/A"),
        Field("P", "Partition", "PARTITION", lambda g: g.partition + "*" * (g.partition == WHOLE_CLUSTER)),
        Field("r", "Root", "ROOT", lambda _: "no"),
        Field("R", "PartitionName", "PARTITION", lambda g: g.partition),
        Field("s", "Size", "JOB_SIZE", lambda _: "1-infinite"),
        Field("t", "StateCompact", "STATE", _each(lambda n: _SHORT_STATES.get(n.state, n.state))),
        Field("T", "StateLong StateComplete", "STATE", _each(lambda n: n.state)),
        Field("u", "User", "USER", lambda _: "Unknown"),
        Field("V", "Cluster", "CLUSTER", lambda _: CLUSTER),
        Field("w", "Weight", "WEIGHT", lambda _: 1),
        Field("X", "Sockets", "SOCKETS", _each(lambda n: n.cpus)),  # as in a Slurm that is told only of CPUs
        Field("Y", "Cores", "CORES", lambda _: 1),
        Field("z", "SocketCoreThread", "S:C:T", _each(lambda n: f"{n.cpus}:1:1")),
        Field("Z", "Threads", "THREADS", lambda _: 1),
        Field("", "AllocMem", "ALLOCMEM", _each(lambda n: n.used_megabytes)),
        Field("", "GresUsed", "GRES_USED", _each(lambda n: n.gres(used=True))),
    ]


def run(words: list[str]) -> None:
    options = PARSER.parse_only_options(words)
    check_cluster_name(options)
    order = options.get("sort", "")
    with Client() as client:
        table = Table(_fields(*time_limits(client)), *_formats(options))
        table.show(lambda: table.sorted(_groups(cluster_nodes(client), options, table), order), options)


def _formats(options: Options) -> tuple[str, str | None]:
    if "format" in options or "Format" in options:
        return options.get("format", ""), options.get("Format")
    if "summarize" in options or "list-reasons" in options:
        return _SUMMARY if "summarize" in options else _REASONS, None
    if "Node" in options:
        return _BY_NODE_LONG if "long" in options else _BY_NODE, None
    return _LONG if "long" in options else os.environ.get("SINFO_FORMAT", _USUAL), None


def _groups(nodes: list[SlurmNode], options: Options, table: Table[_Group]) -> list[_Group]:
    states = [state.lower() for state in listed(options, "states")] or ["down", "drain"] * ("list-reasons" in options)
    if unknown := [state for state in states if state not in _STATE_FILTERS]:
        raise CommandError(f"invalid state: {unknown[0]:.100}; choose from {', '.join(_STATE_FILTERS)}")
    names = set(expanded(options["nodes"])) if options.get("nodes") else None
    shown = {
        node.name
        for node in nodes
        if (names is None or node.name in names)
        and (not states or any(node.state in _STATE_FILTERS[state] for state in states))
        and ("responding" if node.state == "down" else "dead") not in options
    }
    wanted = listed(options, "partition")
    alike = [column.field.value for column in table.columns if column.field.title not in _SUMMED]
    groups: dict[tuple[object, ...], _Group] = {}
    seen = set()
    for partition, members in partitions(nodes).items():
        for node in members if not wanted or partition in wanted else ():
            alone = _Group(partition, [node])
            key = (*(value(alone) for value in alike), *(partition, node.name) * ("Node" in options))
            if node.name in shown and (key, node.name) not in seen:
                seen.add((key, node.name))
                groups.setdefault(key, _Group(partition, [])).nodes.append(node)
    lines = list(groups.values())
    return sorted(lines, key=lambda group: host_order(group.nodes[0].name)) if "Node" in options else lines
