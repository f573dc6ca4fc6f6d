"""The benchmarks build their own scenarios. They must equal those that the referee's separate program writes."""

import pytest

from benchmarks.scenarios import build
from duetto.platform.formats.topologies import load_topology
from duetto.platform.formats.traces.reader import read_trace

NAMES = "uncertain-6c71a0-3 blind-11cb48-6 progress-0e4a51-7 log-kth-5 log-mira-1"


@pytest.mark.parametrize("name", NAMES.split())
def test_a_scenario_equals_the_referees(name, scenarios):
    topology, trace = build(name)
    assert topology == load_topology(scenarios / name / "topology.yaml")
    theirs = read_trace(scenarios / name / "trace.csv").jobs(topology)
    assert next((pair for pair in zip(trace, theirs, strict=True) if pair[0] != pair[1]), None) is None
