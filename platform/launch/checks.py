"""The administrator's commands that check a node before and after each job. They run as the service's account."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress

_TAIL_BYTES = 200


async def run_check(command: Sequence[str], when: str, variables: Mapping[str, str], limit: float) -> str:
    """Returns why the check failed, or nothing if it passed. `when` is "before" or "after"."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    try:
        problem = await _run(command, environment | {**variables, "DUETTO_CHECK": when}, limit)
    except OSError as error:
        problem = f"{command[0]}: {error.strerror}"
    return problem and f"the check {when} job {variables['DUETTO_JOB_ID']} failed: {problem}"


async def _run(command: Sequence[str], environment: Mapping[str, str], limit: float) -> str:
    with tempfile.TemporaryFile() as output:
        check = await asyncio.create_subprocess_exec(
            *command,
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = await asyncio.wait_for(check.wait(), limit)
        except TimeoutError:
            return f"it took more than {limit:g} s"
        finally:
            if check.returncode is None:
                with suppress(OSError):
                    os.killpg(check.pid, signal.SIGKILL)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL_BYTES))
        last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    return "".join(filter(str.isprintable, last_line)) or f"exit status {status}" if status else ""
