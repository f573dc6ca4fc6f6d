"""Turns the options of an update or a rerun into the fields of a `JobSpec` that they change."""

from collections.abc import Mapping, Sized
from typing import Any

from duetto.client.job_options import ALIASES, CONDITIONS, JobOptions, job_spec
from duetto.client.messages import build_request
from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import InputError

_FIELDS = {
    "cwd": ["directory"],
    "env": ["environment"],
    "not_before": ["not_before", "delay"],
    "throttle": ["array.throttle"],
    "warn_signal": ["warning.signal"],
    "warn_before": ["warning.before"],
    "warn_to": ["warning.to"],
    "ray_max_jobs": ["ray.max_jobs"],
    "notify": ["notify.destinations"],
    "notify_on": ["notify.events"],
    **{option: ["after"] for option in CONDITIONS},
    **{field.name: [f"resources.{field.name}"] for field in pb.Resources.DESCRIPTOR.fields},
}


def job_changes(options: Mapping[str, Any]) -> pb.Changes:
    """An option that is None is left alone, and one that is empty is cleared."""
    given = {ALIASES.get(option, option): value for option, value in options.items() if value is not None}
    for option in given.keys() - JobOptions.__annotations__.keys() - {"throttle"}:
        raise InputError(f"a job has no option {option!r} that can be changed")
    fields = {field for option in given for field in _FIELDS.get(option, [option])}
    throttle = given.pop("throttle", None)
    values = job_spec((), {option: value for option, value in given.items() if value or not isinstance(value, Sized)})
    if throttle is not None:
        values.array.MergeFrom(build_request(pb.Array, throttle=throttle))
    if values.resources.models:  # `gpus` may have named some.
        fields.add("resources.models")
    return pb.Changes(fields=sorted(fields), values=values)
