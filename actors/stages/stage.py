"""A stage: the job that holds one leased device and runs steps on it. It is `python -m duetto.actors.stages.stage`.

Its owner makes two connections, one for tasks and one for loading code, so that loading does not interrupt the work.
The stage ends when either is closed, so a lease cannot outlive its owner.
"""

import ctypes
import json
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from duetto.actors.stages.errors import ItemError
from duetto.actors.stages.shared_buffers import SharedBuffer
from duetto.actors.stages.sockets import DISCONNECTED, StageChannel, StageListener
from duetto.policies.inference.local_devices import LocalDevice
from duetto.policies.inference.programs import StepError, error_summary
from duetto.policies.inference.serialisation import Serialised

SECRET_VARIABLE = "DUETTO_STAGE_SECRET"
_CLAIM_SECONDS = 60

SegmentKey = tuple[int, int, int]
"""A segment is some consecutive steps that run as one: a program's number, the first step, and the step after them."""

StageTask = Sequence[tuple[SegmentKey, float]]
"""A task is the segments to run in turn, each with the least time that it takes if it is emulated."""


class StageServer:
    def __init__(self, device: LocalDevice, tasks: StageChannel, code: StageChannel) -> None:
        self._device, self._tasks, self._code = device, tasks, code
        self._segments: dict[SegmentKey, tuple[str, Callable[[Any], Any]]] = {}
        self._needs_pinning = True

    def serve_code(self) -> None:
        while True:
            self._code.send(self._load(*self._code.receive()[0]))

    def serve_tasks(self) -> None:
        """Each reply has the number of segments run, and the output or an error. A local item stays in its buffer."""
        while True:
            (task, item), descriptor = self._tasks.receive()
            if descriptor is None:
                self._tasks.send(self._run(task, item, None))
            else:
                self._tasks.send(self._run(task, item, SharedBuffer(descriptor)))
                os.close(descriptor)

    def _load(self, pickled: Mapping[SegmentKey, bytes], unwanted: Collection[SegmentKey]) -> str | None:
        """Drop the unwanted segments and load the new ones. If any fails, load none of them and return the cause."""
        for key in unwanted:
            del self._segments[key]
        try:
            segments = {key: pickle.loads(content) for key, content in pickled.items()}
            self._segments |= {key: (steps[0].name, self._device.prepare(*steps)) for key, steps in segments.items()}
        except Exception as error:
            return error_summary(error)
        self._needs_pinning = True  # The steps may have imported torch, which the thread that runs them must set up.
        return None

    def _run(self, task: StageTask, item: Serialised, buffer: SharedBuffer | None) -> tuple[int, object]:
        """The owner sends a task to a busy stage only if it is more urgent, so the stage stops after this segment."""
        if self._needs_pinning:
            self._needs_pinning = False
            self._device.pin()
        start, done, name = time.perf_counter(), 0, self._segments[task[0][0]][0]
        try:
            value = self._device.deserialise(buffer.read() if buffer else item)
            for key, min_seconds in task:
                name, function = self._segments[key]
                value = function(value)
                if min_seconds:
                    time.sleep(max(0.0, start + min_seconds - time.perf_counter()))
                start, done = time.perf_counter(), done + 1
                if self._tasks.has_message():
                    break
            output = self._device.serialise(value)
            return done, buffer.write(output) if buffer else output
        except Exception as error:
            name, cause = (error.step, error.__cause__) if isinstance(error, StepError) else (name, error)
            return done, ItemError(f"{name} raised {error_summary(cause or error)}", name, traceback.format_exc())


def main() -> None:
    listener = StageListener(
        os.environ.get("DUETTO_NODE_ADDRESS", "127.0.0.1"), os.environ.pop(SECRET_VARIABLE).encode()
    )
    print(json.dumps({"address": listener.address, "cpus": sorted(os.sched_getaffinity(0))}), flush=True)
    try:
        tasks, code = listener.accept(_CLAIM_SECONDS), listener.accept(_CLAIM_SECONDS)
    except TimeoutError:
        sys.exit(f"nothing claimed the device within {_CLAIM_SECONDS} s")
    listener.close()
    # If a step's child process kept the connections open, the owner would not notice the stage's death.
    for channel in (tasks, code):
        os.register_at_fork(after_in_child=channel.close)
    (device, import_paths), _ = code.receive()
    sys.path[:0] = [path for path in import_paths if path not in sys.path]
    device.pin()
    keep_freed_memory()
    stage = StageServer(device, tasks, code)
    threading.Thread(target=_exit_after, args=(stage.serve_code,), daemon=True).start()
    _exit_after(stage.serve_tasks)


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the kernel, which would cost the next item a fault for each page."""
    trim_threshold, mmap_threshold = -1, -3  # These numbers are defined in malloc.h.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(trim_threshold, 256 * 2**20)
    mallopt(mmap_threshold, 32 * 2**20)


def _exit_after(serve: Callable[[], None]) -> None:
    """End the process at once, whatever its other thread is doing, because the device may go to another job."""
    try:
        serve()
    except DISCONNECTED:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    main()
