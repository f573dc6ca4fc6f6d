"""Workflows from Python: describe one, simulate it, or run it on the live queue."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from duetto.client import Client
from duetto.client.job_options import caller_context
from duetto.client.results import as_dict
from duetto.platform.api.errors import WaitTimeoutError
from duetto.platform.api.generated import workflows_pb2 as wpb
from duetto.platform.errors import InputError
from duetto.platform.formats.documents import as_plain_data, validate
from duetto.platform.topology import Topology
from duetto.platform.workflows.reading import parse_workflow, read_workflow
from duetto.platform.workflows.spec import Task, Variant, Workflow
from duetto.platform.workflows.task_files import up_to_date_tasks, with_file_sizes

if TYPE_CHECKING:
    from duetto.platform.workflows.planning import WorkflowPolicy

__all__ = ["Task", "Variant", "Workflow", "WorkflowClient", "load", "simulate"]

Source = Workflow | str | os.PathLike[str]

MAX_SIMULATED_TASKS = 1_000_000
_SERVICE = "/duetto.v1.Workflows/"
_PAGE = 1000


def load(source: Source) -> Workflow:
    """A checked workflow, from a YAML or WfFormat file, or from one built in Python with values such as `"90s"`."""
    if isinstance(source, Workflow):
        return validate(as_plain_data(source), Workflow, f"workflow {source.name!r}")
    return read_workflow(Path(source))


def simulate(
    workflows: Source | Sequence[Source],
    topology: Topology | str | Path = "local",
    policy: "str | WorkflowPolicy" = "symphony",
    *,
    count: int | None = None,
    interval: float = 0.0,
    seed: int = 0,
) -> dict[str, Any]:
    """What `duetto workflow simulate --json` prints.

    `count` workflows, taken in turn from those given, arrive at random, `interval` seconds apart on average.
    """
    from duetto.platform.formats.topologies import as_topology
    from duetto.platform.workflows.generator import spaced_stream
    from duetto.platform.workflows.simulation import WorkflowScenario, WorkflowSimulation
    from duetto.policies.workflows.loading import load_policy

    sources = [workflows] if isinstance(workflows, Workflow | str | os.PathLike) else workflows
    given = [with_file_sizes(load(source), Path.cwd()) for source in sources]
    count = len(given) if count is None else count
    if not given or count < len(given):
        raise InputError(f"the stream must hold each workflow given: the count must be at least {max(1, len(given))}")
    if count * sum(len(workflow.tasks) for workflow in given) > MAX_SIMULATED_TASKS * len(given):
        raise InputError(f"the stream has more than the limit of {MAX_SIMULATED_TASKS:,} tasks")
    if seed < 0 or not interval >= 0:
        raise InputError("neither the seed nor the interval can be negative")
    scenario = WorkflowScenario(spaced_stream(given, count, interval, seed), as_topology(topology), seed)
    chosen = load_policy(policy) if isinstance(policy, str) else policy
    return WorkflowSimulation(scenario, chosen).run().summary()


class WorkflowClient(Client):
    """A `Client` that also runs workflows. Statuses are dicts, as `duetto workflow status --json` prints them."""

    def submit_workflow(
        self,
        workflow: Source,
        *,
        policy: str = "symphony",
        priority: int = 0,
        idempotency_key: str | None = None,
        inherit_env: bool = True,
    ) -> int:
        """Its tasks run in this process's directory and environment. Returns its id once it is durable."""
        if abs(priority) >= 2**31:
            raise InputError(f"the priority {priority} is out of range")
        context = caller_context(inherit_env)
        request = wpb.SubmitWorkflowRequest(
            **_describe(workflow, Path(os.fsdecode(context.directory))),
            policy=str(Path(policy).absolute()) if policy.endswith(".safetensors") else policy,
            directory=context.directory,
            environment=context.environment,
            umask=context.umask if context.HasField("umask") else None,
            priority=priority,
            idempotency_key=idempotency_key or os.urandom(16).hex(),
        )
        return self._call(_SERVICE + "SubmitWorkflow", request, wpb.WorkflowId).id

    def workflow_status(self, workflow: int) -> dict[str, Any]:
        status = self._get(workflow, 0, _PAGE)
        for first in range(_PAGE, status.total, _PAGE):
            status.tasks.extend(self._get(workflow, first, _PAGE).tasks)
        return as_dict(status)

    def workflows(self) -> list[dict[str, Any]]:
        """All that are kept, oldest first, with no tasks listed."""
        found: list[wpb.Workflow] = []
        while not len(found) % _PAGE:
            request = wpb.ListWorkflowsRequest(after=found[-1].id if found else 0)
            if not (page := self._call(_SERVICE + "ListWorkflows", request, wpb.WorkflowList).workflows):
                break
            found += page
        return [as_dict(workflow) for workflow in found]

    def wait_for_workflow(self, workflow: int, timeout: float | None = None) -> dict[str, Any]:
        """Its status once it has ended. Raises `WaitTimeoutError`, a `TimeoutError`."""
        began = time.monotonic()
        while self._get(workflow, 0, 0).state == "running":
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                raise WaitTimeoutError(f"workflow {workflow} is still running after {timeout:g} s")
            time.sleep(min(1.0, 0.02 + waited / 10))
        return self.workflow_status(workflow)

    def cancel_workflow(self, workflow: int) -> None:
        self._call(_SERVICE + "CancelWorkflow", wpb.WorkflowId(id=_checked(workflow)), wpb.Workflow)

    def resume_workflow(self, workflow: int, revised: Source | None = None) -> Path | None:
        """Go on with a failed or cancelled workflow, as `revised` or else its own file now describes it.

        Tasks that succeeded run again only if their commands, files or ancestors have changed. Returns the file that
        was read. If there is none, the workflow goes on as it was last given.
        """
        source = self._call(_SERVICE + "GetWorkflowSource", wpb.WorkflowId(id=_checked(workflow)), wpb.WorkflowSource)
        if revised is None:
            file = Path(os.fsdecode(source.file))
            revised = file if os.path.isfile(file) else parse_workflow(source.document)  # noqa: PTH113
        revision = wpb.WorkflowRevision(id=workflow, **_describe(revised, Path(os.fsdecode(source.directory))))
        self._call(_SERVICE + "ReviseWorkflow", revision, wpb.Workflow, repeatable=False)
        return None if isinstance(revised, Workflow) else Path(revised)

    def utilization(self) -> list[dict[str, Any]]:
        """Every node's shared resources, each with the mean and deviation of its inferred utilisation."""
        reply = self._call(_SERVICE + "InferUtilization", wpb.UtilizationRequest(), wpb.UtilizationList)
        return [as_dict(resource) for resource in reply.resources]

    def _get(self, workflow: int, first: int, tasks: int) -> wpb.Workflow:
        request = wpb.GetWorkflowRequest(id=_checked(workflow), first_task=first, tasks=tasks)
        return self._call(_SERVICE + "GetWorkflow", request, wpb.Workflow)


def _describe(source: Source, directory: Path) -> dict[str, Any]:
    """The fields of a request that say what to run in this directory."""
    workflow = with_file_sizes(load(source), directory)
    is_file = not isinstance(source, Workflow) and Path(source).is_file()  # A pipe could not be read again.
    return {
        "document": json.dumps(as_plain_data(workflow)),
        "file": os.fsencode(Path(source).absolute()) if is_file else b"",  # type: ignore[arg-type]
        "up_to_date": up_to_date_tasks(workflow, directory),
    }


def _checked(workflow: int) -> int:
    if not 0 < workflow < 2**63:
        raise InputError(f"{workflow} is not a workflow's id")
    return workflow
