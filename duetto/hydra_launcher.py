"""Runs one batch of a user's Hydra sweep as an array. Each task of the array runs this module.

The task function goes to the tasks, and their results come back, through files in the sweep's directory.
"""

import logging
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.errors import CompactHydraException
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

import duetto
from duetto.platform.errors import DuettoError, InputError

log = logging.getLogger(__name__)

_BATCH_FILE = "batch.pickle"
_SET_BY_THE_LAUNCHER = ("array", "nodes", "snapshot", "cwd")


class SweepBatch(NamedTuple):
    hydra_context: HydraContext
    task_function: TaskFunction
    config: DictConfig
    overrides: list[list[str]]  # of each run
    first_number: int


def run_as_array(batch: SweepBatch, throttle: int | None, options: Mapping[str, Any]) -> list[JobReturn]:
    """Returns once every run has ended. An interruption cancels them."""
    setup_globals()
    configure_log(batch.config.hydra.hydra_logging, batch.config.hydra.verbose)
    sweep = Path(batch.config.hydra.sweep.dir).absolute()
    sweep.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=".duetto-", dir=sweep))
    try:
        with (folder / _BATCH_FILE).open("wb") as file:
            pickle.dump(sys.path, file)  # The task function may refer to modules beside its script.
            cloudpickle.dump((tuple(batch), Singleton.get_state()), file)
        with duetto.Client() as client:
            tasks = _submit_and_wait(client, batch, folder, throttle, OmegaConf.to_object(DictConfig(dict(options))))
        return [_result(folder, task, overrides) for task, overrides in zip(tasks, batch.overrides, strict=True)]
    except DuettoError as error:
        raise CompactHydraException(f"duetto: {error}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _submit_and_wait(
    client: "duetto.Client", batch: SweepBatch, folder: Path, throttle: int | None, options: Any
) -> list["duetto.JobStatus"]:
    if fixed := [name for name in _SET_BY_THE_LAUNCHER if name in options]:
        raise InputError(f"hydra.launcher.{fixed[0]} cannot be set: each run is one process in this directory")
    if throttle is not None and throttle < 1:
        raise InputError(f"hydra.launcher.throttle must be at least 1, not {throttle}")
    indices = f"0-{len(batch.overrides) - 1}" + (f"%{throttle}" if throttle else "")
    with _exit_on_sigterm():
        array = client.submit([sys.executable, "-P", "-m", __name__, folder], array=indices, **options)
        ids = range(array + 1, array + 1 + len(batch.overrides))
        try:
            log.info("Launching %d jobs as Duetto's array %d", len(ids), array)
            for number, (job, overrides) in enumerate(zip(ids, batch.overrides, strict=True), batch.first_number):
                log.info("\t#%d (job %d) : %s", number, job, " ".join(filter_overrides(overrides)))
            return client.wait(ids)
        except (KeyboardInterrupt, SystemExit):
            client.cancel(array)
            log.info("Cancelled array %d", array)
            raise


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """The sweep may itself be a job, and its runs should end when it is cancelled."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM):
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _result(folder: Path, task: "duetto.JobStatus", overrides: list[str]) -> JobReturn:
    cause = task.reason or f"exit status {task.exit_code}"
    try:
        result: JobReturn = pickle.loads((folder / f"{task.id}.{task.attempts}.pickle").read_bytes())
    except FileNotFoundError:
        problem = f"ended as {task.state} without a result ({cause})"
    except Exception as error:  # Loading runs the code of the user's classes.
        problem = f"gave a result that cannot be loaded ({error})"
    else:
        return result
    failure = CompactHydraException(f"duetto: job {task.id} {problem}; see `duetto logs {task.id}`")
    return JobReturn(overrides, status=JobStatus.FAILED, _return_value=failure)


def _run_task(folder: Path) -> int:
    job, index = os.environ["DUETTO_JOB_ID"], int(os.environ["DUETTO_ARRAY_INDEX"])
    if not folder.exists():
        sys.exit(f"duetto: {folder} is missing: the sweep has ended, or this node does not share its file system")
    with (folder / _BATCH_FILE).open("rb") as file:
        sys.path[:] = pickle.load(file)
        fields, singletons = pickle.load(file)
    batch = SweepBatch(*fields)
    Singleton.set_state(singletons)
    setup_globals()
    config = batch.hydra_context.config_loader.load_sweep_config(batch.config, batch.overrides[index])
    with open_dict(config):
        config.hydra.job.id, config.hydra.job.num = job, batch.first_number + index
    result = run_job(batch.task_function, config, "hydra.sweep.dir", "hydra.sweep.subdir", batch.hydra_context)
    if result.status is JobStatus.FAILED:
        # Pickling drops an exception's traceback, and keeps its notes.
        error = result._return_value
        described = "".join(traceback.format_exception(error))
        sys.stderr.write(described)
        error.add_note(f"In Duetto's job {job}:\n{described.rstrip()}")
    draft = folder / f"{job}.draft"
    draft.write_bytes(cloudpickle.dumps(result))
    draft.replace(folder / f"{job}.{os.environ['DUETTO_ATTEMPT']}.pickle")
    return int(result.status is JobStatus.FAILED)


if __name__ == "__main__":
    sys.exit(_run_task(Path(sys.argv[1])))
