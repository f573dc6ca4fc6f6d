"""What `benchmarks.cgroups` runs in its guest, as root. It changes the machine that it runs on."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.cgroups import PASSED, PROJECT
from tests.support.setup_steps import setup_steps

UNIT = Path("/sys/fs/cgroup/system.slice/duetto.service")
HOME = Path("/home/ann")
QUEUE = Path("/var/lib/duetto")
WITHOUT_RAY = "without_ray" in Path("/proc/cmdline").read_text()
NODE_ALONE = f"""ExecStart=
ExecStart={sys.executable} -m benchmarks.cgroups_node
WorkingDirectory={PROJECT}
RuntimeDirectory=duetto
RuntimeDirectoryMode=777
"""
WAIT_UNTIL_READY = f"until {'[ -e /run/duetto/ready ]' if WITHOUT_RAY else 'duetto info'}; do sleep 2; done"
OUT_OF_MEMORY = "used more than its 100 MiB of memory"
# The guest has no GPU. NVML is stood in for, and no driver is behind the device files: opening one that is allowed
# fails with ENXIO, and opening one that is denied with EPERM.
NVML = """
from types import SimpleNamespace
class NVMLError(Exception): pass
def nvmlInit(): pass
def nvmlShutdown(): pass
def nvmlDeviceGetCount(): return 2
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetMinorNumber(index): return index
def nvmlDeviceGetUUID(index): return f"GPU-{index}"
def nvmlDeviceGetName(index): return "Tesla T4"
def nvmlDeviceGetHandleByUUID(uuid): return int(uuid[-1])
def nvmlDeviceGetUtilizationRates(index): return SimpleNamespace(gpu=40)
def __getattr__(name):
    def unsupported(*_): raise NVMLError
    return unsupported
