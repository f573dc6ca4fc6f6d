"""What the recorded cases cannot show: terminals, signals, limits, and the places where Duetto differs from Slurm."""

import signal
import time

import pytest

from tests.support.service import eventually
from tests.support.terminal import Terminal

pytestmark = pytest.mark.usefixtures("only_if_slow")

ENDS_AFTER_THE_SIGNAL = """
import subprocess, sys
from duetto import Client, cli, slurm
import duetto.cli.main, duetto.slurm.main
child = subprocess.Popen(["sleep", "600"])
Client.close = lambda self: child.wait()
sys.argv.pop(0)
cli.main.main() if sys.argv[0] == "duetto" else slurm.main.main(sys.argv[0])
"""
COUNTS_SIGNALS = """
import os, signal, time
from pathlib import Path
def note(number, _):
    with open("signals", "a") as file:
        print(os.environ["SLURM_PROCID"], signal.Signals(number).name, file=file)
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, note)
Path("ready" + os.environ["SLURM_PROCID"]).write_text(os.environ["SLURM_JOB_ID"])
while not Path("leave").exists():
    time.sleep(0.05)
"""


def start_counting(slurm):
    (slurm.folder / "count.py").write_text(COUNTS_SIGNALS)
    return lambda: int(eventually(lambda: slurm.text("ready0") and slurm.text("ready1")))


def signals(slurm):
    return sorted(slurm.text("signals").splitlines())


def test_users_text_stays_text(slurm, client):
    name = "a/../$(touch b) {id} %j\n\x1b[2J"
    slurm.run("sbatch", "-W", "-J", name, "-o", "%x.out", "--wrap", 'srun -o "%x.%t" printenv SLURM_JOB_NAME')
    safe = name.replace("/", "_")
    assert {path.name for path in slurm.folder.iterdir()} == {f"{safe}.out", f"{safe}.0"}
    assert slurm.text(f"{safe}.0") == f"{name}\n"
    (job,) = client.jobs(name=name)
    for words in (["sacct", "-nXP", "-o", "JobName"], ["squeue", "-h", "-t", "all", "-o", "%j"]):
        assert slurm.run(*words, "-j", job.id).stdout == "a/../$(touch b) {id} %j\\n\\x1b[2J\n"


def test_exported_functions_and_removed_variables_reach_tasks(slurm, client):
    script = "unset GONE; srun bash -c 'module; echo \"[$GONE$RANK$MASTER_ADDR$PET_NPROC_PER_NODE]\"; yes | head -1'"
    (slurm.folder / "job.sh").write_text(f"#!/bin/bash\n{script}")
    slurm.run("bash", "-c", "module() { echo loaded; }; export -f module; GONE=1 sbatch -W -N2 -o out job.sh")
    assert sorted(slurm.text().split()) == ["[]", "[]", "loaded", "loaded", "y", "y"]


def test_a_job_submitted_by_a_job_has_none_of_its_variables(slurm, client):
    inner = "sbatch -QW -o inner --wrap 'echo $SLURM_JOB_NAME [$SLURM_NTASKS$SLURM_ARRAY_TASK_ID]; srun echo task'"
    client.wait(slurm.submit(inner, "--array", 5, "--ntasks", 3, "-J", "outer"))
    assert slurm.text("inner") == "wrap []\ntask\n", slurm.text()


def test_a_job_that_reaches_its_limit_gives_each_task_one_sigterm(slurm, client):
    ready = start_counting(slurm)
    job = slurm.submit("srun python count.py", "-N2", "--time", 10)
    ready()
    client.update(job, time_limit=time.time() - client.status(job).started + 3)
    eventually(lambda: len(signals(slurm)) >= 2)
    (slurm.folder / "leave").touch()
    client.wait(job)
    assert signals(slurm) == ["0 SIGTERM", "1 SIGTERM"]
    assert slurm.run("sacct", "-nP", "-o", "State", "-j", job).stdout.split() == ["TIMEOUT", "CANCELLED"]


