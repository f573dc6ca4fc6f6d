"""Reads a workflow from our YAML or from WfFormat JSON, told apart by content."""

import contextlib
import json
import re
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from duetto.platform.errors import InputError
from duetto.platform.formats.documents import parse_yaml, read_bytes, validate
from duetto.platform.topology import NonNegative
from duetto.platform.workflows.spec import Workflow


class _WfCommand(Struct):
    program: str = ""
    arguments: tuple[str, ...] = ()


class _WfRecord(Struct, rename="camel"):
    id: str
    runtime_in_seconds: NonNegative | None = None
    core_count: Annotated[float, Meta(ge=0, le=100_000)] = 1
    command: _WfCommand | None = None


class _WfExecution(Struct):
    tasks: tuple[_WfRecord, ...] = ()


class _WfTask(Struct, rename="camel"):
    id: str
    name: str = ""
    parents: tuple[str, ...] = ()
    children: tuple[str, ...] = ()
    input_files: frozenset[str] = frozenset()
    output_files: frozenset[str] = frozenset()


class _WfFile(Struct, rename="camel"):
    id: str
    size_in_bytes: NonNegative


class _WfSpecification(Struct):
    tasks: tuple[_WfTask, ...]
    files: tuple[_WfFile, ...] = ()


class _WfBody(Struct):
    specification: _WfSpecification
    execution: _WfExecution | None = None


class _WfInstance(Struct):
    """The parts of WfFormat 1.5 that bear on scheduling."""

    workflow: _WfBody


def read_workflow(path: Path) -> Workflow:
    """The workflow in the file; unless it names itself, it is named after the file."""
    data = None
    with contextlib.suppress(ValueError, RecursionError):  # YAML would take a hundred times as long over large JSON
        data = json.loads(read_bytes(path))
    data = data or parse_yaml(path)
    if data is None:
        raise InputError(f"{path}: the file is empty")
    if isinstance(data, dict):
        if "workflow" in data:
            data = {"tasks": _wfformat_tasks(validate(data, _WfInstance, path).workflow, path)}
        data = {"name": path.stem, **data}
    return validate(data, Workflow, path)


def parse_workflow(document: str) -> Workflow:
    """The workflow in the JSON text that a client sends and the store keeps."""
    try:
        return validate(json.loads(document), Workflow, "the workflow")
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"the workflow is not valid JSON: {error}") from error


def _wfformat_tasks(body: _WfBody, path: Path) -> list[dict[str, Any]]:
    tasks = {task.id: task for task in body.specification.tasks}
    records = {record.id: record for record in (body.execution or _WfExecution()).tasks}
    sizes = {file.id: file.size_in_bytes for file in body.specification.files}
    parents = {task.id: list(task.parents) for task in tasks.values()}
    for task in tasks.values():
        for child in task.children:
            if child not in tasks:
                raise InputError(f"{path}: task {task.id!r} has the child {child!r}, which is not in the workflow")
            parents[child].append(task.id)

    def carried(parent: str, child: _WfTask) -> float:
        written = tasks[parent].output_files if parent in tasks else frozenset()
        return sum(sizes.get(file, 0) for file in written & child.input_files)

    def convert(task: _WfTask) -> dict[str, Any]:
        record = records.get(task.id) or _WfRecord(task.id)
        command = record.command or _WfCommand()
        is_script = any(char.isspace() for char in command.program)  # Nextflow records whole scripts as the program
        argv = [command.program, *command.arguments] if command.program else []
        kernel = re.sub(r"_(ID)?\d+$", "", task.name) if is_script or not argv else command.program
        return {
            "name": task.id,
            "after": {parent: carried(parent, task) for parent in parents[task.id]},
            "kernel": kernel[:255] or None,
            "cpus": max(1, round(record.core_count)),
            "cpu": {"command": " ".join(argv) if is_script else argv, "estimate": record.runtime_in_seconds},
        }

    return [convert(task) for task in body.specification.tasks]
