"""A workflow as its author describes it, in YAML or Python."""

import graphlib
import posixpath
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Annotated

from msgspec import Meta, field

from duetto.platform.errors import InputError
from duetto.platform.topology import DeviceKind, Document, Name
from duetto.platform.units import Bytes, Seconds

MAX_TASKS = 100_000
MAX_EDGES = 5_000_000
KINDS: tuple[DeviceKind, ...] = ("cpu", "gpu", "fpga")

SHELL = ("bash", "-e", "-o", "pipefail", "-c")
"""Runs a command that is given as text. The task fails if any line, or any part of a pipe, fails."""

Count = Annotated[int, Meta(ge=1, le=100_000)]
FileName = Annotated[str, Meta(min_length=1, max_length=4096)]


class Variant(Document, frozen=True):
    """How a task runs on one kind of device."""

    command: str | tuple[str, ...] = ()  # a simulation needs none
    estimate: Seconds | None = None  # at speed 1
    estimates: dict[Name, Seconds] = field(default_factory=dict)  # by model; without `estimate`, only these can run it
    bitstream: str | None = None
    count: Count = 1  # GPUs or FPGAs on each node
    cpus: Count | None = None  # on each node; by default the task's `cpus` for a CPU variant, and otherwise 1
    nodes: Count = 1

    @property
    def argv(self) -> tuple[str, ...]:
        return (*SHELL, self.command) if isinstance(self.command, str) and self.command else tuple(self.command)


class Task(Document, frozen=True):
    """One node of the graph. It runs once, on one of the kinds of device that it has a variant for."""

    name: Name
    after: Name | tuple[Name, ...] | dict[Name, Bytes] = ()  # parents, perhaps with the bytes read from each
    output: Bytes = Bytes(0)  # sent to every child for which no other size is known
    cpu: Variant | None = None
    gpu: Variant | None = None
    fpga: Variant | None = None
    kernel: Name | None = None  # tasks of one kernel are taken to load the machine alike
    cpus: Count = 1  # of the `cpu` variant
    memory: Bytes = Bytes(0)
    limit: Seconds | None = None
    retries: Annotated[int, Meta(ge=0, le=1000)] = 0
    inputs: FileName | tuple[FileName, ...] = ()  # files or folders that it reads
    outputs: FileName | tuple[FileName, ...] | dict[FileName, Bytes] = ()  # that it writes, perhaps with their sizes

    def __post_init__(self) -> None:
        if not self.variants:
            raise InputError(f"no device can run task {self.name!r}: give it a cpu, gpu or fpga variant")
        if any(variant.bitstream for kind, variant in self.variants.items() if kind != "fpga"):
            raise InputError(f"task {self.name!r}: only an fpga variant has a bitstream")
        if self.cpu and self.cpu.count != 1:
            raise InputError(f"task {self.name!r}: `count` is for GPUs and FPGAs; a cpu variant takes `cpus`")
        if both := self.output_sizes.keys() & self.input_files:
            raise InputError(f"task {self.name!r} has {min(both)!r} among both its inputs and its outputs")

    @property
    def variants(self) -> dict[DeviceKind, Variant]:
        return {kind: variant for kind in KINDS if (variant := getattr(self, kind)) is not None}

    @property
    def parents(self) -> tuple[str, ...]:
        """Those named in `after`. `Workflow.edges` adds the tasks that write its inputs."""
        return (self.after,) if isinstance(self.after, str) else tuple(dict.fromkeys(self.after))

    @property
    def input_files(self) -> list[str]:
        names = (self.inputs,) if isinstance(self.inputs, str) else self.inputs
        return sorted(set(map(posixpath.normpath, names)))

    @property
    def output_sizes(self) -> dict[str, int]:
        """By file. A size that is not known is 0."""
        if isinstance(self.outputs, dict):
            return {posixpath.normpath(name): size for name, size in self.outputs.items()}
        names = (self.outputs,) if isinstance(self.outputs, str) else self.outputs
        return dict.fromkeys(map(posixpath.normpath, names), 0)

    def bytes_from(self, parent: "Task") -> int:
        """What `after` or the parent's `output` says that it reads from that parent."""
        return self.after.get(parent.name, parent.output) if isinstance(self.after, dict) else parent.output


class Workflow(Document, frozen=True, dict=True):
    """Tasks that form a directed acyclic graph."""

    tasks: Annotated[tuple[Task, ...], Meta(min_length=1, max_length=MAX_TASKS)]
    name: Name = "workflow"

    def __post_init__(self) -> None:
        names = Counter(task.name for task in self.tasks)
        for task in self.tasks:
            if names[task.name] > 1:
                raise InputError(f"{names[task.name]} tasks are named {task.name!r}")
            for parent in task.parents:
                if parent not in names:
                    raise InputError(f"task {task.name!r} comes after {parent!r}, which is not in the workflow")
        self.order()

    @cached_property
    def edges(self) -> dict[str, dict[str, int]]:
        """For each task, its parents, with the bytes that it reads from each."""
        by_name, writers = {task.name: task for task in self.tasks}, _FileWriters(self.tasks)
        edges, total = {}, 0
        for task in self.tasks:
            sizes: Counter[str] = Counter(dict.fromkeys(task.parents, 0))
            for writer, size in {found[0]: found[1:] for found in writers.read_by(task)}.values():
                sizes[writer] += size
            stated = task.after if isinstance(task.after, dict) else {}
            edges[task.name] = {
                parent: stated.get(parent, size or by_name[parent].output) for parent, size in sizes.items()
            }
            if (total := total + len(sizes)) > MAX_EDGES:
                raise InputError(f"the workflow has more than the limit of {MAX_EDGES:,} edges")
        return edges

    def order(self) -> list[int]:
        """Indices of the tasks, parents first."""
        index = {task.name: number for number, task in enumerate(self.tasks)}
        graph = {index[name]: [index[parent] for parent in parents] for name, parents in self.edges.items()}
        try:
            return list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            cycle = " -> ".join(self.tasks[number].name for number in error.args[1])
            raise InputError(f"these tasks form a cycle: {cycle}") from None

    def done_with_ancestors(self, is_done: Callable[[Task], bool]) -> set[str]:
        """The names of the tasks that are done, and have no ancestor that is not."""
        done: set[str] = set()
        for task in map(self.tasks.__getitem__, self.order()):
            if done.issuperset(self.edges[task.name]) and is_done(task):
                done.add(task.name)
        return done


class _FileWriters:
    """Finds the outputs that an input is, lies inside, or contains."""

    def __init__(self, tasks: tuple[Task, ...]) -> None:
        self._outputs: dict[str, tuple[str, int]] = {}  # the task that writes each file, and the file's size
        self._inside: dict[str, list[str]] = {}  # the outputs under each folder
        for task in tasks:
            for file, size in task.output_sizes.items():
                if (writer := self._outputs.setdefault(file, (task.name, size))[0]) != task.name:
                    raise InputError(f"tasks {writer!r} and {task.name!r} both have the output {file!r}")
                for folder in _folders_above(file):
                    self._inside.setdefault(folder, []).append(file)

    def read_by(self, task: Task) -> Iterator[tuple[str, str, int]]:
        """Other tasks' outputs that the task reads, each with its writer and its size."""
        for name in task.input_files:
            for file in (name, *_folders_above(name), *self._inside.get(name, ())):
                if file in self._outputs and self._outputs[file][0] != task.name:
                    yield file, *self._outputs[file]


def _folders_above(file: str) -> Iterator[str]:
    while (folder := posixpath.dirname(file)) not in ("", file):
        yield (file := folder)
