"""`scontrol`: shows and changes jobs and nodes. Scripts call `show hostnames` most, so that loads no client."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from duetto.slurm import VERSION, launch
from duetto.slurm.messages import CommandError
from duetto.slurm.parsing import Parser
from duetto.slurm.ranges import expanded, host_order, hosts_text

PARSER = Parser(
    """[OPTIONS] COMMAND
  show job [ID] | node [NODES] | partition [NAME] | config | hostnames [LIST] | hostlist LIST | hostlistsorted LIST
  hold IDS | release IDS | requeue IDS | requeuehold IDS
  update JobId=ID FIELD=VALUE... | update NodeName=NODES State=DRAIN|RESUME [Reason=TEXT]
  write batch_script ID [FILE] | ping | version""",
    "M:clusters|cluster= o:oneliner",
    "a:all d:details federation F:future hide local Q:quiet sibling v:verbose",
    {"json=? yaml=?": "use `duetto status --json` or `duetto nodes --json`", "u:uid=": "the token says who you are"},
)
_COMMANDS = ("show", "hold", "uhold", "release", "requeue", "requeuehold", "update", "write", "ping", "version")
_ENTITIES = ("jobs", "jobid", "nodes", "nodename", "partitions", "partitionname", "config", "hostnames", "hostlist")


def run(words: list[str]) -> None:
    options, others = PARSER.parse(words, mixed=True)
    PARSER.checked(options)
    if not others:
        raise CommandError("give a command, such as `show job ID`; there is no interactive mode")
    command, arguments = abbreviated(others[0], _COMMANDS), others[1:]
    entity = ""
    if command == "version":
        return print(VERSION)
    if command == "write":
        return _write_script(arguments)
    if command == "show":
        first, has_value, value = (arguments or [""])[0].partition("=")
        entity = abbreviated(first, (*_ENTITIES, "hostlistsorted", "reservations"))
        arguments = [value] * bool(has_value) + arguments[1:]
        if entity.startswith("host"):
            return _show_hosts(entity, " ".join(arguments))
        if entity == "reservations":
            return print("No reservations in the system")

    from duetto.client import Client
    from duetto.slurm import changes, records
    from duetto.slurm.cluster import check_cluster_name

    check_cluster_name(options)
    with Client() as client:
        if command == "show":
            records.show(client, entity, ",".join(arguments), one_line="oneliner" in options)
        elif command == "ping":
            print(f"Slurmctld(primary) at {client.info()['address']} is UP")
        elif command == "update":
            changes.update(client, arguments)
        else:
            changes.change_state(client, command, arguments)
    return None


def abbreviated(word: str, choices: Iterable[str]) -> str:
    """The first of the choices that begins with the word, which needs at least three letters."""
    choices = list(choices)
    for choice in choices:
        if len(word) >= 3 and choice.startswith(word.lower()):
            return choice
    raise CommandError(f"{word!r:.100} is not supported; choose from {', '.join(choices)}")


def _write_script(arguments: list[str]) -> None:
    what, job, name = [*arguments, "", "", ""][:3]
    abbreviated(what, ["batch_script"])
    script = Path(os.environ.get(launch.STEPS_FOLDER, os.devnull), launch.SCRIPT)
    if job != os.environ.get("SLURM_JOB_ID") or not script.exists():
        raise CommandError("write batch_script works only inside that job's own script")
    if name == "-":
        sys.stdout.buffer.write(script.read_bytes())
        return
    name = name or f"slurm-{job}.sh"
    try:
        Path(name).write_bytes(script.read_bytes())
    except OSError as error:
        raise CommandError(f"{name}: {error.strerror}") from error
    print(f"batch script for job {job} written to {name}")


def _show_hosts(entity: str, text: str) -> None:
    if entity == "hostnames":
        text = text or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST", "")
    elif text.startswith("/"):
        try:
            text = os.fsdecode(Path(text).read_bytes())
        except OSError as error:
            raise CommandError(f"{text}: {error.strerror}") from error
    if not (hosts := expanded(text)):
        raise CommandError("host list is empty")
    if entity == "hostnames":
        print("\n".join(hosts))
    else:
        print(hosts_text(sorted(hosts, key=host_order) if entity == "hostlistsorted" else hosts))
