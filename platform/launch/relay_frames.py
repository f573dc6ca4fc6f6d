"""What a relay and the service tell each other. A frame is a kind, a length and that many bytes.

A relay runs as the job's user, so the service reads nothing from it but bytes and numbers. Relays outlive an upgrade,
so the kinds keep their values.
"""

import struct
from typing import TypedDict

# To the relay. The first frame of each connection is START, which carries a marshalled `RelayStart`.
START, INPUT, CLOSE_INPUT, RESIZE, SIGNAL, OUTPUT_READ, KEEP_ALIVE, HANG_UP = range(8)
# From the relay.
STARTED, STDOUT, STDERR, INPUT_WRITTEN, ENDED, FAILED = range(8, 14)

WINDOW_BYTES = 512 * 1024
"""The most input, and the most output, that may be on its way without the other end having confirmed it."""
WINDOW_PIECES = 1024
"""The most changes between standard output and standard error within the window."""
RECONNECT_SECONDS = 300.0
"""A relay ends its command when it has heard nothing for this long."""

_HEADER = struct.Struct("!BI")


class RelayStart(TypedDict):
    """As in the message `ExecStart`."""

    command: list[bytes]
    environment: list[bytes]
    directory: bytes
    terminal: tuple[int, int] | None
    cpus: list[int]
    port: int
    output_read: int
    startup: bytes  # for the module `startup`, which then runs first
    is_shell: bool  # The command is an interactive shell, on a terminal.


def frame(kind: int, content: bytes | bytearray = b"") -> bytes:
    return _HEADER.pack(kind, len(content)) + content


def numbers_frame(kind: int, *numbers: int) -> bytes:
    return frame(kind, struct.pack(f"!{len(numbers)}q", *numbers))


def numbers_in(content: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"!{len(content) // 8}q", content)


def take_frames(received: bytearray) -> list[tuple[int, bytes]]:
    """Remove the whole frames from the start of `received`."""
    frames, position = [], 0
    while len(received) - position >= _HEADER.size:
        kind, size = _HEADER.unpack_from(received, position)
        end = position + _HEADER.size + size
        if end > len(received):
            break
        frames.append((kind, bytes(received[end - size : end])))
        position = end
    del received[:position]
    return frames
