"""Options, scripts and layouts, without a service."""

import os
import random
import re
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest

import duetto.slurm
from duetto import InputError
from duetto.slurm import sacct, scancel, scontrol, sinfo, squeue
from duetto.slurm.cluster import SlurmNode, satisfying
from duetto.slurm.file_names import filled, with_placeholders
from duetto.slurm.job_options import SALLOC, SBATCH, SRUN, merged
from duetto.slurm.layout import JobResources, Need, StepLayout, step_layout, task_gpus
from duetto.slurm.ranges import expanded, hosts_text
from duetto.slurm.script import directives, read_script
from duetto.slurm.shape import JobShape, job_shape
from duetto.slurm.submission import placement
from duetto.slurm.values import parse_moment, parse_time_limit
from tests.slurm.reference.cases import HERE

PARSERS = {"sbatch": SBATCH, "srun": SRUN, "salloc": SALLOC}
PARSERS |= {module.__name__.rpartition(".")[2]: module.PARSER for module in (squeue, sacct, sinfo, scancel, scontrol)}


def node(name, cpus=16, gpus=4, model="v100", **labels):
    devices = [{"kind": "gpu", "model": model, "count": gpus, "free": gpus}] if gpus else []
    fields = {"cpus": cpus, "free_cpus": cpus, "memory": 1 << 34, "free_memory": 1 << 34, "reason": "", "running": 0}
    return SlurmNode({"name": name, "devices": devices, "labels": labels, **fields})


NODES = [node("a", features="ib"), node("b", partition="long", rack="r1"), node("c", 64, 8, "a100"), node("d", 8, 0)]


def options(text, parser=SRUN):
    return parser.parse(text.split())[0]


@pytest.mark.parametrize("line", (HERE / "options.txt").read_text().splitlines(), ids=lambda line: line.split()[0])
def test_every_option_in_slurms_help_is_known(line):
    command, *names = line.split()
    assert len(names) > 10
    assert [name for name in names if not PARSERS[command].knows(name.removeprefix("--"))] == []


def test_every_option_that_is_said_to_be_used_is_looked_up():
    source = "".join(path.read_text() for path in Path(duetto.slurm.__file__).parent.glob("*.py"))
    names = {option.name for parser in PARSERS.values() for option in parser.used}
    assert {name for name in names if f'"{name}"' not in source} == set()


@pytest.mark.parametrize("parser", PARSERS.values(), ids=PARSERS)
def test_a_refused_option_is_named(parser):
    for name in parser.refused:
        with pytest.raises(InputError, match=f"--{name} is not supported: ."):
            parser.checked(options(f"--{name}=1" if parser.takes_value(name) else f"--{name}", parser))


def test_a_later_source_replaces_an_alternative():
    assert merged({"mem": "1G", "requeue": ""}, {"mem-per-cpu": "5"}, {"no-requeue": ""}) == {
        "mem-per-cpu": "5",
        "no-requeue": "",
    }


def test_the_recorded_time_limits_are_read_as_slurm_read_them():
    answers = re.findall(r"^--time (\S+) --wrap true -> ([\d:-]+)$", (HERE / "answers.txt").read_text(), re.MULTILINE)
    assert len(answers) == 8
    for text, answer in answers:
        parts = [int(part) for part in reversed(re.split("[:-]", answer))]
        assert parse_time_limit(text) == sum(map(int.__mul__, parts, (1, 60, 3600, 86400)))


def test_moments():
    assert parse_moment("2031-01-05T08:30", "begin") == datetime(2031, 1, 5, 8, 30).timestamp()
    assert parse_moment("01/05/31-4:30pm", "begin") == datetime(2031, 1, 5, 16, 30).timestamp()
    before = time.time()
    assert before - 1 <= parse_moment("now+2hours", "begin") - 7200 <= time.time() + 1
    assert before - 1 <= parse_moment("teatime", "begin") <= time.time() + 25 * 3600
    for text in ("", "soon", "25:00", "now+1fortnight", "2031-13-01"):
        with pytest.raises(InputError, match="Invalid --begin"):
            parse_moment(text, "begin")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"#!/bin/sh\r\n#SBATCH -N2\r\n", "DOS line breaks"),
        (b"#!/bin/sh\r#SBATCH -N2\r", "DOS line breaks"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte order mark"),
        ("#!/bin/sh\n#SBATCH \N{EN DASH}N2\n".encode(), r"Invalid directive.*u2013"),
        (b"#!/bin/sh\n#SBATCH -N1\n#SBATCH hetjob\n", "heterogeneous"),
        (b"#!/bin/sh\n" + b"x" * (4 << 20), "limit of 4 MiB"),
    ],
    ids=range(6),
)
def test_a_script_that_cannot_be_read_names_the_cause(tmp_path, content, cause):
    (tmp_path / "job.sh").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        directives(read_script(str(tmp_path / "job.sh")))


