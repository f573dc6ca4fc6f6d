"""Installs Duetto outside the checkout. The new environment borrows its dependencies, so nothing is downloaded."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("duetto", "platform", "actors", "policies", "conf", "hydra_plugins")
OFFLINE = {
    **dict.fromkeys(("PIP_NO_INDEX", "PIP_NO_DEPS", "PIP_IGNORE_INSTALLED", "PIP_DISABLE_PIP_VERSION_CHECK"), "1"),
    "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards, so 0 turns isolation off.
    "PIP_COMPILE": "0",
}
BORROWED = {"PYTHONPATH": sysconfig.get_path("purelib")}


def run(*command, env=(), **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | dict(env)
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_a_wheel(source, folder):
    for name in PACKAGES:  # It builds from a copy, because building leaves files behind.
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "pip", "wheel", "--wheel-dir", folder.parent, source, env=OFFLINE)
    (wheel,) = folder.parent.glob("*.whl")
    venv.create(folder, symlinks=True)
    run(folder / "bin/python", "-m", "pip", "install", wheel, env=OFFLINE | BORROWED, cwd=folder)


def install_as_the_guide_says(source, folder):
    """The first step of the administrator's guide, with its two folders moved."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    run("git", "clone", "--quiet", ROOT, source)
    (script,) = re.findall(r"^```sh install\n(.*?)^```", (ROOT / "docs/admin/index.md").read_text(), re.M | re.S)
    script = script.replace("/opt/duetto", str(folder)).replace("/usr/local/bin", str(folder.parent))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    run("bash", "-ec", script, env=OFFLINE | BORROWED | path, cwd=source)
    assert (folder.parent / "duetto").resolve().is_file()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("install", [install_a_wheel, install_as_the_guide_says])
def test_an_installed_copy_is_whole_and_runs(install, only_if_slow, tmp_path):
    source, folder = tmp_path / "source", tmp_path / "environment"
    install(source, folder)
    (site,) = folder.glob("lib/*/site-packages")
    # A folder named in a .pth file is searched last, and its own .pth files (the editable install's) are not read.
    (site / "borrowed.pth").write_text(BORROWED["PYTHONPATH"])

    files = [path.relative_to(source) for name in PACKAGES for path in (source / name).rglob("*") if path.is_file()]
    places = [(site if path.parts[0] in ("duetto", "hydra_plugins") else site / "duetto") / path for path in files]
    assert {path.suffix for path in places} >= {".safetensors", ".yaml", ".proto", ".html"}
    assert [path for path in places if not path.is_file()] == []
    shutil.rmtree(source)

    code = "import duetto.conf; print(duetto.conf.__file__)"
    assert run(folder / "bin/python", "-c", code, cwd=tmp_path).startswith(str(site))
    summary = json.loads(run(folder / "bin/duetto", "simulate", "workload.jobs=20", "--json", cwd=tmp_path))
    assert (summary["jobs"], summary["fallbacks"]) == (20, 0)
    if install is install_a_wheel:
        run(folder / "bin/duetto", "demo", cwd=tmp_path)
