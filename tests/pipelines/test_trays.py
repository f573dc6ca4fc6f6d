"""Items cross between processes on trays, through hatches."""

import os
import time
from contextlib import closing
from multiprocessing import get_context

import numpy as np
import pytest

from duetto.actors.stages import hatches
from duetto.policies.pipelines.packing import pack, unpack
from duetto.policies.pipelines.trays import Tray, Trays


def reverse(tray, request):
    if request == "fork and die":
        if not os.fork():
            time.sleep(0.1)
            while unpack(tray.take()):  # until the test says so
                time.sleep(0.01)
        os._exit(1)
    tray.put(pack(unpack(tray.take())[::-1]))
    return request


def serve(addresses):
    hatch = hatches.Hatch()
    addresses.put(hatch.address)
    hatch.serve(reverse)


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
def tray():
    with closing(Trays()) as trays, trays.borrowed() as tray:
        yield tray


def test_another_process_replaces_what_is_on_a_tray(address, tray):
    arrays = [np.random.default_rng(0).integers(256, size=size, dtype=np.uint8) for size in (5, 0, 3_000_000, 70)]
    assert hatches.is_near(address)
    for laid in (arrays, arrays * 3, arrays[:1], [], [np.arange(3)] * 5000):
        tray.put(pack(laid))
        assert hatches.hand_over(address, tray, "x" * 500_000) == "x" * 500_000
        assert [each.tobytes() for each in unpack(tray.take())] == [each.tobytes() for each in laid[::-1]]


def test_a_stage_is_seen_to_die_although_its_child_lives_on(address, tray):
    tray.put(pack(["the child stays"]))
    with pytest.raises((ConnectionError, EOFError)):
        hatches.hand_over(address, tray, "fork and die")
    tray.put(pack([]))


def test_a_caller_does_not_use_another_users_hatch(address, tray, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not hatches.is_near(address)
    with pytest.raises(ConnectionError, match="another Unix user"):
        hatches.hand_over(address, tray, None)


def test_a_stage_does_not_serve_another_user(tray, monkeypatch, request):
    with monkeypatch.context() as patched:
        patched.setattr(os, "geteuid", lambda: os.getuid() + 1)
        address = request.getfixturevalue("address")
    tray.put(pack([1, 2]))
    with pytest.raises((ConnectionError, EOFError)):
        hatches.hand_over(address, tray, None)
    assert unpack(tray.take()) == [1, 2]


def test_a_tray_is_used_again_unless_a_late_stage_may_write_on_it():
    with closing(Trays()) as trays:
        with trays.borrowed() as first:
            first.put(pack("first"))
        with pytest.raises(TimeoutError), trays.borrowed() as abandoned:
            assert unpack(abandoned.take()) == "first"
            late = Tray(os.dup(abandoned.descriptor))
            raise TimeoutError
        with trays.borrowed() as tray:
            tray.put(pack("mine"))
            late.put(pack("late"))
            os.close(late.descriptor)
            assert unpack(tray.take()) == "mine"
    with pytest.raises(OSError, match="Bad file"):
        tray.take()