def test_lines_that_are_not_read_get_a_warning(capsys):
    script = b"#!/bin/sh\n#PBS -l nodes=2\n#SBATCH -J caf\xe9 # \xff\nmodule load x\n#SBATCH --gres=gpu:1\n"
    assert directives(script) == {"job-name": os.fsdecode(b"caf\xe9")}
    assert re.findall(r"line (\d) is ignored", capsys.readouterr().err) == ["5", "2"]


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("-n 64", JobShape(1, 64, 64, 0, 0, 0, None)),
        ("-n 6 --gpus-per-task v100:1", JobShape(2, 6, 3, 0, 3, 0, "v100")),
        ("-G 12 --cpus-per-gpu 2 --mem-per-gpu 1G", JobShape(3, None, 8, 4096, 4, 0, None)),
        ("-N 2 --gres gpu:2 --ntasks-per-gpu 2 --mem-per-cpu 10", JobShape(2, 8, 4, 40, 2, 0, None)),
        ("-N 2 -n 2 --tasks-per-node 4 -c 3", JobShape(2, 2, 3, 0, 0, 0, None)),
        ("--gres gpu:a100 --exclusive --mem 0", JobShape(1, None, 64, 0, 1, 0, "a100")),
        ("-c 12 --exclusive", JobShape(1, None, 16, 0, 4, 0, None)),
        ("-n 100 -O", JobShape(1, 100, 1, 0, 0, 0, None)),
    ],
)
def test_a_job_takes_the_fewest_nodes_that_hold_it(text, shape):
    assert job_shape(options(text), NODES, 0) == shape


def test_constraints():
    for text, names in {"gpu": "abc", "A100|ib": "ac", "(a100|rack=r1)&gpu": "bc", "v100,ib": "a"}.items():
        assert satisfying(NODES, text) == set(names)
    for text in ("(ib", "ib)", "ib&", "|", "(" * 5000, "none", "ib*2"):
        with pytest.raises(InputError):
            satisfying(NODES, text)


def test_any_partition_is_the_whole_cluster_until_nodes_are_labelled(capsys):
    nodes, _, where = placement({"partition": "gpu"}, NODES[2:])
    assert (nodes, where["labels"], where["hosts"]) == (NODES[2:], {}, [])
    assert "stands for the whole cluster" in capsys.readouterr().err
    with pytest.raises(InputError, match="invalid partition specified: gpu; choose from all, long"):
        placement({"partition": "gpu"}, NODES)
    labelled = [node("a", partition="x"), node("b", **{"partition": "y", "partition.2": "x"}), node("c")]
    assert placement({"partition": "x"}, labelled)[2]["hosts"] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "needs"),
    [
        ("", [Need(2, 8, 2)] * 2),
        ("--ntasks-per-node 1", [Need(1, 4, 1)] * 2),
        ("-N 1", [Need(2, 8, 2)]),
        ("-N 1 -n 1 -w b --gres gpu:2", [Need(1, 4, 2)]),
        ("-n 16 --gres none", [Need(8, 8, 0)] * 2),
    ],
)
def test_a_step_takes_from_the_job_what_its_options_leave_open(text, needs):
    job = {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2", "SLURM_CPUS_PER_TASK": "4", "SLURM_GPUS_PER_TASK": "1"}
    assert step_layout(options(text), JobResources(["a", "b"], 8, 2), job).needs == needs


def test_gpu_binding():
    expected = {
        "none": [[4, 5, 6, 7]] * 3,
        "single:2": [[4], [4], [5]],
        "verbose,per_task:2": [[4, 5], [6, 7], [4, 5]],
        "map_gpu:3*2,0": [[7], [7], [4]],
        "mask_gpu:0x3,c": [[4, 5], [6, 7], [4, 5]],
    }
    for binding, gpus in expected.items():
        assert [task_gpus(binding, StepLayout([], [], [], None, None), [4, 5, 6, 7], rank) for rank in range(3)] == gpus


def test_file_names():
    assert with_placeholders("{x}/%3j-%2t-%a-%%j-%z", is_array=False) == "{{x}}/{id:03}-00-4294967294-%j-%z"
    assert with_placeholders("a\\b%j", is_array=True) == "ab%j"
    assert filled("%x-%4s", {"x": "../%s", "s": 7}) == ".._%s-0007"


def test_a_list_of_hosts_expands_to_the_same_hosts_in_the_same_order():
    draw = random.Random(0)
    for _ in range(300):
        names = [draw.choice(["n", "gpu-", "r1n"]) + draw.choice(["", "{}", "{:02}"]) for _ in range(12)]
        hosts = list(dict.fromkeys(name.format(draw.randrange(7, 12)) for name in sorted(names)))
        assert expanded(hosts_text(hosts)) == hosts


def test_the_commands_that_tools_poll_load_nothing_heavy():
    names = ("squeue", "sacct", "sinfo", "scancel", "scontrol", "records", "changes")
    code = f"""
import importlib, sys, duetto.slurm.main
sys.modules["duetto.slurm.probe"] = sys.modules[__name__]
def run(_):
    for name in {names}:
        importlib.import_module("duetto.slurm." + name)
    print(*sys.modules)
    import asyncio
    asyncio.run(asyncio.sleep(0))  # It still works if something does use it.
duetto.slurm.main.main("probe")
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "grpc" in loaded
    assert not loaded & {"typer", "rich", "numpy", "ray", "msgspec", "yaml", "asyncio.events"}
