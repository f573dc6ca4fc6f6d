"""`duetto workflow`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from duetto.cli.options import TopologyOption
from duetto.cli.output import JsonFlag, print_json, print_table, printable
from duetto.cli.queueing import print_fields, time_text
from duetto.platform.formats.documents import as_plain_data
from duetto.platform.formats.outputs import check_outputs
from duetto.platform.units import format_duration, parse_duration
from duetto.workflows import WorkflowClient
from duetto.workflows import simulate as simulate_workflows

PANEL = "Workflows and models"

app = typer.Typer(help="Run or simulate task graphs, with a policy that picks each task's device.")

IdArgument = Annotated[int, typer.Argument(metavar="ID", help="A workflow's id.", show_default=False)]
PolicyOption = Annotated[
    str,
    typer.Option("--policy", "-p", help="symphony, critical-path, heft, eft, paragon, no-network, oracle, or a file."),
]
WaitFlag = Annotated[bool, typer.Option("--wait", help="Wait for the end; exit with 1 unless it succeeds.")]


@app.command()
def submit(
    file: Annotated[Path, typer.Argument(help="A workflow, in YAML or WfFormat JSON.", show_default=False)],
    policy: PolicyOption = "symphony",
    priority: Annotated[int, typer.Option(help="The priority of its jobs; higher goes first.")] = 0,
    wait: WaitFlag = False,
) -> None:
    """Queue a workflow, to run in this directory and environment. Prints its id."""
    with WorkflowClient() as client:
        workflow = client.submit_workflow(file, policy=policy, priority=priority)
        print(workflow, flush=True)
        if wait:
            _wait(client, workflow)


@app.command()
def status(
    workflow: Annotated[int | None, typer.Argument(metavar="[ID]", help="Without one, lists all.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a workflow and its tasks, or list all workflows."""
    with WorkflowClient() as client:
        found = client.workflows() if workflow is None else client.workflow_status(workflow)
    if as_json:
        print_json(found)
    elif isinstance(found, list):
        rows = (
            [it["id"], it["name"], it["user"], it["state"], _progress(it), time_text(it["submitted"])] for it in found
        )
        print_table(["ID", "NAME", "USER", "STATE", "SUCCEEDED", "SUBMITTED"], rows, right=["ID"])
    else:
        _print_status(found)


@app.command()
def cancel(workflow: IdArgument) -> None:
    """Cancel a workflow's jobs, and start no more."""
    with WorkflowClient() as client:
        client.cancel_workflow(workflow)


@app.command()
def resume(
    workflow: IdArgument,
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="By default, the one submitted.")] = None,
    wait: WaitFlag = False,
) -> None:
    """Go on with a failed or cancelled workflow as its file now stands, without repeating unchanged tasks."""
    with WorkflowClient() as client:
        if not client.resume_workflow(workflow, file):
            typer.echo(
                f"duetto: no file of workflow {workflow} was found, so its stored commands run; "
                f"to change them, use `duetto workflow resume {workflow} FILE`",
                err=True,
            )
        if wait:
            _wait(client, workflow)


@app.command("wait")
def wait_for(workflow: IdArgument) -> None:
    """Wait for a workflow to end; exit with 1 unless it succeeds."""
    with WorkflowClient() as client:
        _wait(client, workflow)


@app.command()
def simulate(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="YAML or WfFormat JSON.", show_default=False)],
    topology: TopologyOption = None,
    policy: PolicyOption = "symphony",
    count: Annotated[int | None, typer.Option(help="Workflows in the stream, taken from the files in turn.")] = None,
    interval: Annotated[str, typer.Option(help="The mean time between their random arrivals.")] = "0s",
    seed: Annotated[int, typer.Option(help="Draws the arrivals and the hidden contention.")] = 0,
    gantt: Annotated[Path | None, typer.Option(help="Draw the schedule, as PNG, SVG or PDF.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Simulate one workflow, or a stream of them. Needs no service."""
    check_outputs([gantt], [*files, topology, policy])
    if gantt:
        from duetto.platform.workflows.gantt import check_format, draw_gantt

        check_format(gantt)
    result = simulate_workflows(
        files, topology or "local", policy, count=count, interval=parse_duration(interval), seed=seed
    )
    if gantt:
        draw_gantt(result, f"{Path(policy).name} on {Path(topology or 'local').name}, simulated", gantt)
    if as_json:
        print_json(result)
        return
    print_fields(
        [
            (
                "simulated",
                f"{len(result['tasks']):,} tasks of {len(result['workflows']):,} workflow(s), under {policy}",
            ),
            ("makespan", format_duration(result["makespan"])),
            ("mean completion time", format_duration(result["mean_completion_time"])),
            (
                "tasks by device",
                ", ".join(f"{number:,} on {model}" for model, number in result["tasks_by_model"].items()),
            ),
        ]
    )


@app.command("import-hwloc")
def import_hwloc(
    file: Annotated[Path, typer.Argument(help="What `lstopo FILE.xml` wrote.", show_default=False)],
) -> None:
    """Print the topology of a machine, with its shared cores, memory buses and PCIe links."""
    from duetto.platform.workflows.hwloc import read_hwloc

    plain = json.loads(json.dumps(as_plain_data(read_hwloc(file))))  # YAML has no tuples
    print(yaml.safe_dump(plain, default_flow_style=None, sort_keys=False, width=120), end="")


def _wait(client: WorkflowClient, workflow: int) -> None:
    ended = client.wait_for_workflow(workflow)
    if ended["state"] != "succeeded":
        typer.echo(f"duetto: workflow {workflow} {ended['state']}: {printable(ended['reason'])}", err=True)
        raise typer.Exit(1)


def _progress(workflow: dict[str, Any]) -> str:
    return f"{workflow['succeeded']:,} of {workflow['total']:,}"


def _print_status(workflow: dict[str, Any]) -> None:
    fields = [(key, workflow[key]) for key in ("id", "name", "user", "policy", "state", "reason")]
    print_fields([*fields, ("succeeded", _progress(workflow)), ("submitted", time_text(workflow["submitted"]))])
    print()
    rows = []
    for task in workflow["tasks"]:
        took = format_duration(task["ended"] - task["started"]) if task["started"] and task["ended"] else ""
        rows.append(
            [task["name"], task["state"], task["job"] or "", task["node"], task["device"], took, task["reason"]]
        )
    print_table(["TASK", "STATE", "JOB", "NODE", "DEVICE", "TOOK", "NOTE"], rows, right=["JOB", "TOOK"])
