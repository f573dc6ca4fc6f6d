"""An ordinary program for submitit."""

import json
import os
import sys
import time
from pathlib import Path

import submitit


def place():
    job = submitit.JobEnvironment()
    ranks = {"rank": job.global_rank, "local": job.local_rank, "node": job.node, "tasks": job.num_tasks}
    return {**ranks, "hosts": job.hostnames, "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}


class Counter(submitit.helpers.Checkpointable):
    count = 0

    def __call__(self):
        if self.count:
            return f"resumed from {self.count} after {os.environ['SLURM_RESTART_COUNT']} restart"
        self.count = 7
        Path("counting").write_text(submitit.JobEnvironment().job_id)
        return time.sleep(600)


def executor(**parameters):
    chosen = submitit.AutoExecutor(folder="logs")
    assert chosen.cluster == "slurm"
    chosen.update_parameters(timeout_min=20, slurm_signal_delay_s=600, **parameters)
    return chosen


def final_state(job):
    while (state := job.watcher.get_state(job.job_id, mode="force")) in ("PENDING", "RUNNING"):
        time.sleep(0.2)
    return state


def functions():
    gang = executor(nodes=2, tasks_per_node=2, slurm_gpus_per_task=1, mem_gb=2).submit(place)
    places = gang.results()
    array = executor(slurm_array_parallelism=2).map_array(pow, range(5), [2] * 5)
    failing = executor().submit(divmod, 1, 0)
    results = {"places": places, "squares": [job.result() for job in array], "failure": str(failing.exception())}
    return json.dumps({**results, "states": [final_state(job) for job in (gang, array[3], failing)]})


def requeue():
    return executor().submit(Counter()).result()


if __name__ == "__main__":
    print(functions() if sys.argv[1] == "functions" else requeue())
