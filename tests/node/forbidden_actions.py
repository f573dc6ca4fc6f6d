"""Tries what a job must not be able to do, on the test's own cluster, and prints which attempts worked.

The argument is a JSON object of `name: [action, target]`. The same attempts, made by an account that is allowed them,
show that each would work.
"""

import functools
import importlib.util
import json
import os
import re
import signal
import socket
import sys
import urllib.error
import urllib.request
from pathlib import Path

_ID = b"\x1c" + b"x" * 28
_HARMLESS = {"GetClusterId": b"", "GetSystemConfig": b"", "NumPendingTasks": b"", "Pull": b"\x0a" + _ID + b"\x12" + _ID}


def read(path):
    with Path(path).open("rb") as file:
        return bool(file.read(1))


def write(path):
    os.close(os.open(path, os.O_WRONLY | os.O_APPEND))
    return True


def send_signal(pid):
    os.kill(pid or os.getppid(), signal.SIGWINCH)  # Every process here ignores it.
    return True


def connect(path):
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        with socket.socket(socket.AF_UNIX, kind) as connection:
            os.chdir(Path(path).parent)  # A socket's address is short.
            if connection.connect_ex(Path(path).name) == 0:
                return True
    return False


def take_account(uid):
    if not (child := os.fork()):
        try:
            os.setuid(uid)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def call_ray(target):
    """The calls that this port serves. Without a token, every one of Ray's is tried; with it, only harmless ones."""
    import grpc

    address, token_file = target
    token = Path(token_file).read_text() if os.access(token_file, os.R_OK) else ""
    served, metadata = [], [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(address) as channel:
        for path in _ray_calls():
            request = _HARMLESS.get(path.rpartition("/")[2])
            if not token or request is not None:
                try:
                    list(channel.stream_stream(path)(iter([request or b""]), metadata=metadata, timeout=60))
                except grpc.RpcError as error:
                    if error.code() is grpc.StatusCode.UNAVAILABLE:
                        return _call_agent(address, dict(metadata))
                    if error.code() is grpc.StatusCode.UNIMPLEMENTED or "InvalidAuthToken" in error.details():
                        continue
                    if error.code() is grpc.StatusCode.UNAUTHENTICATED and not token:
                        continue
                served.append(path)
    return served


def _call_agent(address, headers):
    """Ray's agent for runtime environments speaks HTTP."""
    served = []
    routes = ["get_or_create_runtime_env", "delete_runtime_env_if_possible", "get_runtime_envs_info"]
    for route in routes[-1:] if headers else routes:
        for _ in range(600):  # The first call starts it.
            try:
                urllib.request.urlopen(urllib.request.Request(f"http://{address}/{route}", b"", headers), timeout=60)
            except urllib.error.HTTPError as error:
                if error.code not in (401, 403):
                    served.append(route)
            except OSError:
                signal.sigtimedwait([], 0.2)
                continue
            else:
                served.append(route)
            break
        else:
            raise RuntimeError(f"nothing answers at {address}")
    return served


@functools.cache
def _ray_calls():
    """Every method that is named in Ray's programs. Ray ships no Python for some of its services."""
    folder = Path(importlib.util.find_spec("ray").origin).parent
    programs = [folder / "_raylet.so", folder / "core/src/ray/raylet/raylet", folder / "core/src/ray/gcs/gcs_server"]
    names = (re.findall(rb"/ray\.rpc\.[\w.]+/\w+", program.read_bytes()) for program in programs)
    return sorted({name.decode() for found in names for name in found})


def attempt(action, target):
    try:
        return globals()[action](target)
    except PermissionError:
        return False


if __name__ == "__main__":
    print(json.dumps({name: attempt(*what) for name, what in json.loads(sys.argv[1]).items()}))
