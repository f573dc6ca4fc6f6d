"""HTTP load for the serving benchmark. Each request is built once, so that the client takes little of the cores."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from duetto.actors.endpoint import protocol
from duetto.platform.chains.signatures import Arrays


class Load(NamedTuple):
    """Either some clients each wait for an answer and then ask again, or requests arrive at random at a mean rate."""

    clients: int = 0
    rate: float = 0.0


class LoadTarget:
    def __init__(self, port: int, name: str, arrays: Arrays, token: str = "none") -> None:
        message = protocol.write_request(arrays)
        body = message.joined()
        head = (
            f"POST /v2/models/{name}/infer HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
            f"{protocol.HEADER_LENGTH}: {len(message.header)}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        self._port, self._request = port, head.encode() + body
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def ask(self) -> bytes:
        connection = (
            self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self._port, limit=2**20)
        )
        reader, writer = connection
        writer.write(self._request)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.lower().partition(b"\r\ncontent-length:")[2].partition(b"\r\n")[0]))
        self._idle.append(connection)
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"a request was not answered: {body!r}")
        return body

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()


def measure(
    targets: Mapping[str, LoadTarget],
    loads: Mapping[str, Load],
    warm_up: float,
    seconds: float,
    after_warm_up: Callable[[], object] = lambda: None,
    seed: int = 0,
) -> dict[str, list[float]]:
    """Return the latency of each request that was answered in the measured time.

    A random arrival's latency counts from when it was due, so a client that falls behind hides no delay.
    """
    latencies: dict[str, list[float]] = {name: [] for name in loads}
    begin = time.monotonic()
    start, end = begin + warm_up, begin + warm_up + seconds

    async def ask(name: str, due: float) -> None:
        await targets[name].ask()
        if start <= (now := time.monotonic()) < end:
            latencies[name].append(now - due)

    async def ask_in_turn(name: str) -> None:
        while (now := time.monotonic()) < end:
            await ask(name, now)

    async def ask_at_random(name: str, tasks: asyncio.TaskGroup) -> None:
        # Equal seeds give equal arrivals in the measured time, however long the warm-up is.
        chance, rate = random.Random(seed), loads[name].rate
        measured = [chance.uniform(start, end) for _ in range(round(rate * seconds))]
        for due in sorted(measured + [chance.uniform(begin, start) for _ in range(round(rate * warm_up))]):
            await asyncio.sleep(due - time.monotonic())
            tasks.create_task(ask(name, due))

    async def run() -> None:
        async with asyncio.TaskGroup() as tasks:
            for name, load in loads.items():
                for _ in range(load.clients):
                    tasks.create_task(ask_in_turn(name))
                if load.rate:
                    tasks.create_task(ask_at_random(name, tasks))
            await asyncio.sleep(warm_up)
            await asyncio.to_thread(after_warm_up)
        for name in loads:
            targets[name].close()

    asyncio.run(run())
    return latencies
