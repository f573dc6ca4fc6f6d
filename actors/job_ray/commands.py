"""The commands, tags and files by which the parts of a job's cluster find each other. This module does not load Ray."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from duetto.platform.errors import DuettoError

JOB_LABEL = "duetto-job"
"""The Ray label that holds the id of the job that runs a node."""
TAG = "ray-nodes:"
"""The tag of a job that adds a node begins with this, and goes on with the cluster's JOB.ATTEMPT."""
JOIN_VARIABLE = "DUETTO_RAY_JOIN"
DEFAULT_MAX_JOBS = 8
MOST_JOBS = 1000

# The shell finds Duetto's Python, which differs from node to node.
_PROGRAM = (b"/bin/sh", b"-c", b'exec "$DUETTO_PYTHON" -P -m duetto.actors.job_ray "$@"', b"duetto-ray")


def with_ray_cluster(command: Sequence[bytes]) -> tuple[bytes, ...]:
    """What each node of a job runs, so that `command` runs once, in a cluster over all of them."""
    return (*_PROGRAM, b"run", *command)


def node_job(resources: Mapping[str, float] | None = None, snapshot: str = "") -> dict[str, Any]:
    """Arguments of `Client.submit` for a job that joins the cluster of the calling job, with custom `resources`.

    It runs in its own copy of the `snapshot` given, or else in the caller's directory, if its node has that.
    """
    try:
        cluster = json.loads(cluster_file().read_text())
    except (KeyError, FileNotFoundError):
        raise DuettoError("this process is not in a job that has a Ray cluster of its own; use --ray") from None
    join = {
        "rendezvous": cluster["rendezvous"],
        "token": token_file().read_text(),
        "directory": "." if snapshot else str(Path.cwd()),
        "resources": resources or {},
    }
    return {
        "command": [*_PROGRAM, b"join"],
        "env": {JOIN_VARIABLE: json.dumps(join)},
        "tag": cluster["tag"],
        "cwd": "/",
        "snapshot": snapshot or None,
    }


def job_folder() -> Path:
    return Path(os.environ["DUETTO_JOB_DIR"])


def cluster_file() -> Path:
    """It exists while the cluster is ready. `job_site/_duetto_ray_init.py` reads it too."""
    return job_folder() / "ray-cluster.json"


def token_file() -> Path:
    return job_folder() / "ray-token"