"""
# An emulated processor is too slow for Ray's usual time-outs.
ENVIRONMENT = "PYTHONPATH=/opt/nvml RAY_worker_register_timeout_seconds=900 RAY_raylet_start_wait_time_s=600"
ENVIRONMENT += " RAY_health_check_failure_threshold=600 RAY_gcs_server_request_timeout_seconds=600"
# Each time that the file `ask` appears, it tries to pass its limits, and answers in the file `answer`.
PROBE = """
import errno, json, os, time
def attempt(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "done"
def write(path, text):
    os.write(os.open(path, os.O_WRONLY), text)
while True:
    while not os.path.exists("ask"):
        time.sleep(0.1)
    request = open("ask").read()
    os.remove("ask")
    if request == "allocate":
        block = b"x" * (300 << 20)
        time.sleep(600)
    own = "/sys/fs/cgroup" + open("/proc/self/cgroup").read().split("::")[1].strip()
    os.sched_setaffinity(0, range(os.cpu_count()))
    answer = {
        "cpus": len(os.sched_getaffinity(0)),
        "own gpu": os.environ["DUETTO_GPUS"],
        "gpus": [attempt(lambda: os.open(f"/dev/nvidia{number}", os.O_RDWR)) for number in (0, 1)],
        "null": attempt(lambda: write("/dev/null", b"x")),
        "raise": attempt(lambda: write(own + "/memory.max", b"max")),
        "leave": attempt(lambda: write(own + "/../service/cgroup.procs", b"0")),
        "cgroup": own,
    }
    json.dump(answer, open("answer.new", "w"))
    os.rename("answer.new", "answer")
"""
failures: list[str] = []


def shell(script: str, user: str = "root") -> str:
    command = ["bash", "-e", "-o", "pipefail", "-c", f"export DUETTO_HOME=/var/lib/duetto\n{script}"]
    result = subprocess.run(
        command if user == "root" else ["runuser", "-l", user, "-c", script], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{script}\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


def see(what: str, seen: object, expected: object) -> None:
    print(f"{'ok' if seen == expected else 'WRONG':6}{what}: {seen}")
    if seen != expected:
        failures.append(what)


def tell(request: str) -> None:
    (HOME / "ask.new").write_text(request)
    (HOME / "ask.new").rename(HOME / "ask")


def probe() -> dict[str, object]:
    tell("probe")
    while not (HOME / "answer").exists():
        time.sleep(0.2)
    answer: dict[str, object] = json.loads((HOME / "answer").read_text())
    (HOME / "answer").unlink()
    return answer


def start_probe(gpus: int) -> str:
    if WITHOUT_RAY:
        job = len(list(QUEUE.glob("job-*"))) + 1
        return shell(f"cd {QUEUE}; echo {gpus} >new; mv new job-{job}; echo {job}")
    options = "--cpus 1 --mem 100MiB" + f" --gpus {gpus}" * bool(gpus)
    return shell(f"duetto submit {options} -- {sys.executable} -S -c {shlex.quote(PROBE)}", "ann")


def allocate_too_much(job: str) -> dict[str, object]:
    tell("allocate")
    if WITHOUT_RAY:
        text = shell(f"until cat {QUEUE}/result-{job}; do sleep 2; done")
    else:
        text = shell(f"duetto wait {job} >&2; duetto status {job} --json", "ann")
    status: dict[str, object] = json.loads(text)
    return status


def kernel_kills() -> int:
    return int(dict(map(str.split, Path("/proc/vmstat").read_text().splitlines()))["oom_kill"])


def set_up() -> None:
    shell(f"ln -s {sys.prefix} /opt/duetto; ln -s /opt/duetto/bin/duetto /usr/local/bin/; useradd -m -s /bin/bash ann")
    shell("mknod -m 666 /dev/nvidia0 c 195 0; mknod -m 666 /dev/nvidia1 c 195 1")
    shell("mkdir -p /opt/nvml /etc/systemd/system/duetto.service.d")
    Path("/opt/nvml/pynvml.py").write_text(NVML)
    changes = f"[Service]\nEnvironment={ENVIRONMENT}\n" + NODE_ALONE * WITHOUT_RAY
    Path("/etc/systemd/system/duetto.service.d/trial.conf").write_text(changes)
    for step in setup_steps():
        if step.machines == "all" or (step.machines == "head" and not WITHOUT_RAY):
            print("$", step.script.splitlines()[-1])
            print(shell(step.script, step.user))
    if WITHOUT_RAY:
        shell(f"touch /etc/duetto/role; systemctl daemon-reload; systemctl start duetto; {WAIT_UNTIL_READY}")


def main() -> None:
    if "systemd.unit=trial.service" not in Path("/proc/cmdline").read_text():
        sys.exit("this runs only in the guest that `python -m benchmarks.cgroups` starts")
    print(f"Linux {os.uname().release}, {shell('systemctl --version').splitlines()[0]}")
    subprocess.Popen(["journalctl", "--follow", "--output=cat", "--unit=duetto"])
    set_up()
    roots = shell(f"xargs -n1 ps -o euid= -p < {UNIT}/service/cgroup.procs || true").split().count("0")
    see("processes of the service that are root", roots, 1)
    see("outside a job, the user opens a GPU", "No such device" in shell("cat /dev/nvidia1 2>&1 || :", "ann"), True)

    job = start_probe(gpus=1)
    first = probe()
    gpus = ["ENXIO" if str(number) == first["own gpu"] else "EPERM" for number in (0, 1)]
    see("the job has a cgroup in the unit's", Path(str(first["cgroup"])).parent, UNIT)
    see("CPUs of the 2 that it has after it asks for all", first["cpus"], 1)
    see("it opens its own GPU and the other", first["gpus"], gpus)
    see("it writes to /dev/null", first["null"], "done")
    see("it raises its memory limit", first["raise"], "EACCES")
    see("it leaves its cgroup", first["leave"], "EACCES")

    shell(f"systemctl restart duetto; {WAIT_UNTIL_READY}")
    after = probe()
    see("after a restart of the unit, its CPUs", after["cpus"], 1)
    see("after a restart of the unit, its GPUs", after["gpus"], gpus)
    kills, status = kernel_kills(), allocate_too_much(job)
    see("after a restart, 300 MiB end it", (status["reason"], status["attempts"]), (OUT_OF_MEMORY, 1))
    see("the kernel did that, not the supervisor", kernel_kills() > kills, False)
    see("its GPU's utilisation, as the stand-in gives it", round(float(str(status["gpu_utilization"])), 2), 0.4)

    job = start_probe(gpus=0)
    see("a job without GPUs opens them", probe()["gpus"], ["EPERM", "EPERM"])
    kills, status = kernel_kills(), allocate_too_much(job)
    see("300 MiB end a new job", status["reason"], OUT_OF_MEMORY)
    see("the kernel did that", kernel_kills() > kills, True)
    see("cgroups of jobs that are left", [path.name for path in UNIT.glob("job-*")], [])
    print(f"Did not hold: {failures}" if failures else PASSED)


if __name__ == "__main__":
    main()
