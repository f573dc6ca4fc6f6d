"""Applies the changes that an update or a rerun asks for to a `JobSpec`."""

from collections.abc import Collection
from typing import Any

from duetto.platform.api.generated import duetto_pb2 as pb
from duetto.platform.errors import InputError

_FIXED = {"command", "script", "files", "array", "snapshot", "uploads", "alternatives", "interactive", "resources"}
_PARTS = {
    "resources": pb.Resources.DESCRIPTOR,
    "warning": pb.LimitWarning.DESCRIPTOR,
    "notify": pb.Notifications.DESCRIPTOR,
    "ray": pb.RayCluster.DESCRIPTOR,
}
CHANGEABLE = {
    *(field.name for field in pb.JobSpec.DESCRIPTOR.fields if field.name not in _FIXED),
    *(f"{part}.{field.name}" for part, kind in _PARTS.items() for field in kind.fields),
    "array.throttle",
}


def check_fields(fields: Collection[str]) -> None:
    for field in fields:
        if field not in CHANGEABLE:
            raise InputError(f"a job's {field!r:.100} cannot be changed; submit another job")


def changed_spec(spec: pb.JobSpec, changes: pb.JobSpec, fields: Collection[str]) -> pb.JobSpec:
    """A copy of the spec, in which the named fields, such as `resources.gpus`, are as in `changes`."""
    new = pb.JobSpec()
    new.CopyFrom(spec)
    for path in fields:
        part, _, name = path.rpartition(".")
        if path == "environment" and changes.environment:
            variables = {
                variable.partition(b"=")[0]: variable for variable in (*spec.environment, *changes.environment)
            }
            new.environment[:] = variables.values()
        elif path == "metadata" and changes.metadata:
            new.metadata.update(changes.metadata)
        elif part == "array" and not spec.HasField("array"):
            raise InputError("only an array has a throttle")
        elif path == "ray" and changes.HasField("ray"):
            new.ray.SetInParent()
        elif part:
            _copy_field(getattr(changes, part), getattr(new, part), name)
        else:
            _copy_field(changes, new, name)
    _drop_leftovers(spec, new, fields)
    return new


def _copy_field(source: Any, target: Any, name: str) -> None:
    given = {field.name: value for field, value in source.ListFields() if field.name == name}
    if any(field.name == name for field, _ in target.ListFields()):  # Clearing a field would create its message.
        target.ClearField(name)
    if given:
        target.MergeFrom(type(source)(**given))


def _drop_leftovers(old: pb.JobSpec, new: pb.JobSpec, fields: Collection[str]) -> None:
    """Clear what only made sense with something that has been taken away."""
    needs = new.resources
    if _main_device(old.resources) != _main_device(needs) and needs.models and "resources.models" not in fields:
        needs.ClearField("models")
    if needs.gpu_memory and not needs.gpus and "resources.gpu_memory" not in fields:
        needs.gpu_memory = 0
    if needs.bitstream and not needs.fpgas and "resources.bitstream" not in fields:
        needs.bitstream = ""
    if "warning.signal" in fields and not new.warning.signal:
        new.ClearField("warning")
    if "notify.destinations" in fields and not new.notify.destinations:
        new.ClearField("notify")


def _main_device(needs: pb.Resources) -> str:
    return "gpu" if needs.gpus else "fpga" if needs.fpgas else "npu" if needs.npus else "cpu"
