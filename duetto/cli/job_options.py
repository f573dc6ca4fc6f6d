"""The options that describe a job, for every command that makes or changes one."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Annotated, Any, NamedTuple

import typer

from duetto.cli.output import warn
from duetto.platform.api import limits
from duetto.platform.errors import InputError
from duetto.platform.units import parse_size

Command = Callable[..., None]

_JOB, _FILES, _NEEDS = "The job", "Its files", "What it needs, on each node"
_WHEN, _STOPS = "When it runs", "How it is stopped"


class _Option(NamedTuple):
    flag: str
    kind: Any
    metavar: str
    help: str
    key: str = ""  # the option of `Client.submit`, if its name is not the flag's
    convert: Callable[[str, Any], object] | None = None  # It gets the flag and what was typed.

    @property
    def name(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")


def split_items(values: Iterable[str] | None) -> list[str]:
    """The items of an option that may be repeated, and whose values may hold commas."""
    return [item.strip() for value in values or () for item in value.split(",")]


def _items(flag: str, values: list[str]) -> list[str]:
    return split_items(values)


def split_pairs(flag: str, values: list[str]) -> dict[str, str]:
    for value in values:
        if value.find("=") < 1:
            raise InputError(f"{flag} takes KEY=VALUE, not {value!r}")
    return dict(value.partition("=")[::2] for value in values)


def _speeds(flag: str, values: list[str]) -> dict[str, float]:
    pairs = split_pairs(flag, split_items(values))
    try:
        return {model: float(speed) for model, speed in pairs.items()}
    except ValueError as error:
        raise InputError(f"{flag} takes MODEL=NUMBER: {error}") from error


def _gpu_memory(flag: str, size: str) -> str:
    if size and 0 < parse_size(size) < limits.LEAST_MEMORY:
        warn(f"{flag} {size} is less than any GPU has; a bare number is bytes, so give a unit, as in 16G")
    return size


_MANY = list[str]
_OPTIONS = {
    _JOB: [
        _Option("--name", str, "NAME", "Default: the program's name."),
        _Option("--array", str, "0-99%4", "A task for each index; 4 at a time."),
        _Option("--env", _MANY, "NAME=VALUE", "Add to its environment.", convert=split_pairs),
        _Option("--cwd", str, "DIR", "Run there, not in this directory."),
        _Option("--tag", str, "TAG", "A group to find it by, in `duetto list`."),
        _Option("--metadata", _MANY, "KEY=VALUE", "Kept with the job.", convert=split_pairs),
        _Option("--image", str, "IMAGE", "Run in a container: a file or folder for Apptainer, or a name for podman."),
        _Option("--snapshot", bool, "", "Run in a copy of the directory as it is now, without what .gitignore names."),
        _Option("--ray", bool, "", "Give it a Ray cluster of its own, over its nodes. The command runs once."),
        _Option("--ray-max-jobs", int, "N", "The most jobs that its Ray cluster may add. Default: 8. Implies --ray."),
        _Option(
            "--notify",
            _MANY,
            "WHOM,...",
            "Send a message to a destination that the administrator has named, to `mail`, or to a mail address.",
            convert=_items,
        ),
        _Option(
            "--notify-on",
            _MANY,
            "EVENT,...",
            "start, end (the default), failure or requeue. Add `tasks` for a message about each task of an array.",
            convert=_items,
        ),
    ],
    _FILES: [
        _Option(
            "--output",
            str,
            "FILE",
            "Write its output there, not to Duetto's log. The path may hold {id}, {array}, {index}, {name}, {user}, "
            "{node}, {rank} and {attempt}. A number takes a width, as in {index:04}.",
        ),
        _Option("--error", str, "FILE", "Write its errors there. Default: with its output."),
        _Option("--append", bool, "", "Add to these files. Otherwise each attempt empties them first."),
        _Option("--input", str, "FILE", "Its standard input. Default: nothing."),
    ],
    _NEEDS: [
        _Option("--cpus", float, "N", "Default: 1."),
        _Option("--mem", str, "SIZE", "Such as 512M or 16GiB; it is enforced.", "memory"),
        _Option("--gpus", str, "[MODEL:]N", "Such as 2, 0.5, v100:1 or v100,a100:4."),
        _Option("--gpu-mem", str, "SIZE", "The least memory of each GPU.", "gpu_memory", _gpu_memory),
        _Option("--fpgas", int, "N", "Whole FPGAs."),
        _Option("--bitstream", str, "FILE", "Loaded into its FPGAs first."),
        _Option("--cpu-units", int, "N", "Whole clusters of like cores."),
        _Option("--npus", int, "N", "Whole NPUs."),
        _Option("--model", _MANY, "MODEL,...", "Acceptable device models.", "models", _items),
        _Option("--label", _MANY, "KEY=VALUE", "A label that its nodes must have.", "labels", split_pairs),
        _Option("--host", _MANY, "NODE,...", "Acceptable nodes, such as gpu-[01-08].", "hosts"),
        _Option("--exclude", _MANY, "NODE,...", "Nodes that it must not use.", "excluded_hosts"),
        _Option("--exclusive", bool, "", "No other job shares its nodes."),
        _Option("--nodes", int, "N", "A gang: all of them, or none."),
        _Option("--first-node-only", bool, "", "Hold all its nodes, but run the command only on the first."),
    ],
    _WHEN: [
        _Option("--time", str, "DURATION", "Its time limit, such as 90s, 2h, 1:30:00 or 2-00 (days).", "time_limit"),
        _Option("--estimate", str, "DURATION", "How long you expect it to run."),
        _Option("--speed", _MANY, "MODEL=N", "Its relative speed on a device model.", "speeds", _speeds),
        _Option("--priority", int, "N", "Higher goes first. Default: 0."),
        _Option("--not-before", str, "TIME", "Such as 2h (from now), 18:00 or 2027-01-05T08:00."),
        _Option("--after", _MANY, "ID,...", "Once these have succeeded."),
        _Option("--after-failure", _MANY, "ID,...", "Once these have ended otherwise."),
        _Option("--after-any", _MANY, "ID,...", "Once these have ended in any way."),
        _Option("--after-start", _MANY, "ID,...", "Once these have started."),
        _Option(
            "--after-corresponding",
            _MANY,
            "ID,...",
            "Each task, once the task with its index in these arrays has succeeded.",
        ),
        _Option("--singleton", bool, "", "Once all your earlier jobs with its name have ended."),
        _Option("--retries", int, "N", "Further attempts, if one fails or is lost."),
        _Option("--retry-delay", str, "DURATION", "Doubles each time. Default: 5s."),
        _Option("--retry-lost-only", bool, "", "Retry only an attempt that is lost with its node."),
        _Option("--hold", bool, "", "Wait for `duetto release`.", "held"),
    ],
    _STOPS: [
        _Option("--resumable", bool, "", "It saves its work when told to stop, so it may be paused or moved."),
        _Option("--preemptible", bool, "", "A job of higher priority may stop it; it then runs again."),
        _Option("--requeue-at-limit", bool, "", "At its limit, stop a resumable job and queue it again."),
        _Option("--stop-signal", str, "SIGNAL", "Tells it to stop. Default: TERM."),
        _Option("--grace", str, "DURATION", "From a signal to SIGKILL. Default: 10s."),
        _Option("--warn-signal", str, "SIGNAL", "Sent shortly before its limit, such as USR1."),
        _Option("--warn-before", str, "DURATION", "From that warning to the limit. Default: 60s."),
        _Option("--warn-to", str, "WHICH", "The processes to warn: main (the default), all, or commands (of `exec`)."),
    ],
}


def with_job_options(*, without: Collection[str] = (), for_update: bool = False) -> Callable[[Command], Command]:
    """Give a command the options of a job, except the flags named `without`.

    Those that were typed reach its argument `options`, ready for `Client.submit(**options)`. With `for_update`, each
    switch also has a form that turns it off, such as `--no-exclusive`, and an empty value clears an option.
    """
    chosen = [(panel, one) for panel, options in _OPTIONS.items() for one in options if one.flag not in without]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            options: dict[str, object] = {}
            for _, option in chosen:
                value = arguments.pop(option.name)
                if for_update and value in ("", [""]):
                    options[option.key or option.name] = ""
                elif value is not None:
                    options[option.key or option.name] = option.convert(option.flag, value) if option.convert else value
            command(**arguments, options=options)

        own = [one for one in inspect.signature(command).parameters.values() if one.name != "options"]
        parameters = [one.replace(kind=inspect.Parameter.KEYWORD_ONLY) for one in own]
        parameters += [_parameter(panel, option, for_update) for panel, option in chosen]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return decorate


def _parameter(panel: str, option: _Option, for_update: bool) -> inspect.Parameter:
    flags = f"{option.flag}/--no{option.flag[1:]}" if for_update and option.kind is bool else option.flag
    described = typer.Option(
        flags, metavar=option.metavar or None, help=option.help, rich_help_panel=panel, show_default=False
    )
    annotation = Annotated[option.kind | None, described]  # type: ignore[name-defined]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
