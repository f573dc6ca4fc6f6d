"""Listens on the port of Ray's runtime-environment agent, and becomes that agent when the raylet first calls it.

The agent takes 55 MB, and only jobs that use Ray with a `runtime_env` need it. The raylet repeats a call that fails.
Run as a script, without `site`: PORT_FILE ADDRESS AGENT_COMMAND...
"""

import os
import select
import socket
import sys
from pathlib import Path


def main(port_file: str, address: str, *agent: str) -> None:
    with socket.create_server((address, 0)) as listener:
        port = listener.getsockname()[1]
        draft = Path(f"{port_file}.new")
        draft.write_text(str(port))
        draft.replace(port_file)
        if listener not in select.select([listener, sys.stdin], [], [])[0]:
            return  # the raylet has gone
    os.execv(agent[0], [*agent, f"--runtime-env-agent-port={port}"])


if __name__ == "__main__":
    main(*sys.argv[1:])
