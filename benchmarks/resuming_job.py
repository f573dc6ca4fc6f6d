"""One job of benchmarks/resuming.py: STARTUP REPORT_PERIOD WORK NODE=SPEED...

It sleeps in place of working, so that many can run on a small machine. Work is in seconds at speed 1. It begins
STARTUP seconds after the process was created, however long Python took to start.
"""

import os
import signal
import sys
import time

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
startup, period, work = map(float, sys.argv[1:4])
speed = float(dict(word.split("=") for word in sys.argv[4:])[os.environ["DUETTO_NODE"]])
checkpoint = f"checkpoint-{os.environ['DUETTO_JOB_ID']}"


def write(path, text):
    with open(path, "w") as file:  # noqa: PTH123
        file.write(text)


with open(checkpoint, "a+") as saved:  # noqa: PTH123
    saved.seek(0)
    done = earlier = float(saved.read() or 0)
with open("/proc/self/stat") as status:  # noqa: PTH123
    created = int(status.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
age = time.clock_gettime(time.CLOCK_BOOTTIME) - created
stopped = signal.sigtimedwait([signal.SIGTERM], max(startup - age, 0))
began = time.monotonic()
while done < work and not stopped:
    stopped = signal.sigtimedwait([signal.SIGTERM], min(period, (work - done) / speed))
    done = min(work, earlier + (time.monotonic() - began) * speed)
    write(os.environ["DUETTO_PROGRESS"], f"{done} {work}\n")
write(checkpoint, str(done))
