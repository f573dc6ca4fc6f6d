"""Fixtures for every part. A part's own fixtures are in its folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime otherwise reports to its makers when it is imported.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parents[1]


def pytest_collection_modifyitems(items):
    """Long files first, so that parallel processes end together."""
    first = ("examples", "live_faults", "cluster", "training", "trainers", "rollout_actors", "running", "commands")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in first)


@pytest.fixture(scope="session", autouse=True)
def no_saved_login(tmp_path_factory):
    """A developer's own `duetto login` must not lead a test to a real service."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session")
def slow():
    """Whether to run the checks that take minutes too."""
    return bool(os.environ.get("DUETTO_SLOW"))


@pytest.fixture(scope="session")
def only_if_slow(slow):
    if not slow:
        pytest.skip("needs DUETTO_SLOW=1")


@pytest.fixture(scope="session")
def shared():
    """The folder of public data and the independent referee."""
    folder = Path(os.environ.get("DUETTO_SHARED", ROOT.parent / "shared"))
    if not folder.is_dir():
        pytest.skip(f"public data not found at {folder}; set DUETTO_SHARED")
    return folder


@pytest.fixture(scope="session")
def scenarios(shared, tmp_path_factory):
    """The benchmark scenarios, one folder each. Parallel test processes share them."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "scenarios"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            unfinished = tmp_path_factory.mktemp("scenarios")
            subprocess.run([sys.executable, shared / "tools/scenarios.py", unfinished], check=True)
            unfinished.rename(folder)
    return folder


@pytest.fixture(scope="session")
def duetto():
    """Runs the real command; it must exit with `status` and show no traceback."""

    def run(*words, status=0, env=None, **options):
        command = [sys.executable, "-m", "duetto", *map(str, words)]
        result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, **options)
        assert "Traceback" not in result.stderr, result.stderr
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run
