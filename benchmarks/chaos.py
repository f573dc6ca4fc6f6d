"""Real jobs on three Ray nodes, through random faults, judged by the records that the jobs keep themselves.

python -m benchmarks.chaos [--jobs 2000] [--faults 50] [--seed 0]

The nodes are three `duetto` processes on this machine, on loopback; their GPUs and FPGAs are emulated. The
policy stops and moves resumable jobs at random.
"""

import argparse
import random
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import yaml

from tests.support.nodes import JoinedNode
from tests.support.service import Service, eventually

JOB = Path(__file__).with_name("chaos_job.sh")
KINDS = {"plain": 56, "resumes": 12, "detaches": 12, "fails": 5, "flaky": 7, "overruns": 4, "cancelled": 4}
ENDINGS = {"fails": "failed", "overruns": "timed_out", "cancelled": "cancelled"}
SHAPES = [{}, {}, {"gpus": 1}, {"gpus": 1}, {"gpus": 0.5}, {"gpus": 2}, {"fpgas": 1}, {"gpus": 1, "nodes": 2}]
LOST_AFTER = 15


def processes_with(variable, value):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable, "").startswith(str(value)):
                found.append(process)
    return found


def each(processes, action):
    """Whether there was any."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)
    return bool(processes)


class Faults:
    """Each method is one kind of fault, and says whether it found something to hit."""

    def __init__(self, service, nodes, chance):
        self._service, self._nodes, self._chance = service, nodes, chance

    def kill_the_service(self):
        self._service.kill()
        return self._service.start()

    def kill_the_scheduler(self):
        return each(self._service.processes("ray::Scheduler"), psutil.Process.kill)

    def kill_the_scheduler_during_a_stop(self):
        return self._a_job_is_stopping() and self.kill_the_scheduler()

    def kill_the_service_during_a_stop(self):
        return self._a_job_is_stopping() and self.kill_the_service()

    def kill_rays_head(self):
        return each(self._service.processes("gcs_server"), psutil.Process.kill)

    def kill_a_worker(self):
        return each(self._any_machine().processes("ray::Worker"), psutil.Process.kill)

    def kill_a_raylet(self):
        return each(self._any_machine().processes("raylet/raylet"), psutil.Process.kill)

    def kill_a_supervisor(self):
        return each(self._a_busy_supervisor()[:1], psutil.Process.kill)

    def kill_a_supervisor_and_its_guard(self):
        return each(self._a_busy_supervisor()[::-1], psutil.Process.kill)

    def kill_a_join_command(self):
        node = self._chance.choice(self._nodes)
        node.process.kill()
        node.process.wait()
        node.start()
        return True

    def reboot_a_node(self):
        node = self._chance.choice(self._nodes)
        each(self._all_of(node), psutil.Process.suspend)
        while each(self._all_of(node, but_for_join=True), psutil.Process.kill):
            time.sleep(0.05)
        node.process.kill()
        node.process.wait()
        for stamp in node.home.glob("nodes/*/boot"):
            stamp.write_text("1 an-earlier-boot")
        node.start()
        return True

    def freeze_a_node(self):
        frozen = self._all_of(self._chance.choice(self._nodes))
        each(frozen, psutil.Process.suspend)
        try:
            time.sleep(self._chance.choice([3, LOST_AFTER + 25]))
        finally:
            each(frozen, psutil.Process.resume)
        return True

    def _a_job_is_stopping(self):
        """Whether a job has had its signal, and has not yet saved its work."""
        records = (self._service.home.parent / "records").iterdir()
        recent = (path for path in records if time.time() - path.stat().st_mtime < 1)
        return any(path.read_text().endswith("signalled\n") for path in recent)

    def _any_machine(self):
        return self._chance.choice([self._service, *self._nodes])

    def _all_of(self, node, but_for_join=False):
        outside_ray = processes_with("DUETTO_NODE_HOME", node.home)
        living = [process for process in node.processes() if process.status() != psutil.STATUS_ZOMBIE]
        return [*{*living, *outside_ray}, *([] if but_for_join else [psutil.Process(node.process.pid)])]

    def _a_busy_supervisor(self):
        """The supervisor, then its guard."""
        jobs = processes_with("CHAOS_RUN", self._service.home.parent)
        for job in self._chance.sample(jobs, len(jobs)):
            with suppress(psutil.Error):
                pair = job.parents()[:2]
                if len(pair) == 2 and all("launch.launcher" in " ".join(half.cmdline()) for half in pair):
                    return pair
        return []


def inject(faults, kind):
    """Returns the kind of fault that was injected. If its target does not turn up, the service is killed instead."""
    deadline = time.monotonic() + 20
    while not getattr(faults, kind)():
        time.sleep(0.2)
        if time.monotonic() > deadline:
            kind = "kill_the_service"
    return kind


def submit(client, folder, numbers, chance):
    """One at a time, so that faults fall between a submission and its reply."""
    acknowledged = []
    for number in numbers:
        (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
        retries = 0 if kind in ("fails", "overruns") or (kind == "plain" and chance.random() < 0.2) else 5
        job = client.submit(
            ["sh", JOB, kind, f"{chance.choice([0.01, 0.2, 1, 3]) * chance.random():.3f}"],
            name=f"{kind}-{number}",
            cwd=folder,
            env={"CHAOS_RUN": str(folder)},
            retries=retries,
            retry_delay=0.1,
            time_limit=1 if kind == "overruns" else None,
            grace=5 if kind == "resumes" else 0.3,
            resumable=kind == "resumes",
            **chance.choice(SHAPES),
        )
        acknowledged.append((job, kind, retries))
        time.sleep(chance.random() * 0.1)
    client.cancel([job for job, kind, _ in acknowledged if kind == "cancelled"])
    return acknowledged


def submit_burst(client, folder, numbers, chance):
    """Identical short jobs that each fill a node, so that they go to the workers' prefetch queues."""
    job = {"command": ["sh", JOB, "plain", "0.1"], "cwd": folder, "env": {"CHAOS_RUN": str(folder)}, "retries": 5}
    shape = {"cpus": 8, "gpus": chance.choice([1, 4]), "retry_delay": 0.1}
    return [(job, "plain", 5) for job in client.submit_many([job | shape] * len(numbers))]


