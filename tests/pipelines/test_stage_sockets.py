"""Messages and shared buffers pass between a stage and its owner, and only for one who knows the secret."""

import numpy as np
import pytest

from duetto.actors.stages import sockets
from duetto.actors.stages.shared_buffers import SharedBuffer, SharedBufferPool
from duetto.policies.inference.serialisation import deserialise, serialise


@pytest.fixture
def listener():
    listener = sockets.StageListener("127.0.0.1", b"secret")
    yield listener
    listener.close()


def test_a_buffer_that_is_sent_is_shared(listener):
    owner, stage = sockets.connect(listener.address, b"secret"), listener.accept(60)
    arrays = [np.random.default_rng(0).integers(256, size=size, dtype=np.uint8) for size in (5, 0, 3_000_000, 70)]
    buffers = SharedBufferPool()
    buffer = buffers.take()
    for sent in (arrays, arrays * 3, arrays[:1], [], [np.arange(3)] * 5000):
        buffer.write(serialise(sent))
        assert not stage.has_message()
        owner.post("reverse", buffer.descriptor)
        assert stage.has_message()
        message, descriptor = stage.receive()
        shared = SharedBuffer(descriptor)
        shared.write(serialise(deserialise(shared.read())[::-1]))
        shared.close()
        assert message == "reverse"
        assert [each.tobytes() for each in deserialise(buffer.read())] == [each.tobytes() for each in sent[::-1]]
    buffers.give_back(buffer)
    assert buffers.take() == buffer
    buffer.close()


def test_another_machine_connects_by_tcp_and_does_not_wait_to_send(listener):
    owner, stage = sockets.connect(listener.address._replace(unix="\0duetto-absent"), b"secret"), listener.accept(60)
    assert not owner.is_local
    owner.post(b"x" * 30_000_000)
    owner.post("next")
    assert [stage.receive(), stage.receive()] == [(b"x" * 30_000_000, None), ("next", None)]
    owner.disconnect()
    with pytest.raises(sockets.DISCONNECTED):
        stage.receive()


@pytest.mark.parametrize("changes", [{}, {"unix": "\0duetto-absent"}])
def test_a_wrong_secret_is_refused(listener, changes):
    with pytest.raises(ConnectionRefusedError):
        sockets.connect(listener.address._replace(**changes), b"guess")
    with pytest.raises(TimeoutError):
        listener.accept(0)