def test_srun_passes_on_signals_and_its_job_ends_when_it_is_killed(slurm, client):
    ready = start_counting(slurm)
    with slurm.popen(["srun", "-N2", "python", "count.py"]) as srun:
        try:
            job = ready()
            srun.send_signal(signal.SIGUSR1)
            eventually(lambda: signals(slurm) == ["0 SIGUSR1", "1 SIGUSR1"])
        finally:
            srun.kill()
    (slurm.folder / "leave").touch()
    assert client.wait(job, timeout=200)[0].state == "failed"


def test_an_interrupt_cancels_a_job_that_srun_waits_for(slurm, client):
    default_interrupt = ["env", "--default-signal=INT"]
    with slurm.popen([*default_interrupt, "srun", "--hold", "true"]) as srun:
        job = int(srun.stderr.readline().split()[2])
        srun.send_signal(signal.SIGINT)
        assert srun.wait(120) == 130
    assert client.status(job).state == "cancelled"
    assert "Unable to allocate resources" in slurm.run("srun", "--hold", "--immediate", "true", status=1).stderr


def test_srun_gives_a_shell_a_terminal(slurm, client):
    words = ["srun", "--pty", "-w", "node2", "--gres", "gpu:1", "bash", "--norc"]
    with Terminal(words, (30, 100), env=slurm.env, cwd=slurm.folder) as terminal:
        terminal.type(
            'echo "<$(stty size) $SLURMD_NODENAME $SLURM_JOB_ID $(srun printenv SLURM_STEP_GPUS </dev/null)>"\n'
        )
        job = terminal.expect(r"<30 100 node2 (\d+) 0>")[1]
        terminal.type("exit 5\n")
        assert terminal.wait() == 5
        assert terminal.modes() == terminal.first_modes
    assert client.status(job).exit_code == 5


def test_salloc_runs_a_shell_here_and_says_when_its_job_is_revoked(slurm, client):
    with Terminal(["salloc", "-N2"], env={**slurm.env, "SHELL": "/bin/sh"}, cwd=slurm.folder) as terminal:
        job = terminal.expect(r"Granted job allocation (\d+)")[1]
        terminal.type('srun -N1 -n1 -r1 sh -c \'echo "<$SLURMD_NODENAME>"\' </dev/null; echo "<$?>"\n')
        terminal.expect(r"<node2>\s+<0>")
        client.cancel(job)
        terminal.expect("has been revoked")
        terminal.type("exit 0\n")
        assert terminal.wait() == 0


def test_srun_joins_a_job_by_its_id(slurm):
    job = slurm.run("salloc", "--no-shell", "-N2", "--gpus-per-node=2").stderr.split()[-1]
    printed = slurm.run("srun", "--jobid", job, "-l", "sh", "-c", "echo $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES").stdout
    assert sorted(printed.splitlines()) == [f"0: {job} 0,1", f"1: {job} 0,1"]


def test_the_administrators_switch_needs_both_requeue_and_signal(slurm, client):
    choices = (["--requeue", "--signal=USR1@90"], ["--requeue"], ["--signal=USR1@90"], ["--no-requeue"])
    jobs = [client.status(slurm.submit("true", "--hold", *options)) for options in choices]
    assert [job.resumable for job in jobs] == [True, False, False, False]
    assert [(job.retries, job.retry_lost_only) for job in jobs] == [(5, True)] * 3 + [(0, False)]
    assert "--no-requeue" in slurm.run("scontrol", "requeue", jobs[3].id, status=1).stderr


def test_a_job_that_the_switch_made_resumable_is_moved_by_its_own_signal(slurm, client):
    """Its task saves, asks to be requeued and waits to be ended, as Lightning does."""
    (slurm.folder / "task.sh").write_text("""
        trap 'echo $SLURMD_NODENAME >saved; scontrol requeue $SLURM_JOB_ID' USR1
        [ -e saved ] && exec echo "from $(cat saved) to $SLURMD_NODENAME, restart $SLURM_RESTART_COUNT"
        echo 1 2 >$DUETTO_PROGRESS  # The tests' policy moves a job that has come this far.
        while true; do sleep 0.1; done
    """)
    job = slurm.submit("srun bash task.sh", "--requeue", "--signal=USR1@3000")
    client.wait(job, timeout=200)
    assert [attempt.outcome for attempt in client.status(job).history] == ["stopped", "succeeded"]
    assert slurm.text() == "from node1 to node2, restart 1\n"