def judge(acknowledged, statuses, folder):
    """What went wrong, by kind."""
    records = defaultdict(dict)
    for path in (folder / "records").iterdir():
        job, attempt, rank = map(int, path.name.split("."))
        records[job][attempt, rank] = path.read_text().split()
    wrong = {name: [] for name in ("lost", "run twice", "devices shared", "ended wrongly")}
    wrong["run twice"] += (statuses.keys() | records.keys()) - {job for job, _, _ in acknowledged}
    for job, kind, retries in acknowledged:
        status, own = statuses.get(job), records[job]
        if not status or not status.done:
            wrong["lost"].append(job)
            continue
        history = {attempt.number: attempt.outcome for attempt in status.history}
        ran = {attempt for attempt, _ in own}
        earlier = [history.get(attempt) for attempt in ran - {max(history, default=0)}]
        failures = [outcome for outcome in earlier if (kind, outcome) != ("resumes", "stopped")]
        retried = set(failures) <= {"lost", "failed"} and len(failures) <= retries
        # A node that is cut off may still be running an attempt that was given up as lost.
        at_once = "lost" not in history.values() and any("at-once" in lines for lines in own.values())
        if not retried or at_once or any(lines.count("start") > 1 for lines in own.values()):
            wrong["run twice"].append(job)
        if any(line.startswith("shared") for lines in own.values() for line in lines):
            wrong["devices shared"].append(job)
        if not ends_as_it_should(status, kind, retries, own):
            wrong["ended wrongly"].append(job)
    return wrong


def ends_as_it_should(status, kind, retries, own):
    last = status.history[-1] if status.history else None
    if kind != "cancelled" and last and last.outcome == "lost":
        return status.state == "failed" and len(status.history) > retries
    if status.state != ENDINGS.get(kind, "succeeded"):
        return False
    exits = [own.get((last.number, rank), [""])[-1] for rank in range(len(last.allocation))] if last else []
    if status.state == "succeeded":
        return set(exits) == {"exit-0"}
    return status.state != "failed" or ("exit-3" in exits and status.exit_code == 3)


