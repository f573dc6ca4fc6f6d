import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.service import Service, eventually

ROOT = Path(__file__).parents[2]
TOPOLOGY = "nodes: [{name: box, cpus: 8, devices: [{kind: gpu, model: v100, count: 2}]}]"
TRAIN = """
import json, os, time
from dataclasses import dataclass
import hydra
from hydra.core.hydra_config import HydraConfig
from helpers import score

@dataclass
class Score:
    value: float
    number: int
    gpus: str

@hydra.main(version_base=None, config_path=".", config_name="config")
def train(config):
    if config.fault == "raise":
        raise ValueError(f"lr {config.lr} diverged")
    if config.fault == "crash":
        os._exit(9)
    if config.fault == "hang":
        time.sleep(600)
    return Score(score(config.lr), HydraConfig.get().job.num, os.environ["CUDA_VISIBLE_DEVICES"])

def printing(sweep):
    def wrapped(*arguments, **options):
        [results] = sweep(*arguments, **options)
        assert all(isinstance(result.return_value, Score) for result in results)
        print(json.dumps([vars(result.return_value) for result in results]))
    return wrapped

if __name__ == "__main__":
    from hydra.core.plugins import Plugins
    from hydra.plugins.sweeper import Sweeper
    for sweeper in Plugins.instance().discover(Sweeper):
        sweeper.sweep = printing(sweeper.sweep)
    train()
"""


@pytest.fixture(scope="module")
def service(only_if_slow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hydra")
    (folder / "topology.yaml").write_text(TOPOLOGY)
    with Service(folder, "--topology", folder / "topology.yaml") as service:
        yield service


@pytest.fixture
def sweep(service, tmp_path):
    """Starts a sweep whose script imports a module beside it, from another directory."""
    (project := tmp_path / "my project").mkdir()
    (project / "train.py").write_text(TRAIN)
    (project / "helpers.py").write_text("def score(lr): return lr * 10")
    (project / "config.yaml").write_text("lr: 1\nfault: none")

    def start(*overrides):
        command = [sys.executable, project / "train.py", "-m", "hydra/launcher=duetto", *overrides]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=tmp_path, env=service.env | {"PYTHONPATH": str(ROOT)}, **pipes)

    return start


def tasks_of(service, output):
    with service.client() as client:
        return list(client.jobs(array=re.search(r"array (\d+)", output)[1]))


def test_a_sweep_runs_as_one_array_and_returns_its_results(service, sweep, tmp_path):
    process = sweep("lr=0.1,0.2", "hydra.launcher.gpus=v100:1", "hydra.launcher.throttle=1", "+hydra.launcher.tag=t")
    output, _ = process.communicate()
    assert process.returncode == 0, output
    results = json.loads(output.splitlines()[-1])
    assert [(result["value"], result["number"], result["gpus"].isdigit()) for result in results] == [
        (1, 0, True),
        (2, 1, True),
    ]
    first, second = tasks_of(service, output)
    assert (first.name, first.tag, first.state, second.state) == ("train", "t", "succeeded", "succeeded")
    assert first.ended <= second.started
    [folder] = tmp_path.glob("multirun/*/*")
    assert sorted(path.name for path in folder.iterdir()) == ["0", "1", "multirun.yaml"]
    assert "lr: 0.2" in (folder / "1/.hydra/config.yaml").read_text()


@pytest.mark.parametrize(
    ("fault", "said"), [("raise", r"ValueError: lr 1 diverged"), ("crash", r"job \d+ ended as failed .*status 9")]
)
def test_a_run_that_fails_fails_its_job_and_the_sweep(service, sweep, fault, said):
    process = sweep(f"fault={fault}")
    output, _ = process.communicate()
    assert process.returncode == 1
    assert re.search(said, output), output
    assert fault == "crash" or 'train.py", line' in output
    assert [task.state for task in tasks_of(service, output)] == ["failed"]


def test_ctrl_c_cancels_the_array(service, sweep):
    with sweep("fault=hang", "lr=1,2", "hydra.launcher.throttle=1") as process:
        line = next(line for line in process.stdout if "array" in line)
        process.send_signal(signal.SIGTERM if signal.getsignal(signal.SIGINT) is signal.SIG_IGN else signal.SIGINT)
        process.communicate()
    assert process.returncode
    eventually(lambda: [task.state for task in tasks_of(service, line)] == ["cancelled", "cancelled"])


def test_a_request_that_cannot_run_is_refused_in_one_line(sweep):
    output, _ = sweep("hydra.launcher.gpus=9").communicate()
    assert output.startswith("duetto: ")
    assert "Traceback" not in output


def test_other_hydra_programs_do_not_load_duetto():
    script = "from hydra.core.plugins import Plugins; Plugins.instance(); import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": ROOT}, text=True)
    assert "hydra_plugins.duetto_launcher" in loaded.split()
    assert not {"duetto", "grpc"} & set(loaded.split())
