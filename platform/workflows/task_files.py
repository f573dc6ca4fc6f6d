"""What a client finds out from the files that tasks name, before a workflow is submitted or simulated."""

from contextlib import suppress
from pathlib import Path

from msgspec import structs

from duetto.platform.units import Bytes
from duetto.platform.workflows.spec import Task, Workflow
from duetto.platform.workflows.task_cache import TaskFiles, files_under


def with_file_sizes(workflow: Workflow, directory: Path) -> Workflow:
    """An output of no stated size takes that of the file from an earlier run, if there is one.

    Paths under the directory become relative, so that two spellings of one file give an edge.
    """

    def relative(name: str) -> str:
        return str(Path(name).relative_to(directory)) if Path(name).is_relative_to(directory) else name

    def size_of(name: str) -> int:
        with suppress(OSError, ValueError):
            return sum(file.stat().st_size for file in files_under(directory / name))
        return 0

    def resolved(task: Task) -> Task:
        if not task.inputs and not task.outputs:
            return task
        outputs = {relative(name): Bytes(size or size_of(name)) for name, size in task.output_sizes.items()}
        return structs.replace(task, inputs=tuple(map(relative, task.input_files)), outputs=outputs)

    if not any(task.inputs or task.outputs for task in workflow.tasks):
        return workflow
    return Workflow(tuple(map(resolved, workflow.tasks)), workflow.name)


def up_to_date_tasks(workflow: Workflow, directory: Path) -> list[str]:
    return [task.name for task in workflow.tasks if task.outputs and TaskFiles.of(task, directory).is_up_to_date()]