def start_cluster(stack, folder):
    devices = [{"kind": "gpu", "model": "v100", "count": 4}, {"kind": "fpga", "model": "u280", "count": 2}]
    declared = [{"name": name, "cpus": 8, "devices": devices} for name in (socket.gethostname(), "second", "third")]
    (folder / "topology.yaml").write_text(yaml.safe_dump({"nodes": declared}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        settings = [f"ray_port={probe.getsockname()[1]}", f"node.lost_after={LOST_AFTER}"]
    settings += ["--policy", "benchmarks.faults.stopping.RandomStops", "rules.resume.min_run=0.5s"]
    importable = {"PYTHONPATH": str(JOB.parents[1])}
    service = stack.enter_context(Service(folder, "--topology", folder / "topology.yaml", *settings, env=importable))
    return service, [stack.enter_context(JoinedNode(service, name)) for name in ("second", "third")]


def run(folder, jobs, faults, seed):
    chance, acknowledged, done = random.Random(seed), [], Counter()
    kinds = [name for name in vars(Faults) if not name.startswith("_")]
    plan = [kinds[number % len(kinds)] for number in range(faults)]
    chance.shuffle(plan)
    with ExitStack() as stack:
        service, nodes = start_cluster(stack, folder)
        client = stack.enter_context(service.client(patience=600))
        submitter, injector = stack.enter_context(ThreadPoolExecutor(1)), Faults(service, nodes, chance)
        for number, kind in enumerate(plan):
            if "supervisor" in kind or "stop" in kind:  # These need running jobs.
                eventually(lambda: has_recovered(client), 600)
            how, numbers = (
                submit_burst if number % 4 == 3 and "stop" not in kind else submit,
                range(number, jobs, faults),
            )
            batch = submitter.submit(how, client, folder, numbers, random.Random(chance.random()))
            time.sleep(chance.uniform(0.3, 2))
            injected = inject(injector, kind)
            done[injected] += 1
            acknowledged += batch.result()
            print(f"{number + 1}/{faults}: {injected.replace('_', ' ')}", file=sys.stderr)
            if chance.random() < 0.6:  # Otherwise the next fault falls during the recovery.
                eventually(lambda: has_recovered(client), 600)
        with suppress(AssertionError):  # A node stops its stale attempts when it is back.
            eventually(lambda: has_recovered(client) and not any(client.jobs(states=["pending", "running"])), 900)
        statuses = {job.id: client.status(job.id) for job in client.jobs()}
        left = processes_with("CHAOS_RUN", folder)
    with suppress(AssertionError):
        eventually(lambda: not processes_with("DUETTO_HOME", folder), 30)
    left = {*left, *processes_with("DUETTO_HOME", folder)}
    wrong = judge(acknowledged, statuses, folder) | {"processes left": [process.pid for process in left]}
    each(left, psutil.Process.kill)
    outcomes = Counter(attempt.outcome for status in statuses.values() for attempt in status.history)
    print(f"{len(acknowledged):,} jobs acknowledged, {done.total()} faults, seed {seed}")
    print("faults:  ", ", ".join(f"{kind.replace('_', ' ')} {count}" for kind, count in done.items()))
    print("attempts:", ", ".join(f"{outcome} {count:,}" for outcome, count in outcomes.most_common()))
    for what, which in wrong.items():
        print(f"{what + ':':16}{len(which)}", *which[:20])
    return not any(wrong.values())


def has_recovered(client):
    """Jobs here fail on purpose, which can get a sound node set aside, so that is undone."""
    time.sleep(0.3)
    nodes = client.nodes()
    for node in nodes:
        if node["state"] == "set_aside":
            client.resume(node["name"])
    return all(node["state"] == "up" for node in nodes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--jobs", 2000), ("--faults", 50), ("--seed", 0)):
        parser.add_argument(option, type=int, default=default)
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    for name in ("records", "locks"):
        (folder / name).mkdir()
    try:
        passed = run(folder, **vars(parser.parse_args()))
    except BaseException:
        each(processes_with("CHAOS_RUN", folder), psutil.Process.kill)
        raise
    if not passed:
        sys.exit(f"FAILED; the records and logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
