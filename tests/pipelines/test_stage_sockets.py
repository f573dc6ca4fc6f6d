"""Items pass between processes in shared buffers, which are sent through the stages' sockets."""

import os
import time
from contextlib import closing
from multiprocessing import get_context

import numpy as np
import pytest

from duetto.actors.stages import sockets
from duetto.actors.stages.shared_buffers import SharedBuffer, SharedBufferPool
from duetto.policies.inference.serialisation import deserialise, serialise


def reverse(buffer, request):
    if request == "fork and die":
        if not os.fork():
            time.sleep(0.1)
            while deserialise(buffer.read()):  # The child lives until the test empties the buffer.
                time.sleep(0.01)
        os._exit(1)
    buffer.write(serialise(deserialise(buffer.read())[::-1]))
    return request


def serve(addresses):
    server = sockets.StageSocket()
    addresses.put(server.address)
    server.serve(reverse)


@pytest.fixture
def address():
    context = get_context("fork")
    addresses = context.SimpleQueue()
    stage = context.Process(target=serve, args=(addresses,))
    stage.start()
    yield addresses.get()
    stage.kill()
    stage.join()


@pytest.fixture
def buffer():
    with closing(SharedBufferPool()) as buffers, buffers.borrow() as buffer:
        yield buffer


def test_another_process_replaces_what_is_in_a_buffer(address, buffer):
    arrays = [np.random.default_rng(0).integers(256, size=size, dtype=np.uint8) for size in (5, 0, 3_000_000, 70)]
    assert sockets.is_reachable(address)
    for sent in (arrays, arrays * 3, arrays[:1], [], [np.arange(3)] * 5000):
        buffer.write(serialise(sent))
        assert sockets.call_stage(address, buffer, "x" * 500_000) == "x" * 500_000
        assert [each.tobytes() for each in deserialise(buffer.read())] == [each.tobytes() for each in sent[::-1]]


def test_a_stage_is_seen_to_die_although_its_child_lives_on(address, buffer):
    buffer.write(serialise(["the child stays"]))
    with pytest.raises((ConnectionError, EOFError)):
        sockets.call_stage(address, buffer, "fork and die")
    buffer.write(serialise([]))


def test_a_caller_does_not_use_another_users_socket(address, buffer, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not sockets.is_reachable(address)
    with pytest.raises(ConnectionError, match="another Unix user"):
        sockets.call_stage(address, buffer, None)


def test_a_stage_does_not_serve_another_user(buffer, monkeypatch, request):
    with monkeypatch.context() as patched:
        patched.setattr(os, "geteuid", lambda: os.getuid() + 1)
        address = request.getfixturevalue("address")
    buffer.write(serialise([1, 2]))
    with pytest.raises((ConnectionError, EOFError)):
        sockets.call_stage(address, buffer, None)
    assert deserialise(buffer.read()) == [1, 2]


def test_a_buffer_is_used_again_unless_a_late_stage_may_write_to_it():
    with closing(SharedBufferPool()) as buffers:
        with buffers.borrow() as first:
            first.write(serialise("first"))
        with pytest.raises(TimeoutError), buffers.borrow() as abandoned:
            assert deserialise(abandoned.read()) == "first"
            late = SharedBuffer(os.dup(abandoned.descriptor))
            raise TimeoutError
        with buffers.borrow() as buffer:
            buffer.write(serialise("mine"))
            late.write(serialise("late"))
            os.close(late.descriptor)
            assert deserialise(buffer.read()) == "mine"
    with pytest.raises(OSError, match="Bad file"):
        buffer.read()