@pytest.mark.parametrize(
    "command",
    [
        "scontrol requeuehold",
        "scancel",
        "scancel --full --signal=USR1",
        "duetto requeue --hold",
        "duetto cancel",
        "duetto signal --to all USR1",
    ],
)
def test_a_command_that_signals_its_own_job_succeeds(slurm, command):
    (slurm.folder / "slow.py").write_text(ENDS_AFTER_THE_SIGNAL)
    slurm.submit(f"trap : TERM USR1; python slow.py {command} $SLURM_JOB_ID; echo $? >status")
    assert eventually(lambda: slurm.text("status")) == "0\n", slurm.text()


def test_squeue_fails_for_a_job_that_ended_long_ago(slurm, client):
    client.wait(job := slurm.submit("true"))
    later = "from duetto.slurm import main, squeue; squeue.RECENT_SECONDS = 0; main.main('squeue')"
    assert "Invalid job id" in slurm.run("python", "-c", later, "-j", job, status=1).stderr


def test_options_become_the_jobs_request(slurm, client):
    options = ["--nice=5", "-x", "node1", "-p", "small", "--mem=0", "--gres=gpu:V100:2", "--mail-type=END,FAIL", "-H"]
    result = slurm.run("sbatch", "--parsable", *options, "--wrap", "true")
    job = client.status(result.stdout)
    assert "warning: no mail will be sent" in result.stderr
    assert (job.priority, job.held) == (-5, True)
    wanted = {"labels": {"partition": "small"}, "excluded_hosts": ["node1"], "memory": 16 << 30, "gpus": 2}
    assert {key: job.resources[key] for key in wanted} == wanted
    slurm.run("scontrol", "update", f"JobId={job.id}", "Partition=all", "ExcNodeList=", "Features=fast", "JobName=new")
    slurm.run("scontrol", "release", job.id)
    assert [share.node for share in client.wait(job.id)[0].allocation] == ["node1"]


def test_what_is_refused_queues_nothing(slurm, client):
    before = list(client.jobs(newest_first=True, limit=1))
    for words, cause in [
        (["sbatch", "--licenses=matlab", "--wrap", "true"], "--licenses is not supported"),
        (["sbatch", "-d", "afterok:1?afterok:2", "--wrap", "true"], "neither alternatives nor delays"),
        (["sbatch", "-d", "afterok:999999", "--wrap", "true"], "999999"),
        (["sbatch", "-a", "5-1", "--wrap", "true"], "ends before it begins"),
        (["sbatch", "-N1", ":", "-N1", "job.sh"], "heterogeneous"),
        (["srun", "--mpi=pmix", "-n2", "true"], "no PMI server"),
        (["srun", "--jobid", "999999", "true"], "Invalid job id"),
        (["sbatch", "--propagate=FILES", "--wrap", "true"], "not the name of a limit"),
        (["scontrol", "write", "batch_script", "20"], "only inside that job"),
        (["scancel", "--user="], "--user is empty"),
        (["scancel", "20.0"], "is a step"),
        (["scontrol", "suspend", "20"], "'suspend' is not supported"),
    ]:
        assert cause in slurm.run(*words, status=1).stderr
    assert "would use 2 nodes" in slurm.run("sbatch", "--test-only", "-n20", "--wrap", "true").stderr
    assert list(client.jobs(newest_first=True, limit=1)) == before


def test_scontrol_drains_a_node_and_sinfo_says_why(slurm):
    as_admin = {"DUETTO_TOKEN": slurm.service.token}
    slurm.run("scontrol", "update", "NodeName=node[1]", "State=DRAIN", "Reason=new fan", env=as_admin)
    try:
        assert slurm.run("sinfo", "-hR", "-o", "%N %t %E").stdout == "node1 drain new fan\n"
    finally:
        slurm.run("scontrol", "update", "NodeName=node1", "State=RESUME", env=as_admin)
    assert slurm.run("sinfo", "-h", "-o", "%D %t").stdout == "2 idle\n"
