"""Runs a command in a network namespace that has only loopback, and records what it connects to and starts."""

import os
import re
import shutil
import subprocess
import tempfile

import pytest

# With process ids of its own, nothing outlives the command, even if strace dies.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# A stock start would leave a folder in /tmp, and needs a shorter path than a test's own folder.
SETUP = 'ip link set lo up && export RAY_TMPDIR=$(mktemp -d) && "$@"; status=$?; rm -r "$RAY_TMPDIR"; exit $status'
STRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,execve", "-s", "200"]
# strace 6.1 can give up when a suspended process is killed, which is how a raylet is ended.
STRACE_GAVE_UP = b"strace: ptrace(PTRACE_LISTEN"


def assert_only_loopback(calls):
    contacted = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert contacted
    assert contacted <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, contacted
    assert "htons(53)" not in calls


def run_traced(command, folder, cwd=None):
    """The command's output and its system calls. Its HOME is a new folder inside this one."""
    if not all(map(shutil.which, ("strace", "unshare", "ip"))):
        pytest.skip("needs strace, unshare and ip")
    if subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("needs the right to make network, process and mount namespaces")
    trace = folder / "trace"
    for _ in range(3):
        environment = {"PATH": os.environ["PATH"], "HOME": tempfile.mkdtemp(dir=folder)}
        words = [*ISOLATED, "sh", "-c", SETUP, "sh", *STRACE, "-o", trace, *command]
        result = subprocess.run(words, env=environment, cwd=cwd, capture_output=True, check=False)
        if STRACE_GAVE_UP not in result.stderr:
            break
        assert_only_loopback(trace.read_text(errors="replace"))  # Running again must not hide a contact.
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout, trace.read_text(errors="replace")
