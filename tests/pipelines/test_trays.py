"""Arrays cross between processes on trays."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from duetto.actors.stages.trays import Trays


def test_another_process_reads_what_was_last_put_on_a_tray():
    buffers = [np.random.default_rng(0).integers(256, size=size, dtype=np.uint8) for size in (5, 0, 3_000_000, 70)]
    trays = Trays()
    with trays.borrowed() as tray, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for laid in (buffers, buffers[::-1], buffers[:1], []):
            read = pool.submit(tray.holding(laid).contents).result()
            assert [each.tobytes() for each in read] == [each.tobytes() for each in laid]
    with trays.borrowed() as again:
        assert again == tray
    trays.close()
    assert not tray.is_at(tray.path)


def test_a_stage_that_is_late_cannot_write_on_another_items_tray():
    trays = Trays()
    with pytest.raises(TimeoutError), trays.borrowed() as abandoned:
        raise TimeoutError
    with trays.borrowed() as tray:
        held = tray.holding([np.ones(4, np.uint8)])
        with pytest.raises(FileNotFoundError):
            abandoned._replace(path=tray.path).holding([np.zeros(4, np.uint8)])
        assert held.contents()[0].all()
    trays.close()
    assert not os.path.lexists(tray.path)
