"""The `ulimit` values and the umask that a job or a task takes over from the process that asks for it."""

import os
import resource

VARIABLE = "DUETTO_SLURM_PROCESS"
NAMES = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")


def described(names: list[str]) -> str:
    """This process's umask, and those of its limits that are named, as in `18 NOFILE=1024 CORE=0`."""
    os.umask(umask := os.umask(0o077))
    return " ".join([str(umask), *(f"{name}={resource.getrlimit(_number(name))[0]}" for name in names)])


def adopt(description: str) -> None:
    """A limit goes only as high as this node allows."""
    umask, *limits = description.split()
    os.umask(int(umask))
    for name, _, text in (limit.partition("=") for limit in limits):
        hard = resource.getrlimit(_number(name))[1]
        finite = [value for value in (int(text), hard) if value != resource.RLIM_INFINITY]
        resource.setrlimit(_number(name), (min(finite, default=hard), hard))


def _number(name: str) -> int:
    return int(getattr(resource, f"RLIMIT_{name}"))
