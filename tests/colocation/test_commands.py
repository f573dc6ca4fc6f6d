import json
import math

import pytest

from duetto.platform.chains.files import read_mix

MIX = """
networks:
  - name: detector $x$
    priority: 3
    min_throughput: 5
    kernels:
      - {name: a, seconds: {gpu: 0.01, big: 0.04}, output_bytes: 1000000}
      - {name: b, seconds: {gpu: 0.01, big: 0.008}}
  - {name: tracker, min_throughput: 10, kernels: [{name: all, seconds: {gpu: 0.01, big: 0.02}}]}
"""


@pytest.fixture
def files(tmp_path):
    (tmp_path / "mix.yaml").write_text(MIX)
    (tmp_path / "board.yaml").write_text(
        "nodes: [{name: b, devices: [{kind: gpu, model: gpu}, {kind: cpu, model: big}]}]"
    )
    return tmp_path / "mix.yaml", "--topology", tmp_path / "board.yaml"


def test_a_mix_is_planned_on_the_base_model_and_drawn(duetto, files, tmp_path):
    plan = json.loads(duetto("colocate", "plan", *files, "--json", "--plot", tmp_path / "mix.svg").stdout)
    detector, tracker = plan["networks"]
    assert (detector["units"], tracker["units"], plan["model"]) == (["gpu", "big"], ["big"], "base")
    assert (detector["throughput"], detector["potential"], tracker["throughput"]) == pytest.approx((100, 2, 10))
    assert detector["throughput_on_gpu"] == pytest.approx(45)
    assert "detector $x$" in (tmp_path / "mix.svg").read_text()


def test_floors_that_cannot_be_met_are_refused(duetto, files):
    result = duetto("colocate", "plan", *files, "--floor", "tracker=500", status=2)
    assert (
        "the floor of 'tracker' cannot be met; the nearest floors that can are: detector $x$ 5, tracker 100"
        in result.stderr
    )


def test_a_table_of_layers_becomes_a_mix(duetto, files, tmp_path):
    (table := tmp_path / "layers.csv").write_text(
        "network,kernel,model,seconds\nn,a,gpu,5ms\nn,a,big,9ms\nn,b,gpu,0.002\n"
    )
    report = json.loads(duetto("colocate", "profile", "--table", table, "-o", files[0], "--json").stdout)
    assert report["networks"] == [{"name": "n", "blocks": 2, "seconds": {"gpu": pytest.approx(0.007)}}]
    assert "gpu x2" in duetto("colocate", "plan", *files).stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("model.pt2", "profile detector=model.pt2 -o model.pt2"),
        ("mine.py", "profile mine.py:network -o mine.py"),
        ("Transfers.csv", "profile --table Layers.csv -o Transfers.csv"),
        ("mix.svg", "plan mix.svg --plot mix.svg"),
        ("loads.jsonl", "train --measurements loads.jsonl -o loads.jsonl"),
        ("estimator.safetensors", "train --estimator estimator.safetensors"),
    ],
)
def test_no_output_replaces_an_input(duetto, tmp_path, name, words):
    (tmp_path / name).write_text("precious")
    assert "is an input of this command" in duetto("colocate", *words.split(), cwd=tmp_path, status=2).stderr
    assert (tmp_path / name).read_text() == "precious"


def test_a_network_is_added_to_a_mix_with_its_goals(duetto, files, tmp_path):
    (table := tmp_path / "layers.csv").write_text("network,kernel,model,seconds\nn,a,gpu,5ms\n")
    duetto("colocate", "profile", "--table", table, "-o", files[0], "--add", "--latency", "n=40ms")
    targets = {network.name: network.latency_target for network in read_mix(files[0])}
    assert targets == {"detector $x$": math.inf, "tracker": math.inf, "n": 0.04}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("mix.yaml --host 0.0.0.0", "tokens would cross the network unencrypted"),
        ("mix.yaml --floor absent=1", "the networks are detector $x$, tracker"),
        ("a.onnx b.onnx", "mix.yaml exists"),
    ],
)
def test_serve_reports_a_mistake_before_it_starts_anything(duetto, files, tmp_path, words, cause):
    result = duetto(
        "colocate", "serve", *words.split(), cwd=tmp_path, env={"DUETTO_HOME": str(tmp_path / "home")}, status=2
    )
    assert cause in result.stderr
    assert not (tmp_path / "home").exists()
