"""The launcher: the only part of Duetto that needs root. It takes two requests, and only from the service's account.

    supervisor USER FOLDER    with two sockets: start a supervisor whose jobs run as USER
    deny MAJOR:MINOR...       with a cgroup of the service's: keep its processes from these devices

It opens no file for its caller, and runs no command. A supervisor gives up root before it reads a message.
Without root, it can start only supervisors whose jobs run as the service. Only the standard library is loaded.
"""

import os
import pwd
import select
import signal
import socket
import struct
import sys
from contextlib import suppress

from duetto.platform.launch import supervisor
from duetto.platform.launch.device_filter import deny_devices

MESSAGE_BYTES = 1 << 16
_CREDENTIALS = struct.Struct("iII")  # process, user, group


class _Refused(Exception):
    pass


def main() -> None:
    """Takes its listening socket's descriptor and the service's user id as arguments. It ends when its input does."""
    listener, service = socket.socket(fileno=int(sys.argv[-2])), int(sys.argv[-1])
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with suppress(OSError), listener.accept()[0] as caller:
            credentials = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(credentials)[1] == service and not os.fork():
                try:
                    listener.close()
                    _answer(caller, service)
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                finally:
                    os._exit(0)


def _answer(caller: socket.socket, service: int) -> None:
    """The reply begins with + for success, - for a refusal, or ! for a fault of this machine."""
    request, descriptors, _, _ = socket.recv_fds(caller, MESSAGE_BYTES, 2)
    try:
        match os.fsdecode(request).split("\0"), descriptors:
            case ["supervisor", user, folder], [listener, worker]:
                account = _become_user(user, service) if user else _become_service(service)
                caller.send(b"+" + os.fsencode(account))
            case ["deny", *devices], [cgroup]:
                if os.fstat(cgroup).st_uid != service:
                    raise ValueError("that cgroup is not the service's")
                deny_devices(cgroup, [(int(major), int(minor)) for major, minor in (d.split(":") for d in devices)])
                caller.send(b"+")
                return
            case _:
                raise ValueError("the launcher does not know this request")
    except (_Refused, OSError, ValueError) as error:
        caller.send((b"-" if isinstance(error, _Refused) else b"!") + os.fsencode(str(error)))
        return
    caller.close()
    supervisor.main(listener, worker, folder)


def _become_user(user: str, service: int) -> str:
    """Take the user's groups and effective id, and return the user's home directory.

    The real and saved ids become the service's. So the job cannot signal or trace its supervisor, and the supervisor
    can act as these two accounts and no other.
    """
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        raise _Refused(f"{user} has no account") from None
    if account.pw_uid == 0:
        raise _Refused(f"{user} is the superuser")
    if account.pw_uid == service:
        raise _Refused(f"{user} is the service's own account")
    os.initgroups(account.pw_name, account.pw_gid)
    os.setresgid(account.pw_gid, account.pw_gid, account.pw_gid)
    os.setresuid(service, account.pw_uid, service)
    return account.pw_dir


def _become_service(service: int) -> str:
    if os.getuid() != service:
        become(pwd.getpwuid(service))
    return ""


def become(account: pwd.struct_passwd) -> None:
    """Give up root for good."""
    os.initgroups(account.pw_name, account.pw_gid)
    os.setresgid(account.pw_gid, account.pw_gid, account.pw_gid)
    os.setresuid(account.pw_uid, account.pw_uid, account.pw_uid)
