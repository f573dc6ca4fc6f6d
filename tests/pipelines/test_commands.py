import json
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples/pipelines"


def test_a_table_of_times_is_planned_by_the_stated_cost(duetto, tmp_path):
    (chain := tmp_path / "chain.yaml").write_text("""
kernels:
  - {name: spmm, seconds: {v100: 0.09, u280: 0.03}, output_bytes: 24000000}
  - {name: gemm, seconds: {v100: 0.01}}
""")
    result = duetto("pipeline", "plan", chain, "-t", EXAMPLES / "host.yaml", "--json", "--plot", tmp_path / "front.svg")
    plan = json.loads(result.stdout)
    stages = [(stage["kernels"], stage["model"], stage["count"]) for stage in plan["stages"]]
    assert stages == [(["spmm"], "u280", 3), (["gemm"], "v100", 2)]
    assert plan["period"] == pytest.approx(0.03 / 3 + 0.002 / 2)
    assert plan["energy"] == pytest.approx(3 * 60 * 0.011 + 2 * (250 * 0.006 + 40 * 0.005))
    assert plan["baselines"]["fpga_only"] is None
    assert plan["baselines"]["gpu_only"]["throughput_gain"] == pytest.approx(0.05 / 0.011)
    assert plan["front"][0]["period"] == plan["period"]
    assert "<svg" in (tmp_path / "front.svg").read_text()


def test_imported_times_give_a_plan_that_follows_the_input(duetto, tmp_path):
    rows = [f"spmv,v100,{2e-5 + size * 1e-11},{size}\nspmv,u280,{size * 1e-10},{size}" for size in (1e4, 1e5, 1e6, 1e7)]
    (table := tmp_path / "times.csv").write_text("\n".join(["kernel,model,seconds,nonzeros", *rows]))
    chain = tmp_path / "chain.yaml"
    fits = json.loads(duetto("pipeline", "profile", "--table", table, "-o", chain, "--json").stdout)["fits"]
    assert [fit["worst_error"] < 1e-3 for fit in fits] == [True, True]
    result = duetto("pipeline", "plan", chain, "-t", EXAMPLES / "host.yaml", "-f", "nonzeros=1e9", "--json")
    assert "nonzeros = 1,000,000,000 is far outside" in result.stderr
    plan = json.loads(result.stdout)
    assert [each["stages"][0]["model"] for each in (plan, plan["baselines"]["static"])] == ["v100", "u280"]


def test_a_misspelt_feature_is_refused(duetto):
    result = duetto("pipeline", "plan", EXAMPLES / "gcn.yaml", "-t", EXAMPLES / "host.yaml", "-f", "nnz=5", status=2)
    assert "no feature 'nnz'; it has 'nonzeros', 'rows'" in result.stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("times.csv", "profile --table times.csv -o times.csv"),
        ("graph.txt", "profile gcn -i graph.txt -o graph.txt"),
        ("mine.py", "profile mine:program -o mine.py"),
        ("host.yaml", "profile gcn -t host.yaml -o host.yaml"),
        ("chain.svg", "plan chain.svg --plot ./chain.svg"),
        ("1.npz", "run chain.yaml -i 1.npz --items 2 -o ."),
    ],
)
def test_no_output_replaces_an_input(duetto, tmp_path, name, words):
    (tmp_path / "chain.yaml").write_text("kernels: [{name: a, seconds: {v100: 1}}]")
    (tmp_path / name).write_text("1 2\n")
    assert "is an input of this command" in duetto("pipeline", *words.split(), cwd=tmp_path, status=2).stderr
    assert (tmp_path / name).read_text() == "1 2\n"
