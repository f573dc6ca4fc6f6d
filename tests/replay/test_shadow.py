import json

import pytest

from tests.support.service import Service, eventually


def test_shadow_sets_other_policies_beside_the_live_result(cli, write, tmp_path, monkeypatch):
    nodes = write("nodes: [{name: only, cpus: 1}]", "nodes.yaml")
    with Service(tmp_path, "--topology", nodes, "--policy", "fifo") as service, service.client() as client:
        monkeypatch.setenv("DUETTO_HOME", str(service.home))
        assert "no job has run" in cli("shadow", "-p", "sjf", status=2).err
        jobs = [client.submit(["sleep", "1"], estimate=1)]
        eventually(lambda: client.status(jobs[0]).started)
        jobs += client.submit_many([{"command": ["sleep", str(time)], "estimate": time} for time in (1.5, 0.1)])
        ended = client.wait(jobs, timeout=120)
        client.submit(["true"], held=True)
        printed = cli("shadow", "-p", "sjf", "--json", "--report", tmp_path / "report.html", "--replays", 1)
        table = cli("shadow", "-p", "sjf").out

    document = json.loads(printed.out)
    assert (document["live_policy"], document["baseline"], document["ranking"]) == ("fifo", "fifo", ["sjf", "fifo"])
    measured = sum(job.ended - job.submitted for job in ended) / 3
    assert document["recorded"]["mean_jct"] == pytest.approx(measured, abs=0.01)
    assert "Jobs that have not ended (1) are left out" in printed.err
    assert [line.partition("  ")[0] for line in table.splitlines()[3:6]] == [
        "fifo (live, measured)",
        "sjf (simulated)",
        "fifo (simulated)",
    ]
    assert "These rules hold under every policy: ageing, fair share" in (tmp_path / "report.html").read_text()
