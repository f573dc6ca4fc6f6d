"""The calls of `Client` that reach into a running job."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from duetto.client.job_options import JobId, Word
from duetto.platform.api.connection import Connection
from duetto.platform.errors import InputError

if TYPE_CHECKING:
    from duetto.client.job_process import JobProcess


class ProcessCalls:
    _connection: Connection

    def _job_id(self, job: JobId) -> int:
        raise NotImplementedError

    def exec(
        self,
        job: JobId,
        command: Sequence[Word] = (),
        *,
        rank: int = 0,
        node: str = "",
        env: Mapping[str, str | None] | Mapping[bytes, bytes | None] | None = None,
        cwd: Word | None = None,
        terminal: tuple[int, int] | None = None,
        cpus: Sequence[int] | None = None,
        main: bool = False,
    ) -> "JobProcess":
        """Start a command, by default the user's shell, inside a running job. It returns without waiting.

        `env` is added to the job's environment on that node, and None removes a variable. `terminal` is rows and
        columns. `cpus` are positions among the job's CPUs. The `main` command of an interactive job ends that job.
        """
        from duetto.client.job_process import terminal_size

        if isinstance(command, str | bytes):
            raise InputError(f"give the command as a list of words, such as ['sh', '-c', {command!r}]")
        return self._start(
            job,
            command=(os.fsencode(word) for word in command),
            rank=rank,
            node=node,
            environment=(_variable(name, value) for name, value in (env or {}).items()),
            directory=os.fsencode(cwd or b""),
            terminal=terminal and terminal_size(terminal),
            cpus=cpus,
            main=main,
        )

    def connect(self, job: JobId, port: int, *, rank: int = 0, node: str = "") -> "JobProcess":
        """Open a TCP connection to a port on the loopback address of a job's node. It is used like a command."""
        if not port:
            raise InputError("the port cannot be 0")
        return self._start(job, port=port, rank=rank, node=node)

    def _start(self, job: JobId, **fields: Any) -> "JobProcess":
        from duetto.client.job_process import JobProcess  # Most commands never need these.
        from duetto.platform.api.generated import processes_pb2 as ppb

        start = ppb.ExecStart(job=self._job_id(job), name=os.urandom(12).hex())
        for name, value in fields.items():
            try:
                start.MergeFrom(ppb.ExecStart(**{name: value}))
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"the {name} is not valid: {error}") from error
        return JobProcess(self._connection, start)


def _variable(name: str | bytes, value: str | bytes | None) -> bytes:
    if b"=" in os.fsencode(name):
        raise InputError(f"{name!r} is not the name of an environment variable")
    return os.fsencode(name) if value is None else os.fsencode(name) + b"=" + os.fsencode(value)
