"""Load a job log and a topology, simulate them under a policy, and compare policies. Needs no service and no Ray.

docs/research/comparing.md has examples. A mistake in the input raises `duetto.InputError`.
"""

from pathlib import Path
from typing import Any

from duetto.platform.core.rules import LIVE_RULES, Rules
from duetto.platform.formats.documents import validate
from duetto.platform.formats.topologies import load_topology
from duetto.platform.formats.traces import drafting
from duetto.platform.formats.traces.log import JobLog
from duetto.platform.formats.traces.reader import read_trace
from duetto.platform.formats.traces.settings import TraceSettings
from duetto.platform.simulation.results import ScheduleRow
from duetto.platform.simulation.trace import TraceJob
from duetto.platform.topology import DeviceGroup, Node, Topology
from duetto.replay import Comparison, Inputs, Replay, compare, simulate

__all__ = [
    "LIVE_RULES",
    "Comparison",
    "DeviceGroup",
    "Inputs",
    "JobLog",
    "Node",
    "Replay",
    "Rules",
    "ScheduleRow",
    "Topology",
    "TraceJob",
    "compare",
    "draft_topology",
    "load_topology",
    "load_trace",
    "simulate",
]


def load_trace(path: str | Path, **settings: Any) -> JobLog:
    """Reads a job log once, to be replayed any number of times.

    The settings are those of `trace.KEY=VALUE` on the command line, such as `format="swf"` and
    `where={"user": ["ann"]}`.
    """
    return read_trace(path, validate(settings, TraceSettings, "load_trace"))


def draft_topology(log: JobLog) -> Topology:
    """A cluster on which every job of the log can run, as `duetto topology draft` prints it."""
    return drafting.draft_topology(log).topology
